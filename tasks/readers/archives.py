"""Reads a user's .npz, without ever unpickling."""

import logging
import zipfile
import zlib
from pathlib import Path

import numpy as np

from tasks.source import Source
from tff_wide import machine
from tff_wide.errors import UserError

_LOG = logging.getLogger(__name__)
_NAMES = ("x_train", "y_train", "x_test", "y_test", "client_train")


def read_npz(path: Path, *, sequences: bool = False) -> Source:
    arrays = _load(path)
    required = ["x_train", "y_train"]
    if arrays.keys() & {"x_test", "y_test"}:
        required += ["x_test", "y_test"]
    if missing := [name for name in required if name not in arrays]:
        raise UserError(
            f"{path} has no array {missing[0]}. It needs x_train and y_train, and may hold "
            "x_test with y_test, and client_train."
        )
    for name, array in arrays.items():
        _check_values(f"{path}: {name}", array, text_allowed=not name.startswith("x"))
        inputs = "x_" + name.partition("_")[2]
        if len(array) != len(arrays[inputs]):
            raise UserError(
                f"{path}: {name} has {len(array)} rows, but {inputs} has {len(arrays[inputs])}."
            )
    if arrays["x_train"].ndim == 3 and not sequences:
        _LOG.info("%s: x_train is read as grey images. For sequences, give --sequences.", path)
    arrays = {
        name: _inputs(array, sequences)
        if name.startswith("x")
        else _labels(f"{path}: {name}", array)
        for name, array in arrays.items()
    }
    if arrays.get("client_train", np.zeros(1)).ndim != 1:
        raise UserError(f"{path}: client_train must hold one id for each training example.")
    if "x_test" in arrays and arrays["x_test"].shape[1:] != arrays["x_train"].shape[1:]:
        raise UserError(
            f"{path}: an example has shape {arrays['x_train'].shape[1:]} in x_train, but "
            f"{arrays['x_test'].shape[1:]} in x_test."
        )
    return Source.of_arrays(arrays)


def _load(path: Path) -> dict[str, np.ndarray]:
    arrays = {}
    try:
        with zipfile.ZipFile(path) as archive:
            unpacked = sum(member.file_size for member in archive.infolist())
            machine.require_memory(2 * unpacked, f"Unpacking {path}", "Save fewer examples.")
            for member in archive.namelist():
                name = member.removesuffix(".npy").lower()
                if name in arrays:
                    raise UserError(f"{path} has two arrays named {name}, in different case.")
                if name in _NAMES:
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
    return arrays


def _check_values(where: str, array: np.ndarray, *, text_allowed: bool) -> None:
    if array.ndim == 0 or array.size == 0:
        raise UserError(f"{where} holds no examples (its shape is {array.shape}).")
    if array.dtype.kind not in ("biufSU" if text_allowed else "biuf"):
        raise UserError(f"{where} must hold real numbers, not {array.dtype}.")
    if array.dtype.kind in "SU":
        bad, problem = np.isin(np.char.lower(_text(array)), ["", "nan"]), "is missing"
    elif array.dtype.kind == "f":
        bad, problem = ~np.isfinite(array), "is not finite"
    else:
        return
    if bad.any():
        row = np.unravel_index(bad.argmax(), bad.shape)[0]
        raise UserError(f"{where}, row {row} (counted from 0), has a value that {problem}.")


def _text(array: np.ndarray) -> np.ndarray:
    text = np.char.decode(array, "utf-8", "replace") if array.dtype.kind == "S" else array
    return np.char.strip(text)


def _inputs(x: np.ndarray, sequences: bool) -> np.ndarray:
    """Tables as [examples, columns], and images as [examples, height, width, channels]."""
    if x.ndim == 4 and x.shape[1] in (1, 3) and x.shape[3] > 4:  # channels first, as in PyTorch
        return np.moveaxis(x, 1, 3)
    return x[..., np.newaxis] if x.ndim == 1 or (x.ndim == 3 and not sequences) else x


def _labels(where: str, y: np.ndarray) -> np.ndarray:
    """A vector; or, for one-hot labels and several regression targets, a matrix."""
    if y.ndim == 2 and y.shape[1] == 1:
        y = y[:, 0]
    if y.ndim > (1 if y.dtype.kind in "SU" else 2):
        raise UserError(f"{where} must have one label in each row, not shape {y.shape}.")
    return _text(y) if y.dtype.kind in "SU" else y
