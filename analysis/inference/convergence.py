"""Whether runs have learned more than a constant guess, and whether they have stopped learning."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from analysis.inference import test_noise
from analysis.results.load import Run
from analysis.results.question import Question
from tff_wide.metrics import Metric


def constant_score(run: Run, metric: Metric) -> float:
    """The test score of a constant guess: as stored, or else estimated from the training labels."""
    if metric.name in run.config.constant_scores:
        return run.config.constant_scores[metric.name]
    if run.class_counts is None or run.settings["task"] == "regression":
        return math.nan
    counts, loss = run.class_counts.sum(axis=0), run.config.criterion
    shares, columns = counts / counts.sum(), loss.columns(len(counts))
    guess, classes = loss.constant(shares[columns]), np.eye(len(counts))[:, columns]
    scores = [metric.score(guess[np.newaxis], row[np.newaxis], loss) for row in classes]
    return float(shares @ scores)


def beat_a_guess(scores: Mapping[Run, float], metric: Metric, personal: bool = False) -> bool:
    """Whether every test score beats a constant guess, and their mean by more than the test noise.

    One fold may fall short by as much as its rows explain.
    """
    if not scores:
        return False
    sign, folds = 1 if metric.higher_is_better else -1, test_noise.count_folds(list(scores))
    leads = np.array([sign * (score - constant_score(r, metric)) for r, score in scores.items()])
    margin = test_noise.of_score(next(iter(scores)), metric, personal).margin()
    excused = folds > 1 and leads.mean() - leads.min() < 2 * margin
    return bool((leads.min() > 0 or excused) and leads.mean() > margin / math.sqrt(folds))


def mean_curve(runs: Sequence[Run], column: str) -> pd.Series:
    """The runs' mean by round, over the rounds that all of them have."""
    return pd.concat([run.curve(column) for run in runs], axis=1).dropna().mean(axis=1)


def still_improving(runs: Sequence[Run], question: Question) -> bool:
    """Whether the test score in the last quarter of the rounds clearly beats the one before."""
    curve = mean_curve(runs, question.metric.column())
    return rises(curve, question, test_noise.count_rows(runs))


def rises(curve: pd.Series, question: Question, rows: int | None) -> bool:
    """Whether the last quarter of a curve of scores on `rows` rows clearly beats the one before."""
    if len(curve) < 2:
        return False
    return _clearly_better(_quarter(curve, 4), _quarter(curve, 3), curve, question, rows)


def overfitting(runs: Sequence[Run], question: Question) -> bool:
    """Whether the test score was clearly better earlier, though the training loss has fallen."""
    curve, train_loss = (mean_curve(runs, c) for c in (question.metric.column(), "train_loss"))
    if len(curve) < 3 or len(train_loss) < 3:
        return False
    last, rows = _quarter(curve, 4), test_noise.count_rows(runs)
    return any(
        _clearly_better(_quarter(curve, i), last, curve, question, rows)
        and _quarter(train_loss, 4).mean() <= _quarter(train_loss, i).mean()
        for i in (1, 2, 3)
    )


def _quarter(curve: pd.Series, number: int) -> pd.Series:
    """The rows in the first to fourth quarter of the rounds, or else the last row before it."""
    end = curve.index[-1]
    so_far = curve[4 * curve.index <= number * end]
    inside = so_far[4 * so_far.index > (number - 1) * end]
    if number == 1:  # its start is the climb from chance
        inside = inside.iloc[len(inside) // 2 :]
    return inside if len(inside) else so_far.iloc[-1:]


def _clearly_better(
    one: pd.Series, other: pd.Series, curve: pd.Series, question: Question, rows: int | None
) -> bool:
    """By more than the jitter, 3 rows, and a quarter of the bound kept within 0.3 to 1 points."""
    if one.empty or other.empty:
        return False
    metric, late = question.metric, curve[2 * curve.index >= curve.index[-1]].to_numpy()
    with np.errstate(all="ignore"):  # a loss may be zero
        steps = metric.gap(late[1:], late[:-1])
        lead = metric.gap(one.mean(), other.mean())
    jitter = np.median(np.abs(steps - np.median(steps))) if len(steps) > 3 else 0.0
    margin = 2 * jitter * math.sqrt(1 / len(one) + 1 / len(other))
    three_rows = 3 / rows if rows else 0.0
    return bool(lead > max(np.clip(question.max_gap / 4, 0.003, 0.01), margin, three_rows))
