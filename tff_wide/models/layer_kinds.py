"""What each kind of Keras layer holds: its linear maps, their fans, and its width."""

import functools
import math
from collections.abc import Collection
from typing import NamedTuple

from tff_wide.backend import tf
from tff_wide.models import adapters
from tff_wide.models.adapters import Layer, Model, Variable
from tff_wide.models.adapters.common import Regularizer

# A kind is the name of one of Keras's classes, which both versions share.
TRANSPOSED = ("Conv1DTranspose", "Conv2DTranspose", "Conv3DTranspose")
_AFFINE = ("Dense", "Conv1D", "Conv2D", "Conv3D")
_LOCAL = ("LocallyConnected1D", "LocallyConnected2D")
_DEPTHWISE = ("DepthwiseConv1D", "DepthwiseConv2D")
_SEPARABLE = ("SeparableConv1D", "SeparableConv2D")
# Beside Keras's own, the activations that read nothing else, and that XLA has.
_TF_ACTIVATIONS = [tf.nn.relu, tf.nn.relu6, tf.nn.leaky_relu, tf.nn.elu, tf.nn.selu, tf.nn.gelu]
_TF_ACTIVATIONS += [tf.nn.silu, tf.nn.softplus, tf.nn.softmax, tf.sigmoid, tf.tanh, tf.math.erf]


class LinearMap(NamedTuple):
    """A weight matrix, or a convolution's kernel.

    Attributes:
        fan_in: The weights that one output reads.
        fan_out: The layer's units, times the positions of a convolution's window.
        units: The outputs at one position. In a recurrent layer, those of one gate.
    """

    kernel: Variable
    bias: Variable | None
    fan_in: int
    fan_out: int
    units: int


def is_from_keras(thing: object) -> bool:
    """Whether Keras itself defines a class, an instance's class or a function."""
    return str(getattr(thing, "__module__", "")).partition(".")[0] in ("keras", "tf_keras")


def kind_of(layer: Layer) -> str | None:
    """Returns the name of a layer's class, or None for a user's class, even a derived one."""
    return type(layer).__name__ if is_from_keras(type(layer)) else None


def is_a(layer: Layer, *kinds: str) -> bool:
    """Whether the layer is of one of these kinds, or derives from one."""
    return any(base.__name__ in kinds and is_from_keras(base) for base in type(layer).__mro__)


def all_layers(model: Layer) -> list[Layer]:
    """Every layer, nested ones too, in the order in which the model lists them."""
    return adapters.of(model).layers(model)


def batch_norms(model: Model) -> list[Layer]:
    """Returns the BatchNorm layers that are not frozen."""
    return [x for x in all_layers(model) if is_a(x, "BatchNormalization") and x.trainable]


def regularizers(model: Model) -> list[Regularizer]:
    """Returns the regularizers of all its weights. A weight that layers share counts once."""
    terms = [term for x in all_layers(model) for term in adapters.of(model).regularizers(x)]
    return list({tuple(map(id, term.weights or [term])): term for term in terms}.values())


def has_own_code(layer: Layer) -> bool:
    """Whether the layer's class, its `call` or its activation is the user's."""
    activations = [v for name, v in vars(layer).items() if name.endswith("activation") and v]
    known = all(is_from_keras(f) or f in _TF_ACTIVATIONS for f in activations if callable(f))
    return not (kind_of(layer) and known) or "call" in vars(layer)


def is_made_of(model: Model, kinds: Collection[str]) -> bool:
    """Whether the model only wires layers of these kinds together, with no code of its own.

    It may have Keras's regularizers on its weights, and none on its activations.
    """
    layers = all_layers(model)
    parts = [call.operation for layer in layers for call in adapters.of(model).calls(layer)]
    return (
        all(kind_of(x) in {"Sequential", "Functional", *kinds} for x in layers)
        and not any(map(has_own_code, layers))
        and all(part in layers for part in parts)
        and not any(layer.activity_regularizer for layer in layers)
        and all(kind_of(function) for function, _ in regularizers(model))
    )


def own_weights(layer: Layer) -> list[Variable]:
    """The weights that belong to none of the layer's inner layers."""
    inner = {id(weight) for part in all_layers(layer)[1:] for weight in _weights(part)}
    return [weight for weight in _weights(layer) if id(weight) not in inner]


def linear_maps(layer: Layer) -> list[LinearMap]:
    """The layer's own maps, from its input to its output. Empty for a kind that is not known."""
    if not layer.built:
        return []
    bias = getattr(layer, "bias", None)
    weight = functools.partial(adapters.of(layer).weight, layer)
    if is_a(layer, *TRANSPOSED):
        *window, units, inputs = weight("kernel").shape
        return [_windowed(weight("kernel"), bias, window, inputs, units)]
    if is_a(layer, *_AFFINE):
        return [_affine(weight("kernel"), bias)]
    if is_a(layer, *_DEPTHWISE):
        return [_depthwise(weight("depthwise_kernel"), bias)]
    if is_a(layer, *_SEPARABLE):
        return [_depthwise(layer.depthwise_kernel, None), _affine(layer.pointwise_kernel, bias)]
    if is_a(layer, *_LOCAL):
        (inputs,) = layer.input_spec.axes.values()
        return [_windowed(layer.kernel, bias, layer.kernel_size, inputs, layer.filters)]
    if is_a(layer, "Embedding"):  # a Dense layer on a one-hot input
        return [LinearMap(weight("embeddings"), None, 1, layer.output_dim, layer.output_dim)]
    if is_a(layer, "EinsumDense"):
        return [_einsum(layer.equation, weight("kernel"), bias)]
    if {"kernel", "recurrent_kernel"} <= vars(layer).keys():
        units = layer.recurrent_kernel.shape[-2]
        return [
            _windowed(kernel, added, kernel.shape[:-2], kernel.shape[-2], units)
            for kernel, added in ((layer.kernel, bias), (layer.recurrent_kernel, None))
        ]
    return []


def unknown_matrices(layer: Layer) -> list[Variable]:
    """The weight matrices of a layer of the user's own making."""
    if linear_maps(layer) or kind_of(layer):
        return []
    return [weight for weight in own_weights(layer) if weight.shape.rank > 1]


def hidden_width(model: Model, outputs: int) -> int:
    """The paper's n: the smallest width of a hidden layer that trains, or 1 if there is none.

    A layer that mixes its inputs always counts. An Embedding or a depthwise convolution, whose
    width is often that of the input, counts only where there is no such layer; and failing
    those, a custom layer with the last axis of its matrices.

    Args:
        model: A built model, or a sketch.
        outputs: The width of its output layer, which is left out.
    """
    mixing, per_input, custom = range(3)
    theta = {id(weight) for weight in model.trainable_weights}
    widths: list[tuple[int, int, bool]] = []
    projections: list[Layer] = []
    for layer in all_layers(model):
        trains = any(id(weight) in theta for weight in _weights(layer))
        if width := _attention_width(layer):
            projections += all_layers(layer)
            widths.append((mixing, width, trains))
        elif layer not in projections and (maps := linear_maps(layer)):
            mixes = not is_a(layer, "Embedding", *_DEPTHWISE)
            widths.append((mixing if mixes else per_input, maps[-1].units, trains))
        widths += [(custom, m.shape[-1], id(m) in theta) for m in unknown_matrices(layer)]
    if heads := [entry for entry in widths if entry[1] == outputs and entry[0] != per_input]:
        widths.remove(heads[-1])
    return min(((rank, n) for rank, n, trains in widths if trains), default=(custom, 1))[1]


def _attention_width(layer: Layer) -> int | None:
    if is_a(layer, "MultiHeadAttention"):
        options = adapters.of(layer).keras.layers.MultiHeadAttention.get_config(layer)
        return options["num_heads"] * min(options["key_dim"], options["value_dim"])
    return layer.num_query_heads * layer.head_dim if is_a(layer, "GroupedQueryAttention") else None


def _weights(layer: Layer) -> list[Variable]:
    return layer.weights if layer.built else []  # a Model that was never called would raise


def _windowed(
    kernel: Variable, bias: Variable | None, window: list[int], inputs: int, units: int
) -> LinearMap:
    return LinearMap(kernel, bias, math.prod(window) * inputs, math.prod(window) * units, units)


def _affine(kernel: Variable, bias: Variable | None) -> LinearMap:
    *window, inputs, units = kernel.shape
    return _windowed(kernel, bias, window, inputs, units)


def _depthwise(kernel: Variable, bias: Variable | None) -> LinearMap:
    *window, channels, multiplier = kernel.shape
    return _windowed(kernel, bias, window, 1, multiplier)._replace(units=channels * multiplier)


def _einsum(equation: str, kernel: Variable, bias: Variable | None) -> LinearMap:
    inputs, axes, outputs = equation.replace("->", ",").split(",")
    sizes = dict(zip(axes, kernel.shape, strict=True))
    fan_in = math.prod(size for axis, size in sizes.items() if axis not in outputs)
    units = math.prod(size for axis, size in sizes.items() if axis not in inputs)
    return LinearMap(kernel, bias, fan_in, units, units)
