"""Confidence intervals and power-law fits. Seeds are the independent replicates."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

TAIL = 0.025  # the chance of missing the truth on one side of a 95% interval
BLOCKS = 40  # of test rows, from which the test set's noise is estimated
_MOST_SKEW = 1.0  # the largest deviation of seeds, over their mean, that an upper limit allows for


class Interval(NamedTuple):
    """An estimate and its interval, which is NaN where there is too little data."""

    value: float
    low: float
    high: float

    def within(self, limits: tuple[float, float]) -> "Interval":
        """With its ends cut off at the least and the most that the quantity can be."""
        return Interval(self.value, *np.clip([self.low, self.high], *limits).tolist())

    def text(self, form: str = ".2f", scale: float = 1) -> str:
        if math.isnan(self.value):
            return "–"
        value, low, high = (format(scale * number, "z" + form) for number in self)
        return value if math.isnan(self.low) else f"{value} [{low}, {high}]"


def t_quantile(degrees: int, tail: float = TAIL) -> float:
    """The factor on a standard error that leaves `tail` above it. NaN for 0 degrees of freedom."""
    return float(special.stdtrit(degrees, 1 - tail)) if degrees > 0 else math.nan


class Noise(NamedTuple):
    """What the held-out rows add to a mean: a variance, and its degrees of freedom."""

    variance: float
    degrees: int = BLOCKS - 1

    def margin(self, tail: float = TAIL) -> float:
        """The half-width of an interval that has only this noise."""
        return t_quantile(self.degrees, tail) * math.sqrt(self.variance)


def mean_interval(
    values: ArrayLike,
    *,
    tail: float = TAIL,
    shared: float = 0.0,
    skewed: bool = False,
    strata: ArrayLike | None = None,
) -> Interval:
    """Student's interval for a mean. On differences within seeds, it is the paired interval.

    Args:
        values: One for each seed.
        tail: The chance of a miss on each side.
        shared: The half-width from a noise that all the values share. The two half-widths are
            added in squares, which is conservative (Banerjee, 1961).
        skewed: Whether the upper limit must also hold where a few seeds have most of the gap.
        strata: For each value, its stratum. Only the spread within the strata is then noise.
    """
    sample = np.asarray(values, float)
    mean, count = float(sample.mean()) if sample.size else math.nan, len(sample)
    if count < 2:
        return Interval(mean, math.nan, math.nan)
    groups = np.zeros(count, int) if strata is None else np.unique(strata, return_inverse=True)[1]
    means = np.bincount(groups, sample) / np.bincount(groups)
    squares, degrees = float(np.square(sample - means[groups]).sum()), count - len(means)
    below = above = t_quantile(degrees, tail) * math.sqrt(squares / degrees / count)
    if math.hypot(below, shared) <= 1e-9 * abs(mean):  # a few values that tie show no spread
        return Interval(mean, math.nan, math.nan)
    if skewed and mean > 0 and below > 0:
        above = max(below, _gamma_limit(mean, below, count, tail) - mean)
    return Interval(mean, mean - math.hypot(below, shared), mean + math.hypot(above, shared))


def _gamma_limit(mean: float, half: float, count: int, tail: float) -> float:
    """The upper limit for a mean of gamma variables, whose deviation grows with their mean.

    A few seeds often miss the large gaps, and then have both a low mean and a low deviation. So the
    deviation is that which a normal interval of half-width `half` implies, and 1/√count more.
    """
    deviation = half / special.ndtri(1 - tail) * (1 + 1 / math.sqrt(count))
    relative = min(deviation / mean, _MOST_SKEW / math.sqrt(count))
    shape = 1 / max(relative, 1e-6) ** 2
    return float(mean * shape / special.gammaincinv(shape, tail))


def with_ends(name: str) -> list[str]:
    """The columns of an estimate and of its interval's ends."""
    return [name, f"{name}_low", f"{name}_high"]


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
    others = Noise(1).margin() ** 2 * (of_rows + misfit * np.eye(count))
    spread = fit @ (t_quantile(seeds - 1) ** 2 * of_seeds + others) @ fit.T

    # The bounds are the u at which (height + slope·u)² = (1, u) · spread · (1, u).
    height, slope = fit @ logs.mean(axis=0)
    a, b, c = slope**2 - spread[1, 1], height * slope - spread[0, 1], height**2 - spread[0, 0]
    if slope >= 0 or a <= 0:
        return None
    root = math.sqrt(max(b * b - a * c, 0))
    log_widths = centre + np.array([-height / slope, (-b - root) / a, (-b + root) / a])
    return Interval(*np.exp(np.minimum(log_widths, 700)).tolist())
