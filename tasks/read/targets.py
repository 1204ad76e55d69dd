"""The labels of further rows, for data whose inputs and classes are known already."""

import dataclasses

import numpy as np

from tasks.read import columns, numerals, roles
from tasks.read.reading import Examples, Reading
from tasks.read.table import Table, distinct, require_sound
from tasks.settings import ReadSettings
from tasks.source import Column, Numbered, number
from tff_wide.errors import UserError


def labelled(part: Table | Examples, settings: ReadSettings) -> Table | Examples | None:
    """The rows that have their labels, or None if there are none."""
    if isinstance(part, Examples):
        return None if part.arrays.get("y_train") is None else part
    names = [part.label] if part.label else part.find(*Reading(settings).labels)
    missing = [columns.numbers(part, label, None)[1] for label in _columns(part, settings, names)]
    if not names or (lacking := np.any(missing, axis=0)).all():
        return None
    return dataclasses.replace(part, frame=part.frame[~lacking])


def classes(part: Table | Examples, settings: ReadSettings) -> Numbered:
    """Each row's label, as text."""
    if isinstance(part, Table):
        codes, texts = distinct(part.cells(*_names(part, settings, 1)))
        return Numbered(codes, tuple(texts))
    y = _array(part)
    return number(y.argmax(axis=1) if y.shape[1] > 1 else y[:, 0])


def numbers(
    part: Table | Examples, settings: ReadSettings, outputs: int, decimal: str | None
) -> np.ndarray:
    """[rows, outputs]. `decimal` is the mark that a table's inputs showed."""
    if isinstance(part, Examples):
        y = _array(part)
        if y.dtype.kind == "U" or y.shape[1] != outputs or not np.isfinite(y).all():
            raise UserError(f"{part.where}: each row of y_train needs {outputs} finite numbers.")
        return y.astype(float)
    names = _names(part, settings, outputs)
    decimal = decimal or numerals.decimal_mark(part, names)
    labels = _columns(part, settings, names)
    read = [columns.read_labels(part, label, decimal, "regression") for label in labels]
    require_sound(part)
    return np.column_stack(read)


def _columns(table: Table, settings: ReadSettings, names: list[str]) -> list[Column]:
    markers = roles.markers(dataclasses.replace(table, problems=[]), settings.missing_values)
    return [Column(name, markers=markers[name]) for name in names]


def _names(table: Table, settings: ReadSettings, count: int) -> list[str]:
    wanted = [table.label] if table.label else Reading(settings).labels
    names = list(dict.fromkeys(name for label in wanted for name in table.find(label)))
    if len(names) != count:
        shown = " or ".join(map(repr, dict.fromkeys(wanted)))
        raise UserError(f"{table.where} needs its labels, under {shown}.")
    return names


def _array(examples: Examples) -> np.ndarray:
    if (y := examples.arrays.get("y_train")) is None:
        raise UserError(f"{examples.where} needs its labels, as y_train.")
    return y.reshape(len(y), -1)
