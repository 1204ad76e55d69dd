"""Refuses, by layer name, a Keras model that the round would train wrongly or not at all."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tff_wide.backend import tf
from tff_wide.data import FederatedData
from tff_wide.errors import UserError
from tff_wide.models.network import Network, Weights, observed

_HARMLESS = ("While", "If", "StatefulPartitionedCall", "Assert")


def check_network(network: Network, data: FederatedData, loss: str) -> None:
    """Raises a UserError unless the network is a pure function that fits the task."""
    for layer in network.layers:
        if reason := _unsupported_option(layer, data):
            raise _refusal(layer, reason)
    if not network.parameters:
        raise UserError("--model has no trainable weights.")
    outputs = tf.nest.flatten(_trace_training(network))
    found = [(tuple(output.shape), output.dtype.name) for output in outputs]
    expected = (None, data.outputs), data.y_train.dtype.name
    if found != [expected]:
        raise UserError(f"--model must give one output of shape and type {expected}, not {found}.")
    last = outputs[0].op
    while last.type == "Identity":
        last = last.inputs[0].op
    if loss == "cross_entropy" and last.type == "Softmax":
        raise UserError(
            f"--model ends in a softmax ({last.name}), but cross_entropy takes logits. Remove it."
        )


def _trace_training(network: Network) -> Any:
    """The outputs of a symbolic training step, with each layer checked as it runs."""

    def check(layer: tf.keras.layers.Layer, inputs: Any, call: Callable[[], Any]) -> Any:
        graph = tf.compat.v1.get_default_graph()
        operations, captures = len(graph.get_operations()), len(graph.external_captures)
        try:
            result = call()
        except Exception as error:
            raise _Refused(layer, f"{type(error).__name__}: {error}".strip()) from error
        for operation in graph.get_operations()[operations:]:
            if operation.op_def.is_stateful and operation.type not in _HARMLESS:
                raise _Refused(
                    layer,
                    f"it uses {operation.type}, but a client update cannot have hidden state, "
                    "unseeded random numbers or Python callbacks",
                )
        if graph is outermost[0] and len(graph.external_captures) > captures:
            raise _Refused(layer, "it uses a tensor from outside the model; use a NumPy array")
        if layer.losses:
            raise _Refused(layer, "its add_loss would be ignored")
        return result

    def forward(weights: Weights, x: tf.Tensor, seed: tf.Tensor) -> Any:
        outermost.append(tf.compat.v1.get_default_graph())
        with observed(network.layers, check):
            return network.train(weights, x, seed)[0]

    outermost: list[tf.Graph] = []
    spec = network.spec, network.input_spec, tf.TensorSpec([2], tf.int64)
    try:
        return tf.function(forward, autograph=False).get_concrete_function(*spec).structured_outputs
    except _Refused as refused:
        raise _refusal(*refused.args) from None


class _Refused(BaseException):
    """Carries the innermost layer out through Keras, which rewraps every Exception."""


def _unsupported_option(layer: tf.keras.layers.Layer, data: FederatedData) -> str | None:
    for name, value in vars(layer).items():
        if name.endswith("_regularizer") and callable(value):
            return f"its {name.lstrip('_')} would be ignored; use --weight_decay"
        if name.endswith("_constraint") and callable(value):
            return f"its {name} would be ignored"
    if getattr(layer, "stateful", False) and isinstance(layer, tf.keras.layers.RNN):
        return "it keeps state between batches"
    if getattr(layer, "renorm", False):
        return "batch renormalization is not supported"
    if isinstance(layer, tf.keras.layers.Embedding) and not np.any((data.x_train % 1 == 0).all(0)):
        return "it needs whole numbers; give --input_scaling=none"
    return None


def _refusal(layer: tf.keras.layers.Layer, reason: str) -> UserError:
    return UserError(
        f"--model: the layer {layer.name!r} ({type(layer).__name__}) cannot be trained: {reason}."
    )
