"""Compares the ways of training, overall and for each client, and recommends one.

Every row is scored by the final model that its client would use. The recommendation rests on
validation rows alone.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from analysis.inference import intervals, test_noise
from analysis.inference.gaps import gaps_of, mean_cost
from analysis.inference.intervals import Interval
from analysis.results import arms
from analysis.results.arms import Arm, Problem
from analysis.results.load import Outputs, Replicate, Run
from analysis.ways import Method
from tasks.settings import FEWEST_ROWS
from tff_wide import metrics
from tff_wide.metrics import METRICS, Metric

FALSE_GAIN = 0.05  # the chance that any option is wrongly said to gain, which they share
_CLEARLY_WORSE = 0.05  # the tail beyond which an option is out of the choice
ROWS_FOR_AN_INTERVAL = 10  # of a client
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


class ClientGain(NamedTuple):
    """A client's scores on its own test rows, and its gain over training alone."""

    number: int
    name: str
    train_rows: int
    test_rows: int
    alone: float
    score: float
    gain: Interval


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
    gain = _interval(gaps_of(both, metric), tail, noise.margin(tail), by_fold=part == "test")
    return gain.within(metric.gaps)


def _interval(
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
    tail, folds, compared = tail_for(len(rivals) - 1), test_noise.count_folds(base.runs), []
    for arm in rivals:
        is_whole = test_noise.count_folds(arm.runs) >= folds or arm.diverged
        score = float(np.mean(list(scores(arm, metric).values()))) if is_whole else math.nan
        gain = _LEVEL if arm is base else lead(arm, base, metric, "test", tail)
        compared.append(Option(arm, score, gain))
    return compared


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
    """Of the arms that are not clearly worse than the best: one shared model before a model for
    each client, and then the fewest bytes. At equal bytes, the user's own training comes first."""

    def price(arm: Arm) -> tuple[bool, float]:
        first = arm.runs[0]  # as a drawn split may leave a client of some seed empty
        return arm.way.method is not Method.FEDERATED, first.cost("bytes_communicated")

    level = [arm for arm, gap in behind.items() if not gap.low > 0]
    return min(level, key=price) if level else None


def same_clients(runs: Sequence[Run]) -> bool:
    """Whether a client is the same in all these runs. A drawn split has new ones for each seed."""
    if all(run.settings["partition"] == "natural" for run in runs):
        return True
    return all(np.array_equal(run.class_counts, runs[0].class_counts) for run in runs)  # type: ignore[arg-type]


def client_gains(arm: Arm, alone: Arm, metric: Metric) -> list[ClientGain]:
    """The gain of each client that has test rows. All intervals hold at once, 95 times in 100.

    Where each seed draws new clients, they are the first seed's.
    """
    pairs = paired(arm, alone)
    pairs = pairs if same_clients([run for run, _ in pairs]) else pairs[:1]
    held = {
        run.replicate: (ours, theirs)
        for run, other in pairs
        if (ours := outputs_of(arm, run)) and (theirs := other.outputs())
    }
    if not held or (counts := pairs[0][0].class_counts) is None:
        return []
    names = pairs[0][0].config.client_names
    owners = np.concatenate(list({k.fold: ours.clients for k, (ours, _) in held.items()}.values()))
    rows = np.bincount(owners[owners >= 0], minlength=len(names))
    tail = intervals.TAIL / max(np.count_nonzero(rows >= ROWS_FOR_AN_INTERVAL), 1)
    metric, gains = _on_one_scale(metric, next(iter(held.values()))[0]), []
    for client in np.flatnonzero(rows >= FEWEST_ROWS).tolist():  # a score on fewer is one person's
        held_here = {key: (a.of(client), b.of(client)) for key, (a, b) in held.items()}
        both = {key: (a.score(metric), b.score(metric)) for key, (a, b) in held_here.items()}
        both = {key: pair for key, pair in both.items() if math.isfinite(sum(pair))}
        gaps, margin = gaps_of(both, metric), math.nan
        if rows[client] >= ROWS_FOR_AN_INTERVAL:
            scored = (held_here[key] for key in both)
            tested = [pair for pair in scored if all(test_noise.jackknife(o, metric) for o in pair)]
            noise = test_noise.measured(tested, metric, len({key.fold for key in both}))
            margin = noise.margin(tail) if noise else math.nan
        gain = _interval(gaps, tail, margin)
        if len(arms.by_seed(gaps)) == 1:  # it then has only the test rows' noise
            gain = Interval(gain.value, gain.value - margin, gain.value + margin)
        score, by_itself = np.mean(list(both.values()), axis=0) if both else (math.nan, math.nan)
        sizes = int(counts[client].sum()), int(rows[client])
        gains.append(
            ClientGain(client, names[client], *sizes, by_itself, score, gain.within(metric.gaps))
        )
    return gains


def _on_one_scale(metric: Metric, whole: Outputs) -> Metric:
    """R² against the spread of all clients' targets, so that the clients' mean is the whole's."""
    if metric is not METRICS["r2"]:
        return metric
    spread = whole.targets.var(axis=0, dtype=float)

    def explained(outputs: np.ndarray, targets: np.ndarray, loss: object) -> float:
        errors = np.square(outputs - targets).mean(axis=0)
        return 1 - (errors[spread > 0] / spread[spread > 0]).mean()

    return dataclasses.replace(metric, compute=explained)
