"""Factors of a network's Jacobian, from `tf.GradientTape`, without the Jacobian in memory.

A Dense layer's share of JᵀJ is (H Hᵀ + 1) ⊙ (Δ Δᵀ), with H its inputs and Δ the Jacobian of the
outputs by its pre-activations. A convolution's rows of J come from its input patches and Δ. Any
other weight takes a backward pass for each example and output.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import threadpoolctl

from tff_wide.backend import tf
from tff_wide.models.adapters import Layer
from tff_wide.models.layer_hooks import observed, swapped
from tff_wide.models.layer_kinds import is_a
from tff_wide.models.network import Network, Weights

# NumPy's threads spin for a while after a product, on the cores that TensorFlow needs next.
_BLAS = threadpoolctl.ThreadpoolController().select(user_api="blas")
_WORTH_THREADS = 3e8  # multiply-adds


class Factors(NamedTuple):
    """The Jacobian of some examples. Δ and the rows have shape [examples, outputs, ...]."""

    dense: list[tuple[np.ndarray, np.ndarray]]  # each layer's H, with ones for the bias, and Δ
    rows: list[np.ndarray]  # explicit rows of Jᵀ, for each remaining tensor of θ

    def averaged(self) -> "Factors":
        """Factors with one output, whose gram is the mean of this one's diagonal blocks."""

        def joined(rows: np.ndarray) -> np.ndarray:
            return rows.reshape(len(rows), 1, -1) / math.sqrt(rows.shape[1])

        return Factors([(h, joined(d)) for h, d in self.dense], list(map(joined, self.rows)))

    def gram(self, other: "Factors") -> np.ndarray:
        """JᵀJ' in float64, example-major."""
        first = self.dense[0][1] if self.dense else self.rows[0]
        second = other.dense[0][1] if other.dense else other.rows[0]
        result = np.zeros((*first.shape[:2], *second.shape[:2]))
        work = sum(part.size for part in tf.nest.flatten(self)) * math.prod(second.shape[:2])
        with _BLAS.limit(limits=1 if work < _WORTH_THREADS else None):
            for (h, delta), (other_h, other_delta) in zip(self.dense, other.dense, strict=True):
                result += _products(delta, other_delta) * (h @ other_h.T)[:, None, :, None]
            for rows, other_rows in zip(self.rows, other.rows, strict=True):
                result += _products(rows, other_rows)
        return result.reshape(math.prod(first.shape[:2]), -1)


def _products(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    left, right = (rows.reshape(math.prod(rows.shape[:2]), -1) for rows in (first, second))
    return (left @ right.T).reshape(*first.shape[:2], *second.shape[:2])


class JacobianFactors:
    """(weights, inputs) → Factors. It is traced once, for any number of inputs.

    Attributes:
        bytes_per_example: About how much memory a call takes for each input.
    """

    def __init__(self, network: Network) -> None:
        self._network, self._layers = network, network.plain_layers
        covered = {network.index(v) for layer in self._layers for v in layer.trainable_weights}
        self._others = [i for i in range(len(network.spec.trainable)) if i not in covered]
        self._factors = tf.function(self._trace, autograph=False).get_concrete_function(
            network.spec, network.input_spec
        )
        held = tf.nest.flatten(self._factors.structured_outputs)
        activations = network.size.activations
        self.bytes_per_example = 8 * (
            2 * sum(math.prod(tensor.shape[1:]) for tensor in held)
            + (network.outputs + 8) * activations
        )

    def __call__(self, weights: Weights, x: np.ndarray) -> Factors:
        factors = self._factors(weights, tf.constant(x, self._network.dtype))
        return tf.nest.map_structure(lambda tensor: np.asarray(tensor, np.float64), factors)

    def _trace(self, weights: Weights, x: tf.Tensor) -> Factors:
        inputs, preactivations = {}, {}

        def record(layer: Layer, h: tf.Tensor, call: Callable[[], tf.Tensor]) -> tf.Tensor:
            with swapped(layer, activation=None):
                inputs[layer], preactivations[layer] = h, call()
            tape.watch(preactivations[layer])
            return layer.activation(preactivations[layer])

        with tf.GradientTape(persistent=True) as tape, observed(self._layers, record):
            # Examples are independent in inference mode, so the sum's Jacobian holds each one's.
            total = tf.reduce_sum(self._network.predict(weights, x), axis=0)
        factors = Factors([], self._per_example(weights, x))
        sources = [preactivations[layer] for layer in self._layers]
        for layer, delta in zip(self._layers, _jacobian(tape, total, sources), strict=True):
            h, delta = inputs[layer], tf.experimental.numpy.swapaxes(delta, 0, 1)
            if is_a(layer, "Dense"):
                ones = tf.ones_like(h[:, : int(layer.use_bias)])
                factors.dense.append((tf.concat([h, ones], axis=1), delta))
            else:
                factors.rows.extend(_convolution_rows(layer, h, delta))
        return factors

    def _per_example(self, weights: Weights, x: tf.Tensor) -> list[tf.Tensor]:
        sources = [weights.trainable[i] for i in self._others]

        def one(example: tf.Tensor) -> list[tf.Tensor]:
            with tf.GradientTape(persistent=True) as tape:
                tape.watch(sources)
                outputs = self._network.predict(weights, example[tf.newaxis])[0]
            return _jacobian(tape, outputs, sources)

        dtypes = [source.dtype for source in sources]
        return tf.map_fn(one, x, fn_output_signature=dtypes) if sources else []


def _jacobian(
    tape: tf.GradientTape, outputs: tf.Tensor, sources: list[tf.Tensor]
) -> list[tf.Tensor]:
    """For each source, [outputs, ...]: one backward pass per output, in a loop."""

    def backward(direction: tf.Tensor) -> list[tf.Tensor]:
        gradients = tape.gradient(outputs, sources, direction, "zero")
        return [tf.ensure_shape(g, s.shape) for g, s in zip(gradients, sources, strict=True)]

    directions = tf.eye(outputs.shape[0], dtype=outputs.dtype)
    dtypes = [source.dtype for source in sources]
    return tf.map_fn(backward, directions, fn_output_signature=dtypes) if sources else []


def _convolution_rows(layer: Layer, h: tf.Tensor, delta: tf.Tensor) -> list[tf.Tensor]:
    window, strides, rates = (
        [1, *pair, 1] for pair in (layer.kernel_size, layer.strides, layer.dilation_rate)
    )
    patches = tf.image.extract_patches(h, window, strides, rates, layer.padding.upper())
    kernel_rows = tf.einsum("bhwi,bkhwo->bkio", patches, delta)
    return [kernel_rows, tf.reduce_sum(delta, axis=(2, 3))] if layer.use_bias else [kernel_rows]
