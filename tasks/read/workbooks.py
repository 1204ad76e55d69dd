"""Reads the table on the first sheet of an Excel workbook."""

import csv
import datetime
import io
import logging
import warnings
import zipfile
from pathlib import Path
from typing import BinaryIO

import numpy as np

from tasks.read import text_files
from tasks.read.reading import Reading, require_room
from tasks.read.table import Table, written
from tff_wide.errors import UserError

_LOG = logging.getLogger(__name__)


def read(path: Path, reading: Reading) -> Table:
    """The sheet's table. Its header is found as a text file's is, and its numbers stay exact."""
    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):  # of unread styles
        try:
            where, values = _first_sheet(path, file)
        except UserError:
            raise
        except Exception as error:  # of zipfile, of the XML parser, or of the libraries' checks
            raise UserError(
                f"{path} is not a readable .xlsx workbook ({error}). Save it again as one, with no "
                "password."
            ) from error
    values, text = values[:, (values != "").any(axis=0)], io.StringIO()
    csv.writer(text, delimiter="\t", lineterminator="\n").writerows(values)
    return text_files.parse(text.getvalue(), where, reading, sheet=values)


def _first_sheet(path: Path, file: BinaryIO) -> tuple[str, np.ndarray]:
    """Its name in messages, and its cells as text or floats. A formula gives its stored result.

    It takes two libraries: calamine reads an error such as #DIV/0! as an empty cell, and openpyxl
    tells of merged cells only if it loads the whole workbook, which fails on what R writes.
    """
    import openpyxl  # only now, as it is slow to load
    from python_calamine import CalamineWorkbook

    unpacked = sum(member.file_size for member in zipfile.ZipFile(file).infolist())
    require_room(path, unpacked, remedy="Save the sheet as a .csv.")
    book = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)
    sheet, *others = (sheet for sheet in book.worksheets if sheet.sheet_state == "visible")
    sheet.reset_dimensions()  # which some programs state wrongly
    rows = enumerate(sheet.values)
    cells = {(i, j): v for i, row in rows for j, v in enumerate(row) if v is not None}
    height, width = (max((place[axis] + 1 for place in cells), default=0) for axis in (0, 1))
    require_room(path, 5 * height * width, remedy="Delete what stands far from the table.")
    values = np.full((height, width), "", object)
    for place, value in cells.items():
        is_day = isinstance(value, datetime.datetime) and value.time() == datetime.time()
        values[place] = (
            value if isinstance(value, float) else written(value.date() if is_day else value)
        )
    merged = CalamineWorkbook.from_path(path).get_sheet_by_name(sheet.title).merged_cell_ranges
    for (top, left), (bottom, right) in merged or ():
        if left == right and (top, left) in cells:  # it holds for each of its rows
            values[top : bottom + 1, left] = values[top, left]
    if others:
        _LOG.info("%s: only the first of its sheets, %r, is read.", path, sheet.title)
    return f"{path} (its first sheet, {sheet.title!r})" if others else str(path), values
