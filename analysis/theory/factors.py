"""The factors of a network's Jacobian as float64 arrays, and the kernel that they give."""

import math
from typing import NamedTuple

import numpy as np
import threadpoolctl

from tff_wide.backend import tf
from tff_wide.models import jacobians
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
        self._network, _ = network, network.plain_layers  # which cannot be found inside a trace

        def trace(weights: Weights, x: tf.Tensor) -> Factors:
            each_output = tf.eye(network.outputs, dtype=network.dtype)
            return Factors(*jacobians.factors(network, weights, x, each_output))

        self._factors = tf.function(trace, autograph=False).get_concrete_function(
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
