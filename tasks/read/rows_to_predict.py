"""Reads data in any form for a trained model to predict from. One row in is one row out."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from tasks.read import columns, dataframes, dates, images, nested
from tasks.read.dispatch import read_part
from tasks.read.reading import Examples, Reading
from tasks.read.table import Table, require_sound
from tasks.settings import ReadSettings
from tasks.source import Layout, Schema
from tasks.wording import counted, listed
from tff_wide.errors import UserError

_LOG = logging.getLogger(__name__)


def has_names(rows: object) -> bool:
    """Whether `rows` says which value belongs to which column, as an array does not."""
    if isinstance(rows, list | tuple):
        return len(rows) > 0 and isinstance(rows[0], Mapping | pd.DataFrame)
    return isinstance(rows, pd.DataFrame | pd.Series | Mapping | str | os.PathLike)


def read_rows(rows: Any, schema: Schema) -> tuple[np.ndarray, Schema]:
    """The inputs [rows, columns] as `Source` holds them, and `schema` with any new levels added."""
    names = tuple(column.name for column in schema.columns)
    orders = {column.date_order for column in schema.columns} - {None, dates.OPEN}
    settings = ReadSettings(
        dataset=rows,
        encoding=schema.encoding,
        column_names=schema.column_names,
        date_columns=tuple(names[position] for position in schema.dates),
        date_order=orders.pop() if len(orders) == 1 else None,
    )
    reading = Reading(settings, predicting=True, inputs=names)
    table = _read(rows, reading)[0]
    if not isinstance(table, Table):
        table = dataframes.read_frame(_frame(table, names), reading)
    nested.spread_lists(table, table.find(*reading.wanted))
    x, read = columns.read_like(table, schema, decimal=None)
    require_sound(table)
    for position, known in schema.levels.items():
        if unseen := read.levels[position][len(known) :]:
            _LOG.warning(
                "The column %r has %s in %s, which too few training rows had, so the model "
                "takes it as none of: %s.",
                *(names[position], listed(list(map(repr, unseen)))),
                counted(np.count_nonzero(x[:, position] >= len(known)), "row"),
                listed(list(map(repr, known))),
            )
    return x, read


def read_examples(rows: Any, layout: Layout) -> object:
    """The examples in `rows`, for a model that takes no table. An array is returned as it is."""
    size = layout.given[0] if layout.resized else None
    if isinstance(rows, pd.DataFrame) and all(dtype.kind in "biuf" for dtype in rows.dtypes):
        return rows
    if isinstance(rows, list | tuple) and rows and isinstance(rows[0], str | os.PathLike):
        files = [(str(path), Path(path).expanduser()) for path in rows]
        x, decoded = images.decode(files, "The list of files", size), True
    else:
        settings = ReadSettings(dataset=rows, image_size=size, sequences=len(layout.shape) == 2)
        x, decoded = _read(rows, Reading(settings, predicting=True))
    if isinstance(table := x, Table):
        if not (name := nested.image_column(table, table.nested)):
            raise UserError(f"{table.where} is a table, but the model takes arrays or images.")
        require_sound(table)
        x, decoded = nested.decode(table, name, size), True
    if decoded and not layout.decoded:
        raise UserError(
            "The model was trained on arrays, so the scale of its pixels is not known. Give the "
            "images as an array like those."
        )
    return images.with_channels(x, layout.given[-1]) if decoded else x


def _read(rows: Any, reading: Reading) -> tuple[Any, bool]:
    """A form of `--dataset` as a `Table` or an array, and whether that is of decoded images.

    Anything else, such as an array or a list of dicts, is returned as it is.
    """
    if isinstance(rows, tuple) and len(rows) == 2 and hasattr(rows[0], "shape"):
        x, y = map(np.shape, rows)  # a pair (x, y) differs from two rows in its parts' shapes
        rows = rows[0] if x[:1] == y[:1] and x != y else rows
    if isinstance(rows, list | tuple):
        if not (rows and isinstance(rows[0], pd.DataFrame)):
            return rows, False
        rows = dict(enumerate(rows))  # two DataFrames are no pair here
    elif isinstance(rows, Mapping):
        has_arrays = any(str(name).lower() in ("x_train", "x_test") for name in rows)
        if not (has_arrays or any(isinstance(value, pd.DataFrame) for value in rows.values())):
            return rows, False
    elif hasattr(rows, "__array__") and not isinstance(rows, pd.DataFrame):
        return rows, False
    part = read_part(rows, reading)
    if not isinstance(part, Table | Examples):
        raise UserError("The rows are a training and a test set. Give one of them.")
    for note in part.notes:
        _LOG.info("%s", note)
    if isinstance(part, Table):
        return part, False
    inputs = [x for x in map(part.arrays.get, ("x_train", "x_test")) if x is not None]
    if len(inputs) != 1:
        raise UserError(f"{part.where} must hold either x_train or x_test to predict from.")
    return inputs[0], part.decoded


def _frame(rows: Any, names: tuple[str, ...]) -> pd.DataFrame:
    """One row or several: as dicts, as a dict of columns, or as an array of the columns `names`."""
    try:
        if isinstance(rows, pd.Series | Mapping) and not any(map(np.ndim, dict(rows).values())):
            rows = [dict(rows)]
        if has_names(rows):
            return pd.DataFrame(rows)
        array = rows if isinstance(rows, np.ndarray) else np.array(rows, object)
        return pd.DataFrame(np.atleast_2d(array), columns=list(names))
    except (ValueError, TypeError) as error:
        raise UserError(
            f"The rows must be a DataFrame, dicts, a table's path, or an array with the "
            f"{len(names)} input columns in order: {error}"
        ) from error
