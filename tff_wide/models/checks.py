"""Refuses, by layer name, a model that would train wrongly, or would misread its inputs."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tff_wide.backend import tf
from tff_wide.data import FederatedData
from tff_wide.errors import UserError
from tff_wide.models import output_head
from tff_wide.models.adapters import Layer
from tff_wide.models.layer_hooks import observed, trace
from tff_wide.models.layer_kinds import is_a, kind_of, own_weights
from tff_wide.models.network import SEED_SPEC, Network, Weights

_CALLS = {"While", "If", "Case", "PartitionedCall", "StatefulPartitionedCall"}
_CALLS |= {"StatelessWhile", "StatelessIf", "StatelessCase"}
_HARMLESS = _CALLS | {"Assert", "CudnnRNN", "CudnnRNNV3"}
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


def check_network(
    network: Network, data: FederatedData, scaling: str = "none", logits: bool = False
) -> None:
    """Raises a UserError unless the network is a pure function that fits the task.

    Args:
        network: A user's model, with its outputs as they are.
        data: What it is to be trained and tested on.
        scaling: The `--input_scaling` that the data has been through.
        logits: Whether the loss takes logits, so that one unit may stand for two classes.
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
    one_unit = [((None, 1), expected[1])] if logits and data.outputs == 2 else None
    for outputs in _trace_both_modes(network):
        given = [(tuple(output.shape), output.dtype.name) for output in tf.nest.flatten(outputs)]
        if given not in ([expected], one_unit):
            raise UserError(
                f"--model must give one output of shape and type {expected}, not {given}."
            )
    if scaling != "none" and (layer := _needs_units(network) or _clips_pixels(network, scaling)):
        raise UserError(
            f"--model: {_named(layer)} expects raw inputs, such as token ids or values that it "
            f"preprocesses itself, and --input_scaling={scaling} would change them. Give "
            "--input_scaling=none, or take the preprocessing out.",
            "raw_inputs",
            "--input_scaling=none",
        )
    for layer in network.layers:  # one at a time, as a later one may depend on a lookup that fails
        if is_a(layer, "Embedding"):
            _require_valid_ids(network, layer, data)


def refuse_steps_as_images(network: Network) -> None:
    """Refuses a Conv1D on arrays [examples, a, b] that were read as grey images."""
    shape = network.input_shape
    built = (layer.get_build_config() or {} for layer in network.layers if is_a(layer, "Conv1D"))
    if shape[2:] == (1,) and shape in [tuple(b.get("input_shape", ()))[1:] for b in built]:
        raise UserError(
            "The examples are read as grey images, so the model's Conv1D would run along their "
            "second axis. If they are steps × features, give --sequences; if that is meant, give "
            f"--input_shape={','.join(map(str, shape))}.",
            "read_as_images",
            "--sequences",
        )


def refuse_bounded_outputs(network: Network) -> None:
    """Refuses a model that cannot reach standardized targets, as if it ends in a ReLU."""
    if output_head.is_bounded(*network.probe()):
        raise UserError(
            "--model has outputs that are bounded or never negative, and standardized targets are "
            "neither. Give --standardize_targets=false, or take its last activation out.",
            "raw_targets",
            "--standardize_targets=false",
        )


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
        kinds = {kind for operation in new for kind in _operation_types(operation)}
        impure = sorted(k for k in kinds - _HARMLESS if graph.op_def_for_type(k).is_stateful)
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
        traced = trace(forward, [], network.spec, network.input_spec, SEED_SPEC)
    except _Refused as refused:
        raise _refusal(*refused.args) from None
    return traced.function.structured_outputs


def _operation_types(operation: tf.Operation) -> set[str]:
    """The type of an operation, and of all that its branches, loops and functions run."""
    if operation.type not in _CALLS:
        return {operation.type}
    library = {f.signature.name: f for f in operation.graph.as_graph_def().library.function}
    nodes = [operation.node_def]
    for node in nodes:
        called = [f.name for value in node.attr.values() for f in (value.func, *value.list.func)]
        for name in {node.op, *called} & library.keys():
            nodes.extend(library[name].node_def)
    return {node.op for node in nodes} - library.keys()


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


def _named(layer: Layer) -> str:
    return f"the layer {layer.name!r} ({type(layer).__name__})"


def _refusal(layer: Layer, reason: str) -> UserError:
    return UserError(f"--model: {_named(layer)} cannot be trained: {reason}.")


def _require_valid_ids(network: Network, embedding: Layer, data: FederatedData) -> None:
    """Refuses any input of an Embedding that is no index. Only the layers before it run."""

    def inputs(weights: Weights, x: tf.Tensor) -> tf.Tensor:
        graph, seen = tf.compat.v1.get_default_graph(), [tf.zeros([0], tf.float64)]

        def note(_: Layer, ids: Any, call: Callable[[], Any]) -> Any:
            if tf.compat.v1.get_default_graph() is graph:
                seen.append(tf.cast(tf.reshape(ids, [-1]), tf.float64))
            return call()

        with observed([embedding], note):
            network.predict(weights, x)
        return tf.unique(tf.concat(seen, 0)).y

    ids_in = trace(inputs, [], network.spec, network.input_spec).function
    sets = [x for x in (data.x_train, data.x_test, data.x_validation) if x is not None]
    batches = [x[i : i + _ROWS_PER_BATCH] for x in sets for i in range(0, len(x), _ROWS_PER_BATCH)]
    weights = network.initial_weights()
    ids = np.concatenate([ids_in(weights, tf.constant(x, network.dtype)) for x in batches])
    if (fractions := ids[ids % 1 != 0]).size:
        raise UserError(
            f"--model: {_named(embedding)} needs whole numbers, but gets {fractions[0]:g}. Give it "
            "token ids, with --input_scaling=none."
        )
    if ids.size and not 0 <= ids.min() <= ids.max() < embedding.input_dim:
        raise UserError(
            f"--model: {_named(embedding)} takes ids from 0 to {embedding.input_dim - 1}, but gets "
            f"ids from {int(ids.min())} to {int(ids.max())}. They must be in range(input_dim)."
        )


def _needs_units(network: Network) -> Layer | None:
    """The first layer that takes the inputs for whole numbers, or for values in known units."""
    traced = trace(network.predict, network.layers, network.spec, network.input_spec)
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


def _clips_pixels(network: Network, scaling: str) -> Layer | None:
    """An augmentation layer that, in training only, cuts values off at the range of pixels."""
    for layer in network.layers:
        is_plain = kind_of(layer) and "preprocessing" in type(layer).__module__
        bounds = layer.get_config().get("value_range") if is_plain else None
        clips = bounds or is_a(layer, "RandomContrast", "RandomBrightness")
        if clips and not (scaling == "unit_interval" and (bounds or (0, 1))[1] == 1):
            return layer
    return None
