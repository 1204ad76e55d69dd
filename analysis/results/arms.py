"""Gathers runs into arms, each non-IID run with its control, and arms into settings."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from analysis import ways
from analysis.results import rate_choice
from analysis.results.group import Section
from analysis.results.load import Replicate, Run
from analysis.results.study_file import StoredArm, StoredSetting
from analysis.results.variants import KERNEL, PERSONAL, RATES, split_name, split_title
from analysis.ways import Way
from tff_wide.metrics import Metric
from tff_wide.storage.status import State

_Key = TypeVar("_Key", bound=Hashable)


class Pair(NamedTuple):
    """Two finished runs that differ only in how the examples are dealt to the clients."""

    control: Run
    split: Run


@dataclasses.dataclass(frozen=True, eq=False)
class Arm:
    """One way of training at one width and rate: its runs on a split, and their controls.

    Attributes:
        rates: All the rates from which this one was chosen.
        base: For personal models, the way whose model they go on from.
    """

    width_factor: float
    rate: float | None
    splits: Sequence[Run]
    controls: Sequence[Run] = ()
    rates: Sequence[float] = ()
    way: Way = ways.OWN
    base: Way = ways.OWN

    @functools.cached_property
    def runs(self) -> list[Run]:
        """Its finished runs on the split, in the order of their replicates."""
        return sorted((run for run in self.splits if run.finished), key=lambda run: run.replicate)

    @functools.cached_property
    def pairs(self) -> list[Pair]:
        controls = {run.replicate: run for run in self.controls if run.finished}
        return [Pair(controls[r.replicate], r) for r in self.runs if r.replicate in controls]

    @property
    def diverged(self) -> int:
        """The number of seeds for which a run or its control diverged."""
        runs = [*self.splits, *self.controls]
        return len({run.seed for run in runs if run.state is State.DIVERGED})


@dataclasses.dataclass(frozen=True, eq=False)
class Setting:
    """One non-IID problem, and all that was trained on it.

    Attributes:
        widths: The user's own training at each width, narrowest first.
        others: The other ways of training.
        stored: What a study says of it, if it is a study's.
    """

    name: str
    widths: Sequence[Arm]
    others: Sequence[Arm] = ()
    stored: StoredSetting | None = None
    complete: bool = True

    @property
    def runs(self) -> list[Run]:
        """The widths' runs on the split."""
        return [run for arm in self.widths for run in arm.splits]

    @property
    def warnings(self) -> list[str]:
        """What a reader must know about the data."""
        if self.stored:
            return self.stored.warnings
        return list(dict.fromkeys(text for run in self.runs for text in run.config.warnings))


def by_seed(values: Mapping[Replicate, float]) -> dict[int, float]:
    """Each seed's mean over its folds, for the seeds that have as many finite values as any."""
    folds: dict[int, list[float]] = {}
    for (seed, _), value in values.items():
        if math.isfinite(value):
            folds.setdefault(seed, []).append(value)
    most = max(map(len, folds.values()), default=0)
    return {seed: float(np.mean(own)) for seed, own in folds.items() if len(own) == most}


def grouped(runs: Iterable[Run], key: Callable[[Run], _Key]) -> dict[_Key, list[Run]]:
    """The runs by key, in the order of the keys."""
    groups: dict[_Key, list[Run]] = {}
    for run in sorted(runs, key=key):  # type: ignore[arg-type]
        groups.setdefault(key(run), []).append(run)
    return groups


def arms_of(section: Section) -> dict[tuple[str, str, float], Arm]:
    """By (variant, split, width factor). A split's shuffle is its control, or else the IID runs."""
    runs = [run for run in section.runs if run.config.data_hash and not run.method.pools]
    groups = grouped(runs, lambda run: (section.variant(run), split_name(run), run.width_factor))
    found = {}
    for (variant, split, factor), members in groups.items():
        if not members[0].is_control:
            names = split_title(members[0].settings | {"shuffle_clients": True}), "IID"
            shuffled, iid = (groups.get((variant, name, factor), []) for name in names)
            controls = shuffled if any(run.ended for run in shuffled) else iid
            found[variant, split, factor] = Arm(factor, members[0].rate, members, controls)
    return found


def settings_of(section: Section) -> list[Setting]:
    """Each non-IID setting of a section.

    A grid of rates is one setting if validation scores can choose a rate for each width. If not,
    each rate is a setting of its own, as nothing is chosen on the test set.
    """
    if section.study:
        runs = {run.path.name: run for run in (*section.stored, *section.beside)}
        return [
            of_study(stored, runs, _join(section.name, stored.name))
            for stored in section.study.settings
        ]
    families: dict[tuple[str, str], list[Arm]] = {}
    for (_, split, _), arm in arms_of(section).items():
        if arm.splits[0].method.federates:
            variant = section.variant(arm.splits[0], (*RATES, *KERNEL))
            families.setdefault((variant, split), []).append(arm)
    complete = all(run.ended for run in section.runs)
    return [
        Setting(_join(section.name, variant, split), own, _beside(section, own), complete=complete)
        for (family, split), all_rates in sorted(families.items())
        for variant, own in _by_rate(section, family, all_rates).items()
    ]


def of_study(stored: StoredSetting, runs: Mapping[str, Run], name: str) -> Setting:
    """A study's setting, from its runs by folder name."""
    if any(run.config.has_earlier_rows for run in runs.values()):  # it cannot go on
        stored = dataclasses.replace(stored, minutes_left=[])
    found = [of_stored(arm, runs) for arm in stored.arms]
    widths, others = ([a for a in found if (a.way is ways.OWN) is own] for own in (True, False))
    widths.sort(key=lambda arm: arm.width_factor)
    return Setting(name, widths, others, stored, stored.complete)


def of_stored(arm: StoredArm, runs: Mapping[str, Run]) -> Arm:
    own = [runs[cell] for cell in arm.cells if cell in runs]
    splits, controls = ([run for run in own if run.is_control is side] for side in (False, True))
    way, base = ways.WAYS[arm.way], ways.WAYS[arm.base or ways.OWN.id]
    return Arm(arm.width_factor, arm.rate, splits, controls, [r for r, _ in arm.tried], way, base)


def _by_rate(section: Section, family: str, members: list[Arm]) -> dict[str, list[Arm]]:
    finite = [arm for arm in members if math.isfinite(arm.width_factor)]
    limits = [arm for arm in members if math.isinf(arm.width_factor)]
    column = section.metric.column("validation")
    runs = [run for arm in members for run in arm.runs]
    if runs and not any(math.isnan(run.score(column)) for run in runs):
        factors = sorted({arm.width_factor for arm in members})
        rivals = ([arm for arm in members if arm.width_factor == k] for k in factors)
        return {family: [at_best_rate(arms, section.metric) for arms in rivals]}
    by_rate: dict[str, list[Arm]] = {}
    for arm in sorted(finite or limits, key=lambda arm: arm.width_factor):
        by_rate.setdefault(section.variant(arm.splits[0]), []).append(arm)
    if not finite:
        return by_rate
    for variant, own in by_rate.items():
        alike = [arm for arm in limits if section.variant(arm.splits[0], KERNEL) == variant]
        own += alike or limits
    return by_rate if len(by_rate) > 1 else {family: next(iter(by_rate.values()))}


def at_best_rate(rivals: Sequence[Arm], metric: Metric) -> Arm:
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
    """A sweep's personal models, and its baselines that differ in the algorithm and rate alone."""

    def key(run: Run) -> tuple[str, str, float]:
        apart = ("algorithm", "clients_per_round", *RATES, *PERSONAL)
        return section.variant(run, apart), split_name(run), run.width_factor

    found = []
    for arm in (arm for arm in widths if arm.runs and math.isfinite(arm.width_factor)):
        if arm.runs[0].settings["personalize"]:
            found.append(Arm(arm.width_factor, arm.rate, arm.runs, way=ways.PERSONAL))
        alike = [run for run in section.finished if key(run) == key(arm.runs[0])]
        for way, flag in ((ways.POOLED, "pools"), (ways.ALONE, "isolates")):
            own = grouped((r for r in alike if getattr(r.method, flag)), lambda run: run.rate)
            if rivals := [Arm(arm.width_factor, rate, runs, way=way) for rate, runs in own.items()]:
                found.append(at_best_rate(rivals, section.metric))
    return found


def _join(*parts: str) -> str:
    return ", ".join(filter(None, parts))
