"""Pairs each non-IID run with its control, and gives each width its rate."""

import dataclasses
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from analysis.results.group import Section
from analysis.results.load import Run
from analysis.results.study_file import Entry, Inquiry, Role
from analysis.results.variants import KERNEL, RATES, split_name, split_title
from tff_wide.metrics import LOSS, Metric
from tff_wide.storage.status import State

_Key = TypeVar("_Key", bound=Hashable)


class Pair(NamedTuple):
    """Two finished runs that differ only in how the examples are dealt to the clients."""

    control: Run
    split: Run


@dataclasses.dataclass(frozen=True, eq=False)
class Arm:
    """The runs of one width at one rate on one split, and their controls.

    Attributes:
        rates: All the rates from which this one was chosen.
    """

    width_factor: float
    rate: float
    splits: Sequence[Run]
    controls: Sequence[Run]
    rates: Sequence[float] = ()

    @property
    def pairs(self) -> list[Pair]:
        controls = {run.seed: run for run in self.controls if run.finished}
        runs = sorted(self.splits, key=lambda run: run.seed)
        return [Pair(controls[r.seed], r) for r in runs if r.finished and r.seed in controls]

    def gaps(self, metric: Metric, column: str) -> dict[int, float]:
        """By seed, the gap in a column's mean over the last 5% of rounds, where it exists."""
        scores = np.array([[run.score(column) for run in pair] for pair in self.pairs])
        with np.errstate(all="ignore"):  # a control's loss may be zero
            gaps = [float(metric.gap(control, score)) for control, score in scores]
        seeds = (pair.split.seed for pair in self.pairs)
        return {seed: gap for seed, gap in zip(seeds, gaps, strict=True) if math.isfinite(gap)}

    @property
    def diverged(self) -> int:
        """The number of seeds for which either run diverged."""
        runs = [*self.splits, *self.controls]
        return len({run.seed for run in runs if run.state is State.DIVERGED})


@dataclasses.dataclass(frozen=True, eq=False)
class Comparison:
    """One non-IID setting at each of its widths, narrowest first."""

    setting: str
    arms: Sequence[Arm]
    inquiry: Inquiry | None = None

    @property
    def keeps_sizes(self) -> bool:
        """Whether the controls have the split's own client sizes."""
        return all(run.settings["shuffle_clients"] for arm in self.arms for run in arm.controls)


def grouped(runs: Iterable[Run], key: Callable[[Run], _Key]) -> dict[_Key, list[Run]]:
    """The runs by key, in the order of the keys."""
    groups: dict[_Key, list[Run]] = {}
    for run in sorted(runs, key=key):  # type: ignore[arg-type]
        groups.setdefault(key(run), []).append(run)
    return groups


def arms(section: Section) -> dict[tuple[str, str, float], Arm]:
    """By (variant, split, width factor). A split's shuffle is its control, or else the IID runs."""
    runs = [run for run in section.runs if run.config.data_hash and not run.method.pools]
    groups = grouped(runs, lambda run: (section.variant(run), split_name(run), run.width_factor))
    found = {}
    for (variant, split, factor), members in groups.items():
        if not members[0].is_control:
            names = split_title(members[0].settings | {"shuffle_clients": True}), "IID"
            shuffled, iid = (groups.get((variant, name, factor), []) for name in names)
            ended = any(run.state in (State.FINISHED, State.DIVERGED) for run in shuffled)
            controls = shuffled if ended else iid
            found[variant, split, factor] = Arm(factor, members[0].rate, members, controls)
    return found


def comparisons(section: Section) -> list[Comparison]:
    """Each non-IID setting of a section.

    A grid of rates is one setting if validation scores can choose a rate for each width. If not,
    each rate is a setting of its own, as nothing is chosen on the test set.
    """
    if section.study:
        runs = {run.path.name: run for run in section.stored}
        return [
            of_inquiry(inquiry, runs, _join(section.name, inquiry.setting))
            for inquiry in section.study.inquiries
        ]
    families: dict[tuple[str, str], list[Arm]] = {}
    for (_, split, _), arm in arms(section).items():
        if arm.splits[0].method.federates:
            variant = section.variant(arm.splits[0], (*RATES, *KERNEL))
            families.setdefault((variant, split), []).append(arm)
    return [
        Comparison(_join(section.name, variant, split), members)
        for (family, split), all_rates in sorted(families.items())
        for variant, members in _by_rate(section, family, all_rates).items()
    ]


def _by_rate(section: Section, family: str, members: list[Arm]) -> dict[str, list[Arm]]:
    finite = [arm for arm in members if math.isfinite(arm.width_factor)]
    limits = [arm for arm in members if math.isinf(arm.width_factor)]
    column = section.metric.column("validation")
    runs = [run for arm in members for run in arm.splits if run.finished]
    if runs and not any(math.isnan(run.score(column)) for run in runs):
        factors = sorted({arm.width_factor for arm in members})
        rivals = ([arm for arm in members if arm.width_factor == k] for k in factors)
        return {family: [_best(arms, section.metric) for arms in rivals]}
    by_rate: dict[str, list[Arm]] = {}
    for arm in sorted(finite or limits, key=lambda arm: arm.width_factor):
        by_rate.setdefault(section.variant(arm.splits[0]), []).append(arm)
    if not finite:
        return by_rate
    for variant, own in by_rate.items():
        alike = [arm for arm in limits if section.variant(arm.splits[0], KERNEL) == variant]
        own += alike or limits
    return by_rate if len(by_rate) > 1 else {family: next(iter(by_rate.values()))}


def _best(rivals: list[Arm], metric: Metric) -> Arm:
    """Of the rates that never diverged and have a gap, the best on the seeds that all have."""
    sound = [arm for arm in rivals if not arm.diverged and arm.pairs]
    ended = [arm for arm in rivals if arm.diverged or any(run.finished for run in arm.splits)]
    if not sound:
        best = min(ended or rivals, key=lambda arm: (arm.diverged, arm.rate))
    else:
        seeds = set.intersection(*({pair.split.seed for pair in arm.pairs} for arm in sound))

        def rank(arm: Arm) -> tuple[float, float]:
            runs = [pair.split for pair in arm.pairs if pair.split.seed in seeds or not seeds]
            score, loss = (
                float(np.mean([run.score(known.column("validation")) for run in runs]))
                for known in (metric, LOSS)
            )
            return -score if metric.higher_is_better else score, loss

        best = min(sound, key=rank)
    return dataclasses.replace(best, rates=sorted({arm.rate for arm in ended}))


def of_entry(entry: Entry, runs: Mapping[str, Run]) -> Arm:
    """The arm of a study's entry, from its runs by folder name."""
    own = [runs[cell] for cell in entry.cells if cell in runs]
    splits, controls = ([run for run in own if run.is_control is side] for side in (False, True))
    return Arm(entry.width_factor, entry.rate, splits, controls, [rate for rate, _ in entry.tried])


def of_inquiry(inquiry: Inquiry, runs: Mapping[str, Run], setting: str) -> Comparison:
    """The comparison of a study's inquiry, from its runs by folder name."""
    members = [of_entry(entry, runs) for entry in inquiry.entries if entry.role is Role.WIDTH]
    return Comparison(setting, sorted(members, key=lambda arm: arm.width_factor), inquiry)


def _join(*parts: str) -> str:
    return ", ".join(filter(None, parts))
