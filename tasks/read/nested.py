"""Columns whose cells hold more than one value: lists of numbers, or encoded images."""

from collections.abc import Collection, Mapping

import numpy as np
import pandas as pd

from tasks.read import images
from tasks.read.table import Table


def spread_lists(table: Table, names: Collection[str]) -> None:
    """Puts a column for each item, as `name[0]`, in the place of those that hold flat lists."""
    for name in [name for name in table.nested if name in names]:
        cells = table.given[name].iloc[table.frame.index]
        present = cells.notna().to_numpy()
        try:
            lists = np.array(cells[present].tolist(), float)
        except (ValueError, TypeError):  # the column's flaw says what is read
            continue
        if lists.ndim == 2 and lists.size:
            frame, place = table.frame, table.frame.columns.get_loc(name)
            names_of_items = [f"{name}[{i}]" for i in range(lists.shape[1])]
            items = pd.DataFrame(lists, frame.index[present], names_of_items).reindex(frame.index)
            table.frame = pd.concat(
                [frame.iloc[:, :place], items, frame.iloc[:, place + 1 :]], axis=1
            )
            table.nested.remove(name)


def image_column(table: Table, inputs: list[str]) -> str | None:
    """The one of these columns that holds images, if any does. Others beside it are a problem."""
    name = next(
        (name for name in inputs if name in table.nested and any(_files(table, name))), None
    )
    if name and (others := ",".join(other for other in inputs if other != name)):
        table.problems.append(
            f"the column {name!r} holds images, and a model takes no inputs beside those. Leave "
            f"the others out with --ignore_columns={others}, or name the label and the clients "
            "among them"
        )
    return name


def decode(table: Table, name: str, image_size: int | None) -> np.ndarray:
    """A column of images as [rows, height, width, channels]."""
    files = [(table.place(row), content) for row, content in enumerate(_files(table, name))]
    return images.decode(files, table.where, image_size)


def _files(table: Table, name: str) -> list[bytes]:
    """Each cell's bytes: bare, or as Hugging Face wraps them. Any other cell has none."""
    cells = table.given[name].iloc[table.frame.index]
    contents = (cell.get("bytes") if isinstance(cell, Mapping) else cell for cell in cells)
    return [content if isinstance(content, bytes) else b"" for content in contents]
