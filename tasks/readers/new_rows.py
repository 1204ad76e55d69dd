"""Reads more rows of a known table, for a trained model to predict."""

import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd

from tasks.readers import input_columns, tables
from tasks.readers.cells import require_sound
from tasks.schema import Schema
from tff_wide.errors import UserError


def has_names(rows: object) -> bool:
    """Whether `rows` says which value belongs to which column, as an array does not."""
    if isinstance(rows, list | tuple):
        return len(rows) > 0 and isinstance(rows[0], Mapping)
    return isinstance(rows, pd.DataFrame | pd.Series | Mapping | str | os.PathLike)


def read_rows(rows: object, schema: Schema) -> tuple[np.ndarray, Schema]:
    """The inputs [rows, columns] as `Source` holds them, and `schema` with any new levels added."""
    names = [column.name for column in schema.columns]
    given = Path(rows).expanduser() if isinstance(rows, str | os.PathLike) else _frame(rows, names)
    table = tables.open_table(given, names, schema.encoding, schema.column_names)
    read = input_columns.read_like(table, schema, decimal=None)
    require_sound(table)
    assert read is not None  # a lacking column is a problem
    return read


def _frame(rows: object, names: list[str]) -> pd.DataFrame:
    if isinstance(rows, pd.Series):
        rows = rows.to_dict()
    if isinstance(rows, Mapping) and all(np.ndim(value) == 0 for value in rows.values()):
        rows = [rows]
    try:
        if has_names(rows):
            return pd.DataFrame(rows)
        array = rows if isinstance(rows, np.ndarray) else np.array(rows, object)
        return pd.DataFrame(np.atleast_2d(array), columns=names)
    except (ValueError, TypeError) as error:
        raise UserError(
            f"The rows must be a DataFrame, dicts, a table's path, or an array with the "
            f"{len(names)} input columns in order: {error}"
        ) from error
