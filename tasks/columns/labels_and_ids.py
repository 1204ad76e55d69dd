"""Reads the columns of a table that are not inputs: labels, clients, groups and times."""

import dataclasses

import numpy as np
import pandas as pd

from tasks.columns import dates, input_columns, numerals
from tasks.columns.cells import Table, distinct
from tasks.source import Column, Label, number
from tff_wide.errors import UserError
from tff_wide.notices import Notice

_MOST_CLASSES = 100_000


def read_labels(table: Table, column: Column, decimal: str, task: str) -> np.ndarray:
    """Numbers where all cells are numbers, and otherwise text. `task` is that of `--task`."""
    values, missing = input_columns.numbers(table, column, decimal)
    remedy = "Fill in each label, or leave such rows out with --drop_unlabelled"
    if column.markers:
        remedy += ", or hold a marker to its column, as --missing_values=COLUMN:VALUE"
    table.flag(column.name, missing, "is a missing value", remedy)
    table.flag(column.name, np.isinf(values), "is not finite", "Mend it")
    words = np.isnan(values) & ~missing
    if not words.any():
        # Past 2⁵³ a float no longer tells whole numbers apart, and those are ids of classes.
        long_ids = task != "regression" and np.nanmax(np.abs(values), initial=0) > 2**53
        if long_ids and len(np.unique(texts := as_text(table, column.name))) > len(
            np.unique(values)
        ):
            return texts
        return values
    if task == "regression" or (task == "auto" and words.sum() < np.isfinite(values).sum()):
        remedy = "If it is a class, give --task=classification"
        table.flag(column.name, words, "is text among numbers", remedy)
    return as_text(table, column.name)


def drop_unlabelled(table: Table, column: Column, decimal: str | None) -> np.ndarray:
    """Leaves the rows with no label out of the table, and gives a mask of the others."""
    decimal = decimal or numerals.decimal_mark(table, [column.name], usual="point") or "point"
    labelled = ~input_columns.numbers(table, column, decimal)[1]
    if not labelled.any():
        raise UserError(f"{table.where}: no row has a label in the column {column.name!r}.")
    table.keep(labelled)
    return labelled


def read_groups(table: Table, column: Column) -> np.ndarray:
    """Ids as text, as those of clients are."""
    codes, texts = distinct(table.cells(column.name))
    missing = np.array([input_columns.is_absent(text, column.markers) for text in texts])
    table.flag(column.name, missing[codes], "is a missing value", "Each row needs a group")
    respelled = pd.Series(texts).str.casefold().duplicated().to_numpy()[codes]
    table.flag(column.name, respelled, "is also written in other letter case", "Spell it one way")
    return np.array(texts)[codes]


def read_times(table: Table, column: Column, decimal: str | None) -> tuple[np.ndarray, Column]:
    """Numbers as they are, or dates as seconds; and the column with its order of day and month."""
    name, order = column.name, column.date_order or dates.OPEN
    values, missing = input_columns.numbers(table, column, decimal or "point")
    table.flag(name, missing, "is a missing value", "Each row needs a time")
    if dates.look_like_dates(distinct(table.columns[name].filter(~missing)[:1000])[1]):
        values, order = dates.read_dates(table, name, missing, order)
        return values, dataclasses.replace(column, date_order=order)
    if decimal is None and numerals.decimal_mark(table, [name]) == "comma":
        values = input_columns.numbers(table, column, "comma")[0]
    remedy = "--time_column takes numbers, or dates such as 2024-01-31 14:30"
    table.flag(name, ~np.isfinite(values) & ~missing, "is no number and no date", remedy)
    return values, column


def as_text(table: Table, name: str) -> np.ndarray:
    codes, texts = distinct(table.columns[name])
    return np.array(texts)[codes]


def read_clients(table: Table, name: str) -> np.ndarray:
    """Ids. They stay text: 01 is not 1, and a long id overflows a float's digits."""
    codes, texts = distinct(table.cells(name))
    ids = pd.Series(texts)
    table.flag(name, (ids == "").to_numpy()[codes], "is a missing value", "Each row needs a client")
    respelled = ids.str.casefold().duplicated().to_numpy()[codes]
    table.flag(name, respelled, "is also written in other letter case", "Spell each client one way")
    table.warnings += [
        Notice(
            "missing_client",
            f"{text!r} in the column {name!r} (--client_column) is read as a client's name. If it "
            "marks rows whose client is unknown, delete them.",
        )
        for text in texts
        if numerals.is_missing(text)
    ]
    return np.array(texts)[codes]


def own_labels(table: Table, name: str, y: np.ndarray) -> dict[str, Label]:
    """Each class as the user knows it: as the DataFrame holds it, or as pandas would read it."""
    if len(pd.unique(y)) > _MOST_CLASSES:
        return {}
    numbers, names = number(y)
    first_rows = np.unique(numbers, return_index=True)[1]
    if table.frame is not None:
        values = table.frame.loc[:, [name]].iloc[first_rows, 0].tolist()
        values = [value.item() if isinstance(value, np.generic) else value for value in values]
    elif y.dtype.kind != "U":
        whole = (y == np.round(y)).all()
        values = [int(value) if whole else value for value in y[first_rows].tolist()]
    elif sorted(text.lower() for text in names) == ["false", "true"]:
        values = [text.lower() == "true" for text in names]
    else:
        values = list(names)
    return {
        n: v if isinstance(v, int | float | str) else n for n, v in zip(names, values, strict=True)
    }
