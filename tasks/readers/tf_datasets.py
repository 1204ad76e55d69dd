"""Reads a `tf.data.Dataset`, or TFF's `ClientData` of them, without importing either."""

import collections
import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from tasks.columns.cells import Table, key
from tasks.readers import dataframes, python_objects
from tasks.reading import Examples, Reading
from tasks.source import CLIENT_NAMES, LABEL_NAMES
from tasks.wording import listed
from tff_wide import machine
from tff_wide.errors import UserError
from tff_wide.notices import Notice

_BATCH = 1024
_ENDLESS = -1  # tf.data.INFINITE_CARDINALITY


def read_clients(data: Any, reading: Reading) -> Table | Examples:
    """Anything with `client_ids` and `create_tf_dataset_for_client`."""

    def datasets() -> Iterator[tuple[str, Any]]:
        for client in data.client_ids:
            yield str(client), data.create_tf_dataset_for_client(client)

    return _read(datasets(), "The ClientData", reading)


def read_dataset(dataset: Any, reading: Reading) -> Table | Examples:
    return _read([(None, dataset)], "The Dataset", reading)


def _read(
    datasets: Iterable[tuple[str | None, Any]], where: str, reading: Reading
) -> Table | Examples:
    """A table if each feature is one value, and otherwise arrays."""
    settings = reading.settings
    features, ids, warnings = _gather(datasets, where, reading)
    ignored = set(map(key, settings.ignore_columns))
    shaped = [name for name in features if features[name].ndim > 1 and key(name) not in ignored]
    if not shaped:
        flat = {name: v if v.ndim == 1 else np.zeros(len(v)) for name, v in features.items()}
        flat |= {} if ids is None else {settings.client_column or "client": ids}
        table = dataframes.read_frame(pd.DataFrame(flat), reading, where)
        table.warnings += warnings
        return table

    def named(given: str | None, usual: tuple[str, ...]) -> list[str]:
        return [name for name in features if key(name) in ([key(given)] if given else usual)]

    labels, clients = named(settings.label_column, LABEL_NAMES), []
    if len(labels) != 1 and not reading.predicting:
        raise UserError(f"{where} needs --label_column, one of: {listed(list(features))}.")
    if ids is None and (clients := named(settings.client_column, CLIENT_NAMES)[:1]):
        ids = features[clients[0]]
    inputs = shaped if reading.predicting else [n for n in features if key(n) not in ignored]
    inputs = [name for name in inputs if name not in (*labels, *clients)]
    if len(inputs) != 1:
        raise UserError(
            f"{where} has the features {listed(inputs)} beside its label, and a model takes "
            "one array. Leave the others out with --ignore_columns, or join them in preprocess."
        )
    y = features[labels[0]] if labels else None
    arrays = {"x_train": features[inputs[0]], "y_train": y, "client_train": ids}
    uses = ("label_column", "ignore_columns", *(["client_column"] if clients else []))
    examples = python_objects.read_dict(arrays, reading, where)
    return dataclasses.replace(examples, uses=uses, warnings=tuple(warnings))


def _gather(
    datasets: Iterable[tuple[str | None, Any]], where: str, reading: Reading
) -> tuple[dict[str, np.ndarray], np.ndarray | None, list[str]]:
    """Each feature over all data sets, the client of each example, and warnings."""
    parts, ids, size = collections.defaultdict(list), [], 0
    doubts: dict[str, None] = {}
    try:
        for client, dataset in datasets:
            for batch in _batches(dataset, reading, doubts):
                for name, values in batch.items():
                    parts[name].append(values)
                    size += values.nbytes
                ids += [client] * len(values)
                machine.require_memory(2 * size, where, "Keep fewer examples.")
        features = {name: np.concatenate(values) for name, values in parts.items()}
    except UserError:
        raise
    except Exception as error:  # TensorFlow's own, or any from the user's preprocessing
        raise UserError(f"{where} cannot be read as examples of one shape: {error}") from error
    if not ids:
        raise UserError(f"{where} holds no examples.")
    return (
        features,
        None if ids[0] is None else np.array(ids),
        [Notice("dataset", f"{where} {d}") for d in doubts],
    )


def _batches(
    dataset: Any, reading: Reading, doubts: dict[str, None]
) -> Iterator[dict[str, np.ndarray]]:
    if not hasattr(dataset, "element_spec"):  # a plain sequence of examples
        for example in dataset:
            yield {
                name: np.asarray(value)[np.newaxis] for name, value in _features(example).items()
            }
        return
    if dataset.cardinality() == _ENDLESS:
        raise UserError("The data repeats for ever. Give it without repeat().")
    steps = list(_steps(dataset))
    if any("Shuffle" in step for step in steps):
        if reading.predicting:
            raise UserError(
                "The Dataset is shuffled, so no result could be matched to its example."
            )
        doubts["is shuffled. Unless its order is the same each time, a run cannot resume."] = None
    shapes = [spec.shape for spec in _features(dataset.element_spec).values()]
    leading = {shape[0] if shape.rank else 0 for shape in shapes}
    batched = leading == {None}
    if not batched and len(leading) == 1 and 0 not in leading:  # full batches, or examples' steps
        rank, settings = max(shape.rank for shape in shapes), reading.settings
        whole = math.prod(map(int, settings.input_shape or [0]))
        steps_meant = (settings.sequences and rank == 2) or any(
            shape.num_elements() == whole for shape in shapes
        )
        last = next((step for step in steps if "batch" in step.lower()), "")
        batched = "Batch" in last and not steps_meant
        if not (batched or steps_meant or len({shape.rank for shape in shapes}) == 1):
            doubts[
                f"has elements whose parts all have {min(leading)} rows, and each is read as one "
                "example. If they are batches, give it after unbatch()."
            ] = None
    yield from map(_features, (dataset if batched else dataset.batch(_BATCH)).as_numpy_iterator())


def _steps(dataset: Any) -> Iterator[str]:
    """The names of the transformations that made a data set, from the last one back."""
    while dataset is not None:
        yield type(dataset).__name__
        dataset = next(iter(dataset._inputs()), None)


def _features(element: Any) -> dict[str, Any]:
    """An example's parts by name. A pair is the inputs and then the label."""
    if hasattr(element, "_asdict"):
        element = element._asdict()
    if isinstance(element, tuple | list) and len(element) == 2:
        element = {"x": element[0], "y": element[1]}
    if hasattr(element, "shape"):
        element = {"x": element}
    if not isinstance(element, Mapping):
        raise UserError("Each example must be a dict, or a pair of inputs and label.")
    features: dict[str, Any] = {}
    for name, value in element.items():
        features |= _features(value) if isinstance(value, Mapping) else {str(name): value}
    return features
