"""Reads a text file's table: its encoding, its separator, its header and its cells."""

import csv
import functools
import gzip
import itertools
import math
import re
import statistics
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import charset_normalizer
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

from tasks.read import footers
from tasks.read.numerals import is_missing, is_number
from tasks.read.reading import Reading, require_room
from tasks.read.table import TEXT, Table, matches, written
from tasks.wording import counted, key
from tff_wide.errors import UserError

_ENCODINGS = ["utf_8", "utf_16", "cp1252"]  # in order of preference: nearly all bytes are cp1252
_SEPARATORS = "\t;|, "  # the earlier ones are less likely to be inside a value
_LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")
_BLOCK_BYTES = 2**24  # and so the longest row
_SAMPLE_ROWS = 200


class _Row(NamedTuple):
    line: int  # where it ends, counted from 1
    cells: list[str]

    @property
    def filled(self) -> int:
        """Its length without the empty cells at its end."""
        return next((i for i in range(len(self.cells), 0, -1) if self.cells[i - 1]), 0)


def read(path: Path, reading: Reading) -> Table:
    """The table in a text file."""
    text = read_text(path, reading.settings.encoding)
    lines = text[:10_000].splitlines()
    if 2 * sum(bool(re.fullmatch(r"[^;]*\d; *", line)) for line in lines) > len(lines):
        text = re.sub(r"; *(?![^\r\n])", "", text)  # loggers end each record so
    return parse(text, str(path), reading)


def read_text(path: Path, encoding: str | None) -> str:
    """The text of a file, which may be gzipped, in `encoding` or else in one of the usual three."""
    require_room(path, path.stat().st_size)
    try:
        raw = _unpacked(path) if path.suffix.lower() == ".gz" else path.read_bytes()
        text = raw.decode(encoding) if encoding else _decoded(raw)
    except (gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise UserError(f"{path} is not a readable gzip file: {error}.") from error
    except UnicodeError as error:
        raise UserError(f"{path} is not text in --encoding={encoding}: {error}.") from error
    if text is None or "\0" in text:
        raise UserError(
            f"{path} is not text in {encoding or 'UTF-8, UTF-16 or Windows-1252'}. Save it as CSV "
            "UTF-8, or give its --encoding."
        )
    return text.removeprefix("\ufeff").rstrip("\x1a")


def _unpacked(path: Path) -> bytes:
    with gzip.open(path) as file:
        while file.read(_BLOCK_BYTES):  # it is sized before any of it is kept
            require_room(path, file.tell())
        file.rewind()
        return file.read()


def _decoded(raw: bytes) -> str | None:
    # No threshold and not `best()`, as a table of codes and symbols is unlike any language.
    fitting = charset_normalizer.from_bytes(
        raw, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False
    )
    return str(min(fitting, key=lambda m: _ENCODINGS.index(m.encoding))) if fitting else None


def parse(text: str, where: str, reading: Reading, sheet: np.ndarray | None = None) -> Table:
    """The table in a text, without titles, blank rows, repeats of the header, totals and notes.

    To predict, a row of empty cells is kept, and only an empty line is not. If the text is a
    `sheet` [lines, columns] written with tabs, the sheet's floats stay floats.
    """
    separators = _SEPARATORS if sheet is None else "\t"
    present = [separator for separator in separators if separator in text] or separators
    sample = max((_Sample(text, separator, reading) for separator in present), key=_Sample.merit)
    header = sample.header(where)
    origin = (
        "--column_names" if reading.settings.column_names else f"the header in row {header.line}"
    )
    notes = 0
    if not reading.predicting:
        text, notes = footers.without_notes(text, sample.separator, header.filled)
    try:
        frame, uneven = _body(text, sample.separator, header, max(sample.width, header.filled))
    except (csv.Error, pa.ArrowInvalid) as error:
        raise UserError(f"{where} cannot be read as a table: {error}.") from error
    problems = []
    if uneven:
        others = f" (and {counted(len(uneven) - 1, 'more row')})" if len(uneven) > 1 else ""
        problems.append(
            f"row {uneven[0].line} has {counted(len(uneven[0].cells), 'value')}{others}, but "
            f"{origin} has {len(header.cells)}"
        )
    names = (header.cells + [""] * frame.shape[1])[: frame.shape[1]]
    blank = _lines_like(frame, [""] * len(names))
    if reading.predicting and len(blank):
        lines = [*_LINE.findall(text), ""]
        blank = blank[[not lines[line - 1].strip(" \r\n") for line in blank]]
    if len(dropped := blank.union(_lines_like(frame, names))):
        frame = frame.drop(dropped)
    if not len(frame):
        raise UserError(
            f"{where}: {problems[0] if problems else f'there is no data under {origin}'}."
        )
    for name, values in zip(frame, () if sheet is None else sheet[frame.index - 1].T, strict=False):
        if float in map(type, values):
            frame[name] = values
    table = Table(where, frame.index.to_numpy(), separator=sample.separator, problems=problems)
    table.keeps_all = reading.predicting
    table.fill(frame.set_axis(names, axis=1, copy=False).items())
    table.notes += [f"Left out: {counted(notes, 'line')} of notes under the table."] * (notes > 0)
    footers.drop_totals(table, reading)
    return table


class _Sample:
    """A text's first rows under one separator. Their later half shows what data looks like."""

    def __init__(self, text: str, separator: str, reading: Reading) -> None:
        self.text, self.separator, self.reading = text, separator, reading
        self.wanted = set(map(key, reading.wanted))
        self.rows = list(
            itertools.islice((r for r in _rows(text, separator) if r.filled), _SAMPLE_ROWS)
        )
        self.later = self.rows[len(self.rows) // 2 :] or [_Row(0, [])]
        self.filled = max(statistics.multimode(row.filled for row in self.later))
        self.width = max(statistics.multimode(len(row.cells) for row in self.later))

    def merit(self) -> tuple[bool, int]:
        """Whether a row could be the header, and how many rows agree in length."""
        if self.filled < 2:
            return self._is_one_input(), 0
        agreeing = max(
            sum(row.filled == self.filled for row in self.later),
            sum(len(row.cells) == self.width for row in self.later),
        )
        return any(self._is_wide(row) and self._names_wanted(row) for row in self.rows), agreeing

    def header(self, where: str) -> _Row:
        """The columns' names, with the last line above the data.

        The header is the first row above the data that names a wanted column, such as the label.
        """
        if self._is_one_input():
            return self.rows[0]
        if self.filled < 2:
            raise UserError(f"{where} holds no table with a header and at least two columns.")
        above = list(itertools.takewhile(lambda row: not self._is_data(row), self.rows))
        wide = list(filter(self._is_wide, above))
        wide.sort(key=lambda row: (not self._names_wanted(row), row.filled < self.filled))
        if names := list(self.reading.settings.column_names):
            return self._with_given_names(names, wide[0] if wide else None, above, where)
        if not wide:
            raise UserError(
                f"{where} has no header: row {self.rows[len(above) % len(self.rows)].line} looks "
                f"like data. Name its {self.width} columns with --column_names; or, if that row is "
                "the header, give --label_column; or delete the data above the header."
            )
        line, names = wide[0]
        names = names[1:] if names[0] == "#" and self.separator == " " else names  # numpy.savetxt
        firsts = [row.cells[0] for row in self.rows if row.line > line]
        if len(names) == self.filled - 1 and len(set(firsts)) == len(firsts):
            numbers = [float(cell) for cell in firsts if cell.isdecimal()]
            if self.text.startswith('"') or numbers == sorted(numbers):  # R's row names
                names = ["", *names]
        return _Row(line, names)

    def _with_given_names(
        self, names: list[str], header: _Row | None, above: list[_Row], where: str
    ) -> _Row:
        if not self.filled <= len(names) <= self.width:
            raise UserError(
                f"--column_names has {len(names)} names, but {where} has {self.width} columns."
            )
        if header and set(map(key, header.cells)) <= set(map(key, names)):
            return header
        if header and self._numeric and not any(map(is_missing, header.cells)):
            raise UserError(
                f"{where}, row {header.line} looks like a header, and --column_names is for a file "
                "with none. Leave the flag out, or mend or delete that row."
            )

        def is_title(row: _Row) -> bool:
            needs_a_result = self.reading.predicting and len(row.cells) >= self.width
            return not (needs_a_result or self._is_wide(row) or any(map(is_number, row.cells)))

        return _Row(max((r.line for r in itertools.takewhile(is_title, above)), default=0), names)

    def _is_data(self, row: _Row) -> bool:
        """Whether as many of a row's cells are like their columns as are like names."""
        if len(row.cells) < self.filled:
            return False
        end = row.filled  # a repeat of the whole row may be one of the header
        others = [other.cells for other in self.rows if other.cells[:end] != row.cells[:end]]

        def recurs(i: int) -> bool:
            return any(cells[i : i + 1] == [row.cells[i]] for cells in others)

        counting = [str(i) for i in range(len(row.cells) + 1)]  # as pandas names columns
        rest = [c for c in row.cells if c.isdecimal() or (c and key(c) not in self.wanted)]
        counts = rest in (counting[: len(rest)], counting[1 : len(rest) + 1])
        if counts and len(rest) > 2 and row is self.rows[0]:
            return all(map(recurs, range(len(row.cells))))
        numeric, alike, unlike = self._numeric, 0, 0
        for i, cell in enumerate(row.cells):
            may_be_a_value = cell in counting or (key(cell) == "y" and i not in numeric)
            if key(cell) in self.wanted and not (recurs(i) or may_be_a_value):
                return False  # a header, though its other names may be years or wavelengths
            if not is_missing(cell):
                fits = is_number(cell) if i in numeric else recurs(i)
                alike += fits
                unlike += not fits and (i in numeric or not numeric)
        return alike >= max(unlike, 1 if self._is_wide(row) else 2)

    @functools.cached_property
    def _numeric(self) -> set[int]:
        """The positions of the columns that mostly hold numbers."""
        columns = itertools.zip_longest(*(row.cells for row in self.later[-20:]), fillvalue="")
        present = ([cell for cell in column if not is_missing(cell)] for column in columns)
        return {i for i, cells in enumerate(present) if 2 * sum(map(is_number, cells)) > len(cells)}

    def _is_wide(self, row: _Row) -> bool:
        return row.filled >= max(self.filled - 1, 2)

    def _names_wanted(self, row: _Row) -> bool:
        return not self.wanted.isdisjoint(map(key, row.cells))

    def _is_one_input(self) -> bool:
        """Whether the first row names the only input of the model that predicts."""
        names = [key(cell) for row in self.rows[:1] for cell in row.cells]
        return self.reading.predicting and len(names) == 1 and set(names) == self.wanted


def _rows(text: str, separator: str, strict: bool = False) -> Iterator[_Row]:
    """Every row, blank ones too. Unless `strict`, a quote that is never closed ends them."""
    lines = (match.group() for match in _LINE.finditer(text))
    reader, last = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict), 0
    try:
        for cells in reader:
            last = reader.line_num
            yield _Row(last, list(map(written, cells)))
    except csv.Error as error:
        if strict:
            raise csv.Error(f"row {last + 1} has a quote that is not closed ({error})") from error


def _body(text: str, separator: str, header: _Row, width: int) -> tuple[pd.DataFrame, list[_Row]]:
    """The cells under the header by their lines, and the rows with too few or too many.

    pandas's own parsers would fill a row that was cut short with missing cells.
    """
    above = itertools.islice(_LINE.finditer(text), header.line)
    text = text[max((line.end() for line in above), default=0) :]
    if separator == " ":
        text = re.sub(r"(?<![^ \r\n]) +", "", text)
    elif ' "' in text:  # a space would hide the quote
        text = re.sub(rf'(?<![^{re.escape(separator)}\r\n]) *("[^"]*(?:""[^"]*)*")', r"\1", text)
    body, names, uneven = text.encode() or b"\n", list(map(str, range(width))), {}
    del text

    def set_aside(row: pyarrow.csv.InvalidRow) -> str:
        uneven[row.number - 1] = [
            cell for part in _rows(row.text, separator) for cell in part.cells
        ]
        return "skip"

    frame = pyarrow.csv.read_csv(
        pa.BufferReader(body),
        pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=_BLOCK_BYTES),
        pyarrow.csv.ParseOptions(
            delimiter=separator,
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=set_aside,
        ),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
    ).to_pandas(types_mapper=pd.ArrowDtype, use_threads=False)
    lines = header.line + 1 + np.arange(len(frame) + len(uneven))
    if b'"' in body and len(lines) != len(body.splitlines()):
        # A cell spans lines. pyarrow would let an unclosed quote swallow rows, and counts no lines.
        rows = _rows("\n" * header.line + body.decode(), separator, strict=True)
        lines = np.array([row.line for row in rows if row.line > header.line])
    frame.index = np.delete(lines, list(uneven))
    fitting, wrong = {}, []
    for row in (_Row(lines[position], cells) for position, cells in uneven.items()):
        if header.filled <= len(row.cells) and row.filled <= len(header.cells):
            fitting[row.line] = (row.cells + [""] * width)[:width]  # it differs only at its end
        elif row.filled and row.cells != header.cells[1:]:
            wrong.append(row)
    if fitting:
        more = pd.DataFrame(list(fitting.values()), list(fitting), names, TEXT)
        frame = pd.concat([frame, more]).sort_index()
    return frame, wrong


def _lines_like(frame: pd.DataFrame, pattern: Sequence[str]) -> pd.Index:
    """The lines whose cells are `pattern`, apart from the spaces in and around them."""
    lines = frame.index
    for (_, cells), text in zip(frame.items(), pattern, strict=True):
        spaced = r"[\s\pZ]*".join(["^", *map(re.escape, text.split()), "$"])
        lines = lines[matches(cells if len(lines) == len(frame) else cells.loc[lines], spaced)]
        if lines.empty:
            break
    return lines
