"""Columns whose cells hold more than one value: lists of numbers, arrays, or encoded images."""

from collections.abc import Collection, Mapping

import numpy as np
import pandas as pd

from tasks.read import images
from tasks.read.table import Table
from tff_wide.errors import UserError


def spread_lists(table: Table, names: Collection[str]) -> None:
    """Puts a column for each item, as `name[0]`, in the place of those that hold flat lists."""
    for name in [name for name in table.nested if name in names]:
        if (values := _numbers(table, name)) is not None and values.ndim == 2:
            frame, place = table.frame, table.frame.columns.get_loc(name)
            items = pd.DataFrame(values, frame.index).add_prefix(f"{name}[").add_suffix("]")
            table.frame = pd.concat(
                [frame.iloc[:, :place], items, frame.iloc[:, place + 1 :]], axis=1
            )
            table.nested.remove(name)


def whole_examples(table: Table, inputs: list[str]) -> str | None:
    """The input whose cells are whole examples: images, or arrays with no other input."""
    nested = [name for name in inputs if name in table.nested]
    pictures = [name for name in nested if _image_cells(table, name)]
    if pictures and len(inputs) > 1:
        others = ",".join(name for name in inputs if name != pictures[0])
        table.problems.append(
            f"the column {pictures[0]!r} holds images, and a model takes no inputs beside those. "
            f"Leave the others out with --ignore_columns={others}, or name the label and the "
            "clients among them"
        )
    return next(iter(nested if len(inputs) == 1 else pictures), None)


def examples(table: Table, name: str, image_size: int | None) -> tuple[np.ndarray, bool]:
    """A column of whole examples as [rows, ...], and whether those were decoded from images."""
    if name in table.nested and (cells := _image_cells(table, name)):
        files = [(table.place(row), cell) for row, cell in enumerate(cells)]
        return images.decode(files, table.where, image_size), True
    if name not in table.nested or (values := _numbers(table, name)) is None:
        raise UserError(f"{table.where}: column {name!r} holds no images and no arrays of numbers.")
    if (bad := ~np.isfinite(values).reshape(len(values), -1).all(axis=1)).any():
        place = table.place(int(bad.argmax()))
        raise UserError(f"{table.where}, {place}: column {name!r} lacks a finite number.")
    return values, False


def _image_cells(table: Table, name: str) -> list[bytes] | None:
    """The cells' bytes, if they are encoded images: bare, or as Hugging Face wraps them."""
    cells = table.given[name].iloc[table.frame.index]
    contents = [cell.get("bytes") if isinstance(cell, Mapping) else cell for cell in cells]
    files = [content if isinstance(content, bytes) else b"" for content in contents]
    return files if any(files) else None


def _numbers(table: Table, name: str) -> np.ndarray | None:
    """The cells as one array, with NaN for a missing one; or None if they are not numbers."""
    cells = table.given[name].iloc[table.frame.index].reset_index(drop=True).dropna()
    try:
        arrays = {row: _array(cell) for row, cell in cells.items()}
    except (ValueError, TypeError):
        return None
    first, usual = next(iter(arrays.items()), (0, np.empty(0)))
    values = np.full((len(table.frame), *usual.shape), np.nan)
    for row, array in arrays.items():
        if array.shape != usual.shape:
            sizes = (" × ".join(map(str, a.shape)) or "1" for a in (usual, array))
            raise UserError(
                f"{table.where}: column {name!r} has {next(sizes)} values in {table.place(first)} "
                f"and {next(sizes)} in {table.place(row)}. Make them equally long, or leave it out "
                "with --ignore_columns."
            )
        values[row] = array
    return values if values.size else None


def _array(cell: object) -> np.ndarray:
    array = np.asarray(cell)
    if array.dtype == object and array.ndim:  # Arrow's lists of lists, or a list with None in it
        return np.array([np.nan if item is None else _array(item) for item in array], float)
    if array.dtype.kind not in "biuf":
        raise TypeError(array.dtype)
    return array
