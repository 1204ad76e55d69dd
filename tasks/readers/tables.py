"""Turns a table into inputs, labels and client ids."""

import dataclasses
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np
import pandas as pd

from tasks import repeating_ids
from tasks.layout import Layout
from tasks.readers import dataframes, dates, input_columns, labels_and_ids, numerals, text_files
from tasks.readers.cells import Table, distinct, require_sound
from tasks.schema import CLIENT_NAMES, LABEL_NAMES, Column, Schema
from tasks.settings import Origin, TaskSettings
from tasks.source import Source
from tasks.wording import listed
from tff_wide.errors import UserError

_LOG = logging.getLogger(__name__)

TableLike: TypeAlias = Path | pd.DataFrame


class _Roles(NamedTuple):
    """The columns that are not inputs, or not only inputs."""

    label: Column | None
    client: Column | None
    group: Column | None
    time: Column | None
    ignored: list[str]


def read_tables(train: TableLike, test: TableLike | None, settings: TaskSettings) -> Source:
    """Every column but the label, the ids, the time and the ignored ones is an input.

    Args:
        train: A text file, a Parquet file or a DataFrame.
        test: Another, as the test set.
        settings: Those of reading.
    """
    wanted = [settings.label_column] if settings.label_column else list(LABEL_NAMES)
    wanted += filter(None, (settings.client_column, settings.group_column, settings.time_column))
    wanted += settings.date_columns
    table = open_table(train, wanted, settings.encoding, settings.column_names)
    markers = _markers(table, settings.missing_values)
    roles = _roles(table, markers, settings)
    label, labelled = roles.label, None
    if label and settings.drop_unlabelled:
        labelled = labels_and_ids.drop_unlabelled(table, label, settings.decimal)
    x, schema = input_columns.read_inputs(table, _schema(table, roles, markers, settings))
    input_columns.check_categories(table, x, schema)
    y = (
        labels_and_ids.read_labels(table, label, schema.decimal or "point", settings.task)
        if label
        else x
    )
    source = Source(x, y, schema=schema, labelled_train=labelled)
    if roles.client:
        ids, warnings = labels_and_ids.read_clients(table, roles.client.name)
        source = dataclasses.replace(source, client_train=ids).warned(*warnings)
    if roles.group:
        source = dataclasses.replace(source, group_train=_groups(table, roles, source.client_train))
    if roles.time:
        times, column = labels_and_ids.read_times(table, roles.time, settings.decimal)
        source, roles = dataclasses.replace(source, time_train=times), roles._replace(time=column)
    if test is None or label is None:
        require_sound(table)
    else:
        other = open_table(test, wanted, settings.encoding, settings.column_names)
        other.where = other.where.replace("The DataFrame", "The test DataFrame")
        source = _with_test(source, schema, other, roles, settings)
        require_sound(table, other)
    assert label is not None  # its lack is a problem
    for marker in input_columns.unmatched_markers(table, schema):
        if not (settings.drop_unlabelled and marker in label.markers):
            _LOG.warning("--missing_values has %r, which no input cell holds.", marker)
    if test is None and not roles.group:
        source = source.warned(*_ignored_ids(table, roles, y))
    source = dataclasses.replace(source, own_labels=labels_and_ids.own_labels(table, label.name, y))
    return _shaped(source, settings) if settings.input_shape else source


def open_table(
    given: TableLike, wanted: Sequence[str], encoding: str | None, column_names: Sequence[str]
) -> Table:
    """The cells of a file or a DataFrame. The other arguments are those of `read_cells`."""
    if isinstance(given, pd.DataFrame):
        return dataframes.from_frame(given, "The DataFrame", wanted)
    try:
        if Origin.of(str(given)) is Origin.PARQUET:
            return dataframes.from_frame(dataframes.read_parquet(given), str(given), wanted)
        return text_files.read_cells(given, wanted, encoding, column_names)
    except OSError as error:
        raise UserError(f"{given} cannot be read: {error.strerror or error}.") from error


def _roles(table: Table, markers: dict[str, tuple[str, ...]], settings: TaskSettings) -> _Roles:
    ignored = _named(table, "ignore_columns", settings.ignore_columns)
    label = _role(table, "label_column", settings.label_column, LABEL_NAMES, [])
    client = _role(table, "client_column", settings.client_column, CLIENT_NAMES, [label])
    group = _role(table, "group_column", settings.group_column, (), [])
    time = _role(table, "time_column", settings.time_column, (), [])
    if label is None and not settings.label_column and not table.find(*LABEL_NAMES):
        table.problems.append(f"give --label_column, one of: {listed(list(table.columns))}")
    for flag, name in (("client", client), ("group", group), ("time", time)):
        if label and label == name:
            raise UserError(f"--label_column and --{flag}_column both name {label!r}.")

    def column(name: str | None, date_order: str | None = None) -> Column | None:
        return Column(name, markers=markers[name], date_order=date_order) if name else None

    timed = column(time, settings.date_order)
    return _Roles(column(label), column(client), column(group), timed, ignored)


def _schema(
    table: Table, roles: _Roles, markers: dict[str, tuple[str, ...]], settings: TaskSettings
) -> Schema:
    """The inputs' columns, with no levels yet."""
    table.declared += _named(table, "categorical_columns", settings.categorical_columns)
    dated = _named(table, "date_columns", settings.date_columns)
    others = {column.name for column in roles[:3] if column}.union(roles.ignored)
    if clashing := [name for name in dated if name in others]:
        table.problems.append(
            f"--date_columns makes inputs of {listed(clashing)}, and another flag says otherwise"
        )
    inputs = []
    for name, cells in table.columns.items():
        if name in dated:
            inputs.append(Column(name, None, markers[name], settings.date_order or dates.OPEN))
        elif name not in others and not (roles.time and name == roles.time.name):
            numeric = name not in table.declared and input_columns.holds_numbers(
                cells, markers[name]
            )
            inputs.append(Column(name, None if numeric else (), markers[name]))
    if not inputs:
        table.problems.append("no input column is left")
    voters = [column.name for column in inputs if column.is_numeric]
    if (label := roles.label) and input_columns.holds_numbers(
        table.columns[label.name], label.markers
    ):
        voters.append(label.name)
    decimal = settings.decimal or numerals.decimal_mark(table, voters)
    return Schema(tuple(inputs), decimal, table.separator, settings.encoding, settings.column_names)


def _groups(table: Table, roles: _Roles, clients: np.ndarray | None) -> np.ndarray | None:
    if roles.group and roles.client and roles.group.name == roles.client.name:
        return clients
    return labels_and_ids.read_groups(table, roles.group) if roles.group else None


def _ignored_ids(table: Table, roles: _Roles, y: np.ndarray) -> Iterator[str]:
    """Leaving an id out does not keep its rows apart."""
    for name in roles.ignored:
        if name not in [column.name for column in roles[:4] if column]:
            ids = distinct(table.columns[name])[0]
            if repeating_ids.is_repeating_id(name, ids) and repeating_ids.share_labels(ids, y):
                yield (
                    f"The ignored column {name!r} looks like an id that repeats, and rows with one "
                    f"id have like labels. {repeating_ids.advice(name)}"
                )


def _named(table: Table, flag: str, names: Sequence[str]) -> list[str]:
    if unknown := [name for name in names if not table.find(name)]:
        table.problems.append(
            f"--{flag}={','.join(unknown)}: there is no such column. The columns are: "
            f"{listed(list(table.columns))}"
        )
    return table.find(*names)


def _role(
    table: Table, flag: str, given: str | None, usual: Sequence[str], taken: Sequence[str | None]
) -> str | None:
    """The column that a flag names, or else the one with a usual name that is not `taken`."""
    if given:
        return next(iter(_named(table, flag, [given])), None)
    found = [name for name in table.find(*usual) if name not in taken]
    if len(found) > 1:
        table.problems.append(f"give --{flag}, as it could be {found[0]!r} or {found[1]!r}")
    return found[0] if len(found) == 1 else None


def _markers(table: Table, missing_values: Sequence[str]) -> dict[str, tuple[str, ...]]:
    """`--missing_values` by column. COLUMN:VALUE goes to that column alone."""
    markers: dict[str, tuple[str, ...]] = dict.fromkeys(table.columns, ())
    for item in missing_values:
        prefix, _, value = item.rpartition(":")
        if prefix and not prefix[0].isdigit() and not table.find(prefix):
            _named(table, "missing_values", [prefix])
        own = table.find(prefix) if prefix else []
        for name in own or table.columns:
            markers[name] += (value.strip() if own else item,)
    return markers


def _with_test(
    source: Source, schema: Schema, table: Table, roles: _Roles, settings: TaskSettings
) -> Source:
    """Adds a second table as the test set. It need have no clients, groups or times."""

    def own(column: Column | None) -> Column | None:
        found = table.find(column.name) if column else []
        return dataclasses.replace(column, name=found[0]) if column and found else None

    assert roles.label is not None
    label, client, group, time = map(own, roles[:4])
    labelled = None
    if label and settings.drop_unlabelled:
        labelled = labels_and_ids.drop_unlabelled(table, label, settings.decimal)
    inputs = input_columns.read_like(table, schema, settings.decimal)
    if label is None:
        table.problems.append(f"the label's column {roles.label.name!r} is lacking")
    if inputs is None or label is None:
        return source
    x, read = inputs
    decimal = read.decimal or numerals.decimal_mark(table, [label.name]) or "point"
    if source.y_train.dtype.kind == "U":
        labels_and_ids.read_labels(table, label, decimal, "classification")
        y = labels_and_ids.as_text(table, label.name)
    else:
        y = labels_and_ids.read_labels(table, label, decimal, "regression")
    clients = labels_and_ids.read_clients(table, client.name)[0] if client else None
    return dataclasses.replace(
        source,
        x_test=x,
        y_test=y,
        client_test=clients,
        group_test=_groups(table, _Roles(label, client, group, time, []), clients),
        time_test=labels_and_ids.read_times(table, time, settings.decimal)[0] if time else None,
        labelled_test=labelled,
        schema=dataclasses.replace(schema, columns=read.columns),
    )


def _shaped(source: Source, settings: TaskSettings) -> Source:
    assert source.schema is not None
    if source.needs_encoding:
        parts = [x for x in (source.x_train, source.x_test) if x is not None]
        gaps = np.any([np.isnan(x).any(axis=0) for x in parts], axis=0)
        pairs = zip(source.schema.columns, gaps, strict=True)
        names = [repr(column.name) for column, gap in pairs if gap or not column.is_numeric]
        raise UserError(
            f"--input_shape needs a number in every cell, but {listed(names)} hold "
            "categories, dates or missing cells. Fill them, or give --ignore_columns."
        )
    return source.arranged(Layout.of(source.x_train.shape[1:], settings))
