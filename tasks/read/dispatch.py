"""Hands `--dataset` and `--test_dataset` to their readers, and makes one `Source` of the two."""

import dataclasses
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import tqdm

from tasks import forms
from tasks.checks import repeats
from tasks.forms import Form
from tasks.read import (
    arrays,
    dataframes,
    folders,
    images,
    public_rows,
    public_sets,
    roles,
    sites,
    text_files,
    tf_datasets,
    workbooks,
)
from tasks.read.reading import Examples, Files, Pair, Reading, require_room
from tasks.read.table import Table
from tasks.settings import ReadSettings
from tasks.source import Source
from tff_wide import user_code
from tff_wide.errors import UserError
from tff_wide.fields import InMemory

_LOG = logging.getLogger(__name__)
_FILE_READERS = {
    Form.TEXT: text_files.read,
    Form.WORKBOOK: workbooks.read,
    Form.PARQUET: dataframes.read_parquet,
    Form.ARCHIVE: arrays.read_archive,
}


def read_source(settings: ReadSettings) -> Source:
    """Returns the examples that `settings.dataset` and `settings.test_dataset` stand for."""
    source = _read(settings)
    if settings.public_dataset:
        names = tuple(column.name for column in source.schema.columns) if source.schema else ()
        is_a_set = forms.form_of(settings.public_dataset) in forms.PUBLIC_SETS
        reading = Reading(settings, "public_dataset", predicting=not is_a_set, inputs=names)
        source = public_rows.added(source, read_part(settings.public_dataset, reading), reading)
    is_public = forms.form_of(settings.dataset) in forms.PUBLIC_SETS
    return source if is_public or settings.rows_are_separate else repeats.held_together(source)


def _read(settings: ReadSettings) -> Source:
    reading, test = Reading(settings), None
    train = given = read_part(settings.dataset, reading)
    if isinstance(given, Pair) and settings.test_dataset:
        raise UserError("--dataset is a train and test pair, so --test_dataset is one too many.")
    if isinstance(given, Pair):
        train, test = (read_part(part, reading) for part in given)
    elif settings.test_dataset:
        test = read_part(settings.test_dataset, Reading(settings, "test_dataset"))
    if isinstance(train, Source) and test is None:
        return train
    if isinstance(train, Examples) and (test is None or isinstance(test, Examples)):
        idle = [name for name in forms.TABLE_FLAGS if name not in (*train.uses, *forms.ARRAY_FLAGS)]
        _refuse_lacking_roles(settings, idle, train)
        _warn_of_idle(settings, idle if train.decoded else [*idle, "image_size"], train.where)
        return arrays.to_source(train, test, settings)
    if isinstance(train, Table) and (test is None or isinstance(test, Table)):
        if train.given and (test is None or test.given):
            _warn_of_idle(settings, list(forms.TEXT_FLAGS), train.where)
        source = roles.to_source(train, test, settings)
        if isinstance(given, Pair) and _are_frames(given) and source.clients is None:
            note = (
                "The two DataFrames were taken as the training set and the test set. If they are "
                "two clients, give a dict of them by name."
            )
            return dataclasses.replace(source, notes=(*source.notes, note))
        return source
    kinds = {Table: "a table", Examples: "arrays", Source: "a public set", Pair: "a pair"}
    raise UserError(
        f"The training set is {kinds[type(train)]} and the test set is "
        f"{kinds.get(type(test), 'lacking')}. Give both as tables, or both as arrays or images."
    )


def read_part(given: object, reading: Reading) -> Table | Examples | Source | Pair:
    """Hands data from reader to reader, as from a function to its result, until it is read."""
    given = given.value if isinstance(given, InMemory) else given
    while not isinstance(given, Table | Examples | Source | Pair):
        try:
            if isinstance(given, str | os.PathLike):
                given = _read_named(os.fsdecode(given), reading)
            elif isinstance(given, Files):
                given = _read_files(given, reading)
            else:
                given = _read_object(given, reading)
        except OSError as error:
            name = reading.named(error.filename or given)
            raise UserError(f"{name} cannot be read: {error.strerror or error}.") from error
    return given


def _read_named(name: str, reading: Reading) -> object:
    form, path = forms.form_of(name), Path(os.path.expanduser(name))
    if form is Form.FUNCTION:
        function = user_code.load_function(name, reading.flag)
        with user_code.calling(name, reading.flag):
            return function()
    if form in forms.PUBLIC_SETS and not reading.predicting:
        return public_sets.read(name, reading.settings)
    if form is Form.FOLDER or (form is Form.PUBLIC and path.is_dir()):
        return folders.list_files(name, reading)
    if not path.exists():
        raise UserError(f"{reading.named(name)} cannot be read: there is no such file or folder.")
    if form in _FILE_READERS:
        return _FILE_READERS[form](path, reading)
    if form in folders.KINDS:
        return Files(name, folders.KINDS[form], {path: (path.stem,)})
    raise UserError(
        f"{reading.named(name)}: this file's format is not read. Save it as a .csv, .xlsx, "
        ".parquet or .npz, or load it in a function of your own and give --dataset=module:function."
    )


def _read_files(files: Files, reading: Reading) -> Table | Examples:
    if files.kind != "tables":
        return (images.read if files.kind == "images" else arrays.read_leaf)(files, reading)
    require_room(files.where, sum(path.stat().st_size for path in files.names))
    of_a_site = dataclasses.replace(reading, in_folder=True)
    paths = tqdm.tqdm(files.names, "Reading", unit="file", delay=2, leave=False, disable=None)
    tables: list[Any] = [_read_named(str(path), of_a_site) for path in paths]
    for site, names in zip(tables, files.names.values(), strict=True):
        sites.add_partition(site, names[:-1])
    table = sites.join(files.where, tables, sites.clients_of(files), reading)
    table.notes += files.notes
    return table


def _read_object(given: Any, reading: Reading) -> object:
    if callable(given):
        with user_code.calling(InMemory.of(given), reading.flag):
            return given()
    if isinstance(given, pd.DataFrame):
        return dataframes.read_frame(given, reading)
    if isinstance(given, list | tuple) and len(given) == 2:
        return _read_pair(given[0], given[1], reading)
    if isinstance(given, list | tuple) and _are_frames(given):
        return sites.read_frames(dict(enumerate(given)), reading)
    if isinstance(given, Mapping):
        if _are_frames(given.values()) and "x_train" not in (str(name).lower() for name in given):
            return sites.read_frames(given, reading)
        return arrays.read_dict(given, reading)
    if hasattr(given, "element_spec") or hasattr(given, "create_tf_dataset_for_client"):
        return tf_datasets.read(given, reading)
    raise UserError(
        f"--{reading.flag} takes a DataFrame, a dict of DataFrames by client, a pair (x, y), a "
        "dict with the arrays x_train and y_train, a tf.data.Dataset, a ClientData, or a (train, "
        f"test) pair of these. It cannot read a {type(given).__name__}."
    )


def _read_pair(x: Any, y: Any, reading: Reading) -> Table | Examples | Pair:
    """Inputs and their labels; or else a training and a test set."""
    if isinstance(x, pd.DataFrame) and _is_array(y) and np.shape(y)[1:] in ((), (1,)):
        return dataframes.read_labelled(x, np.asarray(y).ravel(), reading)
    if _is_array(x) and (_is_array(y) or isinstance(y, list)) and not _are_frames((x, y)):
        return arrays.read_dict({"x_train": x, "y_train": y}, reading, "The pair (x, y)")
    return Pair(x, y)


def _is_array(given: object) -> bool:
    return hasattr(given, "shape") or (isinstance(given, list) and len(given) != 2)


def _are_frames(items: Any) -> bool:
    return len(items) > 0 and all(isinstance(item, pd.DataFrame) for item in items)


def _refuse_lacking_roles(settings: ReadSettings, idle: list[str], train: Examples) -> None:
    """Without the time or the clients that were asked for, rows would be dealt at random."""
    has_clients = train.arrays.get("client_train") is not None
    for name in ("time_column", *(() if has_clients else ("client_column",))):
        if name in idle and getattr(settings, name):
            raise UserError(
                f"--{name} needs a table, and {train.where} has no columns. Give clients as "
                "client_train, and the latest rows as the test set."
            )


def _warn_of_idle(settings: ReadSettings, names: list[str], where: str) -> None:
    for name in names:
        if getattr(settings, name) and name not in settings.unread():
            _LOG.warning("--%s has no effect on %s.", name, where.replace("The ", "the ", 1))
