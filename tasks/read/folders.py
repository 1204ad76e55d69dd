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

KINDS: dict[Form | None, str] = {Form.IMAGE: "images", Form.LEAF: "LEAF"}
KINDS |= dict.fromkeys(forms.TABLES, "tables")
_LOG = logging.getLogger(__name__)
_CLUTTER = re.compile(
    r"(\.|~\$).*|__MACOSX|__pycache__|@eaDir|desktop\.ini|(eh)?thumbs\.db|_?thumbnails?|_thumbs|"
    r"(read_?me|licen[cs]e|citation|changelog)([ _-]\w+)?\.(txt|md|pdf|docx?|cff|html)|"
    r"readme|license|_SUCCESS|.*(thumbnail.*|\.thumb)\.(png|jpe?g)",
    re.IGNORECASE,
)
_UNREAD = {
    "tables": r"\.(xlsb?|ods|numbers|sav|dta|sas7bdat|rds|rdata|feather|arff|dat|jsonl)",
    "images": r"\.(hei[cf]|avif|jp2|jxl|jfif|dcm|nii)",
}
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
    given_test = reading.flag == "dataset" and reading.settings.test_dataset
    tested = Path(forms.place(given_test)) if given_test else None
    for path in dict.fromkeys(_walk(entries, clutter)):
        if tested and tested in (real := path.resolve(), *real.parents):
            continue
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
        may_be_data = [str(path) for path in others if _may_be_data(path, kind, files)]
        if may_be_data and not (reading.predicting or reading.settings.keeps("*")):
            raise UserError(
                f"{reading.named(where)} has {listed(sorted(may_be_data))}, which may be data and "
                "would not be read. Save each like the others, or move it; or give a pattern of "
                f"the files to read, such as --{reading.flag}='{root}/**/*{paths[0].suffix}'.",
                "skipped_files",
            )
        train = dataclasses.replace(train, notes=(f"Skipped: {listed(skipped)}.",))
    if test:
        note = f"The test set is {listed(sorted({path.name for path in test.names}))}."
        train = dataclasses.replace(train, notes=(*train.notes, *[note] * (kind == "tables")))
    return Pair(train, test) if test else train


def _may_be_data(path: Path, kind: str, files: Files) -> bool:
    """Whether a skipped file is in a format of that kind, and is no validation set."""
    if path in files.names:
        return _part_of(files.names[path], kind)[0] != "val"
    return bool(re.fullmatch(_UNREAD.get(kind, ""), path.suffix.lower()) and path.suffix)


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
    """The training files and those of test or val, if there are both; or else all of them."""
    parts: dict[str | None, dict[Path, tuple[str, ...]]] = collections.defaultdict(dict)
    for path, names in files.names.items():
        part, names = _part_of(names, files.kind)
        parts[part][path] = names
    train, test = parts["train"], parts["test"] or parts["val"]
    if test and not train and (train := parts[None]):  # as sites' files, and test.csv beside them
        sites = {"", "set", "data", *(names[-1].lower() for names in train.values())}
        by_stem = (path for path in test if test[path][-1] != files.names[path][-1])
        if unclear := [path for path in by_stem if test[path][-1].lower() not in sites]:
            if not parts["test"]:  # such as val_d_oise.csv
                return files, None
            raise UserError(
                f"{unclear[0]} may be a client or the test set. If it is the test set, give "
                f"--test_dataset={unclear[0]}; if not, name it without the word test.",
                "test_or_client",
            )
    if not (train and test):
        return files, None
    return (
        Files(f"{files.where} (training set)", files.kind, train),
        Files(f"{files.where} (test set)", files.kind, test, is_test=True),
    )


def _part_of(names: tuple[str, ...], kind: str) -> tuple[str | None, tuple[str, ...]]:
    """Which of train, test and val a file's folders or stem say, and its names without that."""
    *folders, stem = names
    part = None
    if kind != "images" and (match := _PART_IN_STEM.search(stem)):
        part, stem = match[1] or match[2], _PART_IN_STEM.sub("", stem, count=1)
    # An image's own folder is its class, which may well be trains.
    for position, folder in enumerate(folders[: -1 if kind == "images" else None]):
        if match := re.fullmatch(rf"{_PART}(?:[ _-]?(?:set|data))?", folder, re.IGNORECASE):
            part = match[1]
            del folders[position]
            break
    return part and part.lower(), (*folders, stem)
