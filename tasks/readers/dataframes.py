"""Takes the cells of a pandas DataFrame or of a Parquet file."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet

from tasks.readers.cells import Cells, Table, key, tidy
from tff_wide import machine
from tff_wide.errors import UserError

_BYTES_PER_CELL = 32  # in Arrow, in pandas and as inputs


def read_parquet(path: Path) -> pd.DataFrame:
    """The file's table, unless it is damaged or too large for this machine."""
    try:
        with path.open("rb") as file:
            parquet = pyarrow.parquet.ParquetFile(file)
            cells = parquet.metadata.num_rows * parquet.metadata.num_columns
            machine.require_memory(_BYTES_PER_CELL * cells, f"Reading {path}", "Keep fewer rows.")
            return parquet.read(use_threads=False).to_pandas()
    except (pa.ArrowException, ValueError) as error:
        raise UserError(f"{path} is not a readable Parquet file: {error}") from error


def from_frame(frame: pd.DataFrame, where: str, wanted: Sequence[str]) -> Table:
    """A DataFrame's cells. Its index is left out, but for a level with a `wanted` name."""
    if frame.empty:
        raise UserError(f"{where} holds no data (its shape is {frame.shape}).")
    absent = set(map(key, wanted)) - {key(str(name)) for name in frame.columns}
    if levels := [name for name in frame.index.names if name and key(str(name)) in absent]:
        frame = frame.reset_index(levels)
    frame = frame.set_axis([tidy(str(name)) for name in frame.columns], axis=1)
    table = Table(where, np.arange(len(frame)), frame=frame)
    table.add_columns(list(frame.columns), [_cells(column) for _, column in frame.items()])
    for name, column in frame.select_dtypes("category").items():
        if column.cat.categories.dtype.kind in "iuf" and not column.cat.ordered:
            table.declared.append(name)
    for name, column in frame.select_dtypes(object).items():
        if column.dropna().head().map(pd.api.types.is_list_like).any():
            table.flaws[name] = (
                f"column {name!r} holds several values in a cell. Give each a column, or leave it "
                "out with --ignore_columns"
            )
    return table


def _cells(column: pd.Series) -> Cells:
    """Real numbers as they are, and all else as text."""
    if isinstance(column.dtype, pd.CategoricalDtype | pd.SparseDtype):
        column = column.astype(object)
    if column.dtype.kind in "iuf":
        numbers = column.astype(np.float64) if column.dtype.kind == "f" else column
        cells = pa.array(numbers, from_pandas=True)
    else:
        texts = column.astype(object).map(_text).mask(column.isna(), "")
        cells = pa.array(texts, pa.string())
    return cells if isinstance(cells, pa.ChunkedArray) else pa.chunked_array([cells])


def _text(value: object) -> str:
    raw = value if isinstance(value, bytes) else str(value).encode("utf-8", "backslashreplace")
    return raw.decode("utf-8", "backslashreplace")
