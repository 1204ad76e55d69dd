"""Confidence intervals and power-law fits. Seeds are the independent replicates."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

TAIL = 0.025  # the chance of missing the truth on one side of a 95% interval
BLOCKS = 40  # of test rows, from which the test set's noise is estimated


class Interval(NamedTuple):
    """An estimate and its interval, which is NaN where there is too little data."""

    value: float
    low: float
    high: float

    def text(self, form: str = ".2f", scale: float = 1) -> str:
        if math.isnan(self.value):
            return "–"
        value, low, high = (format(scale * number, form) for number in self)
        return value if math.isnan(self.low) else f"{value} [{low}, {high}]"


def t_quantile(degrees: int, tail: float = TAIL) -> float:
    """The factor on a standard error that leaves `tail` above it. NaN for 0 degrees of freedom."""
    return float(special.stdtrit(degrees, 1 - tail)) if degrees > 0 else math.nan


def margin_of_rows(variance: float, tail: float = TAIL) -> float:
    """The half-width of an interval that has only the test set's noise, of this variance."""
    return t_quantile(BLOCKS - 1, tail) * math.sqrt(variance)


def mean_interval(values: ArrayLike, *, tail: float = TAIL, shared: float = 0.0) -> Interval:
    """Student's interval for a mean. On differences within seeds, it is the paired interval.

    Args:
        values: One for each seed.
        tail: The chance of a miss on each side.
        shared: The half-width from a noise that all the values share. The two half-widths are
            added in squares, which is conservative (Banerjee, 1961).
    """
    sample = np.asarray(values, float)
    mean, count = float(sample.mean()) if sample.size else math.nan, len(sample)
    if count < 2:
        return Interval(mean, math.nan, math.nan)
    own = t_quantile(count - 1, tail) * sample.std(ddof=1) / math.sqrt(count)
    half = math.hypot(own, shared)
    return Interval(mean, mean - half, mean + half)


def log_log_slope(widths: ArrayLike, values: ArrayLike) -> Interval:
    """The exponent of a power law, from positive values[seed, width].

    Widths within a seed share their data, so each seed gives one slope, and the interval is over
    those. The mean of the slopes is the slope of the geometric means.
    """
    return mean_interval(np.polyfit(np.log(widths), np.log(values).T, 1)[0])


def crossing(
    widths: ArrayLike, values: ArrayLike, level: float, test_variances: ArrayLike = 0.0
) -> Interval | None:
    """The width at which a power law through the means of values[seed, width] falls to `level`.

    Single values may be negative, so each is carried to the log scale by the tangent at its
    width's mean. Each seed then gives one line, and the interval is Fieller's over those lines.
    It also holds each mean's `test_variances[width]`, and the misfit beyond twice what noise gives.

    Returns:
        The width and its 95% interval, or None if the data show no falling power law.
    """
    table = np.asarray(values, float)
    means, (seeds, count) = table.mean(axis=0), table.shape
    if (means <= 0).any():
        return None
    logs = np.log(means / level) + table / means - 1
    centre = np.log(widths).mean()
    design = np.stack([np.ones(count), np.log(widths) - centre], axis=1)
    fit = np.linalg.pinv(design)  # from values[width] to (height, slope)
    of_seeds, of_rows = np.cov(logs.T) / seeds, np.diag(test_variances / means**2)

    residual = np.eye(count) - design @ fit
    squares = np.sum((residual @ logs.mean(axis=0)) ** 2)
    misfit = max(squares - 2 * np.trace(residual @ (of_seeds + of_rows)), 0) / (count - 2)
    others = margin_of_rows(1) ** 2 * (of_rows + misfit * np.eye(count))
    spread = fit @ (t_quantile(seeds - 1) ** 2 * of_seeds + others) @ fit.T

    # The bounds are the u at which (height + slope·u)² = (1, u) · spread · (1, u).
    height, slope = fit @ logs.mean(axis=0)
    a, b, c = slope**2 - spread[1, 1], height * slope - spread[0, 1], height**2 - spread[0, 0]
    if slope >= 0 or a <= 0:
        return None
    root = math.sqrt(max(b * b - a * c, 0))
    found = centre + np.array([-height / slope, (-b - root) / a, (-b + root) / a])
    return Interval(*np.exp(np.minimum(found, 700)).tolist())
