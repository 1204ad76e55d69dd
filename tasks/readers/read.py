"""Runs the readers on `--dataset` and `--test_dataset`, and makes one `Source` of the two."""

import dataclasses
import logging

from tasks import forms
from tasks.columns import to_source
from tasks.columns.cells import Table
from tasks.readers import arrays
from tasks.reading import Examples, Pair, Reading
from tasks.settings import ReadSettings
from tasks.source import Source
from tff_wide.errors import UserError

_LOG = logging.getLogger(__name__)


def read_part(given: object, reading: Reading) -> Table | Examples | Source | Pair:
    """Hands data from reader to reader, as from a function to its result, until it is read."""
    while not isinstance(given, Table | Examples | Source | Pair):
        given = forms.reader_of(given).read(given, reading)
    return given


def read_source(settings: ReadSettings) -> Source:
    """The examples that `settings.dataset` stands for."""
    reading, test = Reading(settings), None
    train = given = read_part(settings.dataset, reading)
    if isinstance(given, Pair):
        if settings.test_dataset:
            raise UserError(
                "--dataset is a train and test pair, so --test_dataset is one too many."
            )
        train, test = (read_part(part, reading) for part in given)
    elif settings.test_dataset:
        test = read_part(settings.test_dataset, Reading(settings, "test_dataset"))
    if isinstance(train, Source) and test is None:
        return train
    if isinstance(train, Examples) and (test is None or isinstance(test, Examples)):
        idle = [name for name in forms.TABLE_FLAGS if name not in (*train.uses, "group_column")]
        _warn_of_idle(settings, idle if train.decoded else [*idle, "image_size"], train.where)
        return arrays.to_source(train, test, settings)
    if isinstance(train, Table) and (test is None or isinstance(test, Table)):
        if all(table is None or table.frame is not None for table in (train, test)):
            _warn_of_idle(settings, list(forms.TEXT_FLAGS), train.where)
        source = to_source.of_tables(train, test, settings)
        if isinstance(given, Pair) and all(map(forms.is_frame, given)) and source.clients is None:
            note = (
                "The two DataFrames were taken as the training set and the test set. If they are "
                "two clients, give a dict of them by name."
            )
            return dataclasses.replace(source, notes=(note,))
        return source
    kinds = {Table: "a table", Examples: "arrays", Source: "a public set", Pair: "a pair"}
    raise UserError(
        f"The training set is {kinds[type(train)]} and the test set is "
        f"{kinds.get(type(test), 'lacking')}. Give both as tables, or both as arrays or images."
    )


def _warn_of_idle(settings: ReadSettings, names: list[str], where: str) -> None:
    for name in names:
        if getattr(settings, name) and name not in settings.unread():
            _LOG.warning("--%s has no effect on %s.", name, where.replace("The ", "the ", 1))
