"""Which runs a study needs next. It is a pure function: no clock, no files, no worker count.

Each call goes through the steps from the start, until one lacks a result and raises `Waiting`. So
a study that is cut anywhere holds a part of the same runs, and goes on to the same answer.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from analysis import ways
from analysis.inference import convergence, options
from analysis.inference.gaps import Gap
from analysis.inference.verdict import Verdict
from analysis.results import arms
from analysis.results.study_file import StoredProblem
from analysis.studies import looks, rate_search
from analysis.studies.planned_arm import Cell, PlannedArm, Results, Waiting, each, need
from analysis.studies.request import Request
from analysis.ways import Way
from tff_wide.storage.config import RunConfig

_MOST_RETREATS = 3
_MOST_ANCHORS = 1000  # a round factors their kernel


class Plan(NamedTuple):
    """The cells to run next, which may end in any order, and what has been decided so far."""

    cells: list[Cell]
    decided: StoredProblem


def plan(request: Request, results: Results) -> Plan:
    """Returns what follows from these results. A study is complete when its plan has no cells."""
    policy, cells = _Policy(request, results), []
    try:
        policy.follow()
    except Waiting as waiting:
        cells = waiting.cells
    decided = StoredProblem(
        request.name,
        request.first_look,
        [request.task.summary],
        warnings=[],
        rounds=policy.length,
        arms=[arm.stored() for arm in _in_order(policy.kept.values())],
        skipped=request.skipped,
        no_limit=policy.no_limit,
        notes=list(policy.refusals.values()),
        settled=policy.settled,
        complete=not cells,
    )
    return Plan(cells, decided)


def _in_order(planned: Iterable[PlannedArm]) -> list[PlannedArm]:
    """Sorts arms as a report does, so that both break a tie alike."""
    order = list(ways.WAYS.values())
    return sorted(planned, key=lambda arm: (order.index(arm.way), arm.width_factor))


def _message_size(request: Request, narrowest: RunConfig, way: Way) -> int:
    """The size that gives the narrowest model's traffic, with what sampled clients catch up on."""
    if "message_size" in request.fixed:
        return request.settings.message_size
    clients, outputs = len(narrowest.client_names) - narrowest.empty_clients, narrowest.outputs or 1
    turn = max(clients / (request.settings.clients_per_round or clients), 1)
    size = max(int(2 * (narrowest.parameters or 0) / (1 + turn)), outputs, 2)
    return min(size, _MOST_ANCHORS * outputs) if way.id == "outputs" else size


class _Policy:
    """The steps of docs/method.md, and what they have decided."""

    def __init__(self, request: Request, results: Results) -> None:
        self.request, self.results, self.question = request, results, request.question
        self.length: int = request.lengths[0]
        self.settled: bool = False
        self.no_limit: str = request.no_limit
        self.kept: dict[tuple[Way, float], PlannedArm] = {}  # whose runs have all ended
        self.refusals: dict[Way, str] = {}

    def follow(self) -> None:
        first = self._first_looks(self._lengthened(self._first_pass()))
        if self.length > self.request.lengths[0]:
            self.kept.clear()
        self.settled = True
        self._keep(*first)
        each(lambda step: step(), [lambda: self._other_ways(first), self._widths])
        self._messages()
        self._personal_models()
        self._finalists()
        self._widths()
        self._messages()  # if the second look has made the choice a wide one
        self._finalists()
        self._infinite_width(first[-1])

    def _first_pass(self) -> list[PlannedArm]:
        """Gives each first width a rate and a gap, and runs the baselines, at the least length."""
        narrowest, *wider = filter(math.isfinite, self.request.widths)
        first = self._searched(ways.OWN, narrowest, rate_search.first_rate(self.request.settings))

        def glance(arm: PlannedArm) -> PlannedArm:
            if arm.width_factor != narrowest:
                arm = self._searched(ways.OWN, arm.width_factor, first.rate)
            need(arm.but(count=1).cells(), self.results)
            self._keep(arm.but(count=1))
            return arm

        others = [first.but(way=way, tried=()) for way in (ways.POOLED, ways.ALONE)]
        others = [arm for arm in others if arm.way in self.request.ways]
        others += [first.but(width_factor=factor) for factor in wider]
        return [arm for arm in each(glance, [first, *others]) if arm.way is ways.OWN]

    def _lengthened(self, widths: list[PlannedArm]) -> list[PlannedArm]:
        """Doubles the rounds, with a new search, until no width's validation curve rises."""
        for length in self.request.lengths[1:]:
            if not any(map(self._rises, widths)):
                break
            self.length = length
            widths = each(lambda arm: self._searched(arm.way, arm.width_factor, arm.rate), widths)
        return widths

    def _rises(self, arm: PlannedArm) -> bool:
        runs, question = need(arm.search_cells(), self.results), self.question
        if (key := ("rises", question, arm.rounds)) not in runs[0].memo:
            curve = convergence.mean_curve(runs, question.metric.column("validation"))
            whole = len(curve) > 0 and curve.index[-1] >= arm.rounds
            rows = runs[0].validation_rows
            runs[0].memo[key] = whole and convergence.rises(curve.loc[: arm.rounds], question, rows)
        return runs[0].memo[key]

    def _first_looks(self, widths: list[PlannedArm]) -> list[PlannedArm]:
        """Gives each width its first seeds, but only one once a narrower width does as well."""
        if self.request.names_runs or not all(arm.tried for arm in widths):
            return each(self._measured, widths)
        looked: list[PlannedArm] = []
        for arm in widths:
            matched = any(self._does_as_well(other, arm) for other in looked if other.count > 1)
            looked.append(self._measured(arm, 1) if matched else self._measured(arm))
        return looked

    def _does_as_well(self, narrower: PlannedArm, wider: PlannedArm) -> bool:
        """Whether its mean gap, and its validation score's shortfall, are within the bound."""
        metric, bound = self.question.metric, self.question.max_gap
        gap = Gap.of(self._with_runs(narrower), metric, self.question.column)
        if not (gap.sound and gap.learned and gap.mean < bound):
            return False
        wide, narrow = (rate_search.merit(arm, self.results) for arm in (wider, narrower))
        return bool(wide and narrow and not metric.gap(wide.score, narrow.score) > bound)

    def _widths(self) -> None:
        """Adds widths, and seeds from the narrowest width up, while they can change the verdict."""
        request, most = self.request, self.request.looks[-1]
        may_add = "width_factor" not in request.fixed and request.settings.model != "linear"
        while True:
            verdict, widths = self._verdict(), self._own_widths()
            factor, added = looks.new_width(verdict, most), len(widths.keys() - request.widths)
            open_arms = [widths[gap.width_factor] for gap in looks.open_gaps(verdict, most)]
            open_arms = [arm for arm in open_arms if arm.count < most]
            # One seed may neither veto a narrower width, nor be passed over for a wider one.
            lone = [g for g in verdict.finite if widths[g.width_factor].count < request.looks[0]]
            vetoes = [gap for gap in lone if not gap.mean < verdict.max_gap]
            named = verdict.measured.width_factor if verdict.measured else math.inf
            if due := vetoes or [g for g in lone if g.width_factor < named and not open_arms]:
                self._keep(self._measured(widths[due[0].width_factor]))
            elif may_add and factor and factor not in widths and added < looks.MOST_NEW_WIDTHS:
                _, nearest = min((abs(math.log(known / factor)), known) for known in widths)
                self._add(ways.OWN, factor, widths[nearest].rate)
            elif open_arms:
                self._keep(self._measured(open_arms[0], 2 * open_arms[0].count))
            else:
                return

    def _other_ways(self, first: Sequence[PlannedArm]) -> None:
        """Tries them at the narrowest first width that is not clearly worse than the best."""
        chosen = self._choice(first, options.choose) or first[0]
        gaps = Verdict.of(list(map(self._with_runs, first)), self.question).gaps
        learns = any(gap.learned or gap.control_learned for gap in gaps)

        def add(way: Way) -> None:
            factor = 1 if way in (ways.LINEAR, ways.TREES) else chosen.width_factor
            self._add(way, factor, (chosen.rate or 1) * way.start)

        left_out = (ways.OWN, ways.PERSONAL, *ways.MESSAGES, *(() if learns else ways.REMEDIES))
        each(add, [way for way in self.request.ways if way not in left_out])

    def _messages(self) -> None:
        """Where the shared model to choose is not the narrowest, tries it at that one's traffic."""
        request, chosen = self.request, self._shared(options.choose)
        if not chosen or chosen.width_factor <= request.widths[0] or chosen.way in ways.MESSAGES:
            return
        values = {**request.ways[chosen.way], **chosen.values}
        if chosen.way.stretches or chosen.way is ways.SCAFFOLD:
            values = {}  # the user's own training stands in, as those would send more
        narrowest = self._config(self._own_widths()[request.widths[0]])

        untuned = chosen.but(tried=())

        def add(way: Way) -> None:
            size = {"message_size": _message_size(request, narrowest, way)}
            arm = untuned.but(way=way, values=values | size)
            if reason := self._refusal(arm):
                self.refusals[way] = f"{way.title} was not tried. {reason}"
            else:
                self._keep(self._measured(rate_search.search(arm, arm.rate or 1, self.results)))

        each(add, [w for w in ways.MESSAGES if w in request.ways and (w, 0) not in self.kept])

    def _personal_models(self) -> None:
        if (base := self._shared(options.best)) and ways.PERSONAL in self.request.ways:
            self._add(ways.PERSONAL, base.width_factor, self._config(base).rate, base)

    def _finalists(self) -> None:
        """Looks again at the choice, at the best, and at what the choice is compared with."""
        count = self.request.second_look
        while len(self.request.looks) > 1:
            kept, focus = _in_order(self.kept.values()), self._verdict().focus
            finalists = [self._choice(kept, rule) for rule in (options.choose, options.best)]
            finalists += [arm for arm in kept if arm.way is ways.ALONE]
            finalists += [self._own_widths()[focus.width_factor]] if focus else []
            if not (short := [a for a in dict.fromkeys(finalists) if a and a.count < count]):
                return
            self._keep(*each(lambda arm: self._measured(arm, count), short))

    def _infinite_width(self, widest: PlannedArm) -> None:
        """Searches from the widest width's η₀ = ηn. One replicate does where no gap remains."""
        if math.inf not in self.request.widths:
            return
        config, arm = self._config(widest), widest.but(width_factor=math.inf)
        eta0 = (config.rate or 1) * (config.width or 1)
        start = (arm.given_rates or rate_search.neighbours(eta0, 0))[0]
        self.no_limit = self._refusal(arm.but(rate=start))
        if not self.no_limit:
            verdict, arm = self._verdict(), self._searched(ways.OWN, math.inf, start)
            narrowest_passes = verdict.measured in verdict.finite[:1]
            one_is_enough = narrowest_passes and not self.request.names_runs
            self._keep(self._measured(arm, 1) if one_is_enough else self._measured(arm))

    def _searched(
        self, way: Way, factor: float, start: float | None, base: PlannedArm | None = None
    ) -> PlannedArm:
        arm = PlannedArm(self.request, way, factor, self.length, base=base)
        return arm if way is ways.TREES else rate_search.search(arm, start or 1, self.results)

    def _measured(self, arm: PlannedArm, count: int | None = None) -> PlannedArm:
        """The arm with a first look's replicates or `count`, at a lower rate if one diverges."""
        arm = arm.but(count=count or self.request.looks[0])
        for _ in range(_MOST_RETREATS):
            lowered = self._with_runs(arm).diverged and rate_search.lower(arm, self.results)
            if not lowered:
                return arm
            arm = lowered
        need(arm.cells(), self.results)
        return arm

    def _add(
        self, way: Way, factor: float, start: float | None, base: PlannedArm | None = None
    ) -> None:
        self._keep(self._measured(self._searched(way, factor, start, base)))

    def _keep(self, *planned: PlannedArm) -> None:
        for arm in planned:  # only the user's own way stands at several widths
            self.kept[arm.way, arm.width_factor if arm.way is ways.OWN else 0] = arm

    def _refusal(self, arm: PlannedArm) -> str:
        """Why the arm cannot be trained, as its first run shows; or no text."""
        (run,) = need(arm.search_cells()[:1], self.results)
        return "" if run.ended else run.reason

    def _config(self, arm: PlannedArm) -> RunConfig:
        return need(arm.cells(), self.results)[0].config

    def _with_runs(self, arm: PlannedArm) -> arms.Arm:
        cells = arm.cells()
        need([cell.origin for cell in cells if cell.origin], self.results)
        runs = dict(zip((cell.name for cell in cells), need(cells, self.results), strict=True))
        return arms.of_stored(arm.stored(), runs)

    def _own_widths(self) -> dict[float, PlannedArm]:
        return {a.width_factor: a for a in _in_order(self.kept.values()) if a.way is ways.OWN}

    def _verdict(self) -> Verdict:
        widths = list(map(self._with_runs, self._own_widths().values()))
        return Verdict.of(widths, self.question, self.request.first_look)

    def _shared(self, rule: options.Rule) -> PlannedArm | None:
        shared = [arm for arm in self.kept.values() if arm.way.method is ways.Method.FEDERATED]
        return self._choice(_in_order(shared), rule)

    def _choice(self, rivals: Sequence[PlannedArm], rule: options.Rule) -> PlannedArm | None:
        most = self.request.second_look
        planned = {self._with_runs(arm.but(count=min(arm.count, most))): arm for arm in rivals}
        chosen = rule(options.deficits(list(planned), self.question.metric))
        return planned[chosen] if chosen else None
