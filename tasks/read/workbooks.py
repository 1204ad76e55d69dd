"""Reads the tables on the sheets of an Excel workbook."""

import csv
import datetime
import io
import re
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from tasks.read import sites, text_files
from tasks.read.reading import Pair, Reading, require_room
from tasks.read.table import Table, as_text, written
from tasks.wording import key, listed
from tff_wide.errors import UserError

_HEADER_ROWS = 200
_MOST_EMPTY = 10**7  # cells in the span of a sheet, beyond ten for each that is filled
_NO_VALUE = "=?"  # in place of a formula's result
_Cells = dict[tuple[int, int], Any]


def read(path: Path, reading: Reading) -> Table | Pair:
    """The sheet of `--sheet`, or else those whose header names the label, as a client each.

    A header is found as a text file's is, and numbers stay exact.
    """
    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):  # of unread styles
        try:
            sheets = list(_sheets(path, file, reading))
        except UserError:
            raise
        except Exception as error:  # of zipfile, of the XML parser, or of the libraries' checks
            raise UserError(
                f"{path} is not a readable .xlsx workbook ({error}). Save it again as one, with no "
                "password."
            ) from error
    tables = {title: _table(where, values, reading) for title, where, values in sheets}
    if len(tables) == 1:
        return next(iter(tables.values()))
    parts = {key(title): table for title, table in tables.items()}
    if "test" in parts and not (reading.predicting or reading.in_folder):
        others = [(title, table) for title, table in tables.items() if key(title) != "test"]
        return Pair(_joined(path, dict(others), reading), parts["test"])
    return _joined(path, tables, reading)


def _joined(path: Path, tables: dict[str, Table], reading: Reading) -> Table:
    clients = None if reading.in_folder or len(tables) == 1 else list(tables)
    try:
        table = sites.join(str(path), list(tables.values()), clients, reading)
    except UserError as error:
        raise UserError(
            f"{error} To read one sheet, give --sheet: {listed(list(tables))}."
        ) from error
    table.notes.append(f"Read the sheets {listed(list(tables))}; --sheet chooses one.")
    return table


def _table(where: str, values: np.ndarray, reading: Reading) -> Table:
    values, text = values[:, (values != "").any(axis=0)], io.StringIO()
    csv.writer(text, delimiter="\t", lineterminator="\n").writerows(values)
    table = text_files.parse(text.getvalue(), where, reading, sheet=values)
    for name in table.frame if _NO_VALUE in text.getvalue() else ():
        if (lacks := as_text(table.frame[name]) == _NO_VALUE).any():
            table.frame[name] = table.frame[name].mask(lacks, "")
            table.flaws[name] = (
                f"column {name!r} holds formulas with no stored value. Open the workbook in a "
                "spreadsheet program and save it, or leave the column out with --ignore_columns"
            )
    return table


def _sheets(path: Path, file: BinaryIO, reading: Reading) -> Iterator[tuple[str, str, np.ndarray]]:
    """Each sheet to read: its title, its name in messages, and its cells as text or floats.

    It takes two libraries: calamine reads an error such as #DIV/0! as an empty cell, and openpyxl
    tells of merged cells only if it loads the whole workbook, which fails on what R writes.
    """
    import openpyxl  # only now, as it is slow to load
    from python_calamine import CalamineWorkbook

    archive = zipfile.ZipFile(file)
    unpacked = sum(member.file_size for member in archive.infolist())
    require_room(path, unpacked, remedy="Save the sheet as a .csv.")
    parts = (name for name in archive.namelist() if "worksheets/" in name)
    has_formulas = any(re.search(rb"<(\w+:)?f[ >]", archive.read(name)) for name in parts)
    book = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)
    for sheet in _chosen(path, book.worksheets, reading):
        where = f"{path} (sheet {sheet.title!r})" if len(book.worksheets) > 1 else str(path)
        cells = {place: _value(cell) for place, cell in _cells(sheet) if cell.value is not None}
        if has_formulas:
            typed = openpyxl.load_workbook(file, read_only=True, keep_links=False)[sheet.title]
            cells |= _without_values(typed, sheet, cells)
        values = _spread(where, cells)
        merged = CalamineWorkbook.from_path(path).get_sheet_by_name(sheet.title).merged_cell_ranges
        _unmerge(values, merged or [], {key(name) for name in reading.wanted})
        yield sheet.title, where, values


def _chosen(path: Path, sheets: list[Any], reading: Reading) -> list[Any]:
    if name := reading.settings.sheet:
        if named := [sheet for sheet in sheets if key(sheet.title) == key(name)]:
            return named[:1]
        titles = listed([sheet.title for sheet in sheets])
        raise UserError(f"--sheet={name}: {path} has no such sheet. It has: {titles}.")
    visible = [sheet for sheet in sheets if sheet.sheet_state == "visible"]
    wanted = set(map(key, reading.inputs if reading.predicting else reading.labels))

    def has_table(sheet: Any) -> bool:
        """A header names the label above cells of one kind; a list of fields has prose there."""
        sheet.reset_dimensions()
        rows = list(sheet.iter_rows(max_row=_HEADER_ROWS, values_only=True))
        for number, row in enumerate(rows):
            if wanted & {key(cell) for cell in row if isinstance(cell, str)}:
                below = [c for row in rows[number + 1 :] for c in row if c is not None]
                return len(set(below)) < len(below) / 2 or not all(
                    isinstance(c, str) for c in below
                )
        return False

    return (list(filter(has_table, visible)) if visible[1:] else []) or visible[:1]


def _cells(sheet: Any) -> Iterator[tuple[tuple[int, int], Any]]:
    sheet.reset_dimensions()  # which some programs state wrongly
    return (((i, j), cell) for i, row in enumerate(sheet.rows) for j, cell in enumerate(row))


def _value(cell: Any) -> float | str:
    """A float or text. A duration is its hours."""
    from openpyxl.styles.numbers import is_timedelta_format
    from openpyxl.utils.datetime import to_excel

    value = cell.value
    if cell.data_type == "d" and is_timedelta_format(cell.number_format):
        return round(24.0 * to_excel(value), 9)
    is_day = isinstance(value, datetime.datetime) and value.time() == datetime.time()
    return value if isinstance(value, float) else written(value.date() if is_day else value)


def _without_values(typed: Any, stored: Any, cells: _Cells) -> _Cells:
    """The formulas that no spreadsheet has worked out. Libraries store nothing, or 0 for all."""
    places = {place for place, cell in _cells(typed) if cell.data_type == "f"}
    if len(places) < 3 or any(cells.get(place) != "0" for place in places):
        empty = ((place, cell) for place, cell in _cells(stored) if place not in cells)
        places &= {place for place, cell in empty if cell.data_type != "str"}  # as ="" gives
    return dict.fromkeys(places, _NO_VALUE)


def _spread(where: str, cells: _Cells) -> np.ndarray:
    from openpyxl.utils import get_column_letter

    height, width = (max((place[axis] + 1 for place in cells), default=0) for axis in (0, 1))
    if height * width > _MOST_EMPTY + 10 * len(cells):
        raise UserError(
            f"{where} reaches to {get_column_letter(width)}{height} with only {len(cells):,} cells "
            f"filled, and the limit is {_MOST_EMPTY:,} empty ones. Delete what stands far from "
            "the table.",
            "limit",
        )
    values = np.full((height, width), "", object)
    for place, value in cells.items():
        values[place] = value
    return values


def _unmerge(values: np.ndarray, merged: list[Any], wanted: set[str]) -> None:
    """Gives each row of a merged cell its value, and makes one row of a header that has two."""
    merged = [(a, b) for a, b in merged if a[0] < len(values) and a[1] < values.shape[1]]
    tall = [(top, bottom, left) for (top, left), (bottom, right) in merged if left == right]
    for top, bottom, left in tall:
        values[top : bottom + 1, left] = values[top, left]
    headers = ((t, b) for t, b, left in tall if key(str(values[t, left])) in wanted)
    if header := next((rows for rows in headers if rows[1] < len(values)), None):
        above, names = values[header[0]].copy(), list(values[header[1]])
        for (top, left), (_, right) in merged:
            if top == header[0]:
                above[left : right + 1] = above[left]
        for i, name in enumerate(names):
            if name == "" or (names.count(name) > 1 and above[i] != name):
                values[header[1], i] = f"{above[i]} {name}".strip()
        values[header[0] : header[1]] = ""
