"""Columns whose cells hold more than one value: lists of numbers, arrays, or encoded images."""

from collections.abc import Collection, Mapping

import numpy as np
import pandas as pd
import pyarrow as pa

from tasks import images
from tasks.columns.cells import Table
from tff_wide.errors import UserError


def spread_lists(table: Table, names: Collection[str]) -> None:
    """Puts a column for each item, as `name[0]`, in the place of those that hold flat lists."""
    columns = {}
    for name, cells in table.columns.items():
        values = _numbers(table, name) if name in names and name in table.nested else None
        if values is None or values.ndim != 2:
            columns[name] = cells
            continue
        del table.nested[name], table.flaws[name]
        for i, item in enumerate(values.T):
            columns[f"{name}[{i}]"] = pa.chunked_array([pa.array(item, from_pandas=True)])
    table.columns = columns


def holds_images(table: Table, name: str) -> bool:
    """Whether the cells are encoded images: bare, or as Hugging Face wraps them."""
    first = next((cell for cell in table.nested.get(name, ()) if _present(cell)), None)
    return isinstance(first, bytes) or (isinstance(first, Mapping) and "bytes" in first)


def examples(table: Table, name: str, image_size: int | None) -> np.ndarray:
    """[rows, ...], for a column each of whose cells is a whole example."""
    if holds_images(table, name):
        cells = [c.get("bytes") if isinstance(c, Mapping) else c for c in table.nested[name]]
        places = [table.place(row) for row in range(len(cells))]
        for place, cell in zip(places, cells, strict=True):
            if not isinstance(cell, bytes):
                raise UserError(
                    f"{table.where}, {place}: the column {name!r} holds no image's bytes. Save "
                    "each image in the file itself."
                )
        return images.decode(dict(zip(places, cells, strict=True)), table.where, image_size)
    values = _numbers(table, name)
    if values is None:
        raise UserError(f"{table.where}: {table.flaws[name]}.")
    if (bad := ~np.isfinite(values).reshape(len(values), -1).all(axis=1)).any():
        place = table.place(int(bad.argmax()))
        raise UserError(f"{table.where}, {place}: column {name!r} lacks a finite number.")
    return values


def _numbers(table: Table, name: str) -> np.ndarray | None:
    """The cells as one array, with NaN for a missing one; or None if they are not numbers."""
    try:
        cells = {i: _array(cell) for i, cell in enumerate(table.nested[name]) if _present(cell)}
    except (ValueError, TypeError):
        return None
    (first, usual), *_ = cells.items() or [(0, np.empty(0))]
    values = np.full((len(table.rows), *usual.shape), np.nan)
    for row, cell in cells.items():
        if cell.shape != usual.shape:
            sizes = (" × ".join(map(str, array.shape)) or "1" for array in (usual, cell))
            raise UserError(
                f"{table.where}: column {name!r} has {next(sizes)} values in {table.place(first)} "
                f"and {next(sizes)} in {table.place(row)}. Make them equally long, or leave it out "
                "with --ignore_columns."
            )
        values[row] = cell
    return values if values.size else None


def _array(cell: object) -> np.ndarray:
    array = np.asarray(cell)
    if array.dtype == object and array.ndim:  # Arrow's lists of lists, or a list with None in it
        return np.array([np.nan if item is None else _array(item) for item in array], float)
    if array.dtype.kind not in "biuf":
        raise TypeError(array.dtype)
    return array


def _present(cell: object) -> bool:
    return pd.api.types.is_list_like(cell) or not pd.isna(cell)
