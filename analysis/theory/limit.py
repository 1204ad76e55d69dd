"""The infinitely wide network, as a linear model on features of its kernel.

With Θ = ΦΦᵀ on the training inputs, that network at the rate η₀/n is Φ(x)W at the rate η₀, with
W⁰ = 0. Some training inputs serve as landmarks Z, and with Θ(Z, Z) = LLᵀ the features of any input
are Θ(x, Z)L⁻ᵀ. That is exact where the landmarks span all training inputs, and Nyström's
approximation where they do not.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.linalg

from analysis.settings import Settings
from analysis.theory.analytic import analytic_ntk
from tff_wide import streams
from tff_wide.settings import ModelSettings
from tff_wide.solver.design import LANDMARKS

_NUMBERS_PER_BLOCK, _SOLVER_NOISE = 2**20, 1e-8


class Kernel(NamedTuple):
    """`between(x, z)` is Θ as float64 [len(x), len(z)]. `noise` is its relative rounding error."""

    between: Callable[[np.ndarray, np.ndarray], np.ndarray]
    noise: float


def obstacle(settings: Settings) -> str | None:
    """Why these settings cannot be trained at infinite width, whatever their own width."""
    if settings.probes:
        return "--probes measure a finite network's distance from that limit"
    return settings.obstacle_to_limit()


def candidates(examples: int, rank: int) -> np.ndarray:
    """Draws the training rows that may become landmarks, alike for all seeds to share features."""
    return np.sort(streams.generator(0, streams.Stream.LANDMARKS).permutation(examples)[:rank])


def independent_rows(gram: np.ndarray, noise: float) -> np.ndarray:
    """The rows that span a kernel matrix, by Cholesky's method with pivoting.

    A row that the others explain up to rounding, such as a duplicate, is left out.
    """
    _, pivots, rank, _ = scipy.linalg.lapack.dpstrf(gram, tol=noise * gram.diagonal().max())
    return pivots[:rank].astype(np.int64) - 1


class Basis:
    """Turns inputs into features. `gram` is the landmarks' kernel, where it is at hand."""

    def __init__(
        self, kernel: Kernel, landmarks: np.ndarray, gram: np.ndarray | None = None
    ) -> None:
        self._kernel, self.landmarks = kernel, landmarks
        gram = kernel.between(landmarks, landmarks) if gram is None else gram
        self._factor = scipy.linalg.cholesky(gram, lower=True, overwrite_a=True)

    def from_kernel(self, block: np.ndarray) -> np.ndarray:
        """Θ(x, Z) → features."""
        return scipy.linalg.solve_triangular(
            self._factor, block.T, lower=True, check_finite=False
        ).T

    def features(self, x: np.ndarray) -> np.ndarray:
        """Float64 [examples, landmarks]."""
        return self.from_kernel(self._kernel.between(x, self.landmarks))


class SolverBasis(Basis):
    """The solver's φ: 1, the inputs and, given landmarks, kernel features of about length 1."""

    def __init__(self, settings: ModelSettings, landmarks: np.ndarray | None) -> None:
        self._length = 0.0
        if landmarks is not None:
            kernel = analytic_kernel(settings)
            gram = kernel.between(landmarks, landmarks)
            self._length = np.sqrt(gram.diagonal().mean())
            super().__init__(kernel, landmarks, gram)

    def features(self, x: np.ndarray) -> np.ndarray:
        of_kernel = [super().features(x) / self._length] if self._length else []
        return np.hstack(
            [np.ones((len(x), 1)), x.reshape(len(x), math.prod(x.shape[1:])), *of_kernel]
        )

    def on_kernel(self, weights: np.ndarray) -> np.ndarray:
        """The weights of the kernel features, as weights of Θ(x, Z) itself."""
        return scipy.linalg.solve_triangular(self._factor.T, weights / self._length)


def noise_landmarks(settings: ModelSettings, x: np.ndarray) -> np.ndarray:
    """Gaussian noise with each input's mean and deviation, so that no landmark is anyone's row."""
    rows, rng = x.reshape(len(x), -1), streams.generator(0, streams.Stream.LANDMARKS)
    noise = rng.normal(size=(LANDMARKS, rows.shape[1]))
    drawn = rows.mean(axis=0, dtype=float) + rows.std(axis=0, dtype=float) * noise
    gram = analytic_kernel(settings).between(drawn, drawn)
    return drawn[np.sort(independent_rows(gram, _SOLVER_NOISE))]


def analytic_kernel(settings: ModelSettings) -> Kernel:
    """Returns Eq. 19's kernel. It takes a few rows at a time, so that its arrays stay small."""

    def between(x: np.ndarray, z: np.ndarray) -> np.ndarray:
        z, rows = np.asarray(z, float), max(_NUMBERS_PER_BLOCK // len(z), 1)
        blocks = np.split(x, range(rows, len(x), rows))
        return np.concatenate([analytic_ntk(settings, b, z, 1, limit=True) for b in blocks])

    return Kernel(between, noise=1e-11)
