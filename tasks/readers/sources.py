"""Chooses the reader for a value of `--dataset`."""

import os
import re
from pathlib import Path

from tasks.layout import Layout
from tasks.readers import arrays, public_sets
from tasks.settings import Origin, TaskSettings
from tasks.source import Source
from tff_wide.errors import UserError
from tff_wide.fields import InMemory
from tff_wide.models.user_code import load_function

_TABLES = (Origin.TEXT, Origin.PARQUET)


def read_source(settings: TaskSettings, data_hash: str | None = None) -> Source:
    """The examples that `settings.dataset` stands for.

    Args:
        settings: Those of reading. No seed or split changes the result.
        data_hash: That of a stored run. If the first release's reading of the file gives it and
            today's does not, the result is that reading, with a warning.
    """
    try:
        source = _read(settings)
    except UserError as refusal:
        if earlier := _as_first_read(settings, data_hash, f"refuse it: {refusal}"):
            return earlier
        raise
    if data_hash is None or source.digest() == data_hash:
        return source
    return _as_first_read(settings, data_hash, "read other values from it.") or source


def _as_first_read(settings: TaskSettings, data_hash: str | None, today: str) -> Source | None:
    if data_hash is None or Origin.of(settings.dataset) not in (Origin.TEXT, Origin.ARCHIVE):
        return None
    from tasks.readers import first_release

    source = first_release.read(Path(settings.dataset).expanduser(), settings, data_hash)
    return source and source.warned(
        f"This run keeps the reading of {settings.dataset} that it began with, from an earlier "
        f"version. A new run would differ: it would {today}"
    )


def _read(settings: TaskSettings) -> Source:
    train = _resolved(settings.dataset, "dataset")
    test = _resolved(settings.test_dataset, "test_dataset") if settings.test_dataset else None
    if isinstance(train, tuple | list) and len(train) == 2:
        if test is not None:
            raise UserError(
                "--dataset is a train and test pair, so --test_dataset is one too many."
            )
        train, test = (_resolved(part, "dataset") for part in train)
    if isinstance(train, str) and test is None:
        return _read_named(train, settings)
    from tasks.readers import python_objects

    for flag, part in (("dataset", train), ("test_dataset", test)):
        if isinstance(part, str):
            raise UserError(f"--{flag}={part} is not a table, and a separate test set needs two.")
    return python_objects.read_objects(train, test, settings)


def _resolved(given: object, flag: str) -> object:
    """The object behind a setting or a function. A table's name becomes a `Path`."""
    if isinstance(given, InMemory):
        given = given.value
    elif isinstance(given, str) and Origin.of(given) is Origin.FUNCTION:
        given = load_function(given, flag)
    if callable(given):
        try:
            given = given()
        except UserError:
            raise
        except Exception as error:
            raise UserError(
                f"The function of --{flag} failed: {type(error).__name__}: {error}"
            ) from error
    if not isinstance(given, str | os.PathLike):
        return given
    name = os.fspath(given)
    if Origin.of(name) not in _TABLES:
        return name
    if not (path := Path(name).expanduser()).exists():
        raise UserError(f"--{flag}={name} cannot be read: there is no such file.")
    return path


def _read_named(name: str, settings: TaskSettings) -> Source:
    path, origin = Path(name).expanduser(), Origin.of(name)
    if origin is Origin.ARCHIVE:
        try:
            source = arrays.from_arrays(arrays.read_npz(path), str(path), settings)
        except OSError as error:
            raise UserError(f"--dataset={name} cannot be read: {error.strerror}.") from error
        arrays.require_one_label(source, str(path), settings)
        return source
    if origin is Origin.EMBEDDED:
        source = public_sets.load_mnist5k()
    elif re.search(r"\.[A-Za-z]\w*$", name) or (path.is_file() and not name.isidentifier()):
        raise UserError(
            f"--dataset={name}: this file's format is not read. Save it as a .csv, .parquet or "
            ".npz, or load it in a function of your own and give --dataset=module:function."
        )
    else:
        source = public_sets.load_tfds(name, settings.data_dir)
    if settings.input_shape:
        return source.arranged(Layout.of(source.x_train.shape[1:], settings))
    return source
