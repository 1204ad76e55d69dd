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
from typing import NoReturn

from tasks import forms
from tasks.reading import Files, Pair, Reading
from tasks.source import natural
from tasks.wording import counted, listed
from tff_wide.errors import UserError
from tff_wide.notices import Notice

_LOG = logging.getLogger(__name__)
_CLUTTER = re.compile(
    r"(\.|~\$).*|__MACOSX|__pycache__|@eaDir|desktop\.ini|(eh)?thumbs\.db|_?thumbnails?|_thumbs|"
    r"(read_?me|licen[cs]e|citation|changelog)([ _-]\w+)?\.(txt|md|pdf|docx?|cff|html)|"
    r"readme|license|_SUCCESS|.*(thumbnail.*|\.thumb)\.(png|jpe?g)",
    re.IGNORECASE,
)
_PART = r"(train|test|val)(?:ing|id|idation)?"
_PART_IN_STEM = re.compile(rf"^{_PART}(?:[ ._-]+|$)|[ ._-]+{_PART}$", re.IGNORECASE)


def read_folder(name: str, reading: Reading) -> Files | Pair:
    """All files under a folder."""
    root = Path(name).expanduser()
    return _sorted_out(name, root, list(root.iterdir()), reading)


def read_pattern(name: str, reading: Reading) -> Files | Pair:
    """All files that a pattern such as sites/*.csv matches, or that lie under its matches."""
    pattern = os.path.expanduser(name)
    if not (matches := glob.glob(pattern, recursive=True)):
        raise UserError(f"{reading.named(name)} is a pattern that matches no file.")
    root = Path(os.path.dirname(re.split(r"[*?[]", pattern)[0]))
    return _sorted_out(name, root, list(map(Path, matches)), reading)


def read_one_image(name: str, reading: Reading) -> Files:
    """A single image, which only a trained model has a use for."""
    path = Path(name).expanduser()
    return Files(name, "images", {path: (path.stem,)})


def refuse_path(name: str, reading: Reading) -> NoReturn:
    """Explains a path that is no folder and has no known ending."""
    if not os.path.exists(os.path.expanduser(name)):
        raise UserError(f"{reading.named(name)} cannot be read: there is no such file or folder.")
    raise UserError(
        f"{reading.named(name)}: this file's format is not read. Save it as a .csv, .xlsx, "
        ".parquet or .npz, or load it in a function of your own and give --dataset=module:function."
    )


def _sorted_out(where: str, root: Path, entries: list[Path], reading: Reading) -> Files | Pair:
    clutter: list[Path] = []
    by_kind = collections.defaultdict(list)
    for path in dict.fromkeys(_walk(entries, clutter)):
        by_kind[forms.kind_of(path.name)].append(path)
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
    others = [*(path for found in by_kind.values() for path in found), *set(paths) - used]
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
        if files.kind != "images" and (found := _PART_IN_STEM.search(stem)):
            part, stem = found[1] or found[2], _PART_IN_STEM.sub("", stem, count=1)
        # An image's own folder is its class, which may well be trains.
        for position, folder in enumerate(folders[: -1 if files.kind == "images" else None]):
            if found := re.fullmatch(rf"{_PART}(?:[ _-]?(?:set|data))?", folder, re.IGNORECASE):
                part = found[1]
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
