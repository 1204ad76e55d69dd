"""Reads a table's columns: as numbers, categories or dates, or as labels, ids or times."""

import collections
import dataclasses
import re
from collections.abc import Collection, Sequence

import numpy as np
import pandas as pd

from tasks.checks import spelling
from tasks.checks.asking import question
from tasks.read import dates, numerals
from tasks.read.table import Table, as_text, distinct, in_arrow, matches, written
from tasks.source import MOST_CLASSES, MOST_CLIENTS, Column, Label, Schema, number
from tasks.wording import key, listed
from tff_wide.errors import UserError

MOST_CATEGORIES = 1000
MOST_ONE_HOT_COLUMNS = 10_000
_FEW_CATEGORIES, _FEW_NAMES = 20, 7
_QUANTITY = r"[<>~≤≥]?=?\s*[-+]?\d[\d.,:]*\s*\D{0,12}"
_BOOLEANS = {"true": 1.0, "false": 0.0}
# As the ends and the bands of a scale are written: 3+, <1, 2-4, 5 or more.
_BAND = re.compile(
    r"[<>≤≥]=? ?\d.*|\d[\d.,]* ?(\+|(-|–|to) ?\d[\d.,]*|(or |and )?(more|plus|over|less|under))",
    re.I,
)
# Wider than what can be read, so that amounts and shares are refused and never become categories.
_LIKE_A_NUMBER = (
    r"^[\s\pZ]*[-+−(]?[\p{Sc}\pZ]*-?[.,]?\p{Nd}"
    r"[\p{Nd}.,'’\s\pZ]*([eE][-+]?\d+)?[%\p{Sc})]?[\s\pZ]*$"
)


def kind_of(cells: pd.Series, markers: Sequence[str]) -> str:
    """What a column holds: `nothing`, `text` or `numbers`.

    It holds numbers if at least half of its cells, or most of its different values, are numbers;
    but not if those are a few steps of a scale whose others are bands.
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
    if len(figures) <= _FEW_CATEGORIES and all(map(_BAND.fullmatch, words)):
        return "text"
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


def names_rows(cells: np.ndarray, levels: Sequence[str]) -> bool:
    """Whether a column of categories has another text in each row, as names and ids do."""
    all_differ = len(levels) == np.count_nonzero(~np.isnan(cells)) > _FEW_NAMES
    return all_differ and not (dates.look_like_dates(levels) or _look_like_quantities(levels))


def check_categories(
    table: Table, x: np.ndarray, schema: Schema, asked: Collection[str]
) -> list[str]:
    """Asks about text that may be no categories, and returns the columns that hold dates.

    Of the columns that have been `asked` about already, it only asks if they do.
    """
    total, dated = 0, []
    for position, levels in schema.levels.items():
        name, present = schema.columns[position].name, np.count_nonzero(~np.isnan(x[:, position]))
        is_open, has = name not in table.declared, f"The column {name!r} has {len(levels):,} values"
        answers = {f"--ignore_columns={name}": "to leave it out"}
        if len(levels) <= MOST_CATEGORIES:
            answers[f"--categorical_columns={name}"] = "to take each as a category"
            total += len(levels)
        if (is_open or len(levels) > MOST_CATEGORIES) and dates.look_like_dates(levels):
            table.questions.append(dates.about(name, levels[0]))
            dated.append(name)
        elif name in asked:
            continue
        elif len(levels) > MOST_CATEGORIES:
            text = f"{has}, and the limit is {MOST_CATEGORIES:,} categories. Merge some; or:"
            answers[f"--group_column={name}"] = "if they are ids, whose rows belong together"
            table.questions.append(question("many_categories", text, answers))
        elif (
            is_open
            and _look_like_quantities(levels)
            and len(levels) > min(present - 1, _FEW_CATEGORIES) >= _FEW_NAMES
        ):
            text = f"{has} that look like quantities, such as {levels[0][:60]!r}. Write them as "
            table.questions.append(question("quantities", f"{text}plain numbers; or:", answers))
        elif is_open and len(levels) > max(_FEW_CATEGORIES, present / 2):
            text = f"{has} in {present:,} cells, such as {levels[0][:60]!r}: few of them repeat."
            answers[f"--group_column={name}"] = "if they are ids, whose rows belong together"
            table.questions.append(question("many_categories", text, answers))
    if total > MOST_ONE_HOT_COLUMNS:
        table.problems.append(
            f"the categories would make {total:,} columns, and the limit is "
            f"{MOST_ONE_HOT_COLUMNS:,}. Leave some out with --ignore_columns"
        )
    return dated


def _look_like_quantities(levels: Sequence[str]) -> bool:
    """Whether most are a number with a sign or a unit, as <5 or 12 mg, and no code such as 3f9a."""
    measures = sum(bool(re.fullmatch(_QUANTITY, level)) for level in levels[:200])
    return 2 * measures > len(levels[:200]) and not all(map(str.isdecimal, levels))


def _quantities(table: Table, column: Column, decimal: str) -> np.ndarray:
    values, missing = numbers(table, column, decimal)
    if (others := np.isnan(values) & ~missing).any():
        codes, texts = distinct(table.frame[column.name][others])
        if dates.look_like_dates(texts) and 2 * others.sum() > np.count_nonzero(~missing):
            table.questions.append(dates.about(column.name, texts[0]))
            return values
        values[others] = np.array([_BOOLEANS.get(text.lower(), np.nan) for text in texts])[codes]
    table.flag(
        column.name,
        ~np.isfinite(values) & ~missing,
        f"is not a finite number with a decimal {decimal}",
        "The model takes a number, true or false there, or an empty cell"
        if table.keeps_all
        else "Mend it or add it to --missing_values, or name the column in --categorical_columns "
        "or --ignore_columns",
    )
    return values


def _categories(table: Table, column: Column) -> tuple[np.ndarray, tuple[str, ...]]:
    codes, texts = distinct(table.cells(column.name))
    spelled = [None if is_absent(text, column.markers) else _level(text) for text in texts]
    known = column.levels or ()
    if known:  # more rows of a table, in which a level may be spelt otherwise
        usual = {spelling.plain(level): level for level in known} | {
            level: level for level in known
        }
        spelled = [
            text and (usual.get(text) or usual.get(spelling.plain(text), text)) for text in spelled
        ]
    levels = (*known, *sorted({level for level in spelled if level is not None} - set(known)))
    positions: dict[str | None, int] = {level: i for i, level in enumerate(levels)}
    return np.array([positions.get(level, np.nan) for level in spelled], float)[codes], levels


def positions(texts: Sequence[str], known: Sequence[str]) -> np.ndarray:
    """Each text's place among the `known`, if need be in another spelling; or else -1."""
    exact, alike = {name: i for i, name in enumerate(known)}, collections.defaultdict(list)
    for name, position in exact.items():
        alike[spelling.plain(_level(name))].append(position)
    loose = {name: places[0] for name, places in alike.items() if len(places) == 1}
    return np.array([exact.get(t, loose.get(spelling.plain(_level(t)), -1)) for t in texts], int)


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
        if not are_classes(table, column, decimal, task):
            remedy = "If it is a class, give --task=classification"
            table.flag(column.name, words, "is text among numbers", remedy)
        return read_texts(table, column.name)
    # Past 2⁵³ a float no longer tells whole numbers apart, and those are ids of classes.
    if task != "regression" and np.nanmax(np.abs(values), initial=0) > 2**53:
        texts = read_texts(table, column.name)
        return texts if len(np.unique(texts)) > len(np.unique(values)) else values
    return values


def are_classes(table: Table, column: Column, decimal: str | None, task: str) -> bool:
    """Whether labels with text among them are classes, and no numbers with a slip."""
    if task != "auto":
        return task == "classification"
    values, missing = numbers(table, column, decimal)
    most_are_words = 2 * np.isfinite(values).sum() <= np.count_nonzero(~missing)
    return most_are_words or kind_of(table.frame[column.name], column.markers) == "text"


def given_labels(table: Table, name: str, y: np.ndarray) -> dict[str, Label]:
    """Each class as the user knows it: as the DataFrame holds it, or as pandas would read it."""
    if len(pd.unique(y)) > MOST_CLASSES:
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
        name: value
        if isinstance(value, int | float) or (isinstance(value, str) and written(value) == name)
        else name
        for name, value in zip(names, values, strict=True)
    }


def read_texts(table: Table, name: str) -> np.ndarray:
    """A column as NumPy's text."""
    codes, texts = distinct(table.frame[name])
    return np.array(texts)[codes]


def absent_ids(table: Table, column: Column, role: str) -> np.ndarray:
    """A mask of the rows with no client or group. NA may be a client, unless it is a marker."""
    codes, texts = distinct(table.cells(column.name))
    is_client, markers = role == "client", {marker.casefold() for marker in column.markers}
    return np.array(
        [
            not t or t.casefold() in markers if is_client else is_absent(t, column.markers)
            for t in texts
        ]
    )[codes]


def require_few(table: Table, name: str, what: str) -> None:
    """Refuses at once a column with more `clients` or `classes` than the limit."""
    limit, remedy = {
        "clients": (MOST_CLIENTS, "Keep fewer, or name a coarser --client_column"),
        "classes": (MOST_CLASSES, "Merge some, or write quantities as plain numbers"),
    }[what]
    if (count := table.frame[name].nunique()) > limit:
        raise UserError(
            f"{table.where} has {count:,} {what} in the column {name!r}, and the limit is "
            f"{limit:,}. {remedy}.",
            "limit",
        )


def read_ids(table: Table, column: Column, role: str, is_kept: bool) -> np.ndarray:
    """The ids of clients or groups. They stay text: 01 is not 1. `is_kept` asks nothing of them."""
    name, missing = column.name, absent_ids(table, column, role)
    remedy = f"Give each row a {role}, or leave such rows out with --drop_unlabelled"
    table.flag(name, missing, "is a missing value", remedy)
    ids = read_texts(table, name)
    unclear = filter(numerals.is_missing, pd.unique(ids[~missing]).tolist())
    if not is_kept and (text := next(unclear, None)):
        answers = {f"--missing_values={name}:{text}\t--drop_unlabelled": "to leave its rows out"}
        answers[f"--keep_columns={name}"] = "if that is a client's name"
        text = f"The column {name!r} has {text!r}, which may mean that the client is unknown."
        table.questions.append(question("missing_client", text, answers))
    return ids


def read_times(table: Table, column: Column, decimal: str | None) -> tuple[np.ndarray, Column]:
    """Numbers as they are, or dates as seconds; and the column with its order of day and month."""
    name, (values, missing) = column.name, numbers(table, column, decimal)
    table.flag(
        name,
        missing,
        "is a missing value",
        "Give each row a time, or leave such rows out with --drop_unlabelled",
    )
    if dates.look_like_dates(distinct(table.frame[name][~missing].iloc[:1000])[1]):
        values, order = dates.read_dates(table, name, missing, column.date_order or dates.OPEN)
        return values, dataclasses.replace(column, date_order=order)
    if decimal is None and numerals.decimal_mark(table, [name]) == "comma":
        values = numbers(table, column, "comma")[0]
    remedy = "--time_column takes numbers, or dates such as 2024-01-31 14:30"
    table.flag(name, ~np.isfinite(values) & ~missing, "is no number and no date", remedy)
    return values, column
