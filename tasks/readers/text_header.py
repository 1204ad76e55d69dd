"""Finds the separator, the header and the first row of data in a text file's first rows."""

import collections
import csv
import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tasks.columns import numerals
from tasks.columns.cells import key, tidy
from tasks.reading import Reading
from tff_wide.errors import UserError

SEPARATORS = ("\t", ";", "|", ",", " ")  # the earlier ones are less likely to be inside a value
_SAMPLE_ROWS = 200
LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")


class Row(NamedTuple):
    line: int  # where it ends, counted from 1
    cells: list[str]


class Header(NamedTuple):
    """Where a table stands in a text, and what its columns are called."""

    separator: str
    names: list[str]
    skipped: int  # the lines above the data
    width: int  # the usual number of cells in a row, with empty ones at its end
    origin: str  # of the names, for messages


def find_header(text: str, where: str, reading: Reading, separators: Sequence[str]) -> Header:
    """Only rows above all that looks like data can be a title or the header.

    Args:
        text: The whole file.
        where: Its name, for messages.
        reading: For `--column_names`, and the names that the header is likely to hold.
        separators: Those that the text may have.
    """
    keys, given = set(map(key, reading.wanted)), reading.settings.column_names
    first = next((row for row in read_rows(text, "\t") if any(row.cells)), None)
    if reading.predicting and first and [key(cell) for cell in first.cells] == list(keys):
        return Header("\t", first.cells, first.line, 1, "the header")  # a model's one input
    present = [separator for separator in separators if separator in text] or separators
    sample = max((_Sample(text, separator, keys) for separator in present), key=_Sample.merit)
    if sample.filled < 2:
        raise UserError(f"{where} holds no table with a header and at least two columns.")
    above = list(itertools.takewhile(lambda row: not sample.is_data(row), sample.rows))
    header = sample.choose_header(above)
    if given:
        if reading.predicting:  # a row that lacks most of its cells is no title
            above = list(itertools.takewhile(lambda row: len(row.cells) < sample.width, above))
        return _with_given_names(sample, above, header, where, list(given))
    if header is None:
        raise UserError(
            sample.why_no_header(where, sample.rows[min(len(above), len(sample.rows) - 1)])
        )
    names = header.cells[1:] if header.cells[0] == "#" and sample.separator == " " else header.cells
    if len(names) == sample.filled - 1 and sample.begins_with_row_names(header):  # as R writes
        names = ["", *names]
    origin = f"the header in row {header.line}"
    return Header(sample.separator, names, header.line, sample.width, origin)


def _with_given_names(
    sample: "_Sample", above: list[Row], header: Row | None, where: str, names: list[str]
) -> Header:
    if header and set(map(key, header.cells)) <= set(map(key, names)):
        names, skipped = header.cells, header.line
    elif header and sample.numeric and not any(map(numerals.is_missing, header.cells)):
        raise UserError(
            f"{where}, row {header.line} looks like a header, and --column_names is for a file "
            "with none. Leave the flag out, or mend or delete that row."
        )
    else:
        titles = itertools.takewhile(
            lambda row: sample.is_title(row) and not any(map(numerals.is_number, row.cells)), above
        )
        skipped = max((row.line for row in titles), default=0)
    if not sample.filled <= len(names) <= sample.width:
        raise UserError(
            f"--column_names has {len(names)} names, but {where} has {sample.width} columns."
        )
    return Header(sample.separator, names, skipped, sample.width, "--column_names")


def read_rows(text: str, separator: str, strict: bool = False) -> Iterator[Row]:
    """Every row, blank ones too. Unless `strict`, a quote that is never closed ends them."""
    lines = (match.group() for match in LINE.finditer(text))
    reader, last = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict), 0
    try:
        for cells in reader:
            last = reader.line_num
            yield Row(last, cells)
    except csv.Error as error:
        if strict:
            raise csv.Error(f"row {last + 1} has a quote that is not closed ({error})") from error


def filled(cells: Sequence[str]) -> int:
    """The length of a row without the empty cells at its end."""
    return next((len(cells) - i for i, cell in enumerate(reversed(cells)) if cell), 0)


class _Sample:
    """The first rows under one separator. Their later half shows what data looks like."""

    def __init__(self, text: str, separator: str, wanted: set[str]) -> None:
        tidied = (Row(line, list(map(tidy, cells))) for line, cells in read_rows(text, separator))
        self.rows = list(itertools.islice((row for row in tidied if any(row.cells)), _SAMPLE_ROWS))
        self.text, self.separator, self.wanted = text, separator, wanted
        self.later = [row.cells for row in self.rows[len(self.rows) // 2 :]]
        self.filled, alike = _most_common(list(map(filled, self.later)))
        self.width, equally_long = _most_common(list(map(len, self.later)))
        self.agreeing = max(alike, equally_long) if self.filled > 1 else 0

    def merit(self) -> tuple[bool, int]:
        wide = (row for row in self.rows if filled(row.cells) >= max(self.filled - 1, 2))
        return self.filled > 1 and any(map(self._names_wanted, wide)), self.agreeing

    @functools.cached_property
    def numeric(self) -> set[int]:
        """The positions of the columns that mostly hold numbers."""
        positions = set()
        for position, column in enumerate(itertools.zip_longest(*self.later, fillvalue="")):
            present = [cell for cell in column if not numerals.is_missing(cell)]
            if 2 * sum(map(numerals.is_number, present)) > len(present):
                positions.add(position)
        return positions

    def is_title(self, row: Row) -> bool:
        return filled(row.cells) < self.filled - 1 or filled(row.cells) < 2

    def is_data(self, row: Row) -> bool:
        """Whether as many of a row's cells are like their columns as are like names."""
        if len(row.cells) < self.filled or self._is_header_of_numbers(row):
            return False
        like_data = like_names = 0
        for position, cell in enumerate(row.cells):
            if numerals.is_missing(cell):
                continue
            if (
                numerals.is_number(cell)
                if position in self.numeric
                else self._recurs(row, position)
            ):
                like_data += 1
            elif position in self.numeric or position >= self.width or not self.numeric:
                like_names += 1
        return like_data >= max(like_names, 2 if self.is_title(row) else 1)

    def choose_header(self, above: list[Row]) -> Row | None:
        """The first full row with a wanted name; or else the last full row, or one cell short."""
        full = [row for row in above if filled(row.cells) >= self.filled]
        nearly = [row for row in above if not self.is_title(row)]
        for candidates in (full, nearly):
            if named := list(filter(self._names_wanted, candidates)):
                return named[0]
        if len(above) == len(self.rows):  # no row stands out as data, as in a table of names
            return next(iter(full), None)
        return next(reversed(full or nearly), None)

    def begins_with_row_names(self, header: Row) -> bool:
        """Whether the rows begin with names: in quotes, or rising numbers, or different texts."""
        below = [row for row in self.rows if row.line > header.line]
        firsts = [row.cells[0] for row in below]
        if not all(map(str.isdecimal, firsts)):
            return len(set(firsts)) == len(firsts)
        last_line = next(itertools.islice(LINE.finditer(self.text), self.rows[-1].line - 1, None))
        rising = all(int(a) < int(b) for a, b in itertools.pairwise(firsts))
        return rising or last_line.group().startswith('"')

    def why_no_header(self, where: str, first: Row) -> str:
        named = (row for row in self.rows if row.line > first.line and self._names_wanted(row))
        if header := next((row for row in named if not self.is_data(row)), None):
            return (
                f"{where}, row {first.line} looks like data, but stands above the header in row "
                f"{header.line}. Move or delete it."
            )
        return (
            f"{where} has no header: row {first.line} looks like data. Name its {self.width} "
            "columns with --column_names; or, if that row is the header, give --label_column."
        )

    def _names_wanted(self, row: Row) -> bool:
        return not self.wanted.isdisjoint(map(key, row.cells))

    def _recurs(self, row: Row, position: int) -> bool:
        cell = row.cells[position : position + 1]
        end = filled(row.cells)  # a repeat of the whole row may be one of the header
        others = (other.cells for other in self.rows if other.cells[:end] != row.cells[:end])
        return any(cells[position : position + 1] == cell for cells in others)

    def _is_header_of_numbers(self, row: Row) -> bool:
        """Such as 0,1,2,3 from pandas, or wavelengths or years beside the label's name."""
        cells = [cell for cell in row.cells if cell]
        if len(set(cells)) < len(cells):
            return False
        others = [cell for cell in cells if cell.isdecimal() or key(cell) not in self.wanted]
        counts = others in ([str(i + start) for i in range(len(others))] for start in (0, 1))
        if counts and len(others) > 2 and row is self.rows[0]:
            return not all(self._recurs(row, i) for i in range(len(row.cells)))
        for position, cell in enumerate(row.cells):
            if key(cell) in self.wanted and not self._recurs(row, position):
                may_be_a_position = cell.isdecimal() and int(cell) <= self.width
                may_be_yes = key(cell) == "y" and position not in self.numeric
                if not (may_be_a_position or may_be_yes):
                    return True
        return False


def _most_common(lengths: list[int]) -> tuple[int, int]:
    """The most common length, the longer on a tie, and how often it occurs."""
    counts = collections.Counter(lengths)
    length = max(sorted(counts, reverse=True), key=counts.__getitem__, default=0)
    return length, counts[length]
