"""Reads what a Python program gives as `dataset`: functions, dicts of arrays, and pairs."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
import pandas as pd

from tasks.columns.cells import Table, key
from tasks.readers import dataframes
from tasks.reading import Examples, Pair, Reading
from tasks.source import ARRAY_NAMES
from tff_wide.errors import UserError
from tff_wide.fields import InMemory
from tff_wide.user_code import load_function


def unwrap(held: InMemory, reading: Reading) -> object:
    return held.value


def spell_path(path: os.PathLike, reading: Reading) -> str:
    return os.fsdecode(path)


def load(reference: str, reading: Reading) -> object:
    return load_function(reference, reading.flag)


def call(function: Callable[[], object], reading: Reading) -> object:
    try:
        return function()
    except UserError:
        raise
    except Exception as error:
        raise UserError(
            f"The function of --{reading.flag} failed: {type(error).__name__}: {error}"
        ) from error


def read_dict(given: Mapping, reading: Reading, where: str = "The dict of arrays") -> Examples:
    """Arrays under the names that a .npz has."""
    named: dict[str, np.ndarray | None] = {}
    for name, value in given.items():
        name = str(name).lower()
        ours = name in ARRAY_NAMES and value is not None
        named[name] = _array(value, f"{where}: {name}") if ours else None
    return Examples(where, named)


def read_pair(pair: Sequence[Any], reading: Reading) -> Examples | Table | Pair:
    """Inputs and their labels; or else a training and a test set."""
    x, y = pair
    if isinstance(x, pd.DataFrame) and _is_array(y):
        if np.shape(y)[1:] in ((), (1,)):
            return _labelled(x, np.asarray(y).ravel(), reading)
        if not isinstance(y, pd.DataFrame):
            return read_dict({"x_train": x, "y_train": y}, reading, "The pair (x, y)")
    elif _is_array(x) and (_is_array(y) or isinstance(y, list)):
        return read_dict({"x_train": x, "y_train": y}, reading, "The pair (x, y)")
    return Pair(x, y)


def refuse(given: object, reading: Reading) -> NoReturn:
    raise UserError(
        f"--{reading.flag} takes a DataFrame, a dict of DataFrames by client, a pair (x, y), a "
        "dict with the arrays x_train and y_train, a tf.data.Dataset, a ClientData, or a (train, "
        f"test) pair of these. It cannot read a {type(given).__name__}."
    )


def _is_array(given: object) -> bool:
    return hasattr(given, "shape") or (isinstance(given, list) and len(given) != 2)


def _labelled(frame: pd.DataFrame, y: np.ndarray, reading: Reading) -> Table:
    if len(y) != len(frame):
        raise UserError(f"The pair (x, y) has {len(frame):,} rows of x, but {len(y):,} of y.")
    name = "label"
    while name in (key(str(column)) for column in frame.columns):
        name = f"own_{name}"
    table = dataframes.read_frame(frame.assign(**{name: y}), reading)
    table.label = name
    return table


def _array(value: object, where: str) -> np.ndarray:
    """A copy, as the digest is taken once. pandas and TensorFlow hold text as Python objects."""
    try:
        array = np.array(value)
        if array.dtype == object:
            array = np.array(np.where(pd.isna(array), np.nan, array).tolist())
    except (ValueError, TypeError) as error:
        raise UserError(f"{where} is not an array of examples of one shape: {error}") from error
    return array
