"""Reads data in any form for a trained model to predict from. One row in is one row out."""

import dataclasses
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from tasks.read import columns, dataframes, dates, images, nested
from tasks.read.dispatch import read_part
from tasks.read.reading import Examples, Pair, Reading
from tasks.read.table import Table, distinct, require_sound
from tasks.settings import ReadSettings
from tasks.source import Layout, Numbered, Schema, number
from tasks.wording import counted, listed
from tff_wide.errors import UserError

_LOG = logging.getLogger(__name__)
_OF_SETS = ("x_train", "x_test", "client_train", "client_test")


class Rows(NamedTuple):
    """Inputs as a `Source` with this `schema` holds them, and what they were read from."""

    x: np.ndarray
    schema: Schema | None = None
    part: Table | Examples | None = None


def reading_for(rows: object, layout: Layout, schema: Schema | None, **flags: Any) -> Reading:
    """How a model with these inputs reads rows. `flags` say how their file differs from its own."""
    size = layout.given[0] if layout.resized else None
    settings: dict[str, Any] = {"image_size": size, "sequences": len(layout.shape) == 2}
    names = tuple(column.name for column in schema.columns) if schema else ()
    if schema:
        orders = {column.date_order for column in schema.columns} - {None, dates.OPEN}
        settings = {
            "encoding": schema.encoding,
            "column_names": schema.column_names,
            "date_columns": tuple(names[position] for position in schema.dates),
            "date_order": orders.pop() if len(orders) == 1 else None,
        }
    given = ReadSettings(dataset=rows, **settings | flags)  # type: ignore[arg-type]
    return Reading(given, predicting=True, inputs=names)


def has_names(rows: object) -> bool:
    """Whether `rows` says which value belongs to which column, as an array does not."""
    if isinstance(rows, list | tuple):
        return len(rows) > 0 and isinstance(rows[0], Mapping | pd.DataFrame)
    return isinstance(rows, Table | pd.DataFrame | pd.Series | Mapping | str | os.PathLike)


def read_rows(rows: Any, schema: Schema, reading: Reading) -> Rows:
    """For a model that takes a table. The result's schema has any new levels too."""
    names, flags = reading.inputs, reading.settings
    given, part = _read(rows, reading)
    if not isinstance(table := given, Table):
        table = dataframes.read_frame(_frame(given, names), reading)
    part = part or table
    table = dataclasses.replace(table, nested=list(table.nested))  # the part keeps its lists whole
    nested.spread_lists(table, table.find(*reading.wanted))
    if order := flags.date_order:
        ordered = (
            dataclasses.replace(c, date_order=c.date_order and order) for c in schema.columns
        )
        schema = dataclasses.replace(schema, columns=tuple(ordered))
    x, read = columns.read_like(table, schema, flags.decimal)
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
    return Rows(x, read, part)


def read_examples(rows: Any, layout: Layout, reading: Reading) -> Rows:
    """For a model that takes no table. An array is returned as it is."""
    size = reading.settings.image_size
    if isinstance(rows, pd.DataFrame) and all(dtype.kind in "biuf" for dtype in rows.dtypes):
        return Rows(rows.to_numpy())
    if isinstance(rows, list | tuple) and rows and isinstance(rows[0], str | os.PathLike):
        files = [(str(path), Path(path).expanduser()) for path in rows]
        x = images.decode(files, where := "The list of files", size)
        rows = Examples(where, {"x_train": x}, decoded=True, files=tuple(dict(files).values()))
    x, part = _read(rows, reading)
    decoded = isinstance(part, Table) or bool(part and part.decoded)
    if isinstance(table := part, Table):
        if not (name := nested.image_column(table, table.nested)):
            raise UserError(f"{table.where} is a table, but the model takes arrays or images.")
        require_sound(table)
        x = nested.decode(table, name, size)
    if decoded and not layout.decoded:
        raise UserError(
            "The model was trained on arrays, so the scale of its pixels is not known. Give the "
            "images as an array like those."
        )
    return Rows(images.with_channels(x, layout.given[-1]) if decoded else x, None, part)


def clients_of(rows: Rows, reading: Reading, classes: list[str]) -> Numbered | None:
    """Each row's client, if the rows say. An image's is a folder that is named for a known one."""
    if isinstance(table := rows.part, Table):
        for name in table.find(*reading.client_columns)[:1]:
            codes, texts = distinct(table.cells(name))
            require_sound(table)
            return Numbered(codes, tuple(texts))
    elif examples := rows.part:
        assert isinstance(examples, Examples)
        for ids in map(examples.arrays.get, ("client_train", "client_test")):
            if ids is not None and len(ids) == len(rows.x):
                return number(np.ravel(ids))
        for level in (1, 0) if len(examples.files) == len(rows.x) else ():
            folders = [path.absolute().parents[level].name for path in examples.files]
            if set(folders) & set(reading.clients) and (level or set(folders) - set(classes)):
                return number(np.array(folders))
    return None


def sets_of(given: object, reading: Reading) -> dict[str, object]:
    """A form of `--dataset` as rows to read: under `train` and `test` if it has both."""
    part = read_part(given, reading)
    if isinstance(part, Table):
        return {"": part}
    if isinstance(part, Pair):
        return part._asdict()
    if not isinstance(part, Examples):
        part = Examples(str(given), {name: vars(part)[name] for name in _OF_SETS})
    sets: dict[str, object] = {}
    for name in ("train", "test"):
        if (x := part.arrays.get(f"x_{name}")) is not None:
            arrays = {"x_train": x, "client_train": part.arrays.get(f"client_{name}")}
            sets[name] = dataclasses.replace(part, arrays=arrays)
    return sets if len(sets) > 1 else {"": part}


def _read(rows: Any, reading: Reading) -> tuple[Any, Table | Examples | None]:
    """A form of `--dataset` as a `Table` or an array, and the part that holds that.

    Anything else, such as an array or a list of dicts, is returned as it is.
    """
    if isinstance(rows, tuple) and len(rows) == 2 and hasattr(rows[0], "shape"):
        x, y = map(np.shape, rows)  # a pair (x, y) differs from two rows in its parts' shapes
        rows = rows[0] if x[:1] == y[:1] and x != y else rows
    if isinstance(rows, list | tuple):
        if not (rows and isinstance(rows[0], pd.DataFrame)):
            return rows, None
        rows = dict(enumerate(rows))  # two DataFrames are no pair here
    elif isinstance(rows, Mapping):
        has_arrays = any(str(name).lower() in ("x_train", "x_test") for name in rows)
        if not (has_arrays or any(isinstance(value, pd.DataFrame) for value in rows.values())):
            return rows, None
    elif hasattr(rows, "__array__") and not isinstance(rows, pd.DataFrame):
        return rows, None
    part = read_part(rows, reading)
    if not isinstance(part, Table | Examples):
        raise UserError("The rows are a training and a test set. Give one of them.")
    for note in part.notes:
        _LOG.info("%s", note)
    if isinstance(part, Table):
        return part, part
    inputs = [x for x in map(part.arrays.get, ("x_train", "x_test")) if x is not None]
    if len(inputs) != 1:
        raise UserError(f"{part.where} must hold either x_train or x_test to predict from.")
    return inputs[0], part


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
