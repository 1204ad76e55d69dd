"""The score of the best guess that ignores the inputs, and whether runs clearly beat it."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from analysis.inference import test_noise
from analysis.results.load import Run
from tff_wide.metrics import Metric
from tff_wide.storage.run_folder import FINAL_WEIGHTS


def constant_score(run: Run, metric: Metric) -> float:
    """The test score of a constant guess. For format 1 it is estimated from the training rows."""
    if (stored := run.config.constant_scores.get(metric.name)) is not None:
        return stored
    if run.class_counts is None:
        return math.nan
    if run.settings["task"] == "regression":
        untrained = run.metrics[metric.column()].iloc[0]
        return float(np.fmin(untrained, _loss_of_the_mean(run)))
    counts = run.class_counts.sum(axis=0)
    shares, columns = counts / counts.sum(), run.loss.columns(len(counts))
    guess, classes = run.loss.constant(shares[columns]), np.eye(len(counts))[:, columns]
    scores = [metric.score(guess[np.newaxis], row[np.newaxis], run.loss) for row in classes]
    return float(shares @ scores)


def _loss_of_the_mean(run: Run) -> float:
    """Half the targets' variance, roughly, from the deciles that name a regression's classes."""
    assert run.class_counts is not None
    weights = list(run.arrays(FINAL_WEIGHTS).values())
    targets = weights[-1].shape[-1] if weights and weights[-1].ndim else 1
    if run.settings["standardize_targets"]:
        return targets / 2
    try:
        edges = np.array([float(name.removeprefix("≥ ")) for name in run.config.class_names])
    except ValueError:
        return math.nan
    if len(edges) < 4:
        return math.nan
    inner = (edges[1:-1] + edges[2:]) / 2
    centres = [2 * edges[1] - edges[2], *inner, 2 * edges[-1] - edges[-2]]
    return targets * float(np.cov(centres, aweights=run.class_counts.sum(axis=0), ddof=0)) / 2


def has_learned(runs: Sequence[Run], metric: Metric) -> bool:
    """Whether every run beats a constant guess, and their mean by more than the test noise."""
    return beat_a_guess({run: run.score(metric.column()) for run in runs}, metric)


def beat_a_guess(scores: Mapping[Run, float], metric: Metric, personal: bool = False) -> bool:
    """`has_learned` for any test scores. One fold may fall short by as much as its rows explain."""
    if not scores:
        return False
    sign, folds = 1 if metric.higher_is_better else -1, test_noise.count_folds(list(scores))
    leads = np.array([sign * (score - constant_score(r, metric)) for r, score in scores.items()])
    margin = test_noise.of_score(next(iter(scores)), metric, personal).margin()
    excused = folds > 1 and leads.mean() - leads.min() < 2 * margin
    return bool((leads.min() > 0 or excused) and leads.mean() > margin / math.sqrt(folds))
