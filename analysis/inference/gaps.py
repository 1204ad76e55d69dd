"""What the runs of one width show of its gap."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence

import numpy as np

from analysis.inference import convergence, intervals, test_noise
from analysis.inference.intervals import Interval, Noise
from analysis.results import arms
from analysis.results.arms import Arm
from analysis.results.load import Replicate, Run
from tff_wide.metrics import Metric


@dataclasses.dataclass(frozen=True, eq=False)
class Gap:
    """An arm against its control.

    Attributes:
        by_seed: The gap in the last 5% of rounds, for the seeds whose runs all finished.
        noise: What the test rows add to the mean gap.
        diverged: The number of seeds that diverged.
        learned, control_learned: Whether those runs clearly beat a constant guess.
        score, control_score: The means whose gap it is.
        runs: The non-IID runs behind it.
        limits: The least and the most that it can be.
    """

    width_factor: float
    by_seed: Mapping[int, float]
    noise: Noise
    diverged: int = 0
    learned: bool = True
    control_learned: bool = True
    score: float = math.nan
    control_score: float = math.nan
    runs: Sequence[Run] = ()
    limits: tuple[float, float] = (-math.inf, math.inf)

    @classmethod
    def of(cls, arm: Arm, metric: Metric, column: str) -> "Gap":
        by_seed = arms.by_seed(gaps_of(paired_scores(arm, column), metric))
        pairs = [(control, run) for control, run in arm.pairs if run.seed in by_seed]
        controls, runs = [control for control, _ in pairs], [run for _, run in pairs]
        return cls(
            arm.width_factor,
            by_seed,
            test_noise.of_gap(pairs, metric, column),
            arm.diverged,
            convergence.beat_a_guess({r: r.score(metric.column()) for r in runs}, metric),
            convergence.beat_a_guess({r: r.score(metric.column()) for r in controls}, metric),
            mean_score(runs, column),
            mean_score(controls, column),
            runs,
            metric.gaps,
        )

    @functools.cached_property
    def values(self) -> np.ndarray:
        return np.array(list(self.by_seed.values()))

    @property
    def seeds(self) -> int:
        return len(self.by_seed)

    @functools.cached_property
    def mean(self) -> float:
        return float(self.values.mean()) if self.seeds else math.nan

    @property
    def sound(self) -> bool:
        """Whether it has an interval and a meaning."""
        return self.seeds > 1 and not self.diverged and (self.learned or self.control_learned)


def paired_scores(arm: Arm, column: str) -> dict[Replicate, list[float]]:
    """For each replicate, the control's score and the score on the split."""
    return {pair[1].replicate: [run.score(column) for run in pair] for pair in arm.pairs}


def gaps_of(scores: Mapping[Replicate, Sequence[float]], metric: Metric) -> dict[Replicate, float]:
    """For each replicate, how much worse the second score is than the first."""
    with np.errstate(all="ignore"):  # a loss may be zero
        return {key: float(metric.gap(*np.array(both))) for key, both in scores.items()}


def rise(first: Gap, second: Gap) -> Interval:
    """The second gap minus the first, paired by seed, with its 95% interval.

    Both are scored on the same rows, so the difference is given the larger of their test noises.
    """
    shared = [seed for seed in first.by_seed if seed in second.by_seed]
    changes = [second.by_seed[seed] - first.by_seed[seed] for seed in shared]
    return intervals.mean_interval(changes, shared=max(first.noise.margin(), second.noise.margin()))


def mean_score(runs: Sequence[Run], column: str) -> float:
    return float(np.mean([run.score(column) for run in runs])) if runs else math.nan


def mean_cost(runs: Sequence[Run], column: str) -> float:
    return float(np.mean([run.cost(column) for run in runs])) if runs else math.nan
