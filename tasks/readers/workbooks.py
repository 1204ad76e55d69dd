"""Reads the first sheet of an Excel workbook, with openpyxl."""

import csv
import datetime
import io
import logging
import warnings
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import openpyxl
from openpyxl.worksheet._reader import WorkSheetParser

from tasks.columns.cells import Table, tidy
from tasks.readers import text_files
from tasks.reading import Reading
from tff_wide import machine
from tff_wide.errors import UserError

_LOG = logging.getLogger(__name__)
_MEMORY_PER_BYTE = 8  # of the unpacked XML
_MEMORY_PER_CELL = 16


def read(name: str, reading: Reading) -> Table:
    """The sheet's cells. Its header is found as a text file's is, and its numbers stay exact."""
    path = Path(name).expanduser()
    where, values = _first_sheet(path)
    height, width = (max((place[i] for place in values), default=0) for i in (0, 1))
    remedy = "Delete what stands far from the table."
    machine.require_memory(_MEMORY_PER_CELL * height * width, f"Reading {path}", remedy)
    cells, typed = np.full((height, width), "", object), np.zeros((height, width), bool)
    for (row, column), value in values.items():
        cells[row - 1, column - 1] = _text(value)
        typed[row - 1, column - 1] = isinstance(value, int | float)
    used = (cells != "").any(axis=0)
    text = io.StringIO()
    csv.writer(text, delimiter="\t", lineterminator="\n").writerows(cells[:, used])
    return text_files.parse(text.getvalue(), where, reading, typed[:, used])


def _first_sheet(path: Path) -> tuple[str, dict[tuple[int, int], object]]:
    """Its name in messages, and its values by row and column from 1. A formula gives its result."""
    with path.open("rb") as file, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of styles and extensions that openpyxl leaves out
        try:
            unpacked = sum(member.file_size for member in zipfile.ZipFile(file).infolist())
            remedy = "Save the sheet as a .csv."
            machine.require_memory(_MEMORY_PER_BYTE * unpacked, f"Reading {path}", remedy)
            book = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)
            sheet, *others = (sheet for sheet in book.worksheets if sheet.sheet_state == "visible")
            values = _values(sheet)
        except UserError:
            raise
        except Exception as error:  # of zipfile, of the XML parser, or of openpyxl's own checks
            raise UserError(
                f"{path} is not a readable .xlsx workbook ({error}). Save it again as one, with no "
                "password."
            ) from error
    if others:
        _LOG.info("%s: only the first of its sheets, %r, is read.", path, sheet.title)
    return f"{path} (its first sheet, {sheet.title!r})" if others else str(path), values


def _values(sheet: Any) -> dict[tuple[int, int], object]:
    # A read-only sheet hides which cells are merged, and a whole one fails on what R writes.
    book = sheet.parent
    parser = WorkSheetParser(
        sheet._get_source(), sheet._shared_strings, True, book.epoch, book._date_formats
    )
    cells = (cell for _, row in parser.parse() for cell in row if cell["value"] is not None)
    values = {(cell["row"], cell["column"]): cell["value"] for cell in cells}
    last = max((row for row, _ in values), default=0)
    for merged in parser.merged_cells.mergeCell if parser.merged_cells else ():
        top, column = merged.min_row, merged.min_col
        if column == merged.max_col and (top, column) in values:  # it holds for each of its rows
            rows = range(top, min(merged.max_row, last) + 1)
            values |= {(row, column): values[top, column] for row in rows}
    return values


def _text(value: object) -> str:
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        value = value.date()
    return tidy(str(value))
