"""Reads the cells of a text file, with pyarrow."""

import csv
import itertools
import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from tasks.columns.cells import Table, distinct, tidy
from tasks.readers.text_encoding import read_text
from tasks.readers.text_header import LINE, SEPARATORS, Header, filled, find_header, read_rows
from tasks.reading import Reading
from tasks.wording import counted
from tff_wide.errors import UserError

_BLOCK_BYTES = 2**24  # and so the longest row
_SAMPLE_CHARACTERS = 10_000


def read(name: str, reading: Reading) -> Table:
    """The cells of a text file."""
    path = Path(name).expanduser()
    text = read_text(path, reading.settings.encoding)
    lines = text[:_SAMPLE_CHARACTERS].splitlines()
    if 2 * sum(bool(re.fullmatch(r"[^;]*\d; *", line)) for line in lines) > len(lines):
        text = re.sub(r"; *(?![^\r\n])", "", text)  # loggers end each record so
    return parse(text, str(path), reading)


def parse(text: str, where: str, reading: Reading, typed: np.ndarray | None = None) -> Table:
    """The table as text, without titles, blank rows, empty columns and repeats of the header.

    Args:
        text: The whole file.
        where: Its name, for messages.
        reading: To predict, a row of empty cells is kept, and only an empty line is not.
        typed: For a sheet written with tabs, a mask [lines, columns] of the cells that are numbers.
    """
    header = find_header(text, where, reading, SEPARATORS if typed is None else ("\t",))
    try:
        cells, lines, problems = _parse(text, header)
    except (csv.Error, pa.ArrowInvalid) as error:
        raise UserError(f"{where} cannot be read as a table: {error}.") from error
    blank = _rows_like(cells, [""] * cells.num_columns)
    if reading.predicting and blank.any():
        written = [*LINE.findall(text), ""]
        blank[blank] = [not written[line - 1].strip(" \r\n") for line in lines[blank]]
    names = _padded(header.names, cells.num_columns)
    if (dropped := blank | _rows_like(cells, names)).any():
        cells, lines = cells.filter(~dropped), lines[~dropped]
    if not len(lines):
        cause = problems[0] if problems else f"there is no data under {header.origin}"
        raise UserError(f"{where}: {cause}.")
    table = Table(where, lines, header.separator, problems=problems)
    table.add_columns(names, cells.columns)
    if typed is not None:
        table.pointed = dict(reversed(list(zip(names, typed[lines - 1].T, strict=False))))
    return table


def _parse(text: str, header: Header) -> tuple[pa.Table, np.ndarray, list[str]]:
    """The rows under the header, the line of each, and the problem of any that do not fit."""
    above = itertools.islice(LINE.finditer(text), header.skipped)
    start = max((line.end() for line in above), default=0)
    body = _without_padding(text[start:], header.separator).encode() or b"\n"
    names = list(map(str, range(max(header.width, filled(header.names)))))
    uneven: dict[int, str] = {}

    def set_aside(row: pyarrow.csv.InvalidRow) -> str:
        uneven[row.number - 1] = row.text
        return "skip"

    cells = pyarrow.csv.read_csv(
        pa.BufferReader(body),
        pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=_BLOCK_BYTES),
        pyarrow.csv.ParseOptions(
            delimiter=header.separator,
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=set_aside,
        ),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
    )
    lines = header.skipped + 1 + np.arange(len(cells) + len(uneven))
    breaks = body.count(b"\n") + body.count(b"\r") - body.count(b"\r\n")
    if b'"' in body and len(lines) != breaks + (not body.endswith((b"\n", b"\r"))):
        # A cell spans lines. pyarrow would let an unclosed quote swallow rows, and counts no lines.
        rows = read_rows("\n" * header.skipped + body.decode(), header.separator, strict=True)
        lines = np.array([row.line for row in rows if row.line > header.skipped])
    return _with_uneven_rows(cells, uneven, lines, header)


def _with_uneven_rows(
    cells: pa.Table, uneven: dict[int, str], lines: np.ndarray, header: Header
) -> tuple[pa.Table, np.ndarray, list[str]]:
    """Puts back the rows that differ from the others only by empty cells at their end."""
    if not uneven:
        return cells, lines, []
    fitting, wrong = {}, {}
    for position, text in uneven.items():
        row = [tidy(cell) for part in read_rows(text, header.separator) for cell in part.cells]
        if filled(header.names) <= len(row) and filled(row) <= len(header.names):
            fitting[position] = _padded(row, cells.num_columns)
        elif any(row) and row != header.names[1:]:
            wrong[position] = len(row)
    positions = np.delete(np.arange(len(lines)), list(uneven))
    if fitting:
        more = pa.table(list(map(list, zip(*fitting.values(), strict=True))), schema=cells.schema)
        positions = np.concatenate([positions, list(fitting)])
        cells = pa.concat_tables([cells, more]).take(np.argsort(positions))
    problems = []
    if wrong:
        position, length = next(iter(wrong.items()))
        others = f" (and {counted(len(wrong) - 1, 'more row')})" if len(wrong) > 1 else ""
        problems.append(
            f"row {lines[position]} has {counted(length, 'value')}{others}, but "
            f"{header.origin} has {len(header.names)}"
        )
    return cells, lines[np.sort(positions)], problems


def _without_padding(text: str, separator: str) -> str:
    """Removes the spaces that pyarrow would take for separators, or that would hide a quote."""
    if separator == " ":
        return re.sub(r"(?<![^ \r\n]) +", "", text)
    if ' "' not in text:
        return text
    return re.sub(rf'(?<![^{re.escape(separator)}\r\n]) *("[^"]*(?:""[^"]*)*")', r"\1", text)


def _rows_like(cells: pa.Table, pattern: list[str]) -> np.ndarray:
    """A mask of the rows whose tidied cells are `pattern`."""
    # Tidying a whole column of numbers is slow, so a cell must first hold no digit of its own.
    suspects = np.arange(len(cells))
    for column, text in zip(cells.columns, pattern, strict=True):
        if strange := "".join(digit for digit in "0123456789" if digit not in text):
            differs = pc.match_substring_regex(column.take(suspects), f"[{strange}]")
            suspects = suspects[~differs.to_numpy()]
        if len(suspects):
            codes, texts = distinct(column.take(suspects))
            suspects = suspects[np.array([found == text for found in texts])[codes]]
        if not len(suspects):
            break
    mask = np.zeros(len(cells), bool)
    mask[suspects] = True
    return mask


def _padded(row: list[str], width: int) -> list[str]:
    return (row + [""] * width)[:width]
