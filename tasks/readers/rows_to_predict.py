"""Reads data in any form for a trained model to predict from. One row in is one row out."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd

from tasks import forms, images
from tasks.columns import dates, input_columns, nested
from tasks.columns.cells import Table, require_sound
from tasks.readers import dataframes
from tasks.readers.read import read_part
from tasks.reading import Examples, Files, Pair, Reading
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


def read_rows(rows: object, schema: Schema) -> tuple[np.ndarray, Schema]:
    """The inputs [rows, columns] as `Source` holds them, and `schema` with any new levels added."""
    columns = schema.columns
    names = tuple(column.name for column in columns)
    orders = {column.date_order for column in columns} - {None, dates.OPEN}
    settings = ReadSettings(
        dataset=rows,  # type: ignore[arg-type]
        encoding=schema.encoding,
        column_names=schema.column_names,
        date_columns=tuple(names[position] for position in schema.dates),
        date_order=orders.pop() if len(orders) == 1 else None,
    )
    reading = Reading(settings, predicting=True, inputs=names)
    rows = _without_labels(rows)
    table = _read(rows if _is_a_form(rows) else _frame(rows, names), reading)
    if isinstance(table, Examples):
        table = dataframes.read_frame(_frame(_inputs(table), names), reading)
    nested.spread_lists(table, table.find(*reading.wanted))
    read = input_columns.read_like(table, schema, decimal=None)
    require_sound(table)
    assert read is not None  # a lacking column is a problem
    _warn_of_unseen(*read, schema)
    return read


def read_examples(rows: object, layout: Layout) -> object:
    """The examples in `rows`, for a model that takes no table. An array is returned as it is."""
    rows = _without_labels(rows)
    if isinstance(rows, list | tuple) and rows and isinstance(rows[0], str | os.PathLike):
        if len(set(rows)) < len(rows):
            return np.concatenate([read_examples(path, layout) for path in rows])  # type: ignore[misc]
        rows = Files("The list of files", "images", {Path(path).expanduser(): () for path in rows})
    elif (
        isinstance(rows, pd.DataFrame)
        and all(kind in "biuf" for kind in rows.dtypes.map(lambda t: t.kind))
    ) or not (_is_a_form(rows) or isinstance(rows, Mapping)):
        return rows
    size, sequences = layout.given[0] if layout.resized else None, len(layout.shape) == 2
    settings = ReadSettings(dataset=rows, image_size=size, sequences=sequences)  # type: ignore[arg-type]
    part = _read(rows, Reading(settings, predicting=True))
    if isinstance(part, Examples):
        x, decoded = _inputs(part), part.decoded
    elif whole := [n for n in part.nested if nested.holds_images(part, n)] or list(part.nested):
        if len(whole) > 1:
            raise UserError(f"{part.where} has the examples {listed(whole)}. Keep one such column.")
        x, decoded = nested.examples(part, whole[0], size), nested.holds_images(part, whole[0])
    elif part.frame is not None:
        return part.frame
    else:
        raise UserError(f"{part.where} is a table, but the model was trained on arrays or images.")
    if decoded and not layout.decoded:
        raise UserError(
            "The model was trained on arrays, so the scale of its pixels is not known. Give the "
            "images as an array like those."
        )
    return images.with_channels(x, layout.given[-1]) if decoded else x


def _is_a_form(rows: object) -> bool:
    """Whether `--dataset` would take it. Rows in a list or a dict of columns it would not."""
    if isinstance(rows, Mapping):
        arrays = any(str(name).lower() in ("x_train", "x_test") for name in rows)
        return arrays or any(map(forms.is_frame, rows.values()))
    if isinstance(rows, list | tuple):
        return any(map(forms.is_frame, rows))
    return forms.reader_of(rows) is not forms.READERS[-1]


def _without_labels(rows: object) -> object:
    """The x of a pair (x, y), which differs from two rows in that its parts have other shapes."""
    if isinstance(rows, tuple) and len(rows) == 2 and hasattr(rows[0], "shape"):
        x, y = map(np.shape, rows)
        return rows[0] if x[:1] == y[:1] and x != y else rows
    return rows


def _read(rows: object, reading: Reading) -> Table | Examples:
    if isinstance(rows, list | tuple):  # two DataFrames are no pair here
        rows = dict(enumerate(rows))
    name = os.fsdecode(rows) if isinstance(rows, str | os.PathLike) else None
    if name and forms.reader_of(name) in (forms.PUBLIC, forms.REGISTERED, forms.OTHER_FILE):
        # No public set is meant here, and a table may have any ending.
        rows = os.path.abspath(name) if os.path.isdir(name) else forms.TEXT.read(name, reading)
    part = read_part(rows, reading)
    if not isinstance(part, Table | Examples):
        kind = "a pair" if isinstance(part, Pair) else "a public set"
        raise UserError(f"The rows are {kind}, with a training and a test set. Give one of them.")
    for warning in part.warnings if name else ():
        _LOG.warning("%s", warning)
    return part


def _inputs(examples: Examples) -> np.ndarray:
    found = [x for x in map(examples.arrays.get, ("x_train", "x_test")) if x is not None]
    if len(found) != 1:
        raise UserError(f"{examples.where} must hold either x_train or x_test to predict from.")
    return found[0]


def _frame(rows: object, names: tuple[str, ...]) -> pd.DataFrame:
    if isinstance(rows, pd.Series):
        rows = rows.to_dict()
    if isinstance(rows, Mapping) and any(np.ndim(value) == 0 for value in rows.values()):
        lists = {name.rpartition("[")[0] for name in names}
        if all(np.ndim(value) == 0 or name in lists for name, value in rows.items()):
            rows = [rows]
    try:
        if has_names(rows):
            return pd.DataFrame(rows)
        array = rows if isinstance(rows, np.ndarray) else np.array(rows, object)
        return pd.DataFrame(np.atleast_2d(array), columns=list(names))
    except (ValueError, TypeError) as error:
        raise UserError(
            f"The rows must be a DataFrame, dicts, a table's path, or an array with the "
            f"{len(names)} input columns in order: {error}"
        ) from error


def _warn_of_unseen(x: np.ndarray, read: Schema, trained: Schema) -> None:
    for position, known in trained.levels.items():
        if unseen := read.levels[position][len(known) :]:
            _LOG.warning(
                "The column %r has %s in %s, which no training row had, so the model takes it as "
                "none of: %s.",
                trained.columns[position].name,
                listed(list(map(repr, unseen))),
                counted(np.count_nonzero(x[:, position] >= len(known)), "row"),
                listed(list(map(repr, known))),
            )
