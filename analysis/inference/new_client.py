"""The score to expect for a client that took no part."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from analysis.inference import clients, intervals
from analysis.inference.intervals import Interval
from analysis.results.load import Run
from tasks.settings import FEWEST_ROWS
from tff_wide.metrics import METRICS, Metric

FEWEST_CLIENTS = 4


def expected(runs: Sequence[Run], usual: Sequence[Run], metric: Metric) -> Interval | None:
    """The mean of the left-out clients' scores, and Student's 95% range for one more client.

    Clients count by their test rows, as they do in any other score.

    Args:
        runs: Each lacks some clients, and has their rows for testing.
        usual: Runs of all the clients, whose test rows give R² the targets' spread.
        metric: The score.
    """
    scored = [pair for run in runs for pair in _scores(run, usual, metric)]
    scored = [pair for pair in scored if pair[0] >= FEWEST_ROWS and math.isfinite(pair[1])]
    if len(scored) < FEWEST_CLIENTS:
        return None
    rows, scores = np.transpose(scored)
    mean, of_mean = float(np.average(scores, weights=rows)), np.square(rows / rows.sum()).sum()
    variance = np.cov(scores, aweights=rows) * (1 + of_mean)
    half = intervals.t_quantile(len(scores) - 1) * math.sqrt(variance)
    return Interval(mean, mean - half, mean + half).within(metric.scores)


def _scores(run: Run, usual: Sequence[Run], metric: Metric) -> Iterator[tuple[int, float]]:
    """Each left-out client's number of test rows, and its score."""
    if not (held := run.outputs()):
        return
    if unit := run.config.target_spread:  # each run has standardized its targets in its own way
        units = [np.divide(other.config.target_spread or 1, unit) for other in usual]
        variance = np.mean(np.square(units), axis=0)
        if metric is METRICS["r2"]:
            tests = zip(map(Run.outputs, usual), units, strict=True)
            variance = np.mean([(t.targets * u).var(axis=0) for t, u in tests if t], axis=0)
        held = clients.scaled(held, variance)
    for own in map(held.of, np.unique(held.clients)):
        yield len(own.targets), own.score(clients.on_one_scale(metric))
