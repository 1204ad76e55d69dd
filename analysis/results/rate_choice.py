"""The one rule by which a rate, or any other searched value, is chosen. It reads no test score."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from analysis.results.load import Run
from tff_wide.metrics import LOSS, Metric

_TIED_ROWS = 3
_TIED_LOSS = 0.01  # as a share of it
_Key = TypeVar("_Key")


class Merit(NamedTuple):
    """How some runs did on their validation rows.

    Attributes:
        score, loss: The means over the runs. Without validation rows, NaN and the training loss.
        tie: A score that is behind by less than this is as good.
    """

    score: float
    loss: float
    tie: float = 0.0


def merit(runs: Sequence[Run], metric: Metric, rounds: int | None = None) -> Merit | None:
    """Their merit at `rounds`, by default their last. None if a run has no finite loss there."""
    values = [_of_run(run, metric, rounds or run.settings["rounds"]) for run in runs]
    if not values or not all(math.isfinite(loss) for _, loss in values):
        return None
    score, loss = (sum(column) / len(values) for column in zip(*values, strict=True))
    return Merit(score, loss, _TIED_ROWS / max(runs[0].validation_rows, 1) / math.sqrt(len(runs)))


def best(merits: Mapping[_Key, Merit | None], metric: Metric) -> _Key | None:
    """Of those that tie for the best score, the first with the lowest loss.

    On few validation rows a score alone would often pick a rate that overfits.
    """
    rivals = {key: rival for key, rival in merits.items() if rival}
    scores = [rival.score for rival in rivals.values()]
    if rivals and np.isfinite(scores).all():
        top = max(scores) if metric.higher_is_better else min(scores)
        rivals = {
            key: rival
            for key, rival in rivals.items()
            if rival.score == top or (top and metric.gap(top, rival.score) < rival.tie)
        }
    return min(rivals, key=lambda key: rivals[key].loss) if rivals else None


def shortfalls(rival: Merit | None, leader: Merit, metric: Metric) -> int:
    """In how many of the score and the loss it is behind by more than a tie."""
    if rival is None:
        return 2
    in_score = bool(leader.score) and metric.gap(leader.score, rival.score) >= rival.tie
    return in_score + (rival.loss > leader.loss * (1 + _TIED_LOSS))


def _of_run(run: Run, metric: Metric, rounds: int) -> tuple[float, float]:
    """A shared model's means over the last fifth of the rounds, as it may swing from one to the
    next. Models of the clients' own count as they end, each on its client's rows."""
    if (key := ("merit", metric, rounds)) not in run.memo:
        personal = bool(run.settings["personalize"])
        held = run.outputs("validation", personal) if personal or run.algorithm == "local" else None
        if held and run.finished:
            run.memo[key] = held.score(metric), held.score(LOSS)
        else:
            loss = LOSS.column("validation")
            columns = metric.column("validation"), loss if loss in run.metrics else "train_loss"
            run.memo[key] = tuple(_last_fifth(run, column, rounds) for column in columns)
    return run.memo[key]


def _last_fifth(run: Run, column: str, rounds: int) -> float:
    curve = run.curve(column)
    if curve.empty or curve.index[-1] < rounds:
        return math.nan
    curve = curve.loc[:rounds]
    return float(curve[5 * curve.index > 4 * curve.index[-1]].mean())
