"""Lists the files of a folder or a pattern, and tells their kind and any training and test part."""

import collections
import dataclasses
import glob
import logging
import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from tasks import forms
from tasks.forms import Form
from tasks.read.reading import Files, Pair, Reading
from tasks.source import natural
from tasks.wording import counted, listed
from tff_wide.errors import UserError
from tff_wide.notices import Notice

KINDS: dict[Form | None, str] = {Form.IMAGE: "images", Form.LEAF: "LEAF"}
KINDS |= dict.fromkeys(forms.TABLES, "tables")
_LOG = logging.getLogger(__name__)
_CLUTTER = re.compile(
    r"(\.|~\$).*|__MACOSX|__pycache__|@eaDir|desktop\.ini|(eh)?thumbs\.db|_?thumbnails?|_thumbs|"
    r"(read_?me|licen[cs]e|citation|changelog)([ _-]\w+)?\.(txt|md|pdf|docx?|cff|html)|"
    r"readme|license|_SUCCESS|.*(thumbnail.*|\.thumb)\.(png|jpe?g)",
    re.IGNORECASE,
)
_PART = r"(train|test|val)(?:ing|id|idation)?"
_PART_IN_STEM = re.compile(rf"^{_PART}(?:[ ._-]+|$)|[ ._-]+{_PART}$", re.IGNORECASE)


def list_files(where: str, reading: Reading) -> Files | Pair:
    """The files under a folder, or at and under the matches of a pattern such as sites/*.csv."""
    name = os.path.expanduser(where)
    if (root := Path(name)).is_dir():
        entries = list(root.iterdir())
    elif entries := list(map(Path, glob.glob(name, recursive=True))):
        root = Path(os.path.dirname(re.split(r"[*?[]", name)[0]))
    else:
        raise UserError(f"{reading.named(where)} is a pattern that matches no file.")
    clutter: list[Path] = []
    by_kind = collections.defaultdict(list)
    for path in dict.fromkeys(_walk(entries, clutter)):
        by_kind[KINDS.get(forms.by_ending(path.name))].append(path)
    kind = max(("tables", "images", "LEAF"), key=lambda known: len(by_kind[known]))
    if not (paths := by_kind.pop(kind)):
        endings = collections.Counter(path.suffix.lower() or "other" for path in by_kind[None])
        holds = listed([counted(n, f"{ending} file") for ending, n in sorted(endings.items())])
        raise UserError(
            f"{reading.named(where)} holds {holds or 'no files of data'}. What is read is "
            f"{forms.FORMS}."
        )
    if clutter:
        _LOG.info("%s: skipped hidden files, READMEs and thumbnails: %d.", where, len(clutter))
    names = {path: _names(path, root) for path in paths}
    order = sorted(paths, key=lambda path: ([natural(name) for name in names[path]], str(path)))
    files = Files(where, kind, {path: names[path] for path in order})
    train, test = (files, None) if reading.predicting else _parts(files)
    used = {*train.names, *(test.names if test else ())}
    others = [*(path for rest in by_kind.values() for path in rest), *set(paths) - used]
    if skipped := sorted(str(path.relative_to(root)) for path in others):
        warning = f"{where}: skipped {counted(len(skipped), 'file')}: {listed(skipped)}."
        train = dataclasses.replace(train, warnings=(Notice("skipped_files", warning),))
    return Pair(train, test) if test else train


def _walk(entries: list[Path], clutter: list[Path], above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """The files at and under some paths. Links are followed, but not in a circle."""
    stems = {(path.parent, path.stem) for path in entries if "thumb" not in path.name}
    for path in entries:
        original = re.fullmatch(r"(.+)[_-]thumb|thumb[_-](.+)", path.stem)
        if _CLUTTER.fullmatch(path.name) or (
            original and (path.parent, original[1] or original[2]) in stems
        ):
            clutter.append(path)
        elif not path.is_dir():
            yield path
        elif (real := path.resolve()) not in above:
            yield from _walk(list(path.iterdir()), clutter, (*above, real))


def _names(path: Path, root: Path) -> tuple[str, ...]:
    *folders, file = path.parts[len(root.parts) :]
    stem = os.path.splitext(re.sub(r"(?i)\.gz$", "", file))[0]
    # macOS writes accents apart from their letters, and a name need not be valid text.
    texts = (os.fsencode(name).decode("utf-8", "backslashreplace") for name in (*folders, stem))
    return tuple(unicodedata.normalize("NFC", text) for text in texts)


def _parts(files: Files) -> tuple[Files, Files | None]:
    """The files under train/ and under test/ or val/, if there are both; or else all of them."""
    parts: dict[str | None, dict[Path, tuple[str, ...]]] = collections.defaultdict(dict)
    for path, (*folders, stem) in files.names.items():
        part = None
        if files.kind != "images" and (match := _PART_IN_STEM.search(stem)):
            part, stem = match[1] or match[2], _PART_IN_STEM.sub("", stem, count=1)
        # An image's own folder is its class, which may well be trains.
        for position, folder in enumerate(folders[: -1 if files.kind == "images" else None]):
            if match := re.fullmatch(rf"{_PART}(?:[ _-]?(?:set|data))?", folder, re.IGNORECASE):
                part = match[1]
                del folders[position]
                break
        parts[part and part.lower()][path] = (*folders, stem)
    test = parts["test"] or parts["val"]
    if not (parts["train"] and test):
        return files, None
    return (
        Files(f"{files.where} (training set)", files.kind, parts["train"]),
        Files(f"{files.where} (test set)", files.kind, test, is_test=True),
    )
