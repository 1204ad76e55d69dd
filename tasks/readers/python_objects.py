"""Reads what a Python program gives as `dataset`: DataFrames, arrays and TFF's `ClientData`."""

import logging
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd

from tasks.readers import arrays, client_data, tables
from tasks.settings import TABLE_SETTINGS, TaskSettings
from tasks.source import ARRAY_NAMES, Source
from tff_wide.errors import UserError

_LOG = logging.getLogger(__name__)
_READ_BY_CLIENT_DATA = ("label_column", "ignore_columns")


def read_objects(train: object, test: object, settings: TaskSettings) -> Source:
    """A source from `train`, and from `test` unless that is None. Either may be a table's path."""
    given = (train, test)
    train, test = (
        client_data.read(part, settings) if isinstance(part, client_data.ClientData) else part
        for part in given
    )
    if isinstance(train, pd.DataFrame | Path) and isinstance(test, pd.DataFrame | Path | None):
        if not any(isinstance(part, Path) for part in given):
            _warn_of_idle(settings, ("column_names", "encoding"), "a DataFrame")
        return tables.read_tables(train, test, settings)
    if all(isinstance(part, client_data.ClientData | None) for part in given):
        if isinstance(train, dict) and isinstance(test, dict | None):
            idle = tuple(name for name in TABLE_SETTINGS if name not in _READ_BY_CLIENT_DATA)
            _warn_of_idle(settings, idle, "a ClientData of arrays")
            tested = test if isinstance(test, dict) else {}
            named = {f"{name}_train": array for name, array in train.items()}
            named |= {f"{name}_test": array for name, array in tested.items()}
            return _from_dict(named, "The ClientData", settings)
    elif isinstance(train, Mapping) and test is None:
        _warn_of_idle(settings, TABLE_SETTINGS, "a dict of arrays")
        return _from_dict(train, "The dict of arrays", settings)
    kinds = " with a ".join(type(part).__name__ for part in given[: 1 if test is None else 2])
    raise UserError(
        "--dataset takes a DataFrame, a dict with the arrays x_train and y_train, a ClientData, "
        f"or a (train, test) pair of DataFrames or of ClientData. It cannot read a {kinds}."
    )


def _from_dict(given: Mapping[str, object], where: str, settings: TaskSettings) -> Source:
    named: dict[str, np.ndarray | None] = {}
    for name, value in given.items():
        name = str(name).lower()
        ours = name in ARRAY_NAMES and value is not None
        named[name] = _array(value, f"{where}: {name}") if ours else None
    source = arrays.from_arrays(named, where, settings)
    arrays.require_one_label(source, where, settings)
    return source


def _array(value: object, where: str) -> np.ndarray:
    """A copy, as the digest is taken once. pandas and TensorFlow hold text as Python objects."""
    try:
        array = np.array(value)
        if array.dtype == object:
            array = np.array(np.where(pd.isna(array), np.nan, array).tolist())
    except (ValueError, TypeError) as error:
        raise UserError(f"{where} is not an array of examples of one shape: {error}") from error
    return array


def _warn_of_idle(settings: TaskSettings, names: tuple[str, ...], what: str) -> None:
    for name in names:
        if getattr(settings, name):
            _LOG.warning("--%s has no effect on %s.", name, what)
