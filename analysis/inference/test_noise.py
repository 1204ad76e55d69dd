"""The test set's own noise: how far a result would move on other test rows.

Seeds that share a test set share this noise, so no number of them removes it.
"""

import functools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from analysis.inference.intervals import BLOCKS
from analysis.results.load import Run
from tff_wide import metrics
from tff_wide.errors import DamagedError
from tff_wide.losses import MSE, Loss
from tff_wide.metrics import Metric
from tff_wide.storage import files
from tff_wide.storage.run_folder import TEST_OUTPUTS

# Rows on which the models differ, added to those seen. With none seen in N rows, the interval is
# then about ±4/N, which is Wilson's.
_UNSEEN_ROWS = 4


class Jackknife(NamedTuple):
    """A model's scores on a test set.

    Attributes:
        scores: [blocks], each without one block of the rows.
        step: How far one row can move the score.
    """

    scores: np.ndarray
    step: float


def jackknife(outputs: np.ndarray, targets: np.ndarray, metric: Metric, loss: Loss) -> Jackknife:
    """Scores outputs against targets, both [rows, outputs], leaving out each block in turn."""
    outputs, targets = outputs.astype(float), targets.astype(float)
    scores = [metric.score(outputs[kept], targets[kept], loss) for kept in _kept(len(targets))]
    return Jackknife(np.array(scores), max(_step(targets, metric), 1 / len(targets)))


@functools.lru_cache(4)
def _kept(rows: int) -> list[np.ndarray]:
    blocks = np.random.default_rng(0).permutation(rows) % BLOCKS
    return [np.flatnonzero(blocks != block) for block in range(min(rows, BLOCKS))]


def _step(targets: np.ndarray, metric: Metric) -> float:
    """What a perfect classifier loses by narrowly missing one row of the rarest class."""
    if "regression" in metric.tasks:
        return 0.0
    classes = metrics.class_of(targets)
    row = np.bincount(classes)[classes].argmin()
    wrong = np.roll(targets[row], 1) if targets.shape[1] > 1 else 1 - targets[row]
    outputs = targets.copy()
    outputs[row] = 0.49 * targets[row] + 0.51 * wrong
    return metric.gap(metric.score(targets, targets, MSE), metric.score(outputs, targets, MSE))


def of_run(run: Run, metric: Metric, client: int | None = None) -> Jackknife | None:
    """The jackknife of a run's final model on all test rows, or on one client's.

    It is None where the run has no stored outputs, or too few rows for the score.
    """
    try:
        file = (run.path / TEST_OUTPUTS).resolve()
        return _of_file(file, file.stat().st_mtime_ns, metric, run.loss, client)
    except (FileNotFoundError, DamagedError):
        return None


@functools.lru_cache(4096)
def _of_file(
    file: Path, changed: int, metric: Metric, loss: Loss, client: int | None
) -> Jackknife | None:
    arrays = files.read_arrays(file)
    rows = slice(None) if client is None else arrays["client_test"] == client
    outputs, targets = arrays["outputs"][rows], arrays["targets"][rows]
    found = jackknife(outputs, targets, metric, loss) if len(targets) > 1 else None
    return found if found and np.isfinite(found.scores).all() else None


def shared_variance(replicates: np.ndarray) -> float:
    """The variance that seeds have in common, from jackknife replicates[seed, block].

    It is the mean covariance of two different seeds. What each seed has of its own is in the
    seeds' spread already. For one seed it is the whole variance.
    """
    seeds, blocks = replicates.shape
    centred = replicates - replicates.mean(axis=1, keepdims=True)
    covariance = centred @ centred.T * (blocks - 1) / blocks
    if seeds == 1:
        return float(covariance[0, 0])
    return max(float(covariance.sum() - covariance.trace()) / (seeds * (seeds - 1)), 0.0)


def paired_variance(pairs: Sequence[tuple[Jackknife, Jackknife]], metric: Metric) -> float:
    """The test set's variance in a mean gap, from each seed's (control, other) on the same rows."""
    gaps = np.array([metric.gap(control.scores, other.scores) for control, other in pairs])
    return shared_variance(gaps) + _UNSEEN_ROWS * pairs[0][0].step ** 2


def measured_variance(
    pairs: Sequence[tuple[Run, Run]], metric: Metric, client: int | None = None
) -> float | None:
    """`paired_variance` of stored runs, or None if some lack their outputs.

    Test sets that differ by seed come from one data set and overlap, so they count as one.
    """
    by_test: dict[str | None, list[tuple[Jackknife, Jackknife]]] = {}
    for control, other in pairs:
        first, second = of_run(control, metric, client), of_run(other, metric, client)
        if not (first and second) or control.config.test_hash != other.config.test_hash:
            return None
        by_test.setdefault(other.config.test_hash, []).append((first, second))
    variances = [paired_variance(group, metric) for group in by_test.values()]
    return float(np.mean(variances)) if variances else None


def assumed_variance(control: float, score: float, rows: int | None, metric: Metric) -> float:
    """The test set's variance in a gap, where only the two mean scores are known.

    It takes the two models' mean errors on a row to have a correlation of ⅞, and to differ on at
    least the rows that the gap implies. docs/study.md compares that with stored outputs.
    """
    if not rows:
        return 0.0
    gap = abs(metric.gap(control, score))
    if metric.higher_is_better:
        of_a_row = max(gap, (_binomial(control) + _binomial(score)) / 8)
    else:
        of_a_row = 0.5 + 12 * gap
    return of_a_row / rows + _UNSEEN_ROWS / rows**2


def gap_variance(pairs: Sequence[tuple[Run, Run]], metric: Metric, column: str) -> float:
    """The test set's variance in the mean gap of a column, over (control, other) runs."""
    if not pairs:
        return math.nan
    if column == metric.column() and (measured := measured_variance(pairs, metric)) is not None:
        return measured
    control, score = np.mean([[run.score(column) for run in pair] for pair in pairs], axis=0)
    return assumed_variance(control, score, pairs[0][1].config.test_examples, metric)


def score_variance(run: Run, metric: Metric) -> float:
    """The test set's variance in a run's score."""
    if found := of_run(run, metric):
        return shared_variance(found.scores[np.newaxis]) + found.step**2
    score, rows = run.score(metric.column()), run.config.test_examples
    if not rows:
        return 0.0
    return (_binomial(score) if metric.higher_is_better else 2 * score**2) / rows


def _binomial(share: float) -> float:
    return max(share * (1 - share), 0.0)
