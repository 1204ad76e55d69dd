"""Finds the table in a text file: its encoding, its separator and its header."""

import codecs
import collections
import csv
import io
import itertools
import logging
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path

import pandas as pd

from tff_wide import machine
from tff_wide.errors import UserError

_LOG = logging.getLogger(__name__)
_SEPARATORS = ("\t", ";", "|", ",", " ")  # the earlier ones are less likely to be inside a value
_SAMPLE_ROWS = 200
_BYTES_PER_CHARACTER = 30  # as Python strings in lists

_Row = tuple[int, list[str]]


def key(name: str) -> str:
    """A column name without the differences of case, spaces, hyphens and underscores."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", name).strip().casefold())


def read_cells(path: Path, label_names: Sequence[str]) -> tuple[pd.DataFrame, str]:
    """The table as text, indexed by line number, and its separator.

    The header is the first row that has one of `label_names` and is as wide as the data. Titles
    above it, blank rows, empty columns and repeats of the header are dropped.
    """
    needed = _BYTES_PER_CHARACTER * path.stat().st_size
    machine.require_memory(needed, f"Reading {path}", "Save it as a .npz, or keep fewer rows.")
    text, labels = _decode(path), {key(name) for name in label_names}

    def find_header(separator: str) -> tuple[bool, int, str, _Row | None]:
        sample = list(itertools.islice(_rows(text, separator), _SAMPLE_ROWS))
        widths = collections.Counter(_filled(row) for _, row in sample[len(sample) // 2 :])
        width, agreeing = max(widths.items(), key=lambda item: item[::-1], default=(0, 0))
        wide = [row for row in sample if _filled(row[1]) >= max(width, 2)]
        named = [row for row in wide if labels & set(map(key, row[1]))]
        return bool(named), agreeing * (width > 1), separator, next(iter(named + wide), None)

    try:
        *_, separator, header = max(map(find_header, _SEPARATORS), key=lambda found: found[:2])
        if header is None:
            raise UserError(f"{path} holds no table with a header and at least two columns.")
        line, names = header
        rows = {
            n: row for n, row in _rows(text, separator, strict=True) if n > line and row != names
        }
    except csv.Error as error:
        raise UserError(f"{path} cannot be read as a table: {error}.") from error
    if not rows:
        raise UserError(f"{path} has a header in row {line} but no data under it.")
    for number, row in rows.items():
        if len(row) < _filled(names) or _filled(row) > len(names):
            raise UserError(
                f"{path}, row {number} has {len(row)} values, but the header in row {line} has "
                f"{len(names)}."
            )
    cells = pd.DataFrame(list(rows.values()), list(rows), dtype=object).fillna("")
    return _named(cells, names, path), separator


def _named(cells: pd.DataFrame, names: list[str], path: Path) -> pd.DataFrame:
    kept: dict[str, pd.Series] = {}
    keys = collections.Counter(map(key, names))
    for position, name in enumerate(names[: cells.shape[1]]):
        if name and not re.fullmatch(r"Unnamed: \d+(\.\d+)?", name):
            if keys[key(name)] > 1:
                raise UserError(f"{path} has two columns named {name!r}.")
            kept[name] = cells[position]
        elif (cells[position] != "").any():
            if kept or not cells[position].is_unique or not cells[position].str.isdigit().all():
                raise UserError(f"{path}: column {position + 1} has values but no name.")
            _LOG.info("%s: an unnamed column numbers the rows, and is left out.", path)
    return pd.DataFrame(kept)


def _decode(path: Path) -> str:
    raw = path.read_bytes()
    utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    for encoding in ["utf-16"] if utf16 else ["utf-8-sig", "cp1252"]:
        try:
            text = raw.decode(encoding)
        except UnicodeDecodeError:
            continue
        if "\0" not in text:
            return unicodedata.normalize("NFC", text).rstrip("\x1a")
    raise UserError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252. Save it as CSV UTF-8.")


def _rows(text: str, separator: str, strict: bool = False) -> Iterator[_Row]:
    lines = io.StringIO(text, newline="")
    reader, last = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict), 0
    try:
        for row in reader:
            last = reader.line_num
            if any(row := [" ".join(cell.split()) for cell in row]):
                yield last, row
    except csv.Error as error:
        if strict:
            raise csv.Error(f"row {last + 1} has a quote that is not closed ({error})") from error


def _filled(row: list[str]) -> int:
    """The length of a row without the empty cells at its end."""
    return next((len(row) - i for i, cell in enumerate(reversed(row)) if cell), 0)
