"""A user's model as a hash: its layers, their options and code, and how they are wired."""

import hashlib
import json

from tff_wide.backend import tf
from tff_wide.models.code_digest import Describer
from tff_wide.models.layer_kinds import all_layers, is_from_keras, own_weights


def digest(model: tf.keras.Model) -> str:
    """A SHA-256 that is the same for a model and its sketch, whatever their weights."""
    layers = [x for x in all_layers(model) if not isinstance(x, tf.keras.layers.InputLayer)]
    labels = {id(layer): f"layer {i}" for i, layer in enumerate(layers)}
    outlines = [_outline(layer, labels) for layer in layers]
    return hashlib.sha256(json.dumps(outlines).encode()).hexdigest()


def _outline(layer: tf.keras.layers.Layer, labels: dict[int, str]) -> object:
    describer = Describer(labels)
    shapes = [[list(weight.shape), weight.trainable] for weight in own_weights(layer)]
    if symbol := getattr(layer, "symbol", None):  # a TensorFlow operation used as a layer
        return symbol
    if not isinstance(layer, tf.keras.Model):
        return [describer.instance(layer), shapes]
    code = None if is_from_keras(type(layer)) else describer.instance(layer)
    if isinstance(layer, tf.keras.Sequential):
        return [code, shapes, describer.value(layer.layers)]
    return [code, shapes, _wiring(layer, labels) if layer._is_graph_network else None]


def _wiring(model: tf.keras.Model, labels: dict[int, str]) -> object:
    """Each call of a functional model's layers, with its arguments, and then the outputs."""
    by_depth = model._nodes_by_depth
    nodes = [node for depth in sorted(by_depth, reverse=True) for node in by_depth[depth]]
    tensors = [tensor for node in nodes for tensor in tf.nest.flatten(node.outputs)]
    describer = Describer(labels | {id(tensor): f"tensor {i}" for i, tensor in enumerate(tensors)})
    calls = [
        [node.layer, node.call_args, _given(node.call_kwargs)]
        for node in nodes
        if not node.is_input
    ]
    return describer.value([calls, model.outputs])


def _given(arguments: dict[str, object]) -> dict[str, object]:
    return {key: value for key, value in arguments.items() if key != "name" and value is not None}
