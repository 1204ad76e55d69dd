"""A user's model as a hash: its layers, their options and code, and how they are wired."""

import hashlib
import json

from tff_wide.backend import tf
from tff_wide.models import adapters
from tff_wide.models.adapters import Layer, Model
from tff_wide.models.code_digest import Describer
from tff_wide.models.layer_kinds import all_layers, is_a, kind_of, own_weights


def digest(model: Model) -> str:
    """A SHA-256 that is the same for a model and its sketch, whatever their weights."""
    adapter = adapters.of(model)
    layers = [layer for layer in all_layers(model) if not is_a(layer, "InputLayer")]
    labels = {id(layer): f"layer {i}" for i, layer in enumerate(layers)}
    outlines = [_outline(layer, labels) for layer in layers]
    outlines += [
        Describer(labels).value([layer, function, [tuple(w.shape) for w in weights]])
        for layer in layers
        for function, weights in adapter.regularizers(layer)
    ]
    return hashlib.sha256((adapter.mark + json.dumps(outlines)).encode()).hexdigest()


def _outline(layer: Layer, labels: dict[int, str]) -> object:
    describer = Describer(labels)
    shapes = [[list(weight.shape), weight.trainable] for weight in own_weights(layer)]
    if symbol := getattr(layer, "symbol", None):  # a TensorFlow operation used as a layer
        return symbol
    if not is_a(layer, "Model"):
        return [describer.instance(layer), shapes]
    code = None if kind_of(layer) else describer.instance(layer)
    if is_a(layer, "Sequential"):
        return [code, shapes, describer.value(layer.layers)]
    return [code, shapes, _wiring(layer, labels)]


def _wiring(model: Model, labels: dict[int, str]) -> object:
    """Each call of a functional model's layers, with its arguments, and then the outputs."""
    if not (calls := adapters.of(model).calls(model)):
        return None
    tensors = [tensor for call in calls for tensor in tf.nest.flatten(call.outputs)]
    describer = Describer(labels | {id(tensor): f"tensor {i}" for i, tensor in enumerate(tensors)})
    wires = [[c.operation, c.args, _given(c.kwargs)] for c in calls if not c.is_input]
    return describer.value([wires, model.outputs])


def _given(arguments: dict[str, object]) -> dict[str, object]:
    return {key: value for key, value in arguments.items() if key != "name" and value is not None}
