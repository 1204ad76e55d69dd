"""Takes the cells of a pandas DataFrame or of a Parquet file. What has a type keeps it."""

import base64
import decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet

from tasks.read import footers, images, numerals
from tasks.read.reading import Reading, require_few_cells, require_room
from tasks.read.table import TEXT, Table, written
from tasks.source import CLIENT_NAMES
from tasks.wording import key
from tff_wide.errors import UserError

# NumPy's integers have no missing value, and as floats long ids would merge.
_TYPES = {pa.int64(): pd.Int64Dtype(), pa.uint64(): pd.UInt64Dtype(), pa.string(): TEXT}
_TYPES[pa.time64("ns")] = pd.ArrowDtype(pa.time64("ns"))  # finer than Python's times


def read_parquet(path: Path, reading: Reading) -> Table:
    """The file's table, unless it is damaged or too large for this machine."""
    with path.open("rb") as file:
        try:
            parquet = pyarrow.parquet.ParquetFile(file, coerce_int96_timestamp_unit="us")
            groups = list(map(parquet.metadata.row_group, range(parquet.num_row_groups)))
            cells = sum(g.column(i).num_values for g in groups for i in range(g.num_columns))
            require_few_cells(path, cells)
            require_room(path, max(16 * cells, sum(g.total_byte_size for g in groups)), arrays=True)
            frame = parquet.read(use_threads=False).to_pandas(types_mapper=_TYPES.get)
            # pyarrow gives a dictionary of numbers back as plain ones, but keeps the schema.
            stored = (parquet.metadata.metadata or {}).get(b"ARROW:schema")
            for field in (
                pa.ipc.read_schema(pa.py_buffer(base64.b64decode(stored))) if stored else ()
            ):
                if _is_unordered(field.type) and list(frame).count(field.name) == 1:
                    frame[field.name] = frame[field.name].astype("category")
        except (pa.ArrowException, ValueError, OverflowError, OSError) as error:
            raise UserError(f"{path} is not a readable Parquet file: {error}") from error
    return read_frame(frame, reading, str(path))


def read_labelled(frame: pd.DataFrame, y: np.ndarray, reading: Reading) -> Table:
    """A DataFrame of inputs, whose labels come apart from it."""
    if len(y) != len(frame):
        raise UserError(f"The pair (x, y) has {len(frame):,} rows of x, but {len(y):,} of y.")
    name = "label"
    while name in (key(str(column)) for column in frame):
        name = f"given_{name}"
    table = read_frame(frame.assign(**{name: y}), reading)
    table.label = name
    return table


def read_frame(frame: pd.DataFrame, reading: Reading, where: str = "The DataFrame") -> Table:
    """A DataFrame's cells. Its index is left out, but for a level that has a role."""
    if frame.empty:
        raise UserError(f"{where} holds no data (its shape is {frame.shape}).")
    present = {key(str(name)) for name in frame}
    has_clients = reading.predicting or reading.settings.client_column or present & {*CLIENT_NAMES}
    wanted = *reading.wanted, *reading.client_columns, *(() if has_clients else CLIENT_NAMES)
    absent = set(map(key, wanted)) - present
    if levels := [name for name in frame.index.names if name and key(str(name)) in absent]:
        frame = frame.reset_index(levels)
    table, columns = Table(where, np.arange(len(frame)), keeps_all=reading.predicting), []
    for label, column in frame.items():
        table.given.setdefault(name := written(str(label)), column)
        if _is_nested(column):
            table.nested.append(name)
            table.flaws[name] = (
                f"column {name!r} holds several values in a cell. Make them equally long lists of "
                "numbers, or leave it out with --ignore_columns"
            )
            column = pd.Series("", column.index)
        elif _holds_codes(column):
            table.declared.append(name)
        columns.append((name, _cells(column)))
    table.fill(columns)
    joined = frame.index.nlevels > 1 and not frame.index.get_level_values(0).is_unique  # by concat
    if joined and not (has_clients or table.find(*CLIENT_NAMES)):
        level = frame.index.names[0]
        remedy = f"give --client_column={level}" if level else "name it client"
        table.notes.append(
            f"The index is left out. If its first level holds the clients, {remedy}."
        )
    footers.drop_totals(table, reading)
    return table


def _is_nested(column: pd.Series) -> bool:
    return column.dtype.kind == "O" and any(
        images.is_image(cell) if isinstance(cell, bytes) else pd.api.types.is_list_like(cell)
        for cell in column.iloc[:1000].dropna().head()
    )


def _is_unordered(kind: pa.DataType) -> bool:
    return pa.types.is_dictionary(kind) and not kind.ordered


def _holds_codes(column: pd.Series) -> bool:
    """Whether a column's type says that its numbers are categories."""
    kind = column.dtype
    in_arrow = isinstance(kind, pd.ArrowDtype) and _is_unordered(kind.pyarrow_dtype)
    in_pandas = isinstance(kind, pd.CategoricalDtype) and not kind.ordered
    levels = column.astype(object).dropna().unique() if in_arrow or in_pandas else ()
    return any(numerals.is_number(str(level)) for level in levels)


def _cells(column: pd.Series) -> pd.Series:
    """A column of any type as one of the three that a `Table` holds."""
    if column.dtype == TEXT:
        return column.fillna("")
    if column.dtype.kind == "m":  # a duration, in hours as in a workbook
        return (column / pd.Timedelta(hours=1)).astype(np.float64)
    if column.dtype.kind in "iuf" and not isinstance(column.dtype, pd.SparseDtype):
        return column.astype(np.float64, copy=False) if column.dtype.kind == "f" else column
    if column.dtype.kind == "O" and pd.api.types.infer_dtype(column) not in (
        "string",
        "categorical",
    ):
        codes, values = np.where(column.isna(), -1, np.arange(len(column))), column  # True is no 1
    else:
        codes, values = pd.factorize(column)
    cells = [*map(_cell, values.astype(object)), ""]
    return pd.Series(cells, dtype=TEXT if set(map(type, cells)) == {str} else object).take(codes)


def _cell(value: object) -> object:
    if isinstance(value, float | np.floating | decimal.Decimal):
        return value
    raw = value if isinstance(value, bytes) else str(value).encode("utf-8", "backslashreplace")
    return raw.decode("utf-8", "backslashreplace")
