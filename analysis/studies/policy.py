"""Which runs a study needs next. It is a pure function: no clock, no files, no worker count.

Each call goes through the steps from the start, until one lacks a result and raises `Waiting`. So
a study that is cut anywhere holds a part of the same runs, and goes on to the same answer.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from analysis import ways
from analysis.inference import convergence, new_client, options, reliability
from analysis.inference.gaps import Gap
from analysis.results.study_file import FINAL, StoredProblem
from analysis.studies import looks, rate_search
from analysis.studies.planned_arm import Cell, PlannedArm, Results, Waiting, each, need
from analysis.studies.request import Request
from analysis.studies.standings import Standings
from analysis.ways import Way
from tff_wide.settings import PERSONAL
from tff_wide.storage.config import RunConfig

_NO_REMEDIES = (
    "Remedies such as SCAFFOLD were not tried, as no gap was found whose cure could change the "
    "recommendation."
)
_NO_PERSONAL = "No network was fine-tuned for each client, as none was ahead of the solved models."
_NO_WIDER = (
    "Width factor {} was not tried, as a solved model beats the widest network even without its "
    "gap. --grid=width_factor=... runs any."
)
_NO_FINAL = "On all rows the recommended model diverged, so it has no final fit."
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
        arms=[arm.stored() for arm in policy.ordered],
        newcomers=[cell.name for cell in policy.newcomers],
        without_privacy=[cell.name for cell in policy.without_privacy],
        skipped=request.skipped,
        no_limit=policy.no_limit,
        notes=[*_unsolved(request), *policy.notes.values()],
        settled=policy.settled,
        complete=not cells,
    )
    return Plan(cells, decided)


def _unsolved(request: Request) -> Iterator[str]:
    for reason in dict.fromkeys(request.unsolved.values()):
        titles = [way.title for way, why in request.unsolved.items() if why == reason]
        is_all = not any(way.solves for way in request.ways)
        yield f"Not tried: {'solved models' if is_all else '; '.join(titles).lower()}. {reason}"


def _message_size(request: Request, narrowest: RunConfig, way: Way) -> int:
    """The size that gives the narrowest model's traffic, with what sampled clients catch up on."""
    if "message_size" in request.fixed:
        return request.settings.message_size
    clients, outputs = len(narrowest.client_names) - narrowest.empty_clients, narrowest.outputs or 1
    turn = max(clients / (request.settings.clients_per_round or clients), 1)
    size = max(int(2 * (narrowest.parameters or 0) / (1 + turn)), outputs, 2)
    return min(size, _MOST_ANCHORS * outputs) if way.id == "outputs" else size


def _slower(arm: PlannedArm) -> PlannedArm:
    rate = arm.rate and rate_search.neighbours(arm.rate, 1)[0]
    return arm.but(rate=rate, base=arm.base and _slower(arm.base))


class _Policy(Standings):
    """The steps of docs/method.md, and what they have decided."""

    def __init__(self, request: Request, results: Results) -> None:
        super().__init__(request, results)
        self.length: int = request.lengths[0]
        self.settled: bool = False
        self.no_limit: str = request.no_limit
        self.notes: dict[object, str] = {}
        self.newcomers: list[Cell] = []
        self.without_privacy: list[Cell] = []

    def follow(self) -> None:
        self._solved(*ways.SOLVED_LINEAR)
        self._solved(ways.KERNEL)
        if self.beats(self.among(ways.KERNEL), self.among(ways.SOLVED)):
            self._solved(ways.KERNEL_PERSONAL)
        first = self._first_looks(self._lengthened(self._first_pass()))
        if self.length > self.request.lengths[0]:
            self.kept = {key: arm for key, arm in self.kept.items() if arm.way.solves}
        self.settled = True
        self.keep(*first)
        self._widths()
        self._other_ways(first)
        self._personal_models()
        self._messages()
        self._finalists()
        self._widths()
        self._messages()  # if the second look has made the choice a wide one
        self._finalists()
        last = self._final_fit, self._cost_of_privacy, self._new_clients
        each(lambda step: step(), [*last, lambda: self._infinite_width(first[-1])])

    def _solved(self, *wanted: Way) -> None:
        def look(way: Way) -> PlannedArm:
            factor = math.inf if way in ways.KERNELS else 1
            return self._measured(PlannedArm(self.request, way, factor, self.request.lengths[0]))

        self.keep(*each(look, [way for way in wanted if way in self.request.ways]))

    def _first_pass(self) -> list[PlannedArm]:
        """Gives each first width a rate and a gap, at the least length.

        Where nothing could be solved, it also runs the baselines, as an early answer.
        """
        narrowest, *wider = filter(math.isfinite, self.request.widths)
        first = self._searched(ways.OWN, narrowest, rate_search.first_rate(self.request.settings))

        def glance(arm: PlannedArm) -> PlannedArm:
            if arm.width_factor != narrowest:
                arm = self._searched(ways.OWN, arm.width_factor, first.rate)
            need(arm.but(count=1).cells(), self.results)
            self.keep(arm.but(count=1))
            return arm

        is_solved = any(way.solves for way in self.request.ways)
        others = [first.but(way=way, tried=()) for way in (ways.POOLED, ways.ALONE)]
        others = [arm for arm in others if arm.way in self.request.ways and not is_solved]
        others += [first.but(width_factor=factor) for factor in wider]
        return [arm for arm in each(glance, [first, *others]) if arm.way is ways.OWN]

    def _lengthened(self, widths: list[PlannedArm]) -> list[PlannedArm]:
        """Doubles the rounds until no width's validation curve rises."""
        for length in self.request.lengths[1:]:
            if not any(map(self._rises, widths)):
                break
            self.length = length
            widths = each(functools.partial(self._longer, widths[0]), widths)
        return widths

    def _longer(self, narrowest: PlannedArm, arm: PlannedArm) -> PlannedArm:
        """A width that scores no better than the narrowest keeps its rate."""
        if arm is narrowest or self.request.names_runs or not self._scores_as_well(narrowest, arm):
            return self._searched(arm.way, arm.width_factor, arm.rate)
        return arm.but(length=self.length)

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
        gap = Gap.of(self.with_runs(narrower), metric, self.question.column)
        is_small = gap.sound and gap.learned and gap.mean < bound
        return is_small and self._scores_as_well(narrower, wider)

    def _scores_as_well(self, narrower: PlannedArm, wider: PlannedArm) -> bool:
        metric, bound = self.question.metric, self.question.max_gap
        wide, narrow = (rate_search.merit(arm, self.results) for arm in (wider, narrower))
        return bool(wide and narrow and not metric.gap(wide.score, narrow.score) > bound)

    def _widths(self) -> None:
        """Adds widths, and seeds from the narrowest width up, while they can change the verdict."""
        request, most = self.request, self.request.looks[-1]
        may_add = "width_factor" not in request.fixed and request.settings.model != "linear"
        while True:
            verdict, widths = self.verdict(), self.own_widths()
            factor, added = looks.new_width(verdict, most), len(widths.keys() - request.widths)
            open_arms = [widths[gap.width_factor] for gap in looks.open_gaps(verdict, most)]
            open_arms = [arm for arm in open_arms if arm.count < most]
            # One seed may neither veto a narrower width, nor be passed over for a wider one.
            lone = [g for g in verdict.finite if widths[g.width_factor].count < request.looks[0]]
            vetoes = [gap for gap in lone if not gap.mean < verdict.max_gap]
            named = verdict.measured.width_factor if verdict.measured else math.inf
            if due := vetoes or [g for g in lone if g.width_factor < named and not open_arms]:
                self.keep(self._measured(widths[due[0].width_factor]))
            elif may_add and factor and added < looks.MOST_NEW_WIDTHS and self._may_matter(factor):
                _, nearest = min((abs(math.log(known / factor)), known) for known in widths)
                self._add(ways.OWN, factor, widths[nearest].rate)
            elif open_arms:
                self.keep(self._measured(open_arms[0], 2 * open_arms[0].count))
            else:
                return

    def _may_matter(self, factor: int) -> bool:
        """Whether a width is new, and is not wider than one that loses even without its gap."""
        widths = self.own_widths()
        if factor > max(widths) and self.is_outdone(widths[max(widths)]):
            self.notes[ways.OWN] = _NO_WIDER.format(factor)
            return False
        return factor not in widths

    def _other_ways(self, first: Sequence[PlannedArm]) -> None:
        """Tries them at the narrowest first width that is not clearly worse than the best."""
        chosen = self.choice(first, options.choose) or first[0]
        cures = self.may_be_cured(self.own_widths()[chosen.width_factor])
        if not cures and any(way in self.request.ways for way in ways.REMEDIES):
            self.notes[ways.REMEDIES] = _NO_REMEDIES

        def add(way: Way) -> None:
            factor = 1 if way in (ways.LINEAR, ways.TREES) else chosen.width_factor
            self._add(way, factor, (chosen.rate or 1) * way.start)

        wanted = (*ways.REMEDIES * cures, ways.LINEAR, ways.ALONE, ways.POOLED, ways.TREES)
        each(add, [way for way in wanted if way in self.request.ways])

    def _messages(self) -> None:
        """Where a wide shared network is the choice, tries it at the narrowest one's traffic."""
        request, chosen = self.request, self.choice(self.ordered, options.choose)
        if not chosen or chosen not in self.networks() or chosen.way in ways.MESSAGES:
            return
        if chosen.width_factor <= request.widths[0]:
            return
        values = {**request.ways[chosen.way], **chosen.values}
        if chosen.way.stretches or chosen.way is ways.SCAFFOLD:
            values = {}  # the user's own training stands in, as those would send more
        narrowest = self.config(self.own_widths()[request.widths[0]])

        untuned = chosen.but(tried=())

        def add(way: Way) -> None:
            size = {"message_size": _message_size(request, narrowest, way)}
            arm = untuned.but(way=way, values=values | size)
            if reason := self._refusal(arm):
                self.notes[way] = f"{way.title} was not tried. {reason}"
            else:
                self.keep(self._measured(rate_search.search(arm, arm.rate or 1, self.results)))

        each(add, [w for w in ways.MESSAGES if w in request.ways and (w, 0) not in self.kept])

    def _personal_models(self) -> None:
        """Tried unless solved models have a part for each client, and no network beats its like."""
        base = self.choice(self.networks(), options.best)
        if not (base and ways.PERSONAL in self.request.ways):
            return
        if (
            self.beats([base], self.among(ways.SOLVED, ways.KERNEL))
            or self.beats(self.among(ways.ALONE), self.among(ways.SOLVED_ALONE))
            or ways.SOLVED_PERSONAL not in self.request.ways
            or self.request.fixed & {*PERSONAL}
        ):
            self._add(ways.PERSONAL, base.width_factor, self.config(base).rate, base)
        else:
            self.notes[ways.PERSONAL] = _NO_PERSONAL

    def _finalists(self) -> None:
        """Looks again at the choice, the best, the simplest, and what they are compared with."""
        count = self.request.second_look
        while len(self.request.looks) > 1:
            kept, focus = self.ordered, self.verdict().focus
            finalists = [self.choice(kept, rule) for rule in (options.choose, options.best)]
            alone = self.among(ways.ALONE, ways.SOLVED_ALONE)
            finalists += [self.choice(alone, options.best), *self.among(ways.SOLVED)]
            finalists += [self.own_widths()[focus.width_factor]] if focus else []
            if not (short := [a for a in dict.fromkeys(finalists) if a and a.count < count]):
                return
            self.keep(*each(lambda arm: self._measured(arm, count), short))

    def _final_fit(self) -> None:
        """Fits the recommendation on all rows. Clients that are alone get a shared model too."""
        if not (recommended := self.recommended()):
            return
        arm, runs = recommended
        is_personal = arm.way.method is ways.Method.PERSONALIZED
        found = reliability.assess(runs, is_personal, may_fit=not self.request.settings.epsilon)
        calibration = found.fitted.texts if found and found.fitted else ()
        # A second fit on the same rows would spend a budget again.
        is_private = bool(self.request.settings.epsilon)
        is_alone = arm.way.method is ways.Method.ALONE and not is_private
        fit, shared = arm, self._best_shared() if is_alone else None
        for _ in range(1 if is_private else _MOST_RETREATS):
            cells = fit.final_cells(calibration, shared)
            if all(run.finished and not run.reason for run in need(cells, self.results)):
                self.keep(arm.but(final=cells[0].name))
                return
            fit, shared = _slower(fit), shared and _slower(shared)
        self.notes[FINAL] = _NO_FINAL

    def _cost_of_privacy(self) -> None:
        if self.request.settings.epsilon and (recommended := self.recommended()):
            arm, runs = recommended
            start = rate_search.first_rate(self.request.settings)
            plain = rate_search.search(arm.without_privacy(), start, self.results)
            self.without_privacy = self._measured(plain, len(runs)).cells()

    def _best_shared(self) -> PlannedArm | None:
        shared = [arm for arm in self.ordered if arm.way.method is ways.Method.FEDERATED]
        return self.choice(shared, options.choose)

    def _new_clients(self) -> None:
        """Scores the model that a new client would get: the choice's shared one, or the best."""
        chosen = self.choice(self.ordered, options.choose)
        if chosen and chosen.way.method is ways.Method.ALONE:
            chosen = None if self.request.settings.epsilon else self._best_shared()
        if not chosen or np.count_nonzero(self.request.task.data.sizes) < new_client.FEWEST_CLIENTS:
            return
        arm = chosen.base or chosen
        for _ in range(_MOST_RETREATS):
            cells = arm.newcomer_cells()
            if all(run.finished for run in need(cells, self.results)):
                self.newcomers = cells
                return
            arm = _slower(arm)

    def _infinite_width(self, widest: PlannedArm) -> None:
        """Searches from the widest width's η₀ = ηn. One replicate does where no gap remains."""
        if math.inf not in self.request.widths:
            return
        config, arm = self.config(widest), widest.but(width_factor=math.inf)
        eta0 = (config.rate or 1) * (config.width or 1)
        start = (arm.given_rates or rate_search.neighbours(eta0, 0))[0]
        self.no_limit = self._refusal(arm.but(rate=start))
        if not self.no_limit:
            verdict, arm = self.verdict(), self._searched(ways.OWN, math.inf, start)
            narrowest_passes = verdict.measured in verdict.finite[:1]
            one_is_enough = narrowest_passes and not self.request.names_runs
            self.keep(self._measured(arm, 1) if one_is_enough else self._measured(arm))

    def _searched(
        self, way: Way, factor: float, start: float | None, base: PlannedArm | None = None
    ) -> PlannedArm:
        arm = PlannedArm(self.request, way, factor, self.length, base=base)
        return arm if way is ways.TREES else rate_search.search(arm, start or 1, self.results)

    def _measured(self, arm: PlannedArm, count: int | None = None) -> PlannedArm:
        """The arm with a first look's replicates or `count`, at a lower rate if one diverges."""
        arm = arm.but(count=count or self.request.looks[0])
        for _ in range(_MOST_RETREATS):
            lowered = self.with_runs(arm).diverged and rate_search.lower(arm, self.results)
            if not lowered:
                return arm
            arm = lowered
        need(arm.cells(), self.results)
        return arm

    def _add(
        self, way: Way, factor: float, start: float | None, base: PlannedArm | None = None
    ) -> None:
        self.keep(self._measured(self._searched(way, factor, start, base)))

    def _refusal(self, arm: PlannedArm) -> str:
        """Why the arm cannot be trained, as its first run shows; or no text."""
        (run,) = need(arm.search_cells()[:1], self.results)
        return "" if run.ended else run.reason
