"""The FNN's NTK in closed form: with a width's own factors kept, and in the limit (Eq. 19).

With vₗ the variance of layer l's weights, Aₗ = E[φ φ'] and Ȧₗ = E[φ̇ φ̇'] at hidden layer l,

    JᵀJ = (x·x' + 1) (n v₂ Ȧ₁) (n v₃ Ȧ₂) + (n A₁ + 1) (n v₃ Ȧ₂) + (n A₂ + 1).

After the division by n, the first layer and the biases are the terms in 1/n that the limit drops.
Outputs do not interact, so a kernel here has one row for each example.
"""

import numpy as np

from tff_wide.settings import ModelSettings


def obstacle(settings: ModelSettings, *, limit: bool) -> str | None:
    """Why this model has no analytic (or limit) kernel, or None if it has one."""
    if settings.model != "fnn":
        return f"it is derived for --model=fnn, not {settings.model}"
    if settings.activation not in _EXPECTATIONS:
        return f"it is derived for --activation=relu and erf, not {settings.activation}"
    if settings.initialization == "uniform":
        return "it needs Gaussian weights, not --init=uniform"
    if limit and settings.initialization == "fan_out":
        return "with --init=fan_out the kernel grows without bound in the width"
    return None


def analytic_ntk(
    settings: ModelSettings, x: np.ndarray, other: np.ndarray, outputs: int, *, limit: bool = False
) -> np.ndarray:
    """Θ(x, other), of shape [len(x), len(other)]."""
    x, other = (np.asarray(a, np.float64).reshape(len(a), -1) for a in (x, other))
    expectations, inverse_n = _EXPECTATIONS[settings.activation], 1 / (8 * settings.width_factor)
    if limit:
        inverse_n = 0.0
    gain, bias = settings.sigma_w**2, settings.sigma_b**2  # gain is n v₂
    first = gain / x.shape[1] if settings.initialization == "fan_in" else gain * inverse_n
    last = gain / (inverse_n * outputs) if settings.initialization == "fan_out" else gain

    dots = x @ other.T
    kernel = (dots + 1) * inverse_n
    covariance = first * dots + bias
    left = first * np.sum(x * x, axis=1)[:, np.newaxis] + bias
    right = first * np.sum(other * other, axis=1)[np.newaxis] + bias
    for next_gain in (gain, last):
        product, slope = expectations(covariance, left, right)
        kernel = kernel * next_gain * slope + product + inverse_n
        covariance = gain * product + bias
        left, right = (gain * expectations(v, v, v)[0] + bias for v in (left, right))
    return kernel


def _relu(cov: np.ndarray, left: np.ndarray, right: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The arc-cosine kernels of Cho and Saul (2009)."""
    scale = left * right
    determinant = scale - cov**2
    # For parallel inputs the determinant is rounding error, which the root would magnify.
    sine = np.sqrt(np.where(determinant > 1e-14 * scale, determinant, 0))
    rest = np.pi - np.arctan2(sine, cov)
    # A pre-activation that is always 0 has slope 0, as in TensorFlow.
    return (sine + rest * cov) / (2 * np.pi), np.where(scale > 0, rest / (2 * np.pi), 0)


def _erf(cov: np.ndarray, left: np.ndarray, right: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The arcsine kernel of Williams (1997), and its derivative."""
    root = np.sqrt(1 + 2 * (left + right) + 4 * np.maximum(left * right - cov**2, 0))
    return 2 / np.pi * np.arctan2(2 * cov, root), 4 / np.pi / root


_EXPECTATIONS = {"relu": _relu, "erf": _erf}
