"""A network's first-order expansion about θ⁰ (Eqs. 34 and 35), by Jacobian-vector products."""

import contextlib

import numpy as np

from tff_wide.backend import tf
from tff_wide.federated.values import each
from tff_wide.models.layer_hooks import swapped
from tff_wide.models.layer_kinds import is_a
from tff_wide.models.network import Network, Tensors, Weights

_BATCH = 256


class Linearization:
    """The expansion about the weights that `network` holds. BatchNorm keeps their statistics."""

    def __init__(self, network: Network) -> None:
        self._network, self._origin = network, network.initial_weights()
        spec = network.spec, network.input_spec
        self._predict = tf.function(network.predict, autograph=False, input_signature=spec)
        self._expand = tf.function(
            self._first_order, autograph=False, input_signature=(network.spec, *spec)
        )

    def network_outputs(self, weights: Weights, x: np.ndarray) -> np.ndarray:
        """f(x, θ), as float64 [examples, outputs]."""
        return np.concatenate([self._predict(weights, b) for b in self._batches(x)], dtype=float)

    def linear_outputs(self, weights: Weights, x: np.ndarray) -> np.ndarray:
        """f(x, θ⁰) + J(x, θ⁰)ᵀ (θ − θ⁰)."""
        parts = [self._expand(self._origin, weights, batch) for batch in self._batches(x)]
        return np.concatenate(parts, dtype=float)

    def weights_from(self, coefficients: np.ndarray, x: np.ndarray) -> Weights:
        """θ⁰ + J(x, θ⁰) a / n, for coefficients a of shape [examples, outputs]."""
        theta = self._origin.trainable
        for batch, part in zip(self._batches(x), self._batches(coefficients), strict=True):
            theta = each(tf.add, theta, self._pull_back(batch, part / self._network.width))
        return self._origin._replace(trainable=theta)

    def _pull_back(self, x: tf.Tensor, cotangent: tf.Tensor) -> Tensors:
        with tf.GradientTape() as tape:
            tape.watch(self._origin.trainable)
            outputs = self._network.predict(self._origin, x)
        return tape.gradient(outputs, self._origin.trainable, cotangent, "zero")

    def _first_order(self, origin: Weights, weights: Weights, x: tf.Tensor) -> tf.Tensor:
        step = each(tf.subtract, weights.trainable, origin.trainable)
        with contextlib.ExitStack() as stack:
            for layer in self._network.layers:
                if is_a(layer, "RNN"):  # forward mode cannot enter its loop
                    stack.enter_context(swapped(layer, unroll=True, _could_use_gpu_kernel=False))
            accumulator = stack.enter_context(
                tf.autodiff.ForwardAccumulator(origin.trainable, step)
            )
            outputs = self._network.predict(origin, x)
        return outputs + accumulator.jvp(outputs)

    def _batches(self, x: np.ndarray) -> list[tf.Tensor]:
        dtype = self._network.dtype
        return [tf.constant(x[i : i + _BATCH], dtype) for i in range(0, len(x), _BATCH)]
