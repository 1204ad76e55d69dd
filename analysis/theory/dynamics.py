"""Training of the linearized model under MSE, solved in function space.

Every method returns coefficients a, of shape [examples, outputs]. They give the outputs
f = f⁰ + Θ a on any inputs, and the parameters θ = θ⁰ + J a / n. All of it is done in float64 on
eigenvalues, so nothing is inverted and a singular kernel needs no ridge.
"""

import functools
import logging
import math

import numpy as np

_LOG = logging.getLogger(__name__)


class Spectrum:
    """The eigendecomposition of a positive semi-definite kernel."""

    def __init__(self, kernel: np.ndarray) -> None:
        values, self._vectors = np.linalg.eigh(kernel)
        self.values = np.where(values > rank_tolerance(values), values, 0.0)

    def descend(self, residual: np.ndarray, rate: float, steps: float, *, flow: bool) -> np.ndarray:
        """−Θ⁻¹ (I − (I − rate Θ)^steps) g; with `flow`, −Θ⁻¹ (I − exp(−rate Θ steps)) g."""
        regular = self.values > 0
        x = rate * self.values[regular]
        if flow:
            fitted = -np.expm1(-x * steps)
        else:
            with np.errstate(over="ignore", invalid="ignore", divide="ignore"):
                fitted = np.where(x < 1, -np.expm1(steps * np.log1p(-x)), 1 - (1 - x) ** steps)
        # The limit at eigenvalue 0. Such a direction moves no output, so at t = ∞ it is left out.
        gain = np.full_like(self.values, rate * steps if math.isfinite(steps) else 0.0)
        gain[regular] = fitted / self.values[regular]
        rotated = self._vectors.T @ residual.reshape(len(gain), -1)
        return -(self._vectors @ (gain[:, np.newaxis] * rotated)).reshape(residual.shape)


def rank_tolerance(eigenvalues: np.ndarray) -> float:
    """The size below which an eigenvalue is rounding error."""
    return len(eigenvalues) * np.finfo(float).eps * max(eigenvalues.max(), 0)


def apply_kernel(kernel: np.ndarray, coefficients: np.ndarray) -> np.ndarray:
    """Θ a, for a kernel with a column for each example and output, or one for each example."""
    product = kernel @ coefficients.reshape(kernel.shape[1], -1)
    return product.reshape(-1, coefficients.shape[1])


def block_indices(examples: np.ndarray, per_example: int) -> np.ndarray:
    """The rows of an example-major kernel that belong to these examples."""
    return (examples[:, np.newaxis] * per_example + np.arange(per_example)).ravel()


class LinearDynamics:
    """Linearized FedAvg, linearized centralized GD and gradient flow, after a number of rounds.

    Each method gives coefficients a, of shape [examples, outputs], with which f = f⁰ + Θa.

    Args:
        kernel: Θ⁰ on the training inputs, with a row for each example and output, or each example.
        residual: g(θ⁰) = f⁰ − y, of shape [examples, outputs].
        client_train: The client of each example.
        eta0: η₀, which is the rate times n.
        local_steps: τ.
    """

    def __init__(
        self,
        kernel: np.ndarray,
        residual: np.ndarray,
        client_train: np.ndarray,
        *,
        eta0: float,
        local_steps: int,
    ) -> None:
        self.kernel, self._residual = np.asarray(kernel, float), np.asarray(residual, float)
        self._eta0, self._steps = eta0, local_steps
        self._clients = []
        for client in np.unique(client_train):
            members = np.flatnonzero(np.asarray(client_train) == client)
            rows = block_indices(members, len(kernel) // len(residual))
            self._clients.append((members, Spectrum(self.kernel[np.ix_(rows, rows)])))
        self._round, self._coefficients = 0, np.zeros_like(self._residual)

    @functools.cached_property
    def _spectrum(self) -> Spectrum:
        spectrum = Spectrum(self.kernel)
        if null := np.count_nonzero(spectrum.values == 0):
            _LOG.warning(
                "The kernel is singular (%d of %d eigenvalues are 0), so Assumption 2 fails. No "
                "ridge is added: that part of the residual is never fitted.",
                *(null, len(self.kernel)),
            )
        return spectrum

    def fedavg(self, rounds: int) -> np.ndarray:
        """The coefficients a of exact discrete FedAvg.

        Args:
            rounds: How many it has run. Calls in rising order continue from the last one.
        """
        if rounds < self._round:
            self._round, self._coefficients = 0, np.zeros_like(self._residual)
        while self._round < rounds:
            residual = self._residual + apply_kernel(self.kernel, self._coefficients)
            change = np.zeros_like(residual)
            for members, block in self._clients:
                rate, share = self._eta0 / len(members), len(members) / len(residual)
                local = block.descend(residual[members], rate, self._steps, flow=False)
                change[members] = share * local
            self._round, self._coefficients = self._round + 1, self._coefficients + change
        return self._coefficients

    def centralized(self, rounds: int) -> np.ndarray:
        """The coefficients a of exact discrete GD on the pooled data.

        Args:
            rounds: It has taken τ steps for each.
        """
        rate = self._eta0 / len(self._residual)
        return self._spectrum.descend(self._residual, rate, rounds * self._steps, flow=False)

    def flow(self, rounds: float) -> np.ndarray:
        """The coefficients a of gradient flow: the closed form of Eqs. 38 to 41.

        Args:
            rounds: The time is t' = rounds · τ. It may be infinite.
        """
        rate = self._eta0 / len(self._residual)
        return self._spectrum.descend(self._residual, rate, rounds * self._steps, flow=True)


def rms(difference: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(difference))))
