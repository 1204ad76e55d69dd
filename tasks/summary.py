"""A few lines on what was read, so that a user can see that it is what they meant."""

from collections.abc import Sequence

import numpy as np

from tasks.settings import TaskSettings
from tasks.source import Source
from tasks.wording import counted, listed, percent
from tff_wide.data import FederatedData

_FEW_TEST_ROWS = 30


def describe(
    source: Source,
    data: FederatedData,
    labels: str,
    clients: Sequence[str],
    settings: TaskSettings,
) -> str:
    """Rows, inputs by kind, cells filled, classes and clients.

    Args:
        source: The data as it was read.
        data: The same, ready for training.
        labels: What `of_labels` says.
        clients: Their names.
        settings: The run's.
    """
    parts = {"training": data.x_train, "validation": data.x_validation, "test": data.x_test}
    sizes = {name: len(x) for name, x in parts.items() if x is not None}
    rows = listed([f"{size:,} {name}" for name, size in sizes.items()])
    masks = (source.labelled_train, source.labelled_test)
    if unlabelled := sum(np.count_nonzero(~mask) for mask in masks if mask is not None):
        rows += f"; {unlabelled:,} more left out for lack of a label"
    named = f": {listed(clients)}" if settings.partition == "natural" else ""
    return (
        f"{counted(sum(sizes.values()), 'row')} ({rows}). {_inputs(source, data)}. {labels}. "
        f"{counted(data.clients, 'client')}{named}.{''.join(f' {note}' for note in source.notes)}"
    )


def of_labels(used: np.ndarray, tested: np.ndarray, classes: Sequence[str]) -> str:
    """The classes' shares of the labels `used`, and the rarest of those `tested`, if few."""
    if not classes:
        return counted(used.shape[1], "numeric target")
    shares, counts = (np.bincount(y, minlength=len(classes)) for y in (used, tested))
    named = [f"{name} ({percent(n / len(used))})" for name, n in zip(classes, shares, strict=True)]
    text = f"{counted(len(classes), 'class')}: {listed(named)}"
    if counts.min() < _FEW_TEST_ROWS:
        over = " over all folds" if len(tested) == len(used) else ""
        rows = counted(int(counts.min()), "test row")
        text += f". The rarest, {classes[int(counts.argmin())]}, has {rows}{over}"
    return text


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
