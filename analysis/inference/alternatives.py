"""Other ways of training, beside a width: the baselines, and the remedies for its gap."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from analysis.inference import intervals, test_noise
from analysis.inference.assessment import Assessment, Width, mean_score
from analysis.inference.intervals import Interval
from analysis.results import client_scores, pairing
from analysis.results.group import Section
from analysis.results.load import Run
from analysis.results.pairing import Arm
from analysis.results.study_file import Role
from analysis.results.variants import split_name
from tff_wide.metrics import Metric

_MOST_CLIENTS = 30  # that each get an interval


class Alternative(NamedTuple):
    """A way of training, and the width whose federated runs it is compared with."""

    title: str
    arm: Arm
    base: Width

    @property
    def runs(self) -> list[Run]:
        return [run for run in self.arm.splits if run.finished]


def by_seed(first: Sequence[Run], second: Sequence[Run]) -> list[tuple[Run, Run]]:
    """The runs of the two lists that share a seed."""
    others = {run.seed: run for run in second}
    return [(run, others[run.seed]) for run in first if run.seed in others]


def lead(first: Sequence[Run], second: Sequence[Run], metric: Metric, column: str) -> Interval:
    """How much better the first runs score, as a gap, with the seeds' and the test set's noise."""
    pairs = by_seed(first, second)
    scores = np.reshape([[run.score(column) for run in pair] for pair in pairs], (-1, 2))
    with np.errstate(all="ignore"):  # a loss may be zero
        gaps = metric.gap(scores[:, 0], scores[:, 1])
    margin = intervals.margin_of_rows(test_noise.gap_variance(pairs, metric, column))
    return intervals.mean_interval(gaps, shared=margin)


@dataclasses.dataclass(frozen=True, eq=False)
class Alternatives:
    """What was trained beside a setting's widths."""

    section: Section
    assessment: Assessment

    def of(self, role: Role) -> list[Alternative]:
        """Those of a role, at the width nearest to the chosen one that has any."""
        found, focus = [item for own, item in self._all if own is role], self.assessment.focus
        if not (found and focus):
            return []
        factors = sorted({item.base.factor for item in found}, reverse=True)
        nearest = min(factors, key=lambda factor: abs(math.log(factor / focus.factor)))
        return [item for item in found if item.base.factor == nearest]

    def baseline(self, role: Role) -> Alternative | None:
        return next((item for item in self.of(role) if item.runs), None)

    def score(self, role: Role) -> float:
        """A baseline's mean test score, or NaN if it was not trained."""
        found = self.baseline(role)
        return mean_score(found.runs if found else [], self.assessment.question.metric.column())

    def on_own_rows(self) -> tuple[float, float]:
        """The clients' mean score on their own test rows, by rows: alone, and federated."""
        alone, metric = self.baseline(Role.ALONE), self.assessment.question.metric
        pairs = by_seed(alone.runs, alone.base.runs) if alone else []
        own, shared = (
            [client_scores.own_rows_score(pair[i], metric) for pair in pairs] for i in (0, 1)
        )
        return (float(np.mean(own)), float(np.mean(shared))) if pairs else (math.nan, math.nan)

    @functools.cached_property
    def _all(self) -> list[tuple[Role, Alternative]]:
        widths = {width.factor: width for width in self.assessment.finite}
        if not (inquiry := self.assessment.comparison.inquiry):
            return [item for width in widths.values() for item in self._in_sweep(width)]
        runs = {run.path.name: run for run in self.section.beside}
        found: list[tuple[Role, Alternative]] = []
        for entry in inquiry.entries:
            if entry.role is not Role.WIDTH and entry.width_factor in widths:
                item = Alternative(
                    entry.title, pairing.of_entry(entry, runs), widths[entry.width_factor]
                )
                if item.runs or item.arm.diverged:
                    found.append((entry.role, item))
        return found

    def _in_sweep(self, width: Width) -> list[tuple[Role, Alternative]]:
        """The baselines of a sweep that differ from a width's runs in the algorithm alone."""

        def key(run: Run) -> tuple[str, str, float]:
            variant = self.section.variant(run, ("algorithm", "clients_per_round"))
            return variant, split_name(run), run.width_factor

        alike = [run for run in self.section.finished if key(run) == key(width.runs[0])]
        roles = {
            Role.POOLED: [run for run in alike if run.method.pools],
            Role.ALONE: [run for run in alike if run.method.isolates],
        }
        return [
            (
                role,
                Alternative(runs[0].method.title, Arm(width.factor, runs[0].rate, runs, []), width),
            )
            for role, runs in roles.items()
            if runs
        ]

    @functools.cached_property
    def by_client(self) -> pd.DataFrame:
        """Each client's score on its own test rows: alone, federated and pooled.

        `gain` is an `Interval`: the federated model's lead over the client's own. All come from
        the same seeds, whose number is `seeds`: one, where each seed draws new clients.
        """
        alone, pooled = self.baseline(Role.ALONE), self.baseline(Role.POOLED)
        width = alone.base if alone else self.assessment.focus
        if width is None:
            return pd.DataFrame()
        metric = self.assessment.question.metric
        federated = [run for run, _ in by_seed(width.runs, alone.runs)] if alone else width.runs
        federated = federated if client_scores.same_clients(federated) else federated[:1]
        table = client_scores.mean_client_scores(federated, metric).rename(
            columns={"score": "federated"}
        )
        if table.empty:
            return table
        for role, item in ((Role.ALONE, alone), (Role.POOLED, pooled)):
            pairs = by_seed(federated, item.runs) if item and item.base is width else []
            scores = client_scores.mean_client_scores([run for _, run in pairs], metric)
            if not scores.empty:
                table[role.value] = scores["score"]
                if role is Role.ALONE and len(table) <= _MOST_CLIENTS:
                    table["gain"] = pd.Series(_gains(pairs, metric), dtype=object)
        return table.assign(seeds=len(federated), width_factor=width.factor)


def _gains(pairs: list[tuple[Run, Run]], metric: Metric) -> list[Interval]:
    """For each client, the first runs' lead. With one seed it has only the test rows' noise."""
    scores = np.array(
        [[client_scores.client_scores(r, metric)["score"] for r in pair] for pair in pairs]
    )
    with np.errstate(all="ignore"):
        gaps = metric.gap(scores[:, 0], scores[:, 1])
    gains = []
    for client, values in enumerate(gaps.T):
        variance = test_noise.measured_variance(pairs, metric, client)
        margin = math.nan if variance is None else intervals.margin_of_rows(variance)
        alone = Interval(values[0], values[0] - margin, values[0] + margin)
        gains.append(intervals.mean_interval(values, shared=margin) if len(values) > 1 else alone)
    return gains
