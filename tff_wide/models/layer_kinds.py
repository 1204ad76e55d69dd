"""What each kind of Keras layer holds: its linear maps, their fans, and its width."""

import math
from typing import NamedTuple

from tff_wide.backend import tf

layers = tf.keras.layers
TRANSPOSED = (layers.Conv1DTranspose, layers.Conv2DTranspose, layers.Conv3DTranspose)
AFFINE = (layers.Dense, layers.Conv1D, layers.Conv2D, layers.Conv3D)
_LOCAL = (layers.LocallyConnected1D, layers.LocallyConnected2D)
_DEPTHWISE = (layers.DepthwiseConv1D, layers.DepthwiseConv2D)
_SEPARABLE = (layers.SeparableConv1D, layers.SeparableConv2D)


class LinearMap(NamedTuple):
    """A weight matrix, or a convolution's kernel.

    Attributes:
        fan_in: The weights that one output reads.
        fan_out: The layer's units, times the positions of a convolution's window.
        units: The outputs at one position. In a recurrent layer, those of one gate.
    """

    kernel: tf.Variable
    bias: tf.Variable | None
    fan_in: int
    fan_out: int
    units: int


def all_layers(model: tf.keras.layers.Layer) -> list[tf.keras.layers.Layer]:
    """Every layer, nested ones too, in the order in which the model lists them."""
    return list(model._flatten_layers())


def own_weights(layer: tf.keras.layers.Layer) -> list[tf.Variable]:
    """The weights that belong to none of the layer's inner layers."""
    inner = {id(weight) for part in all_layers(layer)[1:] for weight in _weights(part)}
    return [weight for weight in _weights(layer) if id(weight) not in inner]


def linear_maps(layer: tf.keras.layers.Layer) -> list[LinearMap]:
    """The layer's own maps, from its input to its output. Empty for a kind that is not known."""
    if not layer.built:
        return []
    bias = getattr(layer, "bias", None)
    if isinstance(layer, TRANSPOSED):
        *window, units, inputs = layer.kernel.shape
        return [_windowed(layer.kernel, bias, window, inputs, units)]
    if isinstance(layer, AFFINE):
        return [affine_map(layer.kernel, bias)]
    if isinstance(layer, _DEPTHWISE):
        return [_depthwise(layer.depthwise_kernel, bias)]
    if isinstance(layer, _SEPARABLE):
        return [_depthwise(layer.depthwise_kernel, None), affine_map(layer.pointwise_kernel, bias)]
    if isinstance(layer, _LOCAL):
        inputs = _local_channels(layer)
        return [_windowed(layer.kernel, bias, layer.kernel_size, inputs, layer.filters)]
    if isinstance(layer, layers.Embedding):  # a Dense layer on a one-hot input
        return [LinearMap(layer.embeddings, None, 1, layer.output_dim, layer.output_dim)]
    if isinstance(layer, layers.EinsumDense):
        return [_einsum(layer)]
    if {"kernel", "recurrent_kernel"} <= vars(layer).keys():
        units = layer.recurrent_kernel.shape[-2]
        return [
            _windowed(kernel, added, kernel.shape[:-2], kernel.shape[-2], units)
            for kernel, added in ((layer.kernel, bias), (layer.recurrent_kernel, None))
        ]
    return []


def affine_map(kernel: tf.Variable, bias: tf.Variable | None) -> LinearMap:
    """The map of a kernel of shape [window..., inputs, units]."""
    *window, inputs, units = kernel.shape
    return _windowed(kernel, bias, window, inputs, units)


def unknown_matrices(layer: tf.keras.layers.Layer) -> list[tf.Variable]:
    """The weight matrices of a layer of the user's own making."""
    if linear_maps(layer) or is_from_keras(type(layer)):
        return []
    return [weight for weight in own_weights(layer) if weight.shape.rank > 1]


def is_from_keras(kind: type) -> bool:
    return kind.__module__.partition(".")[0] in ("keras", "tf_keras")


def hidden_width(model: tf.keras.Model, outputs: int) -> int:
    """The paper's n: the smallest width of a hidden layer, or 1 if there is none.

    A layer that mixes its inputs always counts. An Embedding or a depthwise convolution, whose
    width is often that of the input, counts only where there is no such layer; and failing
    those, a custom layer with the last axis of its matrices.

    Args:
        model: A built model, or a sketch.
        outputs: The width of its output layer, which is left out.
    """
    mixing, per_input, custom = range(3)
    widths: list[tuple[int, int]] = []
    projections: list[tf.keras.layers.Layer] = []
    for layer in all_layers(model):
        if isinstance(layer, layers.MultiHeadAttention):
            projections += all_layers(layer)
            widths.append((mixing, layer._num_heads * min(layer._key_dim, layer._value_dim)))
        elif layer not in projections and (maps := linear_maps(layer)):
            mixes = not isinstance(layer, (layers.Embedding, *_DEPTHWISE))
            widths.append((mixing if mixes else per_input, maps[-1].units))
        widths += [(custom, matrix.shape[-1]) for matrix in unknown_matrices(layer)]
    if heads := [entry for entry in widths if entry[1] == outputs and entry[0] != per_input]:
        widths.remove(heads[-1])
    return min(widths, default=(custom, 1))[1]


def _weights(layer: tf.keras.layers.Layer) -> list[tf.Variable]:
    return layer.weights if layer.built else []  # a Model that was never called would raise


def _windowed(
    kernel: tf.Variable, bias: tf.Variable | None, window: list[int], inputs: int, units: int
) -> LinearMap:
    return LinearMap(kernel, bias, math.prod(window) * inputs, math.prod(window) * units, units)


def _depthwise(kernel: tf.Variable, bias: tf.Variable | None) -> LinearMap:
    *window, channels, multiplier = kernel.shape
    return _windowed(kernel, bias, window, 1, multiplier)._replace(units=channels * multiplier)


def _local_channels(layer: tf.keras.layers.Layer) -> int:
    (channels,) = layer.input_spec.axes.values()
    return channels


def _einsum(layer: tf.keras.layers.Layer) -> LinearMap:
    inputs, kernel, outputs = layer.equation.replace("->", ",").split(",")
    sizes = dict(zip(kernel, layer.kernel.shape, strict=True))
    fan_in = math.prod(size for axis, size in sizes.items() if axis not in outputs)
    units = math.prod(size for axis, size in sizes.items() if axis not in inputs)
    return LinearMap(layer.kernel, layer.bias, fan_in, units, units)
