"""Pools the clients' gains, by a regression on their sizes with a random effect for each."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from analysis.inference.intervals import Interval

OWN_TAIL = 0.05
_FEWEST_CLIENTS, _SPREADS = 6, 80


class Evidence(NamedTuple):
    """A gain on a client's own rows, with its half-widths at the shared tail and at `OWN_TAIL`."""

    gain: float
    strict: float
    lenient: float


def pooled(
    evidence: Sequence[Evidence], sizes: np.ndarray, rows: np.ndarray, tail: float
) -> list[Interval]:
    """Each client's shrunken gain. With few clients, it is the client's own.

    An interval holds the pooled model's, with `tail` on each side, so that a false verdict on any
    client is rare. A client may be unlike all the others, so it also holds the client's own
    one-sided 95% limits (Pratt, 1961), between which the estimate stays. It is never wider than
    the client's own at `tail`, so that the others cannot hide a clear harm.

    Args:
        evidence: Of each client. One without half-widths gets an estimate and no interval.
        sizes, rows: Each client's training rows and test rows.
        tail: The one of `Evidence.strict`.
    """
    gains, strict, lenient = np.reshape(evidence, (-1, 3)).T
    known = np.isfinite(gains + strict + lenient) & (strict > 0)
    if known.sum() < _FEWEST_CLIENTS:
        return list(map(Interval, gains, gains - strict, gains + strict))
    variances = np.square(lenient / special.ndtri(OWN_TAIL))
    variances = np.where(known, variances, (variances * rows)[known].max() / rows)
    smallness = 1 / np.sqrt(np.maximum(sizes, max(sizes[known].min(), 1)))
    weights, means, deviations = _posterior(gains, variances, smallness, known)
    low, high = (_quantile(weights, means, deviations, share) for share in (tail, 1 - tail))
    low = np.clip(low, gains - strict, gains - lenient)
    high = np.clip(high, gains + lenient, gains + strict)
    shrunken = np.fmin(np.fmax(weights @ means, gains - lenient), gains + lenient)
    return list(map(Interval, shrunken, *np.where(known, [low, high], math.nan)))


def _posterior(
    gains: np.ndarray, variances: np.ndarray, smallness: np.ndarray, known: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A mixture of normals [spreads, clients], under flat priors on the line and on the spread."""
    y, design = gains[known], np.column_stack([np.ones(len(gains)), smallness])
    if np.ptp(smallness[known]) < 0.1 * smallness[known].mean():  # sizes then tell nothing
        design = design[:, :1]
    errors, x = np.sqrt(variances[known]), design[known]
    spreads = np.geomspace(errors.min() / 30, 3 * (np.ptp(y) + errors.max()), _SPREADS)
    logs, means, deviations = [], [], []
    for spread in spreads:
        precisions = 1 / (variances[known] + spread**2)
        covariance = np.linalg.inv(x.T * precisions @ x)
        line = design @ covariance @ x.T @ (precisions * y)
        misfit = precisions @ np.square(y - line[known])
        evidence = np.log(precisions).sum() + np.linalg.slogdet(covariance)[1] - misfit
        logs.append(evidence / 2 + np.log(spread))  # the grid is even in the logarithm
        trust = spread**2 / (spread**2 + variances)
        of_line = np.einsum("ci,ij,cj->c", design, covariance, design)
        means.append(line + trust * (gains - line))
        deviations.append(np.sqrt(trust * variances + (1 - trust) ** 2 * of_line))
    return special.softmax(logs), np.array(means), np.array(deviations)


def _quantile(
    weights: np.ndarray, means: np.ndarray, deviations: np.ndarray, share: float
) -> np.ndarray:
    """Of each client's mixture, by bisection between its components' quantiles."""
    each = means + special.ndtri(share) * deviations
    low, high = each.min(axis=0), each.max(axis=0)
    for _ in range(40):
        middle = (low + high) / 2
        is_under = weights @ special.ndtr((middle - means) / deviations) < share
        low, high = np.where(is_under, middle, low), np.where(is_under, high, middle)
    return low
