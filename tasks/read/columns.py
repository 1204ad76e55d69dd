"""Reads a table's columns: as numbers, categories or dates, or as labels, ids or times."""

import collections
import dataclasses
import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from tasks.read import dates, numerals, repeating_ids
from tasks.read.table import Table, as_text, distinct, in_arrow, key, matches, written
from tasks.source import Column, Label, Schema, number
from tasks.wording import listed
from tff_wide.notices import Notice

MOST_CATEGORIES = 1000
MOST_ONE_HOT_COLUMNS = 10_000
_FEW_CATEGORIES = 20
_MOST_CLASSES = 100_000
_BOOLEANS = {"true": 1.0, "false": 0.0}
_HOLDS_DATES = f"column {{!r}} holds dates, such as {{!r}}. {dates.ADVICE}, or in --ignore_columns"
# Wider than what can be read, so that amounts and shares are refused and never become categories.
_LIKE_A_NUMBER = (
    r"^[\s\pZ]*[-+−(]?[\p{Sc}\pZ]*-?[.,]?\p{Nd}"
    r"[\p{Nd}.,'’\s\pZ]*([eE][-+]?\d+)?[%\p{Sc})]?[\s\pZ]*$"
)


def kind_of(cells: pd.Series, markers: Sequence[str]) -> str:
    """What a column holds: `nothing`, `text` or `numbers`.

    It holds numbers if at least half of its cells, or most of its different values, are numbers.
    """
    values = cells if cells.dtype.kind in "iuf" else numerals.plain(cells := as_text(cells))
    if values is not None:
        return "nothing" if pd.isna(values).all() else "numbers"
    like = matches(cells, r"^[^A-Za-z]*[^\x00-/:-~]")  # a digit of any script, before any letter
    like = matches(cells, _LIKE_A_NUMBER) if like.any() else like  # which is slow to compile

    def counts(mask: np.ndarray) -> collections.Counter[str]:
        present: collections.Counter[str] = collections.Counter()
        for entry in in_arrow(cells).filter(mask).value_counts().to_pylist():
            if not is_absent(text := written(entry["values"]), markers):
                present[text] += entry["counts"]
        return present

    words = counts(~like)
    if all(text.lower() in _BOOLEANS for text in words):
        return "numbers" if words or like.any() else "nothing"
    figures = counts(like)
    most = figures.total() >= words.total() or len(figures) > len(words)
    return "numbers" if most else "text"


def is_absent(text: str, markers: Sequence[str]) -> bool:
    """Whether a cell is missing, by the usual markers or by those of `--missing_values`."""
    marked = any(_level(text).casefold() == _level(marker).casefold() for marker in markers)
    return marked or numerals.is_missing(text)


def numbers(table: Table, column: Column, decimal: str | None) -> tuple[np.ndarray, np.ndarray]:
    """A column's floats, with NaN for each cell that is no number, and a mask of missing cells."""
    cells = table.cells(column.name)
    values = numerals.parse(cells, decimal if decimal and table.sites is None else "point")
    markers = np.array([numerals.number(marker, "point") for marker in column.markers])
    missing = np.isin(values, markers)
    with np.errstate(over="ignore"):
        if len(markers) and np.array_equal(values.astype(np.float32), values, equal_nan=True):
            # A float32 holds -99.9 only roughly.
            missing |= np.isin(values, markers[markers % 1 != 0].astype(np.float32))
    if (others := np.isnan(values)).any():
        codes, texts = distinct(cells[others])
        missing[others] = np.array([is_absent(text, column.markers) for text in texts])[codes]
    values[missing] = np.nan
    return values, missing


def read_inputs(table: Table, schema: Schema) -> tuple[np.ndarray, Schema]:
    """The inputs [rows, columns] as `Source` holds them, and `schema` with any new levels added."""
    x, columns = np.empty((len(table.frame), len(schema.columns))), []
    spellings = {key(name): name for name in table.frame}
    for position, column in enumerate(schema.columns):
        here = dataclasses.replace(column, name=spellings[key(column.name)])
        if column.date_order:
            missing = numbers(table, here, "point")[1]
            x[:, position], order = dates.read_dates(table, here.name, missing, column.date_order)
            column = dataclasses.replace(column, date_order=order)
        elif column.levels is None:
            x[:, position] = _quantities(table, here, schema.decimal or "point")
        else:
            x[:, position], levels = _categories(table, here)
            column = dataclasses.replace(column, levels=levels)
        columns.append(column)
    return x, dataclasses.replace(schema, columns=tuple(columns))


def read_like(table: Table, schema: Schema, decimal: str | None) -> tuple[np.ndarray, Schema]:
    """`read_inputs` for more rows of a known table, whose columns may stand in any order.

    `decimal` is that of `--decimal`. A lacking column is a problem, and then no row is read.
    """
    spellings = {key(name): name for name in table.frame}
    if lacking := [repr(c.name) for c in schema.columns if key(c.name) not in spellings]:
        has = listed(list(table.frame))
        table.problems.append(f"the input columns {listed(lacking)} are lacking. It has: {has}")
        return np.empty(0), schema
    if decimal is None and table.separator == schema.separator:
        decimal = schema.decimal
    numeric = [spellings[key(column.name)] for column in schema.columns if column.is_numeric]
    decimal = decimal or numerals.decimal_mark(table, numeric, usual=schema.decimal)
    return read_inputs(table, dataclasses.replace(schema, decimal=decimal))


def check_categories(table: Table, x: np.ndarray, schema: Schema) -> None:
    """Notes the columns with too many categories to encode, or with text that seldom repeats."""
    total = 0
    for position, levels in schema.levels.items():
        name, present = schema.columns[position].name, np.count_nonzero(~np.isnan(x[:, position]))
        rare = len(levels) > max(_FEW_CATEGORIES, present / 2) or len(levels) == present > 7
        if len(levels) <= MOST_CATEGORIES and (name in table.declared or not rare):
            total += len(levels)
            continue
        if dates.look_like_dates(levels):
            table.problems.append(_HOLDS_DATES.format(name, levels[0]))
            continue
        if repeating_ids.is_repeating_id(name, x[:, position]):
            advice = "and looks like an id. Keep each id's rows together with --group_column"
        elif rare and name not in table.declared:
            advice = f"in {present:,} cells: too few repeat for categories. "
            advice += "If they are quantities, write them with no unit"
        else:
            advice = f"and the limit is {MOST_CATEGORIES:,} categories. Merge some"
        table.problems.append(
            f"column {name!r} has {len(levels):,} different values, such as {levels[0][:60]!r}, "
            f"{advice}, or leave it out with --ignore_columns"
        )
    if total > MOST_ONE_HOT_COLUMNS:
        table.problems.append(
            f"the categories would make {total:,} columns, and the limit is "
            f"{MOST_ONE_HOT_COLUMNS:,}. Leave some out with --ignore_columns"
        )


def _quantities(table: Table, column: Column, decimal: str) -> np.ndarray:
    values, missing = numbers(table, column, decimal)
    if (others := np.isnan(values) & ~missing).any():
        codes, texts = distinct(table.frame[column.name][others])
        if dates.look_like_dates(texts) and 2 * others.sum() > np.count_nonzero(~missing):
            table.problems.append(_HOLDS_DATES.format(column.name, texts[0]))
            return values
        values[others] = np.array([_BOOLEANS.get(text.lower(), np.nan) for text in texts])[codes]
    table.flag(
        column.name,
        ~np.isfinite(values) & ~missing,
        f"is not a finite number with a decimal {decimal}",
        "Mend it or add it to --missing_values, or name the column in --categorical_columns or "
        "--ignore_columns",
    )
    return values


def _categories(table: Table, column: Column) -> tuple[np.ndarray, tuple[str, ...]]:
    codes, texts = distinct(table.cells(column.name))
    spelled = [None if is_absent(text, column.markers) else _level(text) for text in texts]
    known = column.levels or ()
    levels = (*known, *sorted({level for level in spelled if level is not None} - set(known)))
    positions: dict[str | None, int] = {level: i for i, level in enumerate(levels)}
    return np.array([positions.get(level, np.nan) for level in spelled], float)[codes], levels


def _level(text: str) -> str:
    """One spelling for what pandas and spreadsheets rewrite: 03 and 3.0 are 3, and TRUE is true."""
    if whole := re.fullmatch(r"(-?)0*([0-9]+)([.,]0{1,2})?", text):
        return whole[1] + whole[2]
    return text.lower() if text.lower() in _BOOLEANS else text


def read_labels(table: Table, column: Column, decimal: str | None, task: str) -> np.ndarray:
    """Numbers where all cells are numbers, and otherwise text. `task` is that of `--task`."""
    values, missing = numbers(table, column, decimal)
    remedy = "Fill in each label, or leave such rows out with --drop_unlabelled"
    if column.markers:
        remedy += ", or hold a marker to its column, as --missing_values=COLUMN:VALUE"
    table.flag(column.name, missing, "is a missing value", remedy)
    table.flag(column.name, np.isinf(values), "is not finite", "Mend it")
    if (words := np.isnan(values) & ~missing).any():
        if task == "regression" or (task == "auto" and words.sum() < np.isfinite(values).sum()):
            remedy = "If it is a class, give --task=classification"
            table.flag(column.name, words, "is text among numbers", remedy)
        return read_texts(table, column.name)
    # Past 2⁵³ a float no longer tells whole numbers apart, and those are ids of classes.
    if task != "regression" and np.nanmax(np.abs(values), initial=0) > 2**53:
        texts = read_texts(table, column.name)
        return texts if len(np.unique(texts)) > len(np.unique(values)) else values
    return values


def given_labels(table: Table, name: str, y: np.ndarray) -> dict[str, Label]:
    """Each class as the user knows it: as the DataFrame holds it, or as pandas would read it."""
    if len(pd.unique(y)) > _MOST_CLASSES:
        return {}
    classes, names = number(y)
    first_rows = np.unique(classes, return_index=True)[1]
    if name in table.given:
        values = table.given[name].iloc[table.frame.index[first_rows]].tolist()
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


def read_texts(table: Table, name: str) -> np.ndarray:
    """A column as NumPy's text."""
    codes, texts = distinct(table.frame[name])
    return np.array(texts)[codes]


def read_ids(table: Table, column: Column, role: str) -> np.ndarray:
    """The ids of clients or groups. They stay text: 01 is not 1, and NA may be a client."""
    name, (codes, texts) = column.name, distinct(table.cells(column.name))
    missing = [not text if role == "client" else is_absent(text, column.markers) for text in texts]
    table.flag(name, np.array(missing)[codes], "is a missing value", f"Each row needs a {role}")
    respelled = pd.Series(texts).str.casefold().duplicated().to_numpy()[codes]
    table.flag(name, respelled, "is also written in other letter case", "Spell it one way")
    for text in filter(numerals.is_missing, texts):
        warning = (
            f"{text!r} in the column {name!r} (--client_column) is read as a client's name. If it "
            "marks rows whose client is unknown, delete them."
        )
        table.warnings.append(Notice("missing_client", warning))
    return np.array(texts)[codes]


def read_times(table: Table, column: Column, decimal: str | None) -> tuple[np.ndarray, Column]:
    """Numbers as they are, or dates as seconds; and the column with its order of day and month."""
    name, (values, missing) = column.name, numbers(table, column, decimal)
    table.flag(name, missing, "is a missing value", "Each row needs a time")
    if dates.look_like_dates(distinct(table.frame[name][~missing].iloc[:1000])[1]):
        values, order = dates.read_dates(table, name, missing, column.date_order or dates.OPEN)
        return values, dataclasses.replace(column, date_order=order)
    if decimal is None and numerals.decimal_mark(table, [name]) == "comma":
        values = numbers(table, column, "comma")[0]
    remedy = "--time_column takes numbers, or dates such as 2024-01-31 14:30"
    table.flag(name, ~np.isfinite(values) & ~missing, "is no number and no date", remedy)
    return values, column
