"""The held-out rows' own noise: how far a result would move on other rows.

Seeds that share their test rows share this noise, so no number of them removes it. Folds do not
share it, so K of them divide its variance by K.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from analysis.inference.intervals import BLOCKS, Noise
from analysis.results.group import folds_of
from analysis.results.load import Outputs, Run
from tff_wide import metrics
from tff_wide.losses import MSE
from tff_wide.metrics import Metric

# Rows on which the models differ, added to those seen. With none seen in N rows, the interval is
# then about ±4/N, which is Wilson's.
_UNSEEN_ROWS = 4


class Jackknife(NamedTuple):
    """A model's scores on held-out rows.

    Attributes:
        scores: [blocks], each without one block of the rows.
        step: How far one row can move the score, or one group, as far as its rows act as one.
    """

    scores: np.ndarray
    step: float


def jackknife(held: Outputs | None, metric: Metric) -> Jackknife | None:
    """The jackknife of a score. None without outputs, or with too few rows or groups for it."""
    if held is None:
        return None
    if (key := ("jackknife", metric)) not in held.memo:
        held.memo[key] = _jackknife(held, metric)
    return held.memo[key]


def _jackknife(held: Outputs, metric: Metric) -> Jackknife | None:
    outputs, targets = held.outputs.astype(float), held.targets.astype(float)

    def without_each(units: np.ndarray) -> np.ndarray:
        count = units.max() + 1
        blocks = np.random.default_rng(0).permutation(count)[units] % BLOCKS
        kept = (blocks != block for block in range(min(count, BLOCKS)))
        return np.array([metric.score(outputs[rows], targets[rows], held.loss) for rows in kept])

    if len(targets) < 2:
        return None
    scores, step = without_each(np.arange(len(targets))), _step(targets, metric)
    if held.blocks is not None:
        names, units = np.unique(held.blocks, return_inverse=True)
        of_rows, scores = shared_variance(scores[np.newaxis]), without_each(units)
        ratio = shared_variance(scores[np.newaxis]) / of_rows if of_rows > 0 else math.inf
        step *= float(np.clip(ratio, 1, len(units) / len(names)))  # the design effect
    return Jackknife(scores, step) if np.isfinite([*scores, step]).all() else None


def _step(targets: np.ndarray, metric: Metric) -> float:
    """What a perfect classifier loses by narrowly missing one row of the rarest class."""
    if "regression" in metric.tasks:
        return 1 / len(targets)
    classes = metrics.class_of(targets)
    row = np.bincount(classes)[classes].argmin()
    wrong = np.roll(targets[row], 1) if targets.shape[1] > 1 else 1 - targets[row]
    outputs = targets.copy()
    outputs[row] = 0.49 * targets[row] + 0.51 * wrong
    lost = metric.gap(metric.score(targets, targets, MSE), metric.score(outputs, targets, MSE))
    return max(lost, 1 / len(targets))


def shared_variance(scores: np.ndarray) -> float:
    """The variance that seeds have in common, from their jackknives' scores[seed, block].

    It is the mean covariance of two different seeds. What each seed has of its own is in the
    seeds' spread already. For one seed it is the whole variance.
    """
    seeds, blocks = scores.shape
    centred = scores - scores.mean(axis=1, keepdims=True)
    covariance = centred @ centred.T * (blocks - 1) / blocks
    if seeds == 1:
        return float(covariance[0, 0])
    return max(float(covariance.sum() - covariance.trace()) / (seeds * (seeds - 1)), 0.0)


def measured(
    pairs: Sequence[tuple[Outputs | None, Outputs | None]], metric: Metric, folds: float = 1
) -> Noise | None:
    """The rows' noise in the mean gap of (control, other) outputs, or None if some are lacking.

    Sets of rows that differ by seed come from one data set and overlap, so they count as one for
    each of the `folds`.
    """
    by_rows: dict[object, list[np.ndarray]] = {}
    steps, degrees = [], BLOCKS - 1
    for control, other in pairs:
        first, second = jackknife(control, metric), jackknife(other, metric)
        if not (control and other and first and second) or control.key != other.key:
            return None
        with np.errstate(all="ignore"):  # a loss may be zero
            by_rows.setdefault(other.key, []).append(metric.gap(first.scores, second.scores))
        steps.append(first.step / folds)
        if other.blocks is not None:
            degrees = min(degrees, round(folds * (len(second.scores) - 1)))
    if not steps:
        return None
    seen = np.mean([shared_variance(np.array(gaps)) for gaps in by_rows.values()]) / folds
    return Noise(float(seen + _UNSEEN_ROWS * np.mean(np.square(steps))), degrees)


def assumed(control: float, score: float, rows: float, metric: Metric) -> Noise:
    """The rows' noise in a gap, where only the two mean scores are known.

    It takes the two models' mean errors on a row to have a correlation of ⅞, and to differ on at
    least the rows that the gap implies. docs/method.md compares that with stored outputs.
    """
    if not rows:
        return Noise(0.0)
    gap = abs(metric.gap(control, score))
    if metric.higher_is_better:
        of_a_row = max(gap, (_binomial(control) + _binomial(score)) / 8)
    else:
        of_a_row = 0.5 + 12 * gap
    return Noise(of_a_row / rows + _UNSEEN_ROWS / rows**2)


def count_folds(runs: Sequence[Run]) -> int:
    return len(folds_of(runs))


def count_rows(runs: Sequence[Run]) -> int:
    """The test rows of all the folds of some runs."""
    return sum({run.replicate.fold: run.config.test_examples or 0 for run in runs}.values())


def of_gap(pairs: Sequence[tuple[Run, Run]], metric: Metric, column: str) -> Noise:
    """The test rows' noise in the mean gap of a column, over (control, other) runs."""
    if not pairs:
        return Noise(math.nan)
    others = [other for _, other in pairs]
    if column == metric.column():
        outputs = [(control.outputs(), other.outputs()) for control, other in pairs]
        if noise := measured(outputs, metric, count_folds(others)):
            return noise
    control, score = np.mean([[run.score(column) for run in pair] for pair in pairs], axis=0)
    held = others[0].outputs()
    spread = jackknife(held, metrics.LOSS)
    rows_as_one = spread.step * len(held.targets) if held and spread else 1.0
    return assumed(control, score, count_rows(others) / rows_as_one, metric)


def of_score(run: Run, metric: Metric, personal: bool = False) -> Noise:
    """The test rows' noise in a run's score."""
    if spread := jackknife(run.outputs(personal=personal), metric):
        return Noise(shared_variance(spread.scores[np.newaxis]) + spread.step**2)
    score, rows = run.score(metric.column()), run.config.test_examples
    if not rows:
        return Noise(0.0)
    return Noise((_binomial(score) if metric.higher_is_better else 2 * score**2) / rows)


def _binomial(share: float) -> float:
    return max(share * (1 - share), 0.0)
