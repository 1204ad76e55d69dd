"""Wide convolutions with fewer products.

Both methods write a correlation as U((Tx) ⊙ (Gw)) with constant matrices T, G and U, applied one
axis at a time. Summed over the input channels, ⊙ is a batched matrix product. All of it is plain
TensorFlow, so the tape gives the gradients. The transforms cost in proportion to the channels and
the product to their square, so only wide layers gain.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tff_wide.backend import tf
from tff_wide.models.adapters import Layer, Model
from tff_wide.models.layer_kinds import all_layers, is_a, kind_of, linear_maps

Pair = tuple[int, int]  # along the height, and along the width
Convolution = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]

_FEWEST_CHANNEL_PAIRS = {"fourier": 256, "winograd": 128**2}
_LARGEST_SHARE = 0.7  # of the plain multiply-adds, at which the extra memory traffic is paid for
_FEW_ZEROS = 0.01
_SMALLEST_BATCH = 8
_BATCH = 64  # the examples that are taken to share one transform of the kernel


class Transforms(NamedTuple):
    """One axis's T [products, inputs], G [products, window] and U [outputs, products]."""

    image: np.ndarray
    kernel: np.ndarray
    output: np.ndarray


def faster(layers: Sequence[Layer]) -> dict[Layer, Convolution]:
    """For each Conv2D layer that is wide enough, what stands in for its `convolution_op`."""
    return {layer: _stand_in(layer) for layer in layers if _is_wide(layer)}


def suit(model: Model, x: np.ndarray, batch_size: int) -> bool:
    """Whether the faster forms suit training on inputs `x`, with 0 for a full batch.

    A tiny batch does not repay the kernel's transform. And a blank patch with zero biases puts a
    ReLU exactly on its kink, where rounding would pick the slope.
    """
    if 0 < batch_size < _SMALLEST_BATCH:
        return False
    layers = [c for c in all_layers(model) if is_a(c, "Conv2D") and c.built]
    biased = all(layer.use_bias and layer.bias.numpy().all() for layer in layers)
    return biased or bool(np.mean(x[:: max(1, len(x) // _BATCH)] == 0) < _FEW_ZEROS)


def fourier(x: tf.Tensor, kernel: tf.Tensor, padding: str) -> tf.Tensor:
    """A stride-1 `tf.nn.conv2d` as a product of discrete Fourier transforms.

    A valid 5 × 5 correlation on a 14 × 14 map takes 294 products in place of 2,500.

    Args:
        x: [examples, height, width, inputs].
        kernel: [rows, columns, inputs, outputs].
        padding: "valid" or "same".
    """
    (height, width, inputs), (rows, columns, _, outputs) = x.shape[1:], kernel.shape
    across, down = (
        Transforms(*(tf.constant(matrix, x.dtype) for matrix in step))
        for step in _fourier_matrices((height, width), (rows, columns), padding)
    )

    def transformed(values: tf.Tensor, first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
        values = first @ tf.reshape(values, [first.shape[1], -1])
        return second @ tf.reshape(values, [first.shape[0] // 2, second.shape[1], -1])

    products = across.image.shape[0] // 2 * down.image.shape[0]
    x = transformed(tf.transpose(x, [2, 1, 0, 3]), across.image, down.image)
    w = transformed(tf.transpose(kernel, [1, 0, 2, 3]), across.kernel, down.kernel)
    y = tf.reshape(x, [products, -1, inputs]) @ tf.reshape(w, [products, inputs, outputs])
    y = down.output @ tf.reshape(y, [across.image.shape[0] // 2, down.image.shape[0], -1])
    y = across.output @ tf.reshape(y, [across.image.shape[0], -1])
    size = _output_size((height, width), (rows, columns), padding)
    return tf.transpose(tf.reshape(y, [size[1], size[0], -1, outputs]), [2, 1, 0, 3])


def winograd(x: tf.Tensor, kernel: tf.Tensor, padding: str) -> tf.Tensor:
    """A 3 × 3 `fourier` by Winograd's F(4 × 4, 3 × 3): 36 products for a tile in place of 144."""
    (height, width, inputs), outputs = x.shape[1:], kernel.shape[3]
    down, across = (_winograd_matrices(size, padding) for size in (height, width))
    rows, columns = len(down.image) // 6, len(across.image) // 6  # of tiles

    def along(matrix: np.ndarray, values: tf.Tensor, trailing: int) -> tf.Tensor:
        return tf.constant(matrix, x.dtype) @ tf.reshape(values, [-1, matrix.shape[1], trailing])

    tiles = along(down.image, along(across.image, x, inputs), 6 * columns * inputs)
    tiles = tf.transpose(tf.reshape(tiles, [-1, 6, rows, 6, columns * inputs]), [1, 3, 0, 2, 4])
    g = tf.constant(np.kron(down.kernel, across.kernel), x.dtype)
    w = tf.reshape(g @ tf.reshape(kernel, [9, -1]), [36, inputs, outputs])
    y = tf.reshape(tiles, [36, -1, inputs]) @ w
    y = tf.transpose(tf.reshape(y, [6, 6, -1, rows, columns * outputs]), [2, 0, 3, 1, 4])
    y = along(across.output, along(down.output, y, 6 * columns * outputs), outputs)
    return tf.reshape(y, [-1, len(down.output), len(across.output), outputs])


def _method(layer: Layer) -> Callable[[tf.Tensor, tf.Tensor, str], tf.Tensor]:
    return winograd if tuple(layer.kernel_size) == (3, 3) else fourier


def _is_wide(layer: Layer) -> bool:
    if kind_of(layer) != "Conv2D" or not layer.built:
        return False
    ordinary = {*layer.strides, *layer.dilation_rate, layer.groups} == {1}
    pairs = math.prod(linear_maps(layer)[0].kernel.shape[2:])
    wide = pairs >= _FEWEST_CHANNEL_PAIRS[_method(layer).__name__] and min(layer.kernel_size) >= 3
    return ordinary and wide and layer.data_format == "channels_last"


def _pays(layer: Layer, shape: tf.TensorShape) -> bool:
    """Whether the faster form takes few enough multiply-adds on inputs of this shape."""
    if shape.rank != 4 or not shape[1:].is_fully_defined():
        return False
    (height, width, inputs), outputs, window = shape[1:], layer.filters, tuple(layer.kernel_size)
    rows, columns = _output_size((height, width), window, layer.padding)
    if _method(layer) is winograd:
        down, across = 6 * math.ceil(rows / 4), 6 * math.ceil(columns / 4)
        products, for_kernel = down * across, 36
    else:
        period = _period((height, width), window, layer.padding)
        down, across = 3 * period[0], period[1]
        products = for_kernel = down * across // 2
    moves = inputs * height * (width + down) + outputs * rows * (columns + down)
    products += for_kernel * math.prod(window) // _BATCH
    plain = math.prod([rows, columns, *window, inputs, outputs])
    return across * moves + products * inputs * outputs < _LARGEST_SHARE * plain


def _stand_in(layer: Layer) -> Convolution:
    plain, fast = layer.convolution_op, _method(layer)

    @tf.autograph.experimental.do_not_convert
    def convolve(x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        return fast(x, kernel, layer.padding) if _pays(layer, x.shape) else plain(x, kernel)

    return convolve


def _output_size(size: Pair, window: Pair, padding: str) -> Pair:
    return size if padding == "same" else (size[0] - window[0] + 1, size[1] - window[1] + 1)


def _period(size: Pair, window: Pair, padding: str) -> Pair:
    """That of the circular correlation, even across. One margin of zeros serves both ends."""
    margins = [side // 2 if padding == "same" else 0 for side in window]
    return size[0] + margins[0], 2 * math.ceil((size[1] + margins[1]) / 2)


@functools.cache
def _fourier_matrices(size: Pair, window: Pair, padding: str) -> tuple[Transforms, Transforms]:
    """The step across the width, from reals to (real, imaginary) pairs, and then the step down.

    Across, the frequencies lie halfway between the usual ones, so that each has a distinct
    conjugate and half of them suffice. Down, each complex product is made of three real ones:
    (a + ib)(c + id) = (k₁ − k₃) + i(k₁ + k₂), with k = ((a + b)c, a(d − c), b(c + d)).
    """
    periods = _period(size, window, padding)
    outputs = _output_size(size, window, padding)

    def waves(axis: int, frequencies: np.ndarray) -> list[np.ndarray]:
        margin = (window[axis] - 1) // 2 if padding == "same" else 0
        places = -np.arange(size[axis]) - margin, np.arange(window[axis]), np.arange(outputs[axis])
        return [np.exp(2j * np.pi * np.outer(frequencies, p) / periods[axis]) for p in places]

    def pairs(wave: np.ndarray) -> np.ndarray:
        return np.stack([wave.real, wave.imag], axis=1).reshape(-1, wave.shape[1])

    def parts(wave: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return np.hstack([wave.real, -wave.imag]), np.hstack([wave.imag, wave.real])

    x, w, y = waves(1, np.arange(periods[1] // 2) + 0.5)
    across = Transforms(pairs(x), pairs(w), pairs(y.conj()).T * 2 / periods[1])
    x, w, y = waves(0, np.arange(periods[0]))
    (a, b), (c, d), (of_real, of_imaginary) = parts(x), parts(w), parts(y.conj() / periods[0])
    inverse = np.vstack([of_real + of_imaginary, of_imaginary, -of_real]).T
    return across, Transforms(np.vstack([a + b, a, b]), np.vstack([c, d - c, c + d]), inverse)


@functools.cache
def _winograd_matrices(size: int, padding: str) -> Transforms:
    """Along one axis, for all its tiles: interpolation at five points and at infinity."""
    points = np.array([0, 1, -1, 2, -2], float)

    def evaluation(terms: int) -> np.ndarray:
        return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])

    margin = int(padding == "same")
    outputs = size + 2 * margin - 2
    tiles = math.ceil(outputs / 4)
    image, output = np.zeros((6, tiles, 4 * tiles + 2)), np.zeros((4 * tiles, 6, tiles))
    for tile in range(tiles):
        image[:, tile, 4 * tile : 4 * tile + 6] = np.linalg.inv(evaluation(6)).T
        output[4 * tile : 4 * tile + 4, :, tile] = evaluation(4).T
    return Transforms(
        image[:, :, margin : margin + size].reshape(-1, size),
        evaluation(3),
        output[:outputs].reshape(outputs, -1),
    )
