"""Refuses inputs that a model would misread: scaled ones where it expects raw, or bad token ids."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from tff_wide.backend import tf
from tff_wide.data import FederatedData
from tff_wide.errors import UserError
from tff_wide.models import symbolic_pass
from tff_wide.models.adapters import Layer
from tff_wide.models.layer_hooks import observed
from tff_wide.models.layer_kinds import is_a, kind_of, own_weights
from tff_wide.models.network import Network, Weights

_ROWS_PER_BATCH = 4096
# Operations whose outputs are still in the units of their inputs.
_KEEP_UNITS = {
    *("Identity", "Cast", "Reshape", "Squeeze", "ExpandDims", "Transpose", "EnsureShape"),
    *("StridedSlice", "Slice", "GatherV2", "Split", "SplitV", "Unpack", "Pack", "ConcatV2"),
    *("Pad", "PadV2", "MirrorPad", "Tile", "ReverseV2", "AvgPool", "MaxPool"),
    *("ResizeBilinear", "ResizeNearestNeighbor", "ResizeBicubic", "ResizeArea"),
}
_NEED_UNITS = {"Log", "Log1p", "Sqrt", "Round", "Floor", "Bucketize"}
# These assume units if their other operand is a constant.
_COMPARISONS = {"Equal", "NotEqual", "Greater", "GreaterEqual", "Less", "LessEqual"}
_ARITHMETIC = {"Mul", "RealDiv", "Sub", "AddV2", "BiasAdd", "Minimum", "Pow"}


def require_unscaled(network: Network, scaling: str) -> None:
    """Raises a UserError if the model expects raw inputs and `scaling` is not `none`."""
    if scaling == "none":
        return
    if layer := _reader_of_raw_values(network) or _clipper(network, scaling):
        part = f": the layer {layer.name!r} ({type(layer).__name__})"
        raise UserError(
            f"--model{'' if layer is network.model else part} expects raw inputs, such "
            f"as token ids or values that it preprocesses itself, and --input_scaling={scaling} "
            "would change them. Give --input_scaling=none, or take the preprocessing out."
        )


def require_valid_ids(network: Network, data: FederatedData) -> None:
    """Raises a UserError unless all that reaches an Embedding is an index into it."""
    sets = [x for x in (data.x_train, data.x_test, data.x_validation) if x is not None]
    batches = [x[i : i + _ROWS_PER_BATCH] for x in sets for i in range(0, len(x), _ROWS_PER_BATCH)]
    # One at a time, since a later one may depend on a lookup that fails.
    for layer in network.layers:
        if is_a(layer, "Embedding"):
            for ids in itertools.chain.from_iterable(map(_inputs_of(network, layer), batches)):
                _check_ids(layer, ids.numpy())


def _check_ids(layer: Layer, ids: np.ndarray) -> None:
    start = f"--model: the layer {layer.name!r} (Embedding)"
    if (fractions := ids[ids % 1 != 0]).size:
        raise UserError(
            f"{start} needs whole numbers, but gets {fractions[0]:g}. Give it token ids, with "
            "--input_scaling=none."
        )
    if ids.size and not 0 <= ids.min() <= ids.max() < layer.input_dim:
        raise UserError(
            f"{start} takes ids from 0 to {layer.input_dim - 1}, but gets ids from "
            f"{int(ids.min())} to {int(ids.max())}. They must be in range(input_dim)."
        )


def _inputs_of(network: Network, layer: Layer) -> Callable[[np.ndarray], list[tf.Tensor]]:
    """Examples → what the layer is called on. Only the part of the model before it runs."""

    def inputs(weights: Weights, x: tf.Tensor) -> list[tf.Tensor]:
        graph, seen = tf.compat.v1.get_default_graph(), []

        def note(_: Layer, ids: Any, call: Callable[[], Any]) -> Any:
            if tf.compat.v1.get_default_graph() is graph:
                seen.append(tf.convert_to_tensor(ids))
            return call()

        with observed([layer], note):
            network.predict(weights, x)
        return seen

    function = symbolic_pass.trace(inputs, [], network.spec, network.input_spec).function
    weights = network.initial_weights()
    return lambda x: function(weights, tf.constant(x, network.dtype))


def _reader_of_raw_values(network: Network) -> Layer | None:
    """The first layer that takes the inputs for whole numbers, or for values in known units."""
    traced = symbolic_pass.trace(network.predict, network.layers, network.spec, network.input_spec)
    graph = traced.function.graph
    arguments = [tensor.op for tensor in graph.inputs]
    raw, varying = {arguments[len(tf.nest.flatten(network.spec))]}, set(arguments)
    for operation in graph.get_operations():
        sources = [tensor.op for tensor in operation.inputs]
        if varying.intersection(sources):
            varying.add(operation)
        if raw.intersection(sources):
            layer = traced.makers.get(operation, network.model)
            if _assumes_units(operation, layer, with_constant=not varying.issuperset(sources)):
                return layer
            if operation.type in _KEEP_UNITS:
                raw.add(operation)
    return None


def _assumes_units(operation: tf.Operation, layer: Layer, with_constant: bool) -> bool:
    if operation.type == "Cast":
        return not operation.outputs[0].dtype.is_floating
    if operation.type in _ARITHMETIC:  # beside a weight, a factor such as 1/√d is part of the layer
        return with_constant and not any(weight.trainable for weight in own_weights(layer))
    return operation.type in _NEED_UNITS or (with_constant and operation.type in _COMPARISONS)


def _clipper(network: Network, scaling: str) -> Layer | None:
    """An augmentation layer that, in training only, cuts values off at the range of pixels."""
    for layer in network.layers:
        bounds = vars(layer).get("value_range") or vars(layer).get("_value_range")
        clips = (bounds and kind_of(layer)) or is_a(layer, "RandomContrast", "RandomBrightness")
        if clips and not (scaling == "unit_interval" and (bounds or (0, 1))[1] == 1):
            return layer
    return None
