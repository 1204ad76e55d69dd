"""Gives each of a table's columns its role, and makes a `Source` of the table."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from tasks.checks import repeats
from tasks.read import columns, dates, images, nested, numerals, review
from tasks.read.reading import require_few_cells
from tasks.read.table import Table, require_sound
from tasks.settings import ReadSettings
from tasks.source import CLIENT_NAMES, LABEL_NAMES, MOST_CLIENTS, Column, Layout, Schema, Source
from tasks.wording import key, listed
from tff_wide.errors import UserError

# Under label, client, group and time, where the table has them. More targets are label 2, ...
_Roles = dict[str, Column]


def to_source(table: Table, test: Table | None, settings: ReadSettings) -> Source:
    """Every column but the label, the ids, the time and those that are left out is an input."""
    require_few_cells(table.where, table.frame.size)
    ignored = _named(table, "ignore_columns", settings.ignore_columns)
    _named(table, "keep_columns", [name for name in settings.keep_columns if name != "*"])
    roles = _roles(table, settings)
    taken, labels = {column.name for column in roles.values()}, _labels(roles)
    if client := roles.get("client"):
        columns.require_few(table, client.name, "clients")
    for label in labels[:1]:
        kind = columns.kind_of(table.frame[label.name].iloc[:1000], label.markers)
        if settings.task == "classification" or kind == "text":
            columns.require_few(table, label.name, "classes")
    parts: dict[str, Any] = {"labelled_train": _drop_unlabelled(table, roles, settings)}
    nested.spread_lists(table, set(table.nested) - {*ignored, *taken})
    schema = _schema(table, roles, ignored, settings)
    named = [roles[role] for role in ("label", "client", "group") if role in roles]
    for column in (*named, *(column for column in schema.columns if column.levels is not None)):
        if not settings.keeps(column.name):
            most = MOST_CLIENTS if column in named else columns.MOST_CATEGORIES
            review.respell(table, column.name, most=most)
    if not (pictures := nested.image_column(table, [column.name for column in schema.columns])):
        x, schema = columns.read_inputs(table, schema)
    task = "regression" if labels[1:] else settings.task
    y = _read_labels(table, labels, schema.decimal, task) if labels else None
    parts |= _read_ids(table, roles, "train", settings) | {"y_train": y}
    if not pictures and schema.columns:
        is_text = y is not None and y.dtype.kind == "U"
        is_sound = not is_text or columns.are_classes(table, labels[0], schema.decimal, task)
        ids = [] if test else [name for name in ignored if name not in {*taken, *table.nested}]
        known = y if is_sound else None, parts.get("client_train"), labels, ids
        x, schema = review.inputs_and_labels(table, x, schema, *known, settings)
    if test and labels:
        test.where = test.where.replace("The DataFrame", "The test DataFrame")
        schema = _read_test(test, schema, roles, parts, settings)
        if bool(pictures) == ("x_test" in parts):
            test.problems.append("only one of the training and the test set has images as inputs")
    tables = [table, *filter(None, [test])]
    if not (pictures or any(one.problems for one in tables) or settings.rows_are_separate):
        group = roles["group"].name if "group" in roles else None
        group = None if group and settings.keeps(group) else group
        table.questions += repeats.about_the_test_set(Source(x, **parts), group)
    require_sound(*tables)
    assert y is not None  # its lack is a problem
    parts["notes"] = tuple(dict.fromkeys(note for one in tables for note in one.notes))
    parts["given_labels"] = columns.given_labels(table, labels[0].name, y) if y.ndim == 1 else {}
    if pictures:
        x = nested.decode(table, pictures, settings.image_size)
        if test:
            tested = nested.decode(test, test.find(pictures)[0], settings.image_size)
            x, parts["x_test"] = images.alike(x, tested)
        return Source(x, **parts).arranged(Layout.of(x.shape[1:], settings, decoded=True))
    source = Source(x, schema=schema, **parts)
    return _in_shape(source, schema, settings) if settings.input_shape else source


def _in_shape(source: Source, schema: Schema, settings: ReadSettings) -> Source:
    if source.needs_encoding:
        rows = [x for x in (source.x_train, source.x_test) if x is not None]
        gaps = np.isnan(np.vstack(rows)).any(axis=0)
        names = [repr(c.name) for i, c in enumerate(schema.columns) if gaps[i] or not c.is_numeric]
        raise UserError(
            f"--input_shape needs a number in every cell, but {listed(names)} hold "
            "categories, dates or missing cells. Fill them, or give --ignore_columns."
        )
    return source.arranged(Layout.of(source.x_train.shape[1:], settings))


def _labels(roles: _Roles) -> list[Column]:
    return [column for role, column in roles.items() if role.startswith("label")]


def _read_labels(table: Table, labels: list[Column], decimal: str | None, task: str) -> np.ndarray:
    """[rows]; or for several columns, which must be numbers, [rows, targets]."""
    if len(labels) == 1:
        return columns.read_labels(table, labels[0], decimal, task)
    return np.column_stack([columns.read_labels(table, c, decimal, "regression") for c in labels])


def markers(table: Table, missing_values: Sequence[str]) -> dict[str, tuple[str, ...]]:
    """`--missing_values` by column. COLUMN:VALUE goes to that column alone."""
    by_column: dict[str, tuple[str, ...]] = dict.fromkeys(table.frame, ())
    for item in missing_values:
        cuts = [item[: colon.start()] for colon in re.finditer(":", item)] or [""]
        prefix = next(filter(table.find, reversed(cuts)), cuts[-1])
        value = item[len(prefix) + 1 :]
        if (
            not (named := table.find(prefix)) and prefix and not prefix[0].isdigit()
        ):  # 0:00 is a time
            _named(table, "missing_values", [prefix])
        for name in named or table.frame:
            by_column[name] += (value.strip() if named else item,)
    return by_column


def _named(table: Table, flag: str, names: Sequence[str]) -> list[str]:
    """The columns that a flag names. One that the table lacks is a problem."""
    if unknown := [name for name in names if not table.find(name)]:
        table.problems.append(
            f"--{flag}={','.join(unknown)}: there is no such column. The columns are: "
            f"{listed(list(table.frame))}"
        )
    return table.find(*names)


def _roles(table: Table, settings: ReadSettings) -> _Roles:
    """The column that each role's flag names, or else the one with a usual name."""
    names = {"label": table.label} if table.label else _several_labels(table, settings)
    usual = {"label": LABEL_NAMES, "client": CLIENT_NAMES, "group": (), "time": ()}
    for role in (role for role in usual if role not in names):
        given = getattr(settings, flag := f"{role}_column")
        if role == "group" and key(given or "") == "none" and not table.find(given):
            continue
        if given:
            fitting = _named(table, flag, [given])
        else:
            fitting = [name for name in table.find(*usual[role]) if name != names.get("label")]
        if len(fitting) > 1:
            table.problems.append(f"give --{flag}, as it could be {fitting[0]!r} or {fitting[1]!r}")
        elif fitting == [names.get("label")]:
            raise UserError(f"--label_column and --{flag} both name {fitting[0]!r}.")
        elif fitting:
            names[role] = fitting[0]
        elif role == "label" and not given:
            table.problems.append(f"give --label_column, one of: {listed(list(table.frame))}")
    missing = markers(table, settings.missing_values)
    return {role: Column(n, None, missing[n], settings.date_order) for role, n in names.items()}


def _several_labels(table: Table, settings: ReadSettings) -> dict[str, str]:
    """The roles of a `--label_column` such as heat,cool, unless one column has that name."""
    given = [name for name in (settings.label_column or "").split(",") if name.strip()]
    if len(given) < 2 or table.find(settings.label_column):
        return {}
    _named(table, "label_column", given)
    names = dict.fromkeys(name for wanted in given for name in table.find(wanted))
    return {f"label {i + 1}" if i else "label": name for i, name in enumerate(names)}


def _drop_unlabelled(table: Table, roles: _Roles, settings: ReadSettings) -> np.ndarray | None:
    """Under `--drop_unlabelled`, leaves those rows out, and returns a mask of the others."""
    if not (settings.drop_unlabelled and (label := roles.get("label"))):
        return None
    decimal = settings.decimal or numerals.decimal_mark(table, [label.name], usual="point")
    lacks = [
        columns.absent_ids(table, column, role)
        if role in ("client", "group")
        else columns.numbers(table, column, decimal)[1]
        for role, column in roles.items()
    ]
    labelled = ~np.any(lacks, axis=0)
    if not labelled.any():
        raise UserError(f"{table.where}: no row has a label in the column {label.name!r}.")
    table.frame = table.frame[labelled]
    return labelled


def _schema(table: Table, roles: _Roles, ignored: list[str], settings: ReadSettings) -> Schema:
    """The inputs' columns, with no levels yet. The time may be one, by `--date_columns`."""
    table.declared += _named(table, "categorical_columns", settings.categorical_columns)
    dated = _named(table, "date_columns", settings.date_columns)
    others = {*ignored, *(column.name for role, column in roles.items() if role != "time")}
    if clashing := [name for name in dated if name in others]:
        table.problems.append(
            f"--date_columns makes inputs of {listed(clashing)}, and another flag says otherwise"
        )
    missing, inputs = markers(table, settings.missing_values), []

    def is_numeric(name: str) -> bool:
        return columns.kind_of(table.frame[name], missing[name]) != "text"

    for name in table.frame:
        if name in dated:
            inputs.append(Column(name, None, missing[name], settings.date_order or dates.OPEN))
        elif name not in others and not ("time" in roles and name == roles["time"].name):
            levels = None if name not in table.declared and is_numeric(name) else ()
            inputs.append(Column(name, levels, missing[name]))
            table.declared += [name] if levels is not None and settings.keeps(name) else []
    if not inputs:
        table.problems.append("no input column is left")
    voters = [column.name for column in inputs if column.is_numeric]
    voters += [label.name for label in _labels(roles) if is_numeric(label.name)]
    decimal = settings.decimal or numerals.decimal_mark(table, voters)
    return Schema(tuple(inputs), decimal, table.separator, settings.encoding, settings.column_names)


def _read_ids(table: Table, roles: _Roles, part: str, settings: ReadSettings) -> dict[str, Any]:
    """The clients, groups and times, as `Source` names them. `roles` learns the times' order."""
    ids = {}
    if client := roles.get("client"):
        ids["client"] = columns.read_ids(table, client, "client", settings.keeps(client.name))
    if group := roles.get("group"):
        ids["group"] = (
            ids["client"] if group == client else columns.read_ids(table, group, "group", True)
        )
    if time := roles.get("time"):
        ids["time"], roles["time"] = columns.read_times(table, time, settings.decimal)
    return {f"{role}_{part}": values for role, values in ids.items()}


def _read_test(
    table: Table, schema: Schema, trained: _Roles, parts: dict[str, Any], settings: ReadSettings
) -> Schema:
    """Adds a test table to `parts`, and returns `schema` with its categories. It needs no ids."""
    roles = {
        r: dataclasses.replace(c, name=n) for r, c in trained.items() for n in table.find(c.name)
    }
    parts["labelled_test"] = _drop_unlabelled(table, roles, settings)
    names, read = [column.name for column in schema.columns], schema
    nested.spread_lists(table, table.find(*(name.rpartition("[")[0] for name in names)))
    if len(names) > 1 or not nested.image_column(table, table.find(*names)):
        parts["x_test"], read = columns.read_like(table, schema, settings.decimal)
    if lacking := [column.name for column in _labels(trained) if not table.find(column.name)]:
        table.problems.append(f"the label's column {lacking[0]!r} is lacking")
        return schema
    is_text, labels = parts["y_train"].dtype.kind == "U", _labels(roles)
    for role, part in (("label", "y_train"), ("client", "client_train"), ("group", "group_train")):
        if role in roles and parts[part].dtype.kind == "U" and not settings.keeps(roles[role].name):
            review.respell(table, roles[role].name, np.unique(parts[part]).tolist())
    decimal = read.decimal or numerals.decimal_mark(table, [label.name for label in labels])
    y = _read_labels(table, labels, decimal, "classification" if is_text else "regression")
    parts["y_test"] = columns.read_texts(table, labels[0].name) if is_text else y
    parts |= _read_ids(table, roles, "test", settings)
    return dataclasses.replace(schema, columns=read.columns)
