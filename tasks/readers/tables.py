"""Turns a table into inputs, labels and client ids."""

import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import TypeAlias

import numpy as np
import pandas as pd

from tasks.layout import Layout
from tasks.readers import dataframes, input_columns, labels_and_ids, numerals, text_files
from tasks.readers.cells import Table, require_sound
from tasks.schema import CLIENT_NAMES, LABEL_NAMES, Column, Schema
from tasks.settings import Origin, TaskSettings
from tasks.source import Source
from tasks.wording import listed
from tff_wide.errors import UserError

_LOG = logging.getLogger(__name__)

TableLike: TypeAlias = Path | pd.DataFrame


def read_tables(train: TableLike, test: TableLike | None, settings: TaskSettings) -> Source:
    """Every column but the label, the client id and the ignored ones is an input.

    Args:
        train: A text file, a Parquet file or a DataFrame.
        test: Another, as the test set.
        settings: Those of reading.
    """
    wanted = [settings.label_column] if settings.label_column else list(LABEL_NAMES)
    wanted += [settings.client_column] if settings.client_column else []
    table = open_table(train, wanted, settings.encoding, settings.column_names)
    label, client, schema = _plan(table, settings)
    x, schema = input_columns.read_inputs(table, schema)
    input_columns.check_categories(table, x, schema)
    y = (
        labels_and_ids.read_labels(table, label, schema.decimal or "point", settings.task)
        if label
        else x
    )
    ids, warnings = labels_and_ids.read_clients(table, client) if client else (None, [])
    source = Source(x, y, client_train=ids, schema=schema, warnings=tuple(warnings))
    if test is None or label is None:
        require_sound(table)
    else:
        other = open_table(test, wanted, settings.encoding, settings.column_names)
        other.where = other.where.replace("The DataFrame", "The test DataFrame")
        source = _with_test(source, schema, other, label, client, settings)
        require_sound(table, other)
    assert label is not None  # its lack is a problem
    for marker in input_columns.unmatched_markers(table, schema):
        _LOG.warning("--missing_values has %r, which no input cell holds.", marker)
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


def _plan(table: Table, settings: TaskSettings) -> tuple[Column | None, str | None, Schema]:
    """The label's column, the clients' column, and the inputs' columns with no levels yet."""
    ignored = _named(table, "ignore_columns", settings.ignore_columns)
    label = _role(table, "label_column", settings.label_column, LABEL_NAMES, [])
    client = _role(table, "client_column", settings.client_column, CLIENT_NAMES, [label])
    if label is None and not settings.label_column and not table.find(*LABEL_NAMES):
        table.problems.append(f"give --label_column, one of: {listed(list(table.columns))}")
    if label and label == client:
        raise UserError(f"--label_column and --client_column both name {label!r}.")
    table.declared += _named(table, "categorical_columns", settings.categorical_columns)
    markers = _markers(table, settings.missing_values)
    inputs = []
    for name, cells in table.columns.items():
        if name not in (label, client, *ignored):
            numeric = name not in table.declared and input_columns.holds_numbers(
                cells, markers[name]
            )
            inputs.append(Column(name, None if numeric else (), markers[name]))
    if not inputs:
        table.problems.append("no input column is left")
    voters = [column.name for column in inputs if column.levels is None]
    if label and input_columns.holds_numbers(table.columns[label], markers[label]):
        voters.append(label)
    decimal = settings.decimal or numerals.decimal_mark(table, voters)
    schema = Schema(
        tuple(inputs), decimal, table.separator, settings.encoding, settings.column_names
    )
    return Column(label, markers=markers[label]) if label else None, client, schema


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
    source: Source,
    schema: Schema,
    table: Table,
    label: Column,
    client: str | None,
    settings: TaskSettings,
) -> Source:
    """Adds a second table as the test set. It need not have the clients' column."""
    inputs = input_columns.read_like(table, schema, settings.decimal)
    if not (found := table.find(label.name)):
        table.problems.append(f"the label's column {label.name!r} is lacking")
    if inputs is None or not found:
        return source
    x, read = inputs
    label = dataclasses.replace(label, name=found[0])
    decimal = read.decimal or numerals.decimal_mark(table, found) or "point"
    if source.y_train.dtype.kind == "U":
        labels_and_ids.read_labels(table, label, decimal, "classification")
        y = labels_and_ids.as_text(table, label.name)
    else:
        y = labels_and_ids.read_labels(table, label, decimal, "regression")
    found = table.find(client) if client else []
    return dataclasses.replace(
        source,
        x_test=x,
        y_test=y,
        client_test=labels_and_ids.read_clients(table, found[0])[0] if found else None,
        schema=dataclasses.replace(schema, columns=read.columns),
    )


def _shaped(source: Source, settings: TaskSettings) -> Source:
    assert source.schema is not None
    if source.needs_encoding:
        parts = [x for x in (source.x_train, source.x_test) if x is not None]
        gaps = np.any([np.isnan(x).any(axis=0) for x in parts], axis=0)
        pairs = zip(source.schema.columns, gaps, strict=True)
        names = [repr(column.name) for column, gap in pairs if gap or column.levels is not None]
        raise UserError(
            f"--input_shape needs a number in every cell, but {listed(names)} hold "
            "categories or missing cells. Fill them, or give --ignore_columns."
        )
    return source.arranged(Layout.of(source.x_train.shape[1:], settings))
