"""Compares the ways of training, and recommends one by its validation rows alone.

Every row is scored by the final model that its client would use.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from analysis.inference import intervals, test_noise
from analysis.inference.gaps import mean_cost
from analysis.inference.intervals import Interval
from analysis.results import arms
from analysis.results.arms import Arm, Setting
from analysis.results.load import Replicate, Run
from analysis.results.outputs import Outputs
from analysis.ways import Method
from tff_wide.metrics import Metric

FALSE_GAIN = 0.05  # the chance that any option is wrongly said to gain, which they share
_CLEARLY_WORSE = 0.05  # the tail beyond which an option is out of the choice

Rule = Callable[[dict[Arm, Interval]], Arm | None]  # picks an arm by the `deficits`


class Option(NamedTuple):
    """An arm's test score, and its gain over the user's own training at the answer's width."""

    arm: Arm
    score: float
    gain: Interval

    @property
    def seeds(self) -> int:
        return len({run.seed for run in self.arm.runs})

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
    pairs, (ours, theirs) = (
        paired(first, second),
        (scores(a, metric, part) for a in (first, second)),
    )
    if not pairs:
        return Interval(math.nan, math.nan, math.nan)
    both = np.array([(ours[run.replicate], theirs[run.replicate]) for run, _ in pairs])
    with np.errstate(all="ignore"):  # a loss may be zero
        gaps = dict(zip((run.replicate for run, _ in pairs), metric.gap(*both.T), strict=True))
    runs = [run for run, _ in pairs]
    folds: float = test_noise.count_folds(runs)
    rows: float = test_noise.count_rows(runs)
    if part == "validation":
        # Each seed draws its own from the training rows, so seeds share only the noise of those.
        drawn = not runs[0].settings["time_column"] and runs[0].validation_rows
        folds = 1 / runs[0].settings["validation_fraction"] if drawn else 1
        rows = folds * runs[0].validation_rows
    held = [(outputs_of(first, one, part), outputs_of(second, other, part)) for one, other in pairs]
    noise = test_noise.measured(held, metric, folds)
    noise = noise or test_noise.assumed(*both.mean(axis=0).tolist(), rows, metric)  # type: ignore[call-arg]
    if part == "validation":
        values = list(arms.by_seed(gaps).values())
        return intervals.mean_interval(values, tail=tail, shared=noise.margin(tail))
    return interval_of(gaps, tail, noise.margin(tail))


def interval_of(gains: Mapping[Replicate, float], tail: float, margin: float) -> Interval:
    """The mean of gains on test rows whose noise has this margin.

    Where each fold has seeds of its own, their spread within the folds is theirs alone. The spread
    between the folds is the rows', which the margin holds already.
    """
    by_seed = arms.by_seed(gains)
    folds = [fold for seed, fold in gains if seed in by_seed]
    own_seeds = len(folds) == len(by_seed) >= 2 * len(set(folds))
    values = list(by_seed.values())
    return intervals.mean_interval(
        values, tail=tail, shared=margin, strata=folds if own_seeds else None
    )


def comparable(setting: Setting) -> list[Arm]:
    """The arms that have a result, the widths first.

    A study gives some widths many seeds for their gaps. Here they keep those that another way has
    too, so that a gain is the difference of two scores.
    """
    looks = setting.stored.first_look if setting.stored else 0
    most = max([looks, *(len(arm.runs) for arm in setting.others)]) if looks else None
    found = [
        dataclasses.replace(arm, splits=arm.runs[:most], controls=()) if not arm.diverged else arm
        for arm in setting.widths
        if math.isfinite(arm.width_factor)
    ]
    return [arm for arm in (*found, *setting.others) if arm.runs]


def compare(found: Sequence[Arm], base: Arm, metric: Metric) -> list[Option]:
    """An arm that has not had all the folds has no score, as its rows are not the others'."""
    tail, folds = tail_for(len(found) - 1), test_noise.count_folds(base.runs)
    return [
        Option(
            arm,
            float(np.mean(list(scores(arm, metric).values())))
            if test_noise.count_folds(arm.runs) >= folds or arm.diverged
            else math.nan,
            Interval(0.0, 0.0, 0.0) if arm is base else lead(arm, base, metric, "test", tail),
        )
        for arm in found
    ]


def tail_for(comparisons: int) -> float:
    return min(intervals.TAIL, FALSE_GAIN / max(comparisons, 1))


def deficits(found: Sequence[Arm], metric: Metric) -> dict[Arm, Interval]:
    """How far each arm that could be used is behind the best of them on the validation rows."""
    usable = {
        arm: own
        for arm in found
        if arm.way.method is not Method.POOLED and not arm.diverged
        if len(arms.by_seed(own := scores(arm, metric, "validation"))) > 1
        if np.isfinite(list(own.values())).all()
    }
    shared = set.intersection(*map(set, usable.values())) if usable else set()
    if not shared:
        return {}
    sign = 1 if metric.higher_is_better else -1
    top = max(usable, key=lambda arm: sign * sum(usable[arm][key] for key in sorted(shared)))
    return {
        arm: lead(top, arm, metric, "validation", _CLEARLY_WORSE)
        if arm is not top
        else Interval(0.0, 0.0, 0.0)
        for arm in usable
    }


def best(behind: dict[Arm, Interval]) -> Arm | None:
    return next((arm for arm, gap in behind.items() if gap == (0, 0, 0)), None)


def choose(behind: dict[Arm, Interval]) -> Arm | None:
    """Of the arms that are not clearly worse than the best: one shared model before a model for
    each client, and then the fewest bytes. At equal bytes, the user's own training comes first."""

    def price(arm: Arm) -> tuple[bool, float]:
        first = arm.runs[0]  # as a drawn split may leave a client of some seed empty
        return arm.way.method is not Method.FEDERATED, first.cost("bytes_communicated")

    level = [arm for arm, gap in behind.items() if not gap.low > 0]
    return min(level, key=price) if level else None
