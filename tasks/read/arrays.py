"""Reads a user's arrays, from a dict, a .npz or LEAF's JSON, without ever unpickling."""

import dataclasses
import json
import logging
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from tasks.checks import asking, repeats, spelling
from tasks.read import images
from tasks.read.reading import Examples, Files, Reading, require_room
from tasks.settings import ReadSettings
from tasks.source import ARRAY_NAMES, CLIENT_NAMES, MOST_OBVIOUS_CLASSES, Layout, Source
from tasks.wording import counted, key, listed
from tff_wide.errors import UserError
from tff_wide.notices import Notice

_LOG = logging.getLogger(__name__)
_FEW_ROWS = 20


def read_archive(path: Path, reading: Reading) -> Examples:
    """The arrays of a .npz."""
    arrays: dict[str, np.ndarray | None] = {}
    try:
        with zipfile.ZipFile(path) as archive:
            require_room(path, sum(member.file_size for member in archive.infolist()), arrays=True)
            for member in archive.namelist():
                name = member.removesuffix(".npy").lower()
                if name in arrays and name in ARRAY_NAMES:
                    raise UserError(f"{path} has two arrays named {name}, in different case.")
                arrays[name] = None
                if name in ARRAY_NAMES:
                    with archive.open(member) as file:
                        arrays[name] = np.lib.format.read_array(file, allow_pickle=False)
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise UserError(f"{path} is not a readable .npz archive: {error}.") from error
    except (ValueError, MemoryError) as error:
        if "allow_pickle" not in str(error):
            raise UserError(f"{path}: {name} cannot be read: {error}.") from error
        raise UserError(
            f"{path}: {name} holds pickled Python objects, which are never loaded. Save it as "
            "numbers or text, with array.astype(float) or array.astype(str)."
        ) from error
    return Examples(str(path), arrays)


def read_dict(given: Mapping, reading: Reading, where: str = "The dict of arrays") -> Examples:
    """Copies of the arrays that have a .npz's names."""
    arrays: dict[str, np.ndarray | None] = {}
    for name, value in ((str(name).lower(), value) for name, value in given.items()):
        try:
            array = np.array(value) if name in ARRAY_NAMES and value is not None else None
            if array is not None and array.dtype == object:  # as pandas and TensorFlow hold text
                array = np.array(np.where(pd.isna(array), np.nan, array).tolist())
        except (ValueError, TypeError) as error:
            raise UserError(f"{where}: {name} is not an array of one shape: {error}") from error
        arrays[name] = array
    return Examples(where, arrays)


def read_leaf(files: Files, reading: Reading) -> Examples:
    """The JSON of the LEAF benchmark (Caldas et al. 2018), whose users are clients."""
    xs, ys, ids, size = [], [], [], 0
    for path in files.names:
        require_room(path, size / 4 + path.stat().st_size, remedy="Sample fewer users.")
        cause = "it has no user_data"
        try:
            content = json.loads(path.read_bytes())
            for user in map(str, content.get("users", content["user_data"])):
                examples = content["user_data"][user]
                cause = f"the x of the user {user!r} is not numbers of one shape, one for each y"
                x = np.array(examples["x"], float)
                y = [None] * len(x) if reading.predicting else examples["y"]
                for example, label in zip(x, y, strict=True):
                    xs.append(example)
                    ys.append(label)
                ids += [user] * len(x)
                size += x.nbytes
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise UserError(
                f"{path} is not LEAF's JSON of numbers: {cause}. Load it in a function of your "
                "own, and give --dataset=module:function."
            ) from error
    read = read_dict({"x_train": xs, "y_train": ys, "client_train": ids}, reading, files.where)
    return dataclasses.replace(read, notes=files.notes)


def to_source(train: Examples, test: Examples | None, settings: ReadSettings) -> Source:
    """Checks and arranges examples, and any others as their test set."""
    given, where = dict(train.arrays), train.where
    if test:
        given |= _as_test_set(test, train)
    if train.decoded and (x_test := given.get("x_test")) is not None:
        given["x_train"], given["x_test"] = images.alike(np.asarray(given["x_train"]), x_test)
    if settings.group_column and key(settings.group_column) != "none":
        named = key(settings.group_column).removesuffix("_train")
        ids = "client" if named in CLIENT_NAMES else "group"
        if named not in (*CLIENT_NAMES, "group") or given.get(f"{ids}_train") is None:
            raise UserError(
                f"--group_column={settings.group_column}: {where} has no such ids. Where it has "
                "clients, --group_column=client holds out whole ones; arrays may have group_train."
            )
        given |= {f"group_{part}": given.get(f"{ids}_{part}") for part in ("train", "test")}
    source = _checked(given, where, settings, train.decoded)
    _require_one_label(source, where, settings)
    asking.refuse((), list(_questions(source, [train, *filter(None, [test])], settings)))
    notes = dict.fromkeys([*train.notes, *(test.notes if test else ()), *source.notes])
    return dataclasses.replace(source, notes=tuple(notes))


def _questions(source: Source, parts: list[Examples], settings: ReadSettings) -> Iterator[Notice]:
    x, y, answered = source.x_train, source.y_train, set(map(key, settings.ignore_columns))
    unused = [n for part in parts for n in part.arrays if n not in ARRAY_NAMES]
    if (
        unused := [n for n in dict.fromkeys(unused) if key(n) not in answered]
    ) and not settings.keeps("*"):
        text = f"{parts[0].where} has {listed(unused)}, which training would not use. It uses only "
        answers = {f"--ignore_columns={','.join(unused)}": "to train without"}
        yield asking.question("unused_arrays", f"{text}{listed(ARRAY_NAMES)}.", answers)
    if (
        x.ndim == 2
        and x.shape[1] > 1
        and y.ndim == 1
        and y.dtype.kind != "U"
        and len(y) > _FEW_ROWS
    ):
        for column in np.flatnonzero((x == y[:, np.newaxis]).all(axis=0)):
            if not settings.keeps(str(column)):
                text = f"Column {column} of x_train (counted from 0) is the label. Take it out; or:"
                answers = {f"--keep_columns={column}": "if it is known whenever the model is used"}
                yield asking.question("giveaway", text, answers)
    if not settings.rows_are_separate:
        yield from repeats.about_the_test_set(source, None if settings.keeps("group") else "group")


def _as_test_set(test: Examples, train: Examples) -> dict[str, np.ndarray]:
    has = {name: array for name, array in test.arrays.items() if array is not None}
    if train.arrays.get("x_test") is not None or {"x_train", "x_test"} <= set(has):
        twice = test if train.arrays.get("x_test") is None else train
        raise UserError(f"{twice.where} holds a training and a test set, so there are two of one.")
    if train.decoded != test.decoded:
        raise UserError(f"Only one of {train.where} and {test.where} is of image files.")
    kinds = {name.partition("_")[0]: array for name, array in has.items()}
    known = ["x", "y", *(n for n in kinds if train.arrays.get(f"{n}_train") is not None)]
    if lacking := {"x", "y"} - set(kinds):
        raise UserError(f"{test.where} has no array {min(lacking)}_test.")
    return {f"{name}_test": kinds[name] for name in known}


def _checked(given: Mapping[str, Any], where: str, settings: ReadSettings, decoded: bool) -> Source:
    """A `Source` of arrays by name. Those not in `ARRAY_NAMES` only appear in messages."""
    arrays = {name: array for name in ARRAY_NAMES if (array := given.get(name)) is not None}
    required = ["x_train", "y_train"]
    if arrays.keys() & {"x_test", "y_test", "client_test", "group_test"}:
        required += ["x_test", "y_test"]
    required += [f"{ids}_train" for ids in ("client", "group") if f"{ids}_test" in arrays]
    if missing := [name for name in required if name not in arrays]:
        raise UserError(
            f"{where} has no array {missing[0]}. It has: {listed(list(given)) or 'none'}. It needs "
            "x_train and y_train, and may hold x_test with y_test, client_train, client_test, "
            "group_train and group_test."
        )
    labelled: dict[str, Any] = {}
    for part in ("train", "test") if settings.drop_unlabelled else ():
        labelled[f"labelled_{part}"] = _drop_unlabelled(arrays, part)
    for name, array in arrays.items():
        _check_values(f"{where}: {name}", array, text_allowed=not name.startswith("x"))
        inputs = "x_" + name.partition("_")[2]
        if len(array) != len(arrays[inputs]):
            raise UserError(
                f"{where}: {name} has {len(array)} rows, but {inputs} has {len(arrays[inputs])}."
            )
        if not name.startswith("x"):
            arrays[name] = _labels(f"{where}: {name}", array)
        if name.startswith(("client", "group")) and arrays[name].ndim != 1:
            raise UserError(f"{where}: {name} must hold one id for each example.")
    shapes = [arrays[name].shape[1:] for name in ("x_train", "x_test") if name in arrays]
    layouts = [Layout.of(shape, settings, decoded) for shape in shapes]
    if layouts[0].shape != layouts[-1].shape:
        raise UserError(
            f"{where}: an example has shape {shapes[0]} in x_train, but {shapes[-1]} in x_test."
        )
    if len(shapes[0]) == 2 and not (settings.sequences or settings.input_shape):
        _LOG.info("%s: x_train is read as grey images. For sequences, give --sequences.", where)
    notes = tuple(note for kind in ("y", "client") for note in _respell(arrays, kind, settings))
    source = dataclasses.replace(Source.of_arrays(arrays, decoded), **labelled, notes=notes)
    return source.arranged(layouts[0], layouts[-1])


def _respell(arrays: dict[str, np.ndarray], kind: str, settings: ReadSettings) -> Iterator[str]:
    """Gives the labels or the clients one spelling each, as several people name folders."""
    names = [n for n in arrays if n.startswith(f"{kind}_") and arrays[n].dtype.kind == "U"]
    if names and not settings.keeps(kind):
        texts, counts = np.unique(np.concatenate([arrays[n] for n in names]), return_counts=True)
        usual = np.array(spelling.merged(texts.tolist(), counts)[0], texts.dtype)
        if changed := np.count_nonzero(usual != texts):
            arrays.update({name: usual[np.searchsorted(texts, arrays[name])] for name in names})
            yield f"In {names[0]}, {counted(changed, 'other spelling')} joined the usual."


def _drop_unlabelled(arrays: dict[str, np.ndarray], part: str) -> np.ndarray | None:
    """Leaves rows out of one part's arrays, and gives a mask of the others, if they line up."""
    names, y = [name for name in arrays if name.endswith(part)], arrays.get(f"y_{part}")
    if y is None or not y.size or {arrays[name].shape[:1] for name in names} != {y.shape[:1] or 0}:
        return None
    labelled = ~_missing(y).reshape(len(y), -1).any(axis=1)
    arrays.update({name: arrays[name][labelled] for name in names})
    return labelled


def _missing(array: np.ndarray) -> np.ndarray:
    if array.dtype.kind in "SU":
        return np.isin(np.char.lower(_text(array)), ["", "nan"])
    return array != array


def _require_one_label(source: Source, where: str, settings: ReadSettings) -> None:
    """Refuses to take several classes for each example, such as next tokens, for regression."""
    x, y = source.x_train, source.y_train
    if settings.task != "auto" or y.ndim != 2 or np.isin(y, (0, 1)).all() or (y % 1).any():
        return
    one_for_each_token = x.shape == y.shape and not (x % 1).any()
    if one_for_each_token or len(np.unique(y)) <= MOST_OBVIOUS_CLASSES:
        raise UserError(
            f"{where}: y_train has {y.shape[1]} whole numbers in each row. Several labels for one "
            "example, such as one for each token, are not supported. If they are quantities, "
            "give --task=regression."
        )


def _check_values(where: str, array: np.ndarray, *, text_allowed: bool) -> None:
    if array.ndim == 0 or array.size == 0:
        raise UserError(f"{where} holds no examples (its shape is {array.shape}).")
    if array.dtype.kind not in ("biufSU" if text_allowed else "biuf"):
        raise UserError(f"{where} must hold real numbers, not {array.dtype}.")
    if array.dtype.kind in "SU":
        bad, problem = _missing(array), "is missing"
    elif array.dtype.kind == "f":
        bad, problem = ~np.isfinite(array), "is not finite"
    else:
        return
    if bad.any():
        row = np.unravel_index(bad.argmax(), bad.shape)[0]
        unlabelled = where.endswith(("y_train", "y_test")) and _missing(array).any()
        remedy = " Leave such rows out with --drop_unlabelled." if unlabelled else ""
        raise UserError(f"{where}, row {row} (counted from 0), has a value that {problem}.{remedy}")


def _text(array: np.ndarray) -> np.ndarray:
    text = np.char.decode(array, "utf-8", "replace") if array.dtype.kind == "S" else array
    return np.char.strip(text)


def _labels(where: str, y: np.ndarray) -> np.ndarray:
    """A vector; or, for one-hot labels and several regression targets, a matrix."""
    if y.ndim > 2 and y.dtype.kind == "f" and y.shape[2:] == (1,):  # the steps of a forecast
        y = y[:, :, 0]
    if y.ndim == 2 and y.shape[1] == 1:
        y = y[:, 0]
    if y.ndim > (1 if y.dtype.kind in "SU" else 2):
        raise UserError(
            f"{where} must have one label in each row, not shape {y.shape}. Several labels for one "
            "example are not supported. Give numeric targets the shape [examples, targets]."
        )
    return _text(y) if y.dtype.kind in "SU" else y
