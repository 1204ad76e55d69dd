"""The CSV files of a run folder. Rows are written and read by column name."""

import contextlib
import csv
import io
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from tff_wide.storage import files

Row = Mapping[str, float | None]
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def as_text(value: object) -> object:
    """Marks text that a spreadsheet would run as a formula."""
    return f"'{value}" if isinstance(value, str) and value.startswith(_FORMULA_STARTS) else value


def read_rows(path: Path) -> list[Row]:
    """The whole rows of a file of numbers. A line that was cut short ends them."""
    text = path.read_text("utf-8", "replace") if path.exists() else ""
    rows: list[Row] = []
    with contextlib.suppress(TypeError, ValueError, csv.Error):
        for row in csv.DictReader(io.StringIO(text[: text.rfind("\n") + 1])):
            rows.append({key: None if cell == "" else float(cell) for key, cell in row.items()})
    return rows


def count_rows(path: Path) -> int:
    """The whole rows under the header."""
    text = path.read_text("utf-8", "replace") if path.exists() else ""
    return len(list(csv.DictReader(io.StringIO(text[: text.rfind("\n") + 1]))))


def write_rows(path: Path, rows: Sequence[Mapping[str, object]]) -> None:
    safe = [{column: as_text(value) for column, value in row.items()} for row in rows]
    files.write_bytes(path, _format(list(rows[0]), safe, header=True))


def append_rows(path: Path, rows: Sequence[Row]) -> None:
    """Adds rows at full precision. A column that is new to the file is empty in its old rows."""
    path.touch()
    with path.open(encoding="utf-8", newline="") as file:
        reader = csv.DictReader(file)
        header = list(reader.fieldnames or ())
        columns = list({column: None for row in (*rows, header) for column in row})
        earlier = list(reader) if len(columns) > len(header) else None
    if earlier is None:
        with path.open("ab") as file:
            file.write(_format(header, rows, header=False))
    else:
        files.write_bytes(path, _format(columns, [*earlier, *rows], header=True))


def _format(columns: list[str], rows: Iterable[Mapping[str, object]], *, header: bool) -> bytes:
    text = io.StringIO()
    writer = csv.DictWriter(text, columns, lineterminator="\n")
    if header:
        writer.writeheader()
    writer.writerows(rows)
    return text.getvalue().encode()
