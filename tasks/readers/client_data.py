"""Reads a TFF `ClientData`, or anything with its two members, without importing TFF."""

import collections
from collections.abc import Iterator, Mapping
from typing import Any, Protocol, runtime_checkable

import numpy as np
import pandas as pd

from tasks.readers.cells import key
from tasks.schema import LABEL_NAMES
from tasks.settings import TaskSettings
from tasks.wording import listed
from tff_wide import machine
from tff_wide.errors import UserError

_BATCH = 1024
_ENDLESS = -1  # tf.data.INFINITE_CARDINALITY


@runtime_checkable
class ClientData(Protocol):
    @property
    def client_ids(self) -> list[str]: ...

    def create_tf_dataset_for_client(self, client_id: str) -> Any: ...


def read(data: ClientData, settings: TaskSettings) -> pd.DataFrame | dict[str, np.ndarray]:
    """A table if each feature is one value; and otherwise the arrays `x`, `y` and `client`."""
    features, ids = _gather(data)
    ignored = set(map(key, settings.ignore_columns))
    shaped = [name for name in features if features[name].ndim > 1 and key(name) not in ignored]
    if not shaped:
        flat = {name: v if v.ndim == 1 else np.zeros(len(v)) for name, v in features.items()}
        return pd.DataFrame(flat | {settings.client_column or "client": ids})
    wanted = [key(settings.label_column)] if settings.label_column else LABEL_NAMES
    labels = [name for name in features if key(name) in wanted]
    if len(labels) != 1:
        raise UserError(f"The ClientData needs --label_column, one of: {listed(list(features))}.")
    inputs = [name for name in features if name != labels[0] and key(name) not in ignored]
    if len(inputs) != 1:
        raise UserError(
            f"The ClientData has the features {listed(inputs)} beside its label, and a model takes "
            "one array. Leave the others out with --ignore_columns, or join them in preprocess."
        )
    return {"x": features[inputs[0]], "y": features[labels[0]], "client": ids}


def _gather(data: ClientData) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Each feature over all clients, and the client of each example."""
    parts, ids, size = collections.defaultdict(list), [], 0
    try:
        for client in data.client_ids:
            for batch in _batches(data.create_tf_dataset_for_client(client)):
                for name, values in batch.items():
                    parts[name].append(values)
                    size += values.nbytes
                ids += [str(client)] * len(values)
                machine.require_memory(2 * size, "The ClientData", "Keep fewer clients.")
        features = {name: np.concatenate(values) for name, values in parts.items()}
    except UserError:
        raise
    except Exception as error:  # TensorFlow's own, or any from the user's preprocessing
        raise UserError(
            f"The ClientData cannot be read as examples of one shape: {error}"
        ) from error
    if not ids:
        raise UserError("The ClientData holds no examples.")
    return features, np.array(ids)


def _batches(dataset: Any) -> Iterator[dict[str, np.ndarray]]:
    if not hasattr(dataset, "element_spec"):  # a plain sequence of examples
        for example in dataset:
            yield {
                name: np.asarray(value)[np.newaxis] for name, value in _features(example).items()
            }
        return
    if dataset.cardinality() == _ENDLESS:
        raise UserError("A client's data repeats for ever. Give the ClientData without repeat().")
    specs = _features(dataset.element_spec).values()
    if not all(spec.shape.rank and spec.shape[0] is None for spec in specs):  # not yet in batches
        dataset = dataset.batch(_BATCH)
    yield from map(_features, dataset.as_numpy_iterator())


def _features(element: Any) -> dict[str, Any]:
    """An example's parts by name. A pair is the inputs and then the label."""
    if hasattr(element, "_asdict"):
        element = element._asdict()
    if isinstance(element, tuple | list) and len(element) == 2:
        element = {"x": element[0], "y": element[1]}
    if not isinstance(element, Mapping):
        raise UserError("The ClientData's examples must be dicts or pairs of inputs and label.")
    features: dict[str, Any] = {}
    for name, value in element.items():
        features |= _features(value) if isinstance(value, Mapping) else {str(name): value}
    return features
