"""Confidence intervals and power-law fits. Seeds are the independent replicates."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import special


class Interval(NamedTuple):
    """An estimate and its two-sided 95% interval, which is NaN where there is too little data."""

    value: float
    low: float
    high: float

    def text(self, form: str = ".2f", scale: float = 1) -> str:
        if math.isnan(self.value):
            return "–"
        value, low, high = (format(scale * number, form) for number in self)
        return value if math.isnan(self.low) else f"{value} [{low}, {high}]"


def t_quantile(degrees: ArrayLike) -> np.ndarray:
    """The factor on a standard error that gives a 95% interval. NaN for 0 degrees of freedom."""
    return special.stdtrit(degrees, 0.975)


def mean_interval(values: ArrayLike) -> Interval:
    """Student's interval for a mean. On differences within seeds, it is the paired interval."""
    sample = np.asarray(values, float)
    mean, count = float(sample.mean()), len(sample)
    half = t_quantile(count - 1) * sample.std(ddof=1) / math.sqrt(count) if count > 1 else math.nan
    return Interval(mean, float(mean - half), float(mean + half))


def log_log_slope(widths: ArrayLike, values: ArrayLike) -> Interval:
    """The exponent of a power law, from positive values[seed, width].

    Widths within a seed share their data, so each seed gives one slope, and the interval is over
    those. The mean of the slopes is the slope of the geometric means.
    """
    return mean_interval(np.polyfit(np.log(widths), np.log(values).T, 1)[0])


def crossing(widths: ArrayLike, values: ArrayLike, level: float) -> Interval | None:
    """The width at which a power law through the means of values[seed, width] falls to `level`.

    Single values may be negative, so each is carried to the log scale by the tangent at its
    width's mean. The residual then holds both the seeds' noise and the misfit of the power law.
    The interval is Fieller's. None means that the data do not show a falling power law.
    """
    table = np.asarray(values, float)
    means = table.mean(axis=0)
    if (means <= 0).any():
        return None
    x = np.broadcast_to(np.log(widths), table.shape).ravel()
    y = (np.log(means) + table / means - 1).ravel() - math.log(level)
    centre, height, x = x.mean(), y.mean(), x - x.mean()
    slope = x @ y / (x @ x)
    degrees = len(x) - 2
    spread = t_quantile(degrees) ** 2 * np.sum((y - height - slope * x) ** 2) / degrees
    # The bounds are the u at which (height + slope·u)² = spread · (1/count + u²/Σx²).
    a, b, c = slope**2 - spread / (x @ x), height * slope, height**2 - spread / len(x)
    if slope >= 0 or a <= 0:
        return None
    root = math.sqrt(max(b * b - a * c, 0))
    logs = centre + np.array([-height / slope, (-b - root) / a, (-b + root) / a])
    return Interval(*np.exp(np.minimum(logs, 700)).tolist())
