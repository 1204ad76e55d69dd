"""Compares the ways of training, and recommends one.

Every row is scored by the final model that its client would use. The recommendation rests on
validation rows alone.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from analysis import ways
from analysis.inference import intervals, test_noise
from analysis.inference.gaps import gaps_of, mean_cost
from analysis.inference.intervals import Interval
from analysis.results import arms
from analysis.results.arms import Arm, Problem
from analysis.results.load import Outputs, Replicate, Run
from analysis.ways import Method
from tff_wide import metrics
from tff_wide.metrics import Metric

FALSE_GAIN = 0.05  # the chance that any option is wrongly said to gain, which they share
_CLEARLY_WORSE = 0.05  # the tail beyond which an option is out of the choice
NEGLIGIBLE = 0.005  # a lead of half a point is not worth a more complex model
_LEVEL = Interval(0.0, 0.0, 0.0)  # an arm against itself

Rule = Callable[[dict[Arm, Interval]], Arm | None]  # picks an arm by the `deficits`


class Option(NamedTuple):
    """An arm's test score, and its gain over the user's own training at the answer's width."""

    arm: Arm
    score: float
    gain: Interval

    @property
    def seeds(self) -> int:
        return len({run.seed for run in self.arm.runs})

    @property
    def rmse(self) -> float:
        """In the targets' own units, or NaN for classes and where the option has no score."""
        errors = [
            metrics.rmse(run.config.target_spread).score(held.outputs, held.targets, held.loss)
            for run in self.arm.runs
            if run.config.target_spread and (held := outputs_of(self.arm, run))
        ]
        has_score = errors and math.isfinite(self.score)
        return float(np.sqrt(np.mean(np.square(errors)))) if has_score else math.nan

    def cost(self, column: str) -> float:
        return mean_cost(self.arm.runs, column)


def outputs_of(arm: Arm, run: Run, part: str = "test") -> Outputs | None:
    return run.outputs(part, personal=arm.way.method is Method.PERSONALIZED)


def scores(arm: Arm, metric: Metric, part: str = "test") -> dict[Replicate, float]:
    """The final models' scores. A run that kept no outputs has its shared model's last score."""

    def score(run: Run) -> float:
        if held := outputs_of(arm, run, part):
            return held.score(metric)
        shared = arm.way.method in (Method.FEDERATED, Method.POOLED)
        return run.cost(metric.column(part)) if shared else math.nan

    return {run.replicate: score(run) for run in arm.runs}


def paired(first: Arm, second: Arm) -> list[tuple[Run, Run]]:
    """The runs of two arms that share a replicate."""
    others = {run.replicate: run for run in second.runs}
    return [(run, others[run.replicate]) for run in first.runs if run.replicate in others]


def lead(first: Arm, second: Arm, metric: Metric, part: str, tail: float) -> Interval:
    """How much better the first arm scores, as a gap, with the seeds' and the rows' noise."""
    if not (pairs := paired(first, second)):
        return Interval(math.nan, math.nan, math.nan)
    runs = [run for run, _ in pairs]
    ours, theirs = scores(first, metric, part), scores(second, metric, part)
    both = {run.replicate: (ours[run.replicate], theirs[run.replicate]) for run in runs}
    folds: float = test_noise.count_folds(runs)
    rows: float = test_noise.count_rows(runs)
    if part == "validation":
        # Each seed draws its own from the training rows, so seeds share only the noise of those.
        drawn = not runs[0].settings["time_column"] and runs[0].validation_rows
        folds = 1 / runs[0].settings["validation_fraction"] if drawn else 1
        rows = folds * runs[0].validation_rows
    held = [(outputs_of(first, one, part), outputs_of(second, other, part)) for one, other in pairs]
    ahead, behind = np.mean(list(both.values()), axis=0).tolist()
    noise = test_noise.measured(held, metric, folds)
    noise = noise or test_noise.assumed(ahead, behind, rows, metric)
    gaps, margin = gaps_of(both, metric), noise.margin(tail)
    gain = mean_gain(gaps, tail, margin, by_fold=part == "test")
    if part == "validation":  # a few unsteady seeds are no excuse for being behind in all of them
        gain = gain._replace(low=max(gain.low, min(gaps.values(), default=-math.inf) - margin))
    return gain.within(metric.gaps)


def is_ahead(first: Arm, second: Arm, metric: Metric) -> bool:
    """Whether its mean validation score is better by more than a negligible lead."""
    ours, theirs = scores(first, metric, "validation"), scores(second, metric, "validation")
    gaps = [metric.gap(ours[key], theirs[key]) for key in sorted(ours.keys() & theirs.keys())]
    return bool(np.mean(gaps) > NEGLIGIBLE) if gaps else bool(ours)


def mean_gain(
    gains: Mapping[Replicate, float], tail: float, margin: float, by_fold: bool = True
) -> Interval:
    """The mean of gains on held-out rows whose noise has this margin.

    Where each fold has seeds of its own, their spread within the folds is theirs alone. The spread
    between the folds' test rows is in the margin already.
    """
    by_seed = arms.by_seed(gains)
    folds = [fold for seed, fold in gains if seed in by_seed]
    strata = folds if by_fold and len(folds) == len(by_seed) >= 2 * len(set(folds)) else None
    return intervals.mean_interval(list(by_seed.values()), tail=tail, shared=margin, strata=strata)


def comparable(problem: Problem) -> list[Arm]:
    """The arms that have a result, the widths first.

    A study gives some widths many seeds for their gaps. Here they keep those that another way has
    too, so that a gain is the difference of two scores.
    """
    looks = problem.stored.first_look if problem.stored else 0
    most = max([looks, *(len(arm.runs) for arm in problem.others)]) if looks else None
    widths = [
        arm if arm.diverged else dataclasses.replace(arm, splits=arm.runs[:most], controls=())
        for arm in problem.widths
        if math.isfinite(arm.width_factor)
    ]
    return [arm for arm in (*widths, *problem.others) if arm.runs]


def compare(rivals: Sequence[Arm], base: Arm, metric: Metric) -> list[Option]:
    """Each arm against `base`. One that lacks a fold has other rows, and so gets no score."""
    tail, compared = tail_for(len(rivals) - 1), []
    for arm in rivals:
        is_partial = arm.lacks_a_fold([base])
        score = math.nan if is_partial else float(np.mean(list(scores(arm, metric).values())))
        gain = _LEVEL if arm is base else lead(arm, base, metric, "test", tail)
        compared.append(Option(arm, score, gain))
    return compared


def score_interval(option: Option, metric: Metric) -> Interval:
    """An option's test score, with the noise of its test rows."""
    runs, personal = option.arm.runs, option.arm.way.method is Method.PERSONALIZED
    variance = np.mean([test_noise.of_score(run, metric, personal).variance for run in runs])
    half = intervals.Noise(float(variance) / test_noise.count_folds(runs)).margin()
    return Interval(option.score, option.score - half, option.score + half).within(metric.scores)


def tail_for(comparisons: int) -> float:
    return min(intervals.TAIL, FALSE_GAIN / max(comparisons, 1))


def deficits(rivals: Sequence[Arm], metric: Metric) -> dict[Arm, Interval]:
    """How far each arm that could be used is behind the best of them on the validation rows."""
    usable = {
        arm: scored
        for arm in rivals
        if arm.way.method is not Method.POOLED and not arm.diverged
        if len(arms.by_seed(scored := scores(arm, metric, "validation"))) > 1
        if np.isfinite(list(scored.values())).all()
    }
    shared = set.intersection(*map(set, usable.values())) if usable else set()
    if not shared:
        return {}
    sign = 1 if metric.higher_is_better else -1
    top = max(usable, key=lambda arm: sign * sum(usable[arm][key] for key in sorted(shared)))
    return {
        arm: _LEVEL if arm is top else lead(top, arm, metric, "validation", _CLEARLY_WORSE)
        for arm in usable
    }


def best(behind: dict[Arm, Interval]) -> Arm | None:
    return next((arm for arm, gap in behind.items() if gap == _LEVEL), None)


def choose(behind: dict[Arm, Interval]) -> Arm | None:
    """The simplest of the arms that are within half a point of the best, or not clearly worse.

    One shared model comes before a model for each client, then a solved linear model before any
    other, and then the fewest bytes. At equal bytes, the user's own training comes first.
    """

    def price(arm: Arm) -> tuple[bool, bool, float]:
        first = arm.runs[0]  # as a drawn split may leave a client of some seed empty
        is_shared, is_plain = arm.way.method is Method.FEDERATED, arm.way in ways.SOLVED_LINEAR
        return not is_shared, not is_plain, first.cost("bytes_communicated")

    level = [arm for arm, gap in behind.items() if not (gap.low > 0 and gap.value > NEGLIGIBLE)]
    return min(level, key=price) if level else None
