"""The FNN's NTK in closed form: with a width's own factors kept, and in the limit (Eq. 19).

With vₗ the variance of layer l's weights, Aₗ = E[φ φ'] and Ȧₗ = E[φ̇ φ̇'] at hidden layer l,

    JᵀJ = (x·x' + 1) (n v₂ Ȧ₁) (n v₃ Ȧ₂) + (n A₁ + 1) (n v₃ Ȧ₂) + (n A₂ + 1).

After the division by n, the first layer and the biases are the terms in 1/n that the limit drops.
Outputs do not interact, so a kernel here has one row for each example.
"""

from typing import Any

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
    size = other[0].size
    x, other = (np.asarray(a, np.float64).reshape(len(a), size) for a in (x, other))
    squares = np.sum(x * x, axis=1)[:, np.newaxis], np.sum(other * other, axis=1)[np.newaxis]
    return of_products(settings, x @ other.T, *squares, size, outputs, limit)


def of_products(
    settings: ModelSettings,
    dots: Any,
    left: Any,
    right: np.ndarray,
    inputs: int,
    outputs: int,
    limit: bool,
    xp: Any = np,
) -> Any:
    """The same from x·x', |x|² and |x'|². `xp` has NumPy's functions for the first two."""
    expectations = _EXPECTATIONS[settings.activation]
    inverse_n = 0.0 if limit else 1 / (8 * settings.width_factor)
    gain, bias = settings.sigma_w**2, settings.sigma_b**2  # gain is n v₂
    first = gain / inputs if settings.initialization == "fan_in" else gain * inverse_n
    last = gain / (inverse_n * outputs) if settings.initialization == "fan_out" else gain

    kernel = (dots + 1) * inverse_n
    covariance, left, right = (products * first + bias for products in (dots, left, right))
    for next_gain in (gain, last):
        product, slope = expectations(xp, covariance, left, right)
        kernel = kernel * next_gain * slope + product + inverse_n
        covariance = product * gain + bias
        left, right = (
            expectations(p, v, v, v)[0] * gain + bias for p, v in ((xp, left), (np, right))
        )
    return kernel


def _relu(xp: Any, cov: Any, left: Any, right: Any) -> tuple[Any, Any]:
    """The arc-cosine kernels of Cho and Saul (2009)."""
    scale = left * right
    determinant = scale - cov * cov
    # For parallel inputs the determinant is rounding error, which the root would magnify.
    sine = xp.sqrt(xp.where(determinant > scale * 1e-14, determinant, 0))
    rest = xp.arctan2(cov, sine) + np.pi / 2  # π less the angle between the inputs
    # A pre-activation that is always 0 has slope 0, as in TensorFlow.
    return (sine + rest * cov) / (2 * np.pi), xp.where(scale > 0, rest / (2 * np.pi), 0)


def _erf(xp: Any, cov: Any, left: Any, right: Any) -> tuple[Any, Any]:
    """The arcsine kernel of Williams (1997), and its derivative."""
    root = xp.sqrt((left + right) * 2 + 1 + xp.maximum(left * right - cov * cov, 0) * 4)
    return xp.arctan2(cov * 2, root) * (2 / np.pi), root**-1 * (4 / np.pi)


_EXPECTATIONS = {"relu": _relu, "erf": _erf}
