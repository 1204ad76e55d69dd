"""Gives each of a table's columns its role, and makes a `Source` of the table."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from tasks.read import columns, dates, images, nested, numerals, repeating_ids
from tasks.read.table import Table, distinct, require_sound
from tasks.settings import ReadSettings
from tasks.source import CLIENT_NAMES, LABEL_NAMES, Column, Layout, Schema, Source
from tasks.wording import listed
from tff_wide.errors import UserError

_Roles = dict[str, Column]  # under label, client, group and time, where the table has them


def to_source(table: Table, test: Table | None, settings: ReadSettings) -> Source:
    """Every column but the label, the ids, the time and the ignored ones is an input."""
    ignored = _named(table, "ignore_columns", settings.ignore_columns)
    roles = _roles(table, settings)
    taken = {column.name for column in roles.values()}
    parts: dict[str, Any] = {"labelled_train": _drop_unlabelled(table, roles, settings)}
    nested.spread_lists(table, set(table.nested) - {*ignored, *taken})
    schema = _schema(table, roles, ignored, settings)
    if not (pictures := nested.image_column(table, [column.name for column in schema.columns])):
        x, schema = columns.read_inputs(table, schema)
        columns.check_categories(table, x, schema)
    if label := roles.get("label"):
        parts["y_train"] = y = columns.read_labels(table, label, schema.decimal, settings.task)
    parts |= _read_ids(table, roles, "train", settings)
    if test and label:
        test.where = test.where.replace("The DataFrame", "The test DataFrame")
        schema = _read_test(test, schema, roles, parts, settings)
        if bool(pictures) == ("x_test" in parts):
            test.problems.append("only one of the training and the test set has images as inputs")
    require_sound(*filter(None, (table, test)))
    assert label  # its lack is a problem
    for name in ignored if test is None and "group" not in roles else ():
        ids = distinct(table.frame[name])[0]  # leaving an id out does not keep its rows together
        repeats = name not in taken and repeating_ids.is_repeating_id(name, ids)
        if repeats and repeating_ids.share_labels(ids, y):
            fault = "rows with one id have like labels"
            table.warnings.append(repeating_ids.warning(name, "ignored column", fault))
    parts["warnings"] = tuple(dict.fromkeys([*table.warnings, *(test.warnings if test else ())]))
    parts["given_labels"] = columns.given_labels(table, label.name, y)
    if pictures:
        x = nested.decode(table, pictures, settings.image_size)
        if test:
            tested = nested.decode(test, test.find(pictures)[0], settings.image_size)
            x, parts["x_test"] = images.alike(x, tested)
        return Source(x, **parts).arranged(Layout.of(x.shape[1:], settings, decoded=True))
    source = Source(x, schema=schema, **parts)
    if settings.input_shape and source.needs_encoding:
        gaps = np.isnan(np.vstack([x, parts.get("x_test", x[:0])])).any(axis=0)
        names = [repr(c.name) for i, c in enumerate(schema.columns) if gaps[i] or not c.is_numeric]
        raise UserError(
            f"--input_shape needs a number in every cell, but {listed(names)} hold "
            "categories, dates or missing cells. Fill them, or give --ignore_columns."
        )
    return source.arranged(Layout.of(x.shape[1:], settings)) if settings.input_shape else source


def markers(table: Table, missing_values: Sequence[str]) -> dict[str, tuple[str, ...]]:
    """`--missing_values` by column. COLUMN:VALUE goes to that column alone."""
    by_column: dict[str, tuple[str, ...]] = dict.fromkeys(table.frame, ())
    for item in missing_values:
        prefix, _, value = item.rpartition(":")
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
    names = {"label": table.label} if table.label else {}
    usual = {"label": LABEL_NAMES, "client": CLIENT_NAMES, "group": (), "time": ()}
    for role in (role for role in usual if role not in names):
        if given := getattr(settings, flag := f"{role}_column"):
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


def _drop_unlabelled(table: Table, roles: _Roles, settings: ReadSettings) -> np.ndarray | None:
    """Under `--drop_unlabelled`, leaves those rows out, and returns a mask of the others."""
    if not (settings.drop_unlabelled and (label := roles.get("label"))):
        return None
    decimal = settings.decimal or numerals.decimal_mark(table, [label.name], usual="point")
    labelled = ~columns.numbers(table, label, decimal)[1]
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
    if not inputs:
        table.problems.append("no input column is left")
    voters = [column.name for column in inputs if column.is_numeric]
    voters += [label.name] if (label := roles.get("label")) and is_numeric(label.name) else []
    decimal = settings.decimal or numerals.decimal_mark(table, voters)
    return Schema(tuple(inputs), decimal, table.separator, settings.encoding, settings.column_names)


def _read_ids(table: Table, roles: _Roles, part: str, settings: ReadSettings) -> dict[str, Any]:
    """The clients, groups and times, as `Source` names them. `roles` learns the times' order."""
    ids = {}
    if client := roles.get("client"):
        ids["client"] = columns.read_ids(table, client, "client")
    if group := roles.get("group"):
        ids["group"] = ids["client"] if group == client else columns.read_ids(table, group, "group")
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
    if not (label := roles.get("label")):
        table.problems.append(f"the label's column {trained['label'].name!r} is lacking")
        return schema
    is_text = parts["y_train"].dtype.kind == "U"
    decimal = read.decimal or numerals.decimal_mark(table, [label.name])
    y = columns.read_labels(table, label, decimal, "classification" if is_text else "regression")
    parts["y_test"] = columns.read_texts(table, label.name) if is_text else y
    parts |= _read_ids(table, roles, "test", settings)
    return dataclasses.replace(schema, columns=read.columns)
