"""Gathers runs into arms, each non-IID run with its control, and arms into problems."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from analysis import ways
from analysis.results import rate_choice
from analysis.results.group import Section, folds_of, grouped
from analysis.results.load import Replicate, Run
from analysis.results.study_file import StoredArm, StoredProblem
from analysis.results.variants import KERNEL, RATES, Key
from tff_wide.metrics import Metric
from tff_wide.notices import Notice
from tff_wide.settings import PERSONAL
from tff_wide.storage.run_folder import State

# A baseline stands beside the runs from which it differs only in these.
_NOT_OF_A_BASELINE = ("algorithm", "aggregator", "clients_per_round", *RATES, *PERSONAL)


@dataclasses.dataclass(frozen=True, eq=False)
class Arm:
    """One way of training at one width and rate: its runs on a split, and their controls.

    Attributes:
        rates: All the rates from which this one was chosen.
        base: For personal models, the way whose model they go on from.
        final: Its fit on all rows, if a study recommends it.
    """

    width_factor: float
    rate: float | None
    splits: Sequence[Run]
    controls: Sequence[Run] = ()
    rates: Sequence[float] = ()
    way: ways.Way = ways.OWN
    base: ways.Way = ways.OWN
    final: Run | None = None

    @functools.cached_property
    def runs(self) -> list[Run]:
        """Its finished runs on the split, in the order of their replicates."""
        return sorted((run for run in self.splits if run.finished), key=lambda run: run.replicate)

    @functools.cached_property
    def pairs(self) -> list[tuple[Run, Run]]:
        """(control, run on the split) for each replicate of which both have finished."""
        controls = {run.replicate: run for run in self.controls if run.finished}
        return [(controls[run.replicate], run) for run in self.runs if run.replicate in controls]

    @property
    def clip(self) -> float | None:
        """Its `--privacy_clip`, if it has a budget."""
        return next(
            (r.settings["privacy_clip"] for r in self.splits if r.settings["epsilon"]), None
        )

    @property
    def diverged(self) -> int:
        """The number of seeds for which a run or its control diverged."""
        return len({r.seed for r in (*self.splits, *self.controls) if r.state is State.DIVERGED})

    def lacks_a_fold(self, rivals: Iterable["Arm"]) -> bool:
        """Whether it has not run on all their test rows, so that its score cannot join theirs."""
        missing = folds_of(run for arm in rivals for run in arm.runs) - folds_of(self.runs)
        return bool(missing) and not self.diverged


@dataclasses.dataclass(frozen=True, eq=False)
class Problem:
    """One non-IID problem (data, split and model), and all that was trained on it.

    Attributes:
        widths: The user's own training at each width, narrowest first.
        others: The other ways of training.
        stored: What a study says of it, if it is a study's.
        newcomers: Runs whose test rows are of clients that took no part.
        without_privacy: Under a budget, the runs of the recommendation with none.
    """

    name: str
    widths: Sequence[Arm]
    others: Sequence[Arm] = ()
    stored: StoredProblem | None = None
    complete: bool = True
    newcomers: Sequence[Run] = ()
    without_privacy: Sequence[Run] = ()

    @property
    def runs(self) -> list[Run]:
        """The widths' runs on the split."""
        return [run for arm in self.widths for run in arm.splits]

    @property
    def warnings(self) -> list[Notice]:
        """What a reader must know about the data."""
        if self.stored:
            return self.stored.warnings
        return list({w.text: w for run in self.runs for w in run.config.warnings}.values())


def by_seed(values: Mapping[Replicate, float]) -> dict[int, float]:
    """Each seed's mean over its folds, for the seeds that have as many finite values as any."""
    folds: dict[int, list[float]] = {}
    for (seed, _), value in values.items():
        if math.isfinite(value):
            folds.setdefault(seed, []).append(value)
    most = max(map(len, folds.values()), default=0)
    return {seed: float(np.mean(kept)) for seed, kept in folds.items() if len(kept) == most}


def arms_of(section: Section) -> dict[Key, Arm]:
    """Each non-IID arm. Its control is the split's shuffle, or else the IID runs."""
    runs = [run for run in section.runs if run.config.data_hash and run.algorithm != "centralized"]
    groups, arms = grouped(runs, section.key), {}
    for key, (first, *_) in groups.items():
        if not first.is_control:
            names = section.variants.key(first, shuffle_clients=True).split, "IID"
            shuffled, iid = (groups.get(key._replace(split=name), []) for name in names)
            controls = shuffled if any(run.ended for run in shuffled) else iid
            arms[key] = Arm(key.width_factor, first.rate, groups[key], controls)
    return arms


def problems_of(section: Section) -> list[Problem]:
    """Each non-IID problem of a section.

    A grid of rates is one problem if validation scores can choose a rate for each width. If not,
    each rate is a problem of its own, as nothing is chosen on the test set.
    """
    if section.study:
        runs = {run.path.name: run for run in (*section.stored, *section.beside)}
        return [of_study(s, runs, _join(section.name, s.name)) for s in section.study.settings]
    families: dict[tuple[str, str], list[Arm]] = {}
    for arm in arms_of(section).values():
        if arm.splits[0].federates:
            families.setdefault(section.key(arm.splits[0], (*RATES, *KERNEL))[:2], []).append(arm)
    complete = all(run.ended for run in section.runs)
    return [
        Problem(_join(section.name, variant, split), arms, _beside(section, arms), None, complete)
        for (family, split), all_rates in sorted(families.items())
        for variant, arms in _by_rate(section, family, all_rates).items()
    ] or [Problem(section.name, [], complete=complete)]


def of_study(stored: StoredProblem, runs: Mapping[str, Run], name: str) -> Problem:
    """A study's problem, from its runs by folder name."""
    if any(run.config.obstacle for run in runs.values()):  # it cannot go on
        stored = dataclasses.replace(stored, minutes_left=[])
    arms = [of_stored(arm, runs) for arm in stored.arms]
    widths = sorted((arm for arm in arms if arm.way is ways.OWN), key=lambda arm: arm.width_factor)
    others = [arm for arm in arms if arm not in widths]
    beside = stored.newcomers, stored.without_privacy
    newcomers, plain = ([runs[cell] for cell in cells if cell in runs] for cells in beside)
    return Problem(name, widths, others, stored, stored.complete, newcomers, plain)


def of_stored(arm: StoredArm, runs: Mapping[str, Run]) -> Arm:
    cells = [runs[cell] for cell in arm.cells if cell in runs]
    splits, controls = [r for r in cells if not r.is_control], [r for r in cells if r.is_control]
    way, base = ways.WAYS[arm.way], ways.WAYS[arm.base or ways.OWN.id]
    rates, final = [rate for rate, _ in arm.tried], runs.get(arm.final or "")
    return Arm(arm.width_factor, arm.rate, splits, controls, rates, way, base, final)


def _by_rate(section: Section, family: str, members: list[Arm]) -> dict[str, list[Arm]]:
    """The widths of each problem, by variant, among arms that differ only in width and rate."""
    finite = [arm for arm in members if math.isfinite(arm.width_factor)]
    limits = [arm for arm in members if math.isinf(arm.width_factor)]
    scores = [run.score(section.metric.column("validation")) for a in members for run in a.runs]
    if scores and not np.isnan(scores).any():
        factors = sorted({arm.width_factor for arm in members})
        rivals = ([arm for arm in members if arm.width_factor == k] for k in factors)
        return {family: [_at_best_rate(arms, section.metric) for arms in rivals]}
    by_rate: dict[str, list[Arm]] = {}
    for arm in sorted(finite or limits, key=lambda arm: arm.width_factor):
        by_rate.setdefault(section.key(arm.splits[0]).variant, []).append(arm)
    if not finite:
        return by_rate
    for variant, widths in by_rate.items():
        same_rate = [a for a in limits if section.key(a.splits[0], KERNEL).variant == variant]
        widths += same_rate or limits
    return by_rate if len(by_rate) > 1 else {family: next(iter(by_rate.values()))}


def best_of(runs: Iterable[Run], metric: Metric, way: ways.Way = ways.OWN) -> Arm:
    """The arm with the best rate, from runs that differ only in rate and replicate."""
    by_rate = grouped(runs, lambda run: run.rate).items()
    return _at_best_rate([Arm(r[0].width_factor, rate, r, way=way) for rate, r in by_rate], metric)


def _at_best_rate(rivals: Sequence[Arm], metric: Metric) -> Arm:
    """Of the arms that never diverged, the best on the replicates that all of them have."""
    ended = [arm for arm in rivals if arm.diverged or arm.runs]
    sound = [arm for arm in ended if not arm.diverged]
    sound = [arm for arm in sound if arm.pairs] or sound
    shared = set.intersection(*[{run.replicate for run in arm.runs} for arm in sound] or [set()])
    merits = {
        arm: rate_choice.merit([r for r in arm.runs if r.replicate in shared] or arm.runs, metric)
        for arm in sound
    }
    safest = min(ended or rivals, key=lambda arm: (arm.diverged, arm.rate))
    best = rate_choice.best(merits, metric) or safest
    return dataclasses.replace(best, rates=sorted({arm.rate for arm in ended if arm.rate}))


def _beside(section: Section, widths: Sequence[Arm]) -> list[Arm]:
    """A sweep's personal models, and its baselines."""
    others, alike = [], grouped(section.finished, lambda run: section.key(run, _NOT_OF_A_BASELINE))
    for arm in (arm for arm in widths if arm.runs and math.isfinite(arm.width_factor)):
        if arm.runs[0].settings["personalize"]:
            others.append(Arm(arm.width_factor, arm.rate, arm.splits, way=ways.PERSONAL))
        key = section.key(arm.runs[0], _NOT_OF_A_BASELINE)
        for way, algorithm in ((ways.POOLED, "centralized"), (ways.ALONE, "local")):
            if runs := [run for run in alike[key] if run.algorithm == algorithm]:
                others.append(best_of(runs, section.metric, way))
    return others


def _join(*parts: str) -> str:
    return ", ".join(filter(None, parts))
