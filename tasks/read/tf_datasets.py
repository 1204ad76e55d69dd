"""Reads a `tf.data.Dataset`, or TFF's `ClientData` of them, without importing either."""

import collections
import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from tasks.read import arrays, dataframes
from tasks.read.reading import Examples, Reading, require_room
from tasks.read.table import Table
from tasks.source import CLIENT_NAMES, LABEL_NAMES
from tasks.wording import key, listed
from tff_wide.errors import UserError

_BATCH = 1024
_ENDLESS = -1  # tf.data.INFINITE_CARDINALITY
_SHUFFLED = (
    "The Dataset is shuffled, or otherwise differs each time that it is read. So a run cannot "
    "resume, and no prediction can be matched to its example."
)
_FULL_BATCHES = (
    "All parts of the Dataset's elements are equally long, so each element is read as a batch. If "
    "it is one example, give its --input_shape."
)


def read(data: Any, reading: Reading) -> Table | Examples:
    """A table if each feature is one value, and otherwise arrays."""
    settings = reading.settings
    where = "The ClientData" if hasattr(data, "client_ids") else "The Dataset"
    notes: set[str] = set()
    try:
        features, ids = _gather(data, where, reading, notes)
    except UserError:
        raise
    except Exception as error:  # TensorFlow's own, or any from the user's preprocessing
        raise UserError(f"{where} cannot be read as examples of one shape: {error}") from error

    def named(*names: str) -> list[str]:
        return [name for name in features if key(name) in map(key, names)]

    kept = [name for name in features if name not in named(*settings.ignore_columns)]
    if not (shaped := [name for name in kept if features[name].ndim > 1]):
        flat = {name: v if v.ndim == 1 else np.zeros(len(v)) for name, v in features.items()}
        flat |= {} if ids is None else {settings.client_column or "client": ids}
        table = dataframes.read_frame(pd.DataFrame(flat), reading, where)
        table.notes += sorted(notes)
        return table
    labels = named(settings.label_column) if settings.label_column else named(*LABEL_NAMES)
    if len(labels) != 1 and not reading.predicting:
        raise UserError(f"{where} needs --label_column, one of: {listed(list(features))}.")
    clients = named(settings.client_column) if settings.client_column else named(*CLIENT_NAMES)
    clients = clients[:1] if ids is None else []
    inputs = [
        name for name in (shaped if reading.predicting else kept) if name not in labels + clients
    ]
    if len(inputs) != 1:
        raise UserError(
            f"{where} has the features {listed(inputs)} beside its label, and a model takes "
            "one array. Leave the others out with --ignore_columns, or join them in preprocess."
        )
    y, ids = features[labels[0]] if labels else None, features[clients[0]] if clients else ids
    given = {"x_train": features[inputs[0]], "y_train": y, "client_train": ids}
    uses = ("label_column", "ignore_columns", *(["client_column"] if clients else []))
    examples = arrays.read_dict(given, reading, where)
    return dataclasses.replace(examples, uses=uses, notes=tuple(sorted(notes)))


def _gather(
    data: Any, where: str, reading: Reading, notes: set[str]
) -> tuple[dict[str, np.ndarray], np.ndarray | None]:
    """Each feature over all examples, and the client of each example, if there are clients."""
    parts, firsts, size = collections.defaultdict(list), [], 0
    ids: list[object] = []
    for client in getattr(data, "client_ids", [None]):
        dataset = data if client is None else data.create_tf_dataset_for_client(client)
        if dataset.cardinality() == _ENDLESS:
            raise UserError("The data repeats for ever. Give it without repeat().")
        dataset = _in_batches(dataset, reading, notes)
        for number, batch in enumerate(map(_features, dataset.as_numpy_iterator())):
            if not number and len(ids) < _BATCH:
                firsts.append((batch, dataset))
            for name, values in batch.items():
                parts[name].append(values)
                size += values.nbytes
            ids += [client] * len(values)
            require_room(where, size, arrays=True)
    if not ids:
        raise UserError(f"{where} holds no examples.")
    for batch, dataset in firsts:
        again = _features(next(dataset.as_numpy_iterator(), batch))
        if not all(pd.Series(batch[n].ravel()).equals(pd.Series(again[n].ravel())) for n in batch):
            if reading.predicting:
                raise UserError(_SHUFFLED, "shuffled")
            notes.add(_SHUFFLED)
    features = {name: np.concatenate(values) for name, values in parts.items()}
    return features, None if ids[0] is None else np.array(list(map(str, ids)))


def _in_batches(dataset: Any, reading: Reading, notes: set[str]) -> Any:
    shapes = [spec.shape for spec in _features(dataset.element_spec).values()]
    lengths, settings = {shape[0] if shape.rank else 0 for shape in shapes}, reading.settings
    if lengths == {None}:
        return dataset
    size = math.prod(map(int, settings.input_shape or [0]))
    is_sequence = settings.sequences and max(shape.rank for shape in shapes) == 2
    is_example = is_sequence or any(shape.num_elements() == size for shape in shapes)
    if len(shapes) == 1 or len(lengths) > 1 or 0 in lengths or is_example:
        return dataset.batch(_BATCH)
    notes.add(_FULL_BATCHES)  # as drop_remainder=True makes them
    return dataset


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
