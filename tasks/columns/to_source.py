"""Turns a table, and any table of test rows, into inputs, labels and ids."""

import dataclasses
import logging
from collections.abc import Iterator
from typing import Any

import numpy as np

from tasks import images, repeating_ids
from tasks.columns import dates, input_columns, labels_and_ids, nested, numerals, roles
from tasks.columns.cells import Table, distinct, require_sound
from tasks.columns.roles import Roles
from tasks.settings import ReadSettings
from tasks.source import Column, Layout, Schema, Source
from tasks.wording import listed
from tff_wide.errors import UserError
from tff_wide.notices import Notice

_LOG = logging.getLogger(__name__)


def of_tables(table: Table, test: Table | None, settings: ReadSettings) -> Source:
    """Every column but the label, the ids, the time and the ignored ones is an input."""
    ignored = roles.named(table, "ignore_columns", settings.ignore_columns)
    found = roles.find(table, settings)
    labelled = _drop_unlabelled(table, found, settings)
    nested.spread_lists(table, set(table.nested) - {*ignored, *found.names})
    schema = _schema(table, found, ignored, settings)
    whole = _whole_examples(table, schema)
    if not whole:
        x, schema = input_columns.read_inputs(table, schema)
        input_columns.check_categories(table, x, schema)
    parts: dict[str, Any] = {"labelled_train": labelled}
    if found.label:
        mark = schema.decimal or "point"
        parts["y_train"] = y = labels_and_ids.read_labels(table, found.label, mark, settings.task)
    found = _read_ids(table, found, "train", parts, settings)
    if test and found.label:
        test.where = test.where.replace("The DataFrame", "The test DataFrame")
        schema = _read_test(test, schema, found, parts, settings)
    require_sound(*filter(None, (table, test)))
    assert found.label is not None  # its lack is a problem
    if test is None and not found.group:
        table.warnings += _ignored_ids(table, [n for n in ignored if n not in found.names], y)
    parts["warnings"] = tuple(dict.fromkeys([*table.warnings, *(test.warnings if test else ())]))
    parts["given_labels"] = labels_and_ids.own_labels(table, found.label.name, y)
    if whole:
        return _of_whole_examples(table, test, whole, parts, settings)
    for marker in input_columns.unmatched_markers(table, schema):
        if not (settings.drop_unlabelled and marker in found.label.markers):
            _LOG.warning("--missing_values has %r, which no input cell holds.", marker)
    source = Source(x, schema=schema, **parts)
    return _shaped(source, settings) if settings.input_shape else source


def _drop_unlabelled(table: Table, found: Roles, settings: ReadSettings) -> np.ndarray | None:
    if found.label and settings.drop_unlabelled:
        return labels_and_ids.drop_unlabelled(table, found.label, settings.decimal)
    return None


def _schema(table: Table, found: Roles, ignored: list[str], settings: ReadSettings) -> Schema:
    """The inputs' columns, with no levels yet."""
    table.declared += roles.named(table, "categorical_columns", settings.categorical_columns)
    dated = roles.named(table, "date_columns", settings.date_columns)
    if clashing := [name for name in dated if name in (*found._replace(time=None).names, *ignored)]:
        table.problems.append(
            f"--date_columns makes inputs of {listed(clashing)}, and another flag says otherwise"
        )
    markers, others = roles.markers(table, settings.missing_values), {*found.names, *ignored}

    def numeric(name: str) -> bool:
        return input_columns.kind_of(table.columns[name], markers[name]) != "text"

    inputs = []
    for name in table.columns:
        if name in dated:
            inputs.append(Column(name, None, markers[name], settings.date_order or dates.OPEN))
        elif name not in others:
            levels = None if name not in table.declared and numeric(name) else ()
            inputs.append(Column(name, levels, markers[name]))
    if not inputs:
        table.problems.append("no input column is left")
    voters = [column.name for column in inputs if column.is_numeric]
    voters += [found.label.name] if found.label and numeric(found.label.name) else []
    decimal = settings.decimal or numerals.decimal_mark(table, voters)
    return Schema(tuple(inputs), decimal, table.separator, settings.encoding, settings.column_names)


def _whole_examples(table: Table, schema: Schema) -> str | None:
    """The input column whose cells are images or arrays, if there is one."""
    names = [column.name for column in schema.columns]
    whole = [name for name in names if name in table.nested]
    pictures = [name for name in whole if nested.holds_images(table, name)]
    if pictures and len(names) > 1:
        others = ",".join(name for name in names if name != pictures[0])
        table.problems.append(
            f"the column {pictures[0]!r} holds images, and a model takes no inputs beside those. "
            f"Leave the others out with --ignore_columns={others}, or name the label and the "
            "clients among them"
        )
    return next(iter(pictures or (whole if len(names) == 1 else ())), None)


def _of_whole_examples(
    table: Table, test: Table | None, name: str, parts: dict[str, Any], settings: ReadSettings
) -> Source:
    x, decoded = nested.examples(table, name, settings.image_size), nested.holds_images(table, name)
    if test:
        if (own := test.find(name)[0]) not in test.nested:
            raise UserError(f"{test.where}: the column {own!r} holds no images and no arrays.")
        tested = nested.examples(test, own, settings.image_size)
        x, parts["x_test"] = images.alike(x, tested) if decoded else (x, tested)
        if x.shape[1:] != parts["x_test"].shape[1:]:
            raise UserError(f"{test.where}: {name!r} has not the shape {x.shape[1:]} of training.")
    return Source(x, **parts).arranged(Layout.of(x.shape[1:], settings, decoded))


def _read_ids(
    table: Table, found: Roles, part: str, parts: dict[str, Any], settings: ReadSettings
) -> Roles:
    """Adds the clients, groups and times to `parts`. The result knows how the times are written."""
    _, client, group, time = found
    if client:
        parts[f"client_{part}"] = labels_and_ids.read_clients(table, client.name)
    if group and client and group.name == client.name:
        parts[f"group_{part}"] = parts[f"client_{part}"]
    elif group:
        parts[f"group_{part}"] = labels_and_ids.read_groups(table, group)
    if time:
        parts[f"time_{part}"], time = labels_and_ids.read_times(table, time, settings.decimal)
    return found._replace(time=time)


def _read_test(
    table: Table, schema: Schema, trained: Roles, parts: dict[str, Any], settings: ReadSettings
) -> Schema:
    """Adds a test table to `parts`, and its categories to `schema`. It need have no ids."""
    assert trained.label is not None
    found = trained.within(table)
    parts["labelled_test"] = _drop_unlabelled(table, found, settings)
    names = [column.name for column in schema.columns]
    nested.spread_lists(table, table.find(*(name.rpartition("[")[0] for name in names)))
    if len(names) == 1 and any(name in table.nested for name in table.find(*names)):
        inputs: tuple[np.ndarray | None, Schema] | None = (None, schema)
    else:
        inputs = input_columns.read_like(table, schema, settings.decimal)
    if found.label is None:
        table.problems.append(f"the label's column {trained.label.name!r} is lacking")
    if inputs is None or found.label is None:
        return schema
    parts["x_test"], read = inputs
    label, texts = found.label, parts["y_train"].dtype.kind == "U"
    decimal = read.decimal or numerals.decimal_mark(table, [label.name]) or "point"
    y = labels_and_ids.read_labels(
        table, label, decimal, "classification" if texts else "regression"
    )
    parts["y_test"] = labels_and_ids.as_text(table, label.name) if texts else y
    _read_ids(table, found, "test", parts, settings)
    return dataclasses.replace(schema, columns=read.columns)


def _ignored_ids(table: Table, ignored: list[str], y: np.ndarray) -> Iterator[Notice]:
    """Leaving an id out does not keep its rows together."""
    for name in ignored:
        ids = distinct(table.columns[name])[0]
        if repeating_ids.is_repeating_id(name, ids) and repeating_ids.share_labels(ids, y):
            yield Notice(
                "repeating_id",
                f"The ignored column {name!r} looks like an id that repeats, and rows with one "
                f"id have like labels. {repeating_ids.advice(name)}",
                f"--group_column={name}",
            )


def _shaped(source: Source, settings: ReadSettings) -> Source:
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
