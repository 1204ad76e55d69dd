"""A few lines on what was read, so that a user can see that it is what they meant."""

from collections.abc import Iterator, Sequence

import numpy as np

from tasks.encode.encoding import Encoding
from tasks.settings import TaskSettings
from tasks.source import Source
from tasks.split.held_out import Chosen
from tasks.wording import counted, listed, percent
from tff_wide.data import FederatedData

_FEW_TEST_ROWS = 30


def describe(
    source: Source,
    data: FederatedData,
    encoding: Encoding,
    labels: str,
    clients: Sequence[str],
    settings: TaskSettings,
) -> str:
    """Rows, inputs by kind, cells filled, classes and clients.

    Args:
        source: The data as it was read.
        data: The same, ready for training.
        encoding: What made it so.
        labels: What `of_labels` says.
        clients: Their names.
        settings: The run's.
    """
    parts = {"training": data.x_train, "validation": data.x_validation, "test": data.x_test}
    sizes = {name: len(x) for name, x in parts.items() if x is not None and len(x)}
    rows = listed([f"{size:,} {name}" for name, size in sizes.items()])
    masks = (source.labelled_train, source.labelled_test)
    if unlabelled := sum(np.count_nonzero(~mask) for mask in masks if mask is not None):
        rows += f"; {unlabelled:,} more left out for lack of a label or an id"
    named = f": {listed(clients)}" if settings.partition == "natural" else ""
    said = [f"{counted(sum(sizes.values()), 'row')} ({rows})", _inputs(source, data)]
    said += [*_bounded_and_pooled(source, data, encoding), labels]
    said.append(counted(data.clients, "client") + named)
    # Another fold tests the clients that this one does not, and some clients are held out whole.
    if settings.fold_count == 1 and not source.groups_are_clients:
        said += _of_clients(data, clients, bool(named) and not settings.shuffle_clients)
    return " ".join([*(f"{sentence}." for sentence in said), *source.notes])


def of_labels(y: np.ndarray, chosen: Chosen, classes: Sequence[str]) -> str:
    """The classes' shares of the rows, and those that have few test rows or no others."""
    used, tested = y[np.concatenate(chosen.folds[0])], y[chosen.tested]
    if not classes:
        return counted(used.shape[1], "numeric target")
    shares, counts = (np.bincount(y, minlength=len(classes)) for y in (used, tested))
    named = [f"{name} ({percent(n / len(used))})" for name, n in zip(classes, shares, strict=True)]
    text = f"{counted(len(classes), 'class')}: {listed(named)}"
    if len(tested) and counts.min() < _FEW_TEST_ROWS:
        over = " over all folds" if len(tested) == len(used) else ""
        rows = counted(int(counts.min()), "test row")
        text += f". The rarest, {classes[int(counts.argmin())]}, has {rows}{over}"
    unseen = np.unique(np.concatenate([np.setdiff1d(y[b], y[a]) for a, b in chosen.folds]))
    if len(unseen):
        text += f". All rows of {listed([classes[i] for i in unseen])} are held out together"
    return text


def _of_clients(data: FederatedData, names: Sequence[str], are_own: bool) -> Iterator[str]:
    if empty := [names[client] for client in np.flatnonzero(data.sizes == 0)]:
        yield f"With no training row, and so weight 0: {listed(empty)}"
    untested = np.setdiff1d(np.flatnonzero(data.sizes), data.test_owners)
    if are_own and len(untested) and len(data.x_test):
        yield f"With no test row, and so no score: {listed([names[client] for client in untested])}"
    if are_own and (strangers := np.count_nonzero(data.test_owners < 0)):
        yield f"The shared model scores {counted(strangers, 'test row')} of other clients"


def _bounded_and_pooled(source: Source, data: FederatedData, encoding: Encoding) -> Iterator[str]:
    if (bound := encoding.scaling.bound) is not None:
        parts = [data.x_train, *(held.x for held in data.held_out.values())]
        if wild := sum(np.count_nonzero(np.abs(x) == bound) for x in parts):
            yield f"{counted(wild, 'wild number')} cut off at the bound"
    if source.schema and encoding.features:
        kept = encoding.features.schema.levels
        if rare := sum(len({*levels} - {*kept[i]}) for i, levels in source.schema.levels.items()):
            why = "not in the public rows, and so with no" if source.public else "too rare for an"
            yield f"Categories {why} input of their own: {rare:,}"


def _inputs(source: Source, data: FederatedData) -> str:
    if len(data.input_shape) > 1:
        return f"Inputs of shape {' × '.join(map(str, data.input_shape))}"
    inputs = counted(data.input_shape[0], "input")
    if source.schema is None or not source.needs_encoding:
        return f"{inputs}, all numbers"
    columns, levels = source.schema.columns, source.schema.levels
    dates = [columns[position].name for position in source.schema.dates]
    text = f"{inputs} from {counted(len(columns) - len(levels) - len(dates), 'column')} of numbers"
    if dates:
        text += f"{',' if levels else ' and'} {len(dates):,} of dates ({listed(dates)})"
    if levels:
        names = listed([columns[position].name for position in levels])
        text += f" and {len(levels):,} of categories, one-hot encoded ({names})"
    missing = sum(np.isnan(x).sum(axis=0) for x in (source.x_train, source.x_test) if x is not None)
    in_categories = int(np.take(missing, list(levels)).sum()) if levels else 0
    if filled := int(np.sum(missing)) - in_categories:
        text += f". {counted(filled, 'missing number')} filled with the column's median"
    if in_categories:
        text += f". {counted(in_categories, 'missing cell')} of categories kept as a level"
    return text
