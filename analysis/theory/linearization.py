"""A network's first-order expansion about θ⁰ (Eqs. 34 and 35), by Jacobian-vector products."""

import numpy as np

from tff_wide.backend import tf
from tff_wide.federated.values import each
from tff_wide.models import jacobians
from tff_wide.models.network import Network, Weights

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
            slopes = part / self._network.width
            theta = each(
                tf.add, theta, jacobians.pull_back(self._network, self._origin, batch, slopes)
            )
        return self._origin._replace(trainable=theta)

    def _first_order(self, origin: Weights, weights: Weights, x: tf.Tensor) -> tf.Tensor:
        step = each(tf.subtract, weights.trainable, origin.trainable)
        return tf.add(*jacobians.push_forward(self._network, origin, x, step))

    def _batches(self, x: np.ndarray) -> list[tf.Tensor]:
        dtype = self._network.dtype
        return [tf.constant(x[i : i + _BATCH], dtype) for i in range(0, len(x), _BATCH)]
