"""Refuses, by layer name, a Keras model that the round would train wrongly or not at all."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tff_wide.backend import tf
from tff_wide.data import FederatedData
from tff_wide.errors import UserError
from tff_wide.models import input_checks, symbolic_pass
from tff_wide.models.adapters import Layer
from tff_wide.models.layer_hooks import observed
from tff_wide.models.layer_kinds import is_a, own_weights
from tff_wide.models.network import SEED_SPEC, Network, Weights

_HARMLESS = symbolic_pass.CALLS | {"Assert", "CudnnRNN", "CudnnRNNV3"}


def check_network(network: Network, data: FederatedData, scaling: str = "none") -> None:
    """Raises a UserError unless the network is a pure function that fits the task.

    Args:
        network: A user's model.
        data: What it is to be trained and tested on.
        scaling: The `--input_scaling` that the data has been through.
    """
    for layer in network.layers:
        if reason := _unsupported_option(layer):
            raise _refusal(layer, reason)
    if not network.parameters:
        raise UserError("--model has no trainable weights.")
    if other := {spec.dtype.name for spec in network.spec.trainable} - {network.dtype}:
        raise UserError(
            f"--model computes in {network.dtype}, but some of its trainable weights are "
            f"{min(other)}. Give those layers no dtype of their own, or freeze them."
        )
    expected = (None, data.outputs), data.y_train.dtype.name
    for outputs in _trace_both_modes(network):
        found = [(tuple(output.shape), output.dtype.name) for output in tf.nest.flatten(outputs)]
        if found != [expected]:
            raise UserError(
                f"--model must give one output of shape and type {expected}, not {found}."
            )
    input_checks.require_unscaled(network, scaling)
    input_checks.require_valid_ids(network, data)


def _trace_both_modes(network: Network) -> Any:
    """The symbolic outputs in training and in inference, with each layer checked as it runs."""

    def check(layer: Layer, inputs: Any, call: Callable[[], Any]) -> Any:
        graph, numpy_state = tf.compat.v1.get_default_graph(), _numpy_state()
        captures = len(graph.external_captures)
        operations = len(graph.get_operations())
        try:
            result = call()
        except Exception as error:
            kind = "" if isinstance(error, UserError) else f"{type(error).__name__}: "
            raise _Refused(layer, f"{kind}{error}".strip()) from error
        new = [op for op in graph.get_operations()[operations:] if op not in checked]
        checked.update(new)
        kinds = {kind for operation in new for kind in symbolic_pass.operation_types(operation)}
        impure = sorted(filter(symbolic_pass.is_stateful, kinds - _HARMLESS))
        impure += ["np.random"] if _numpy_state() != numpy_state else []
        if impure:
            raise _Refused(
                layer,
                f"it uses {', '.join(impure)}, but a client update cannot have hidden state, "
                "unseeded random numbers or Python callbacks",
            )
        if graph is outermost[0] and len(graph.external_captures) > captures:
            raise _Refused(layer, "it uses a tensor from outside the model; use a NumPy array")
        return result

    def forward(weights: Weights, x: tf.Tensor, seed: tf.Tensor) -> Any:
        outermost.append(tf.compat.v1.get_default_graph())
        with observed(network.layers, check):
            # Regularizers run after the layers, so their faults are the model's.
            trained = check(network.model, x, lambda: network.train(weights, x, seed))
            return trained.outputs, network.predict(weights, x)

    outermost: list[tf.Graph] = []
    checked: set[tf.Operation] = set()
    try:
        traced = symbolic_pass.trace(forward, [], network.spec, network.input_spec, SEED_SPEC)
    except _Refused as refused:
        raise _refusal(*refused.args) from None
    return traced.function.structured_outputs


def _numpy_state() -> object:
    state: Any = np.random.get_state()
    return state[1].tobytes(), state[2:]


class _Refused(BaseException):
    """Carries the innermost layer out through Keras, which rewraps every Exception."""


def _unsupported_option(layer: Layer) -> str | None:
    for name, value in vars(layer).items():
        if name.endswith("_constraint") and callable(value):
            return f"its {name} would be ignored"
    if getattr(layer, "stateful", False) and is_a(layer, "RNN"):
        return "it keeps state between batches"
    if getattr(layer, "renorm", False):
        return "batch renormalization is not supported"
    if any(weight.constraint for weight in own_weights(layer)):
        return "the constraint on its weight would be ignored"
    return None


def _refusal(layer: Layer, reason: str) -> UserError:
    return UserError(
        f"--model: the layer {layer.name!r} ({type(layer).__name__}) cannot be trained: {reason}."
    )
