"""Empirical neural tangent kernels (Eqs. 18 and 20), from the factors of a Jacobian."""

import math
from typing import NamedTuple

import numpy as np
import threadpoolctl

from tff_wide.backend import tf
from tff_wide.models import jacobians
from tff_wide.models.network import Network, Weights

DEFAULT_BUDGET = 10**9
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


class EmpiricalNTK:
    """Θ(x, x') = J(x)ᵀ J(x') / n at given weights, with BatchNorm and dropout in inference mode.

    Examples are taken in chunks whose Jacobian factors fit in `memory_budget` bytes. The result
    is the same for any budget; a small one costs time, as factors are then computed again.
    With `averaged`, the kernel is the mean over the outputs, and has one row for each example.
    """

    def __init__(
        self, network: Network, memory_budget: int = DEFAULT_BUDGET, *, averaged: bool = False
    ) -> None:
        self._network, _ = network, network.plain_layers  # which cannot be found inside a trace
        self._averaged, self._outputs = averaged, 1 if averaged else network.outputs

        @tf.function(autograph=False)
        def factors(weights: Weights, x: tf.Tensor) -> Factors:
            each_output = tf.eye(network.outputs, dtype=network.dtype)
            return Factors(*jacobians.factors(network, weights, x, each_output))

        self._traced = factors.get_concrete_function(network.spec, network.input_spec)
        held = sum(math.prod(t.shape[1:]) for t in tf.nest.flatten(self._traced.structured_outputs))
        bytes_per_example = 8 * (2 * held + (network.outputs + 8) * network.size.activations)
        by_factors = memory_budget // (2 * bytes_per_example)
        by_block = (memory_budget / 32) ** 0.5 // self._outputs
        self._chunk = max(1, int(min(by_factors, by_block)))

    def __call__(
        self, weights: Weights, x: np.ndarray, other: np.ndarray | None = None
    ) -> np.ndarray:
        """A float64 matrix [len(x) · outputs, len(other) · outputs], example-major."""
        symmetric, other = other is None, x if other is None else other
        chunk, k = self._chunk, self._outputs
        kernel = np.empty((len(x) * k, len(other) * k))
        for top in range(0, len(x), chunk):
            rows = slice(top * k, (top + chunk) * k)
            left = self._factors(weights, x[top : top + chunk])
            for start in range(top if symmetric else 0, len(other), chunk):
                columns = slice(start * k, (start + chunk) * k)
                diagonal = symmetric and start == top
                right = left if diagonal else self._factors(weights, other[start : start + chunk])
                kernel[rows, columns] = left.gram(right) / self._network.width
                if symmetric and not diagonal:
                    kernel[columns, rows] = kernel[rows, columns].T
        return kernel

    def _factors(self, weights: Weights, x: np.ndarray) -> Factors:
        tensors = self._traced(weights, tf.constant(x, self._network.dtype))
        factors = tf.nest.map_structure(lambda tensor: np.asarray(tensor, np.float64), tensors)
        return factors.averaged() if self._averaged else factors
