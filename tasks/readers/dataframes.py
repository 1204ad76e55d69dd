"""Takes the cells of a pandas DataFrame or of a Parquet file. What has a type keeps it."""

import base64
import decimal
import numbers
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet

from tasks import images
from tasks.columns import numerals
from tasks.columns.cells import Cells, Table, key, tidy
from tasks.reading import Reading
from tasks.source import CLIENT_NAMES
from tff_wide import machine
from tff_wide.errors import UserError
from tff_wide.notices import Notice

_BYTES_PER_CELL = 32  # in Arrow, in pandas and as inputs
# NumPy's integers have no missing value, and as floats long ids would merge.
_NULLABLE = {pa.int64(): pd.Int64Dtype(), pa.uint64(): pd.UInt64Dtype()}


def read_parquet(name: str, reading: Reading) -> Table:
    """The file's table, unless it is damaged or too large for this machine."""
    path = Path(name).expanduser()
    with path.open("rb") as file:
        try:
            parquet = pyarrow.parquet.ParquetFile(file)
            groups = list(map(parquet.metadata.row_group, range(parquet.num_row_groups)))
            cells = sum(g.column(i).num_values for g in groups for i in range(g.num_columns))
            size = max(_BYTES_PER_CELL * cells, 3 * sum(g.total_byte_size for g in groups))
            machine.require_memory(size, f"Reading {path}", "Keep fewer rows.")
            frame = _frame(parquet.read(use_threads=False), parquet.metadata.metadata or {})
        except (pa.ArrowException, ValueError, OverflowError, OSError) as error:
            raise UserError(f"{path} is not a readable Parquet file: {error}") from error
    return read_frame(frame, reading, str(path))


def _frame(table: pa.Table, metadata: dict[bytes, bytes]) -> pd.DataFrame:
    for position, field in enumerate(table.schema):
        if field.type == pa.time64("ns"):  # finer than Python's times
            coarser = table.column(position).cast(pa.time64("us"), safe=False)
            table = table.set_column(position, field.name, coarser)
    frame = table.to_pandas(types_mapper=_NULLABLE.get)
    # pyarrow gives back a dictionary of numbers as plain ones, but keeps the schema as written.
    if written := metadata.get(b"ARROW:schema"):
        for field in pa.ipc.read_schema(pa.py_buffer(base64.b64decode(written))):
            if _is_unordered(field.type) and list(frame.columns).count(field.name) == 1:
                frame[field.name] = frame[field.name].astype("category")
    return frame


def read_frame(frame: pd.DataFrame, reading: Reading, where: str = "The DataFrame") -> Table:
    """A DataFrame's cells. Its index is left out, but for a level that a flag names."""
    if frame.empty:
        raise UserError(f"{where} holds no data (its shape is {frame.shape}).")
    absent = set(map(key, reading.wanted)) - {key(str(name)) for name in frame.columns}
    if levels := [name for name in frame.index.names if name and key(str(name)) in absent]:
        frame = frame.reset_index(levels)
    frame = frame.set_axis([tidy(str(name)) for name in frame.columns], axis=1)
    table = Table(where, np.arange(len(frame)), frame=frame)
    columns = []
    for name, column in frame.items():
        if _is_nested(column):
            table.nested[name] = column.to_numpy(object)
            table.flaws[name] = (
                f"column {name!r} holds several values in a cell. Give each a column, or leave it "
                "out with --ignore_columns"
            )
            column = pd.Series("", column.index)
        if _holds_codes(column):
            table.declared.append(name)
        cells, typed = _cells(column)
        columns.append(cells)
        if typed.any():
            table.pointed[name] = typed
    table.add_columns(list(frame.columns), columns)
    if not (reading.settings.client_column or table.find(*CLIENT_NAMES)):
        table.warnings += _of_index(frame.index, where)
    return table


def _of_index(index: pd.Index, where: str) -> list[str]:
    """A level that looks like the clients, as `pd.concat` makes of a dict."""
    named = [name for name in index.names if key(str(name)) in CLIENT_NAMES]
    if not named and (index.nlevels < 2 or index.get_level_values(0).is_unique):
        return []
    name = named[0] if named else index.names[0]
    remedy = f"give --client_column={name}" if name else "name it, and give it as --client_column"
    level = repr(name) if name else "0"
    text = f"{where}: its index level {level} is left out. If that holds the clients, {remedy}."
    return [Notice("clients_in_index", text)]


def _is_nested(column: pd.Series) -> bool:
    if column.dtype.kind != "O" or isinstance(column.dtype, pd.CategoricalDtype):
        return False
    return any(
        images.is_image(cell) if isinstance(cell, bytes) else pd.api.types.is_list_like(cell)
        for cell in column[:1000].dropna().head()
    )


def _is_unordered(kind: pa.DataType) -> bool:
    return pa.types.is_dictionary(kind) and not kind.ordered


def _holds_codes(column: pd.Series) -> bool:
    """Whether a column's type says that its numbers are categories."""
    if isinstance(column.dtype, pd.ArrowDtype) and _is_unordered(column.dtype.pyarrow_dtype):
        levels = column.astype(object).dropna().unique()
    elif isinstance(column.dtype, pd.CategoricalDtype) and not column.dtype.ordered:
        levels = column.dtype.categories
    else:
        return False
    return any(numerals.is_number(str(level)) for level in levels)


def _cells(column: pd.Series) -> tuple[Cells, np.ndarray]:
    """Real numbers as they are and all else as text, with a mask of the text that was a number."""
    typed = np.zeros(len(column), bool)
    if isinstance(column.dtype, pd.SparseDtype):
        column = column.astype(object)
    if column.dtype.kind in "iuf":
        values = column.astype(np.float64) if column.dtype.kind == "f" else column
        cells = pa.array(values, from_pandas=True)
    else:
        alike = column.dtype.kind in "bmM" or isinstance(column.dtype, pd.CategoricalDtype)
        if alike or pd.api.types.infer_dtype(column) == "string":
            codes, values = pd.factorize(column)
        else:  # 1, 1.0 and True would be taken for one value
            codes, values = np.where(column.isna(), -1, np.arange(len(column))), column
        values = list(values.astype(object))
        typed = np.array([*(isinstance(v, numbers.Real | decimal.Decimal) for v in values), False])
        cells, typed = pa.array([*map(_text, values), ""]).take(codes % len(typed)), typed[codes]
    return cells if isinstance(cells, pa.ChunkedArray) else pa.chunked_array([cells]), typed


def _text(value: object) -> str:
    raw = value if isinstance(value, bytes) else str(value).encode("utf-8", "backslashreplace")
    return raw.decode("utf-8", "backslashreplace")
