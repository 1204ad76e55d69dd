"""Empirical neural tangent kernels (Eqs. 18 and 20)."""

import numpy as np

from analysis.theory.factors import Factors, JacobianFactors
from tff_wide.models.network import Network, Weights

DEFAULT_BUDGET = 10**9


class EmpiricalNTK:
    """Θ(x, x') = J(x)ᵀ J(x') / n at given weights, with BatchNorm and dropout in inference mode.

    Examples are taken in chunks whose Jacobian factors fit in `memory_budget` bytes. The result
    is the same for any budget; a small one costs time, as factors are then computed again.
    With `averaged`, the kernel is the mean over the outputs, and has one row for each example.
    """

    def __init__(
        self, network: Network, memory_budget: int = DEFAULT_BUDGET, *, averaged: bool = False
    ) -> None:
        self._network = network
        self._averaged, self._outputs = averaged, 1 if averaged else network.outputs
        self._jacobian = JacobianFactors(network)
        by_factors = memory_budget // (2 * self._jacobian.bytes_per_example)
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
        factors = self._jacobian(weights, x)
        return factors.averaged() if self._averaged else factors
