"""Which runs a study needs next. It is a pure function: no clock, no files, no worker count.

Each call goes through the steps from the start, until one lacks a result. So a study that is cut
anywhere holds a part of the same runs, and goes on to the same answer.
"""

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from analysis import ways
from analysis.inference import convergence, options
from analysis.inference.gaps import Gap
from analysis.inference.verdict import Verdict
from analysis.reporting.text import of_study
from analysis.results import arms
from analysis.results.arms import Arm
from analysis.results.study_file import StoredSetting
from analysis.studies import looks, rate_search
from analysis.studies.planned_arm import Cell, PlannedArm
from analysis.studies.request import Request
from analysis.studies.waiting import Results, Waiting, each, need
from analysis.ways import Method, Way
from tff_wide.storage.config import RunConfig
from tff_wide.storage.status import State

_MOST_RETREATS = 3
_MOST_ANCHORS = 1000  # a round factors their kernel


class Plan(NamedTuple):
    """The cells to run next, which may end in any order, and what has been decided so far."""

    cells: list[Cell]
    decided: StoredSetting


def plan(request: Request, results: Results) -> Plan:
    """A study is complete when its plan has no cells."""
    policy, cells = _Policy(request, results), []
    try:
        policy.follow()
    except Waiting as waiting:
        cells = waiting.cells
    return Plan(cells, dataclasses.replace(policy.decided(), complete=not cells))


def _message_size(request: Request, narrowest: RunConfig, way: Way) -> int:
    """That which gives the narrowest model's traffic, with what sampled clients catch up on."""
    if "message_size" in request.fixed:
        return request.settings.message_size
    clients, outputs = len(narrowest.client_names) - narrowest.empty_clients, narrowest.outputs or 1
    turn = max(clients / (request.settings.clients_per_round or clients), 1)
    size = max(int(2 * (narrowest.parameters or 0) / (1 + turn)), outputs, 2)
    return min(size, _MOST_ANCHORS * outputs) if way.id == "outputs" else size


class _Policy:
    def __init__(self, request: Request, results: Results) -> None:
        self._request, self._results = request, results
        self._length, self._settled, self._no_limit = request.lengths[0], False, request.no_limit
        self._arms: dict[tuple[Way, float], PlannedArm] = {}  # whose runs have all ended
        self._refusals: dict[Way, str] = {}

    def follow(self) -> None:
        first = self._first_looks(self._lengthened(self._first_pass()))
        if self._length > self._request.lengths[0]:
            self._arms.clear()
        self._settled = True
        self._keep(*first)
        steps: list[Callable[[], None]] = [lambda: self._other_ways(first), self._widths]
        each(lambda step: step(), steps)
        self._messages()
        self._personal_models()
        self._finalists()
        self._widths()
        self._messages()  # if the second look has made the choice a wide one
        self._finalists()
        self._infinite_width(first[-1])

    def decided(self) -> StoredSetting:
        request = self._request
        return StoredSetting(
            request.name,
            request.first_look,
            data=[],
            warnings=[],
            rounds=self._length,
            arms=[arm.stored() for arm in self._in_order(self._arms.values())],
            skipped=request.skipped,
            no_limit=self._no_limit,
            notes=list(self._refusals.values()),
            settled=self._settled,
        )

    def _first_pass(self) -> list[PlannedArm]:
        """A rate and a first gap at each first width, and the baselines, from the shortest runs."""
        request = self._request
        narrowest, *others = filter(math.isfinite, request.widths)
        start = rate_search.first_rate(request.settings)
        first = self._searched(ways.OWN, narrowest, start)

        def glance(key: tuple[Way, float]) -> PlannedArm:
            way, factor = key
            arm = first.but(way=way, tried=()) if way is not ways.OWN else first
            arm = arm if factor == narrowest else self._searched(way, factor, first.rate)
            need(arm.but(count=1).cells(), self._results)
            self._keep(arm.but(count=1))
            return arm

        baselines = [(way, narrowest) for way in (ways.POOLED, ways.ALONE) if way in request.ways]
        found = each(glance, [(ways.OWN, narrowest), *baselines, *((ways.OWN, k) for k in others)])
        return [arm for arm in found if arm.way is ways.OWN]

    def _lengthened(self, found: list[PlannedArm]) -> list[PlannedArm]:
        """Doubles the rounds, with a new search, until no width's validation curve rises."""
        for length in self._request.lengths[1:]:
            if not any(map(self._rises, found)):
                break
            self._length = length
            found = each(lambda arm: self._searched(arm.way, arm.width_factor, arm.rate), found)
        return found

    def _rises(self, arm: PlannedArm) -> bool:
        runs, question = need(arm.search_cells(), self._results), self._request.question
        if (key := ("rises", question, arm.rounds)) not in runs[0].memo:
            curve = convergence.mean_curve(runs, question.metric.column("validation"))
            whole = len(curve) > 0 and curve.index[-1] >= arm.rounds
            rows = runs[0].validation_rows
            runs[0].memo[key] = whole and convergence.rises(curve.loc[: arm.rounds], question, rows)
        return runs[0].memo[key]

    def _first_looks(self, found: list[PlannedArm]) -> list[PlannedArm]:
        """A width that cannot win keeps one replicate: a narrower one has a mean gap under the
        bound, and a validation score that is as good to within the bound."""
        request, question = self._request, self._request.question

        def can_win(arm: PlannedArm, narrower: PlannedArm) -> bool:
            gap = Gap.of(self._arm(narrower), question.metric, question.column)
            if not (gap.sound and gap.learned and gap.mean < question.max_gap):
                return True
            own, other = (rate_search.merit(a, self._results) for a in (arm, narrower))
            return (
                not (own and other)
                or question.metric.gap(own.score, other.score) > question.max_gap
            )

        if self._request.names_runs or not all(arm.tried for arm in found):
            return each(lambda arm: self._measured(arm, request.looks[0]), found)
        looked: list[PlannedArm] = []
        for arm in found:
            wins = all(can_win(arm, narrower) for narrower in looked if narrower.count > 1)
            looked.append(self._measured(arm, request.looks[0] if wins else 1))
        return looked

    def _widths(self) -> None:
        """Adds widths, and seeds from the narrowest width up, while they can change the verdict."""
        request, most = self._request, self._request.looks[-1]
        while True:
            verdict, own = self._verdict(), self._own_arms()
            factor, added = looks.new_width(verdict, most), own.keys() - request.widths
            free = "width_factor" not in request.fixed and len(added) < looks.MOST_NEW_WIDTHS
            open_arms = [own[gap.width_factor] for gap in looks.open_gaps(verdict, most)]
            open_arms = [arm for arm in open_arms if arm.count < most]
            lone = [gap for gap in verdict.finite if own[gap.width_factor].count < request.looks[0]]
            vetoes = [gap for gap in lone if not gap.mean < verdict.max_gap]
            named = verdict.measured.width_factor if verdict.measured else math.inf
            if due := vetoes or [g for g in lone if g.width_factor < named and not open_arms]:
                self._keep(self._measured(own[due[0].width_factor], request.looks[0]))
            elif free and factor and factor not in own and request.settings.model != "linear":
                nearest = min(own, key=lambda known: abs(math.log(known / factor)))  # type: ignore[operator]
                self._add(ways.OWN, factor, own[nearest].rate)
            elif open_arms:
                self._keep(self._measured(open_arms[0], 2 * open_arms[0].count))
            else:
                return

    def _other_ways(self, first: Sequence[PlannedArm]) -> None:
        """At the narrowest of the first widths that is not clearly worse than the best."""
        request = self._request
        own = self._choice(first, options.choose) or first[0]
        gaps = Verdict.of(list(map(self._arm, first)), request.question).gaps
        learns = any(gap.learned or gap.control_learned for gap in gaps)

        def add(way: Way) -> None:
            factor = 1 if way in (ways.LINEAR, ways.TREES) else own.width_factor
            self._add(way, factor, (own.rate or 1) * way.start)

        left_out = (ways.OWN, ways.PERSONAL, *ways.MESSAGES, *(() if learns else ways.REMEDIES))
        each(add, [way for way in request.ways if way not in left_out])

    def _shared(self, rule: options.Rule) -> PlannedArm | None:
        shared = [arm for arm in self._arms.values() if arm.way.method is Method.FEDERATED]
        return self._choice(self._in_order(shared), rule)

    def _messages(self) -> None:
        """Where the shared model to choose is not the narrowest, tries it at that one's traffic."""
        request, chosen = self._request, self._shared(options.choose)
        narrowest = request.widths[0]
        due = [way for way in ways.MESSAGES if way in request.ways and (way, 0) not in self._arms]
        if not chosen or chosen.width_factor <= narrowest or chosen.way in ways.MESSAGES:
            return
        values = {**request.ways[chosen.way], **chosen.values}
        if chosen.way.stretches or chosen.cells()[0].settings.method.controls:
            values = {}  # the user's own training stands in, as those would send more
        config = need(self._own_arms()[narrowest].cells(), self._results)[0].config

        def add(way: Way) -> None:
            size = {"message_size": _message_size(request, config, way)}
            arm = PlannedArm(
                request, way, chosen.width_factor, self._length, chosen.rate, values | size
            )
            (run,) = need(arm.search_cells()[:1], self._results)
            if run.state is State.CRASHED:
                self._refusals[way] = of_study.refused(way, run.reason)
            else:
                arm = rate_search.search(arm, chosen.rate or 1, self._results)
                self._keep(self._measured(arm, request.looks[0]))

        each(add, due)

    def _personal_models(self) -> None:
        if (base := self._shared(options.best)) and ways.PERSONAL in self._request.ways:
            rate = need(base.cells(), self._results)[0].config.rate
            self._add(ways.PERSONAL, base.width_factor, rate, base)

    def _finalists(self) -> None:
        """A second look at the choice, at the best, and at what the choice is compared with."""
        for count in self._request.looks[1:2]:
            while True:
                found, focus = self._in_order(self._arms.values()), self._verdict().focus
                finalists = [self._choice(found, rule) for rule in (options.choose, options.best)]
                finalists += [arm for arm in found if arm.way is ways.ALONE]
                finalists += [self._own_arms()[focus.width_factor]] if focus else []
                short = [arm for arm in dict.fromkeys(finalists) if arm and arm.count < count]
                if not short:
                    break
                self._keep(*each(lambda arm: self._measured(arm, count), short))  # noqa: B023

    def _infinite_width(self, widest: PlannedArm) -> None:
        """Its search begins at the widest width's η₀ = ηn. Its first run shows if it exists.

        Where the narrowest width meets the bound, no gap remains, and one replicate does.
        """
        if math.inf not in self._request.widths:
            return
        config = need(widest.cells(), self._results)[0].config
        start = rate_search.neighbours((config.rate or 1) * (config.width or 1), 0)[0]
        start = self._request.allowed.get("eta0", [start])[0]
        arm = PlannedArm(self._request, ways.OWN, math.inf, self._length, start)
        (run,) = need(arm.search_cells(), self._results)
        if run.state is State.CRASHED:
            self._no_limit = run.reason
        else:
            verdict = self._verdict()
            moot = verdict.measured in verdict.finite[:1] and not self._request.names_runs
            count = 1 if moot else self._request.looks[0]
            self._keep(self._measured(self._searched(ways.OWN, math.inf, start), count))

    def _searched(
        self, way: Way, factor: float, start: float | None, base: PlannedArm | None = None
    ) -> PlannedArm:
        arm = PlannedArm(self._request, way, factor, self._length, base=base)
        return arm if way is ways.TREES else rate_search.search(arm, start or 1, self._results)

    def _measured(self, arm: PlannedArm, count: int) -> PlannedArm:
        """The arm with this many replicates, at a lower rate if one diverges at the chosen one."""
        arm = arm.but(count=count)
        for _ in range(_MOST_RETREATS):
            if not self._arm(arm).diverged or not (lower := rate_search.lower(arm, self._results)):
                return arm
            arm = lower
        need(arm.cells(), self._results)
        return arm

    def _add(
        self, way: Way, factor: float, start: float | None, base: PlannedArm | None = None
    ) -> None:
        self._keep(self._measured(self._searched(way, factor, start, base), self._request.looks[0]))

    def _keep(self, *found: PlannedArm) -> None:
        """Only the user's own way stands at several widths."""
        self._arms |= {
            (arm.way, arm.width_factor if arm.way is ways.OWN else 0): arm for arm in found
        }

    def _arm(self, arm: PlannedArm) -> Arm:
        """The arm with its runs."""
        cells = arm.cells()
        need([cell.origin for cell in cells if cell.origin], self._results)
        runs = dict(zip((cell.name for cell in cells), need(cells, self._results), strict=True))
        return arms.of_stored(arm.stored(), runs)

    def _own_arms(self) -> dict[float, PlannedArm]:
        own = {factor: arm for (way, factor), arm in self._arms.items() if way is ways.OWN}
        return dict(sorted(own.items()))

    def _in_order(self, found: Iterable[PlannedArm]) -> list[PlannedArm]:
        """As a report has them, so that both break a tie alike."""
        order = list(ways.WAYS.values())
        return sorted(found, key=lambda arm: (order.index(arm.way), arm.width_factor))

    def _verdict(self) -> Verdict:
        widths = list(map(self._arm, self._own_arms().values()))
        return Verdict.of(widths, self._request.question, self._request.first_look)

    def _choice(self, found: Sequence[PlannedArm], rule: options.Rule) -> PlannedArm | None:
        most = max(self._request.looks[:2])
        planned = {self._arm(arm.but(count=min(arm.count, most))): arm for arm in found}
        chosen = rule(options.deficits(list(planned), self._request.question.metric))
        return planned[chosen] if chosen else None
