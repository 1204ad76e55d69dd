"""Reads a table's input columns, each as numbers, categories or dates."""

import collections
import dataclasses
import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tasks import repeating_ids
from tasks.columns import dates, numerals
from tasks.columns.cells import Cells, Table, distinct, is_text, key
from tasks.source import Column, Schema
from tasks.wording import listed
from tff_wide import machine

MOST_CATEGORIES = 1000
MOST_ONE_HOT_COLUMNS = 10_000
_FEW_CATEGORIES = 20
_BOOLEANS = {"true": 1.0, "false": 0.0}
# Wider than what can be read, so that amounts and shares are refused and never become categories.
_LIKE_A_NUMBER = (
    r"^[\s\pZ]*[-+−(]?[\p{Sc}\pZ]*-?[.,]?\p{Nd}"
    r"[\p{Nd}.,'’\s\pZ]*([eE][-+]?\d+)?[%\p{Sc})]?[\s\pZ]*$"
)


def kind_of(cells: Cells, markers: Sequence[str]) -> str:
    """What a column holds: `nothing`, `text` or `numbers`.

    It holds numbers if at least half of its cells, or most of its different values, are numbers.
    """
    if not is_text(cells) or numerals.plain(cells) is not None:
        return "numbers" if cells.null_count < len(cells) else "nothing"
    counted = pc.value_counts(cells)
    values, counts = counted.field("values"), counted.field("counts").to_numpy()
    like = _like_numbers(values)
    codes, texts = distinct(pa.chunked_array([values.filter(~like)]))
    words = np.array([not is_absent(text, markers) for text in texts], bool)
    if not (words.any() or like.any()):
        return "nothing"
    if all(text.lower() in _BOOLEANS for text, word in zip(texts, words, strict=True) if word):
        return "numbers"
    number_codes, numbers = distinct(pa.chunked_array([values.filter(like)]))
    present = np.array([not is_absent(text, markers) for text in numbers], bool)
    most_cells = counts[like][present[number_codes]].sum() >= counts[~like][words[codes]].sum()
    return "numbers" if most_cells or present.sum() > words.sum() else "text"


def _like_numbers(values: pa.Array) -> np.ndarray:
    # The pattern is slow to compile, and most columns of text need none of it.
    if len(values) < 100 and not any(re.match(r"\W*\d", text) for text in values.to_pylist()):
        return np.zeros(len(values), bool)
    return pc.match_substring_regex(values, _LIKE_A_NUMBER).to_numpy(zero_copy_only=False)


def is_absent(text: str, markers: Sequence[str]) -> bool:
    """Whether a cell is missing, by the usual markers or by those of `--missing_values`."""
    if numerals.is_missing(text):
        return True
    return any(_level(text).casefold() == _level(marker).casefold() for marker in markers)


def numbers(table: Table, column: Column, decimal: str) -> tuple[np.ndarray, np.ndarray]:
    """A column's floats, with NaN for each cell that is no number, and a mask of missing cells."""
    cells, values = table.cells(column.name), numerals.read(table, column.name, decimal)
    markers = np.array([numerals.number(marker, "point") for marker in column.markers])
    missing = np.isin(values, markers)
    with np.errstate(over="ignore"):
        if len(markers) and np.array_equal(values.astype(np.float32), values, equal_nan=True):
            # A float32 holds -99.9 only roughly.
            missing |= np.isin(values, markers[markers % 1 != 0].astype(np.float32))
    if (others := np.isnan(values)).any():
        codes, texts = distinct(cells.filter(others))
        missing[others] = np.array([is_absent(text, column.markers) for text in texts])[codes]
    values[missing | others] = np.nan
    return values, missing


def read_inputs(table: Table, schema: Schema) -> tuple[np.ndarray, Schema]:
    """The inputs [rows, columns] as `Source` holds them, and `schema` with any new levels added."""
    size = 8 * len(table.rows) * len(schema.columns)
    machine.require_memory(2 * size, f"Reading {table.where}", "Keep fewer rows.")
    x, columns = np.empty((len(table.rows), len(schema.columns))), []
    names = {key(name): name for name in table.columns}
    for position, column in enumerate(schema.columns):
        own = dataclasses.replace(column, name=names[key(column.name)])
        if column.date_order:
            missing = numbers(table, own, "point")[1]
            x[:, position], order = dates.read_dates(table, own.name, missing, column.date_order)
            column = dataclasses.replace(column, date_order=order)
        elif column.levels is None:
            x[:, position] = _quantities(table, own, schema.decimal or "point")
        else:
            x[:, position], levels = _categories(table, own)
            column = dataclasses.replace(column, levels=levels)
        columns.append(column)
    return x, dataclasses.replace(schema, columns=tuple(columns))


def read_like(
    table: Table, schema: Schema, decimal: str | None
) -> tuple[np.ndarray, Schema] | None:
    """`read_inputs` for more rows of a known table, or None if a column is lacking.

    Args:
        table: Its columns may stand in any order, and others are ignored.
        schema: The known table's.
        decimal: The mark, if a flag gives it.
    """
    names = {key(name): name for name in table.columns}
    if lacking := [repr(c.name) for c in schema.columns if key(c.name) not in names]:
        table.problems.append(
            f"the input columns {listed(lacking)} are lacking. It has: "
            f"{listed(list(table.columns))}"
        )
        return None
    if decimal is None and table.separator == schema.separator:
        decimal = schema.decimal
    numeric = [names[key(column.name)] for column in schema.columns if column.is_numeric]
    decimal = decimal or numerals.decimal_mark(table, numeric, usual=schema.decimal)
    return read_inputs(table, dataclasses.replace(schema, decimal=decimal))


def check_categories(table: Table, x: np.ndarray, schema: Schema) -> None:
    """Notes the columns with too many categories to encode, or with text that seldom repeats."""
    total = 0
    for position, levels in schema.levels.items():
        name, present = schema.columns[position].name, np.count_nonzero(~np.isnan(x[:, position]))
        has = (
            f"column {name!r} has {len(levels):,} different values, such as {levels[0][:60]!r}"
            if levels
            else ""
        )
        seldom_repeats = (
            len(levels) > max(_FEW_CATEGORIES, present / 2) or len(levels) == present > 7
        )
        too_many = (seldom_repeats and name not in table.declared) or len(levels) > MOST_CATEGORIES
        if too_many and dates.look_like_dates(levels):
            table.problems.append(_holds_dates(name, levels[0]))
        elif too_many and (unit := _unit(levels)):
            table.problems.append(
                f"column {name!r} has {unit!r} after each number, as in {levels[0]!r}. Remove it, "
                "or leave the column out with --ignore_columns"
            )
        elif too_many and repeating_ids.is_repeating_id(name, x[:, position]):
            table.problems.append(
                f"{has}, and looks like an id that repeats. Keep each id's rows together with "
                "--group_column, or leave it out with --ignore_columns"
            )
        elif seldom_repeats and name not in table.declared:
            table.problems.append(
                f"{has}, in {present:,} cells: names or free text, not categories. Leave it out "
                "with --ignore_columns"
            )
        elif len(levels) > MOST_CATEGORIES:
            table.problems.append(
                f"{has}, and the limit is {MOST_CATEGORIES:,} categories. Merge some, or leave it "
                "out with --ignore_columns. If they are ids, give it as --group_column"
            )
        else:
            total += len(levels)
    if total > MOST_ONE_HOT_COLUMNS:
        table.problems.append(
            f"the categories would make {total:,} columns, and the limit is "
            f"{MOST_ONE_HOT_COLUMNS:,}. Leave some out with --ignore_columns"
        )


def unmatched_markers(table: Table, schema: Schema) -> list[str]:
    """Those of `--missing_values` that make no cell missing that would not be anyway."""

    def matches(column: Column, marker: str) -> bool:
        without, with_it = (
            numbers(table, Column(column.name, markers=markers), schema.decimal or "point")[1].sum()
            for markers in ((), (marker,))
        )
        return with_it > without

    markers = dict.fromkeys(marker for column in schema.columns for marker in column.markers)
    return [
        marker
        for marker in markers
        if not numerals.is_missing(marker)
        and not any(
            matches(column, marker) for column in schema.columns if marker in column.markers
        )
    ]


def _unit(levels: Sequence[str]) -> str | None:
    """What follows the number in most of some texts, such as kg."""
    found = (re.fullmatch(r"[-+]?[\d.,]*\d ?(\D{1,8})", level) for level in levels)
    units = collections.Counter(match[1] for match in found if match).most_common(1)
    return units[0][0] if units and 2 * units[0][1] > len(levels) else None


def _holds_dates(name: str, example: str) -> str:
    return (
        f"column {name!r} holds dates, such as {example!r}. {dates.ADVICE}, or leave it out with "
        "--ignore_columns"
    )


def _quantities(table: Table, column: Column, decimal: str) -> np.ndarray:
    values, missing = numbers(table, column, decimal)
    if (others := np.isnan(values) & ~missing).any():
        codes, texts = distinct(table.columns[column.name].filter(others))
        if dates.look_like_dates(texts) and 2 * others.sum() > np.count_nonzero(~missing):
            table.problems.append(_holds_dates(column.name, texts[0]))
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
    found = [None if is_absent(text, column.markers) else _level(text) for text in texts]
    known = column.levels or ()
    levels = (*known, *sorted({level for level in found if level is not None} - set(known)))
    positions: dict[str | None, int] = {level: i for i, level in enumerate(levels)}
    return np.array([positions.get(level, np.nan) for level in found], float)[codes], levels


def _level(text: str) -> str:
    """One spelling for what pandas and spreadsheets rewrite: 03 and 3.0 are 3, and TRUE is true."""
    if whole := re.fullmatch(r"(-?)0*([0-9]+)([.,]0{1,2})?", text):
        return whole[1] + whole[2]
    return text.lower() if text.lower() in _BOOLEANS else text
