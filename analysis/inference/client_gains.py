"""Who gains by federating and who loses, against training alone."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np

from analysis.inference import intervals, options, test_noise
from analysis.inference.intervals import Interval
from analysis.results import arms, client_scores
from analysis.results.arms import Arm
from analysis.results.outputs import Outputs
from tff_wide.metrics import METRICS, Metric

_FEWEST_ROWS = 10  # that a client needs for an interval


class ClientGain(NamedTuple):
    """A client's scores on its own test rows, and the gain over training alone.

    The gain has no interval where the rows are too few to tell.
    """

    number: int
    name: str
    train_rows: int
    test_rows: int
    alone: float
    score: float
    gain: Interval


def compare(arm: Arm, alone: Arm, metric: Metric) -> list[ClientGain]:
    """Each client with test rows. All the intervals hold at once, 95 times in 100.

    Where each seed draws new clients, it is the first seed's.
    """
    pairs = options.paired(arm, alone)
    pairs = pairs if client_scores.same_clients([run for run, _ in pairs]) else pairs[:1]
    held = {
        run.replicate: (ours, theirs)
        for run, other in pairs
        if (ours := options.outputs_of(arm, run)) and (theirs := other.outputs())
    }
    if not held or (counts := pairs[0][0].class_counts) is None:
        return []
    names = pairs[0][0].config.client_names
    by_fold = {key.fold: ours.clients for key, (ours, _) in held.items()}
    owners = np.concatenate(list(by_fold.values()))
    rows = np.bincount(owners[owners >= 0], minlength=len(names))
    tail = intervals.TAIL / max(np.count_nonzero(rows >= _FEWEST_ROWS), 1)
    metric, found = _on_one_scale(metric, next(iter(held.values()))[0]), []
    for client in np.flatnonzero(rows).tolist():
        own = {key: (a.of(client), b.of(client)) for key, (a, b) in held.items()}
        own = {k: p for k, p in own.items() if math.isfinite(sum(o.score(metric) for o in p))}
        both = np.reshape([[part.score(metric) for part in pair] for pair in own.values()], (-1, 2))
        with np.errstate(all="ignore"):  # a loss may be zero
            gains = dict(zip(own, metric.gap(*both.T), strict=True))
        margin = math.nan
        if rows[client] >= _FEWEST_ROWS:
            tested = [p for p in own.values() if all(test_noise.jackknife(o, metric) for o in p)]
            noise = test_noise.measured(tested, metric, len({key.fold for key in own}))
            margin = noise.margin(tail) if noise else math.nan
        gain = options.interval_of(gains, tail, margin)
        if len(arms.by_seed(gains)) == 1:  # it then has only the test rows' noise
            gain = Interval(gain.value, gain.value - margin, gain.value + margin)
        score, by_itself = both.mean(axis=0).tolist() if len(both) else (math.nan, math.nan)
        sizes = int(counts[client].sum()), int(rows[client])
        found.append(ClientGain(client, names[client], *sizes, by_itself, score, gain))
    return found


def _on_one_scale(metric: Metric, whole: Outputs) -> Metric:
    """R² against the spread of all clients' targets, so that the clients' mean is the whole's."""
    if metric is not METRICS["r2"]:
        return metric
    spread = whole.targets.var(axis=0, dtype=float)

    def explained(outputs: np.ndarray, targets: np.ndarray, loss: object) -> float:
        errors = np.square(outputs - targets).mean(axis=0)
        return 1 - (errors[spread > 0] / spread[spread > 0]).mean()

    return dataclasses.replace(metric, compute=explained)
