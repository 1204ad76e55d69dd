"""The steps of a study on one non-IID setting, in the order that matters most."""

import contextlib
import dataclasses
import logging
import math
from collections.abc import Callable, Mapping

from analysis.results.assessment import Width
from analysis.results.question import Question
from analysis.results.study_record import SEARCH, Inquiry, Role
from analysis.results.verdicts import FIRST_SEEDS, Kind, Reason
from analysis.results.wording import listed
from analysis.studies import moves, overview, recipes
from analysis.studies.bench import Bench
from analysis.studies.lab import Lab, OutOfTime
from analysis.studies.recipes import Recipe
from analysis.studies.request import Request
from analysis.studies.tuning import Tuner, first_rate
from analysis.theory import limit
from tasks.task import load_task
from tff_wide.errors import UserError

_LOG = logging.getLogger(__name__)
_MOST_SEEDS_BESIDE = 12  # of a baseline or a remedy
_KERNEL_FLOPS_PER_SECOND = 2e10


class Investigation:
    """Works on a request. Called again, it finds its earlier runs and goes on from them.

    Attributes:
        inquiry: What a report should show now.
    """

    def __init__(
        self, lab: Lab, request: Request, question: Question, earlier: Inquiry | None
    ) -> None:
        self._lab, self._request, self._question = lab, request, question
        settings, source = request.settings, lab.source(request.settings)
        self._task = load_task(settings, source)
        control = load_task(settings.replace(shuffle_clients=True), source)
        if self._task.data.x_validation is None:
            raise UserError(
                "A study chooses rates and rounds on validation rows, and "
                f"--validation_fraction={settings.validation_fraction:g} leaves none. Raise it."
            )
        data, warnings = overview.describe(self._task, control), list(self._task.warnings)
        fresh = Inquiry(request.title, not request.seeds, data, warnings)
        self.inquiry = dataclasses.replace(earlier, data=data) if earlier else fresh
        self._bench: Bench | None = None
        self._tuner = Tuner(lab, request, question, self._task, self.inquiry)
        self._no_limit = limit.obstacle(settings) if math.inf in request.widths else None
        if self._no_limit and "width_factor" in request.fixed:
            raise UserError(f"--width_factor=inf cannot be trained: {self._no_limit}.")
        lab.check(SEARCH, self._tuner.pilot_cells())

    def run(self, save: Callable[[], None]) -> None:
        """Works until the lab's deadline. `save` stores `self.inquiry`, whenever that changes."""
        finished, cut_short = False, False
        try:
            with contextlib.suppress(OutOfTime):
                cut_short = self._first_widths(save)
                self._steps()
                finished = True
        finally:
            self.inquiry.complete = finished and not cut_short
            self.inquiry.notes = self._notes(finished, cut_short)
            save()

    @property
    def bench(self) -> Bench:
        assert self._bench
        return self._bench

    def _first_widths(self, save: Callable[[], None]) -> bool:
        """Tunes and measures them. Returns whether time kept their runs too short."""
        searcher, searches, cut_short = self._tuner.tune()
        inquiry = self.inquiry
        if inquiry.rounds != searcher.rounds:
            inquiry = dataclasses.replace(
                inquiry, rounds=searcher.rounds, search_seeds=searcher.seeds, entries=[]
            )
        if not self.inquiry.entries:  # or else shorter runs stand until the longer have a result
            self.inquiry = inquiry
        self.inquiry.complete = False
        self._bench = Bench(self._lab, self._question, inquiry, searcher, save)
        for search in searches:
            self.bench.enter(search)
        _LOG.info("Measuring each width's gap, over %d rounds.", inquiry.rounds)
        factors = sorted({e.width_factor for e in inquiry.entries if e.role is Role.WIDTH})
        self._run({self._width(k): FIRST_SEEDS for k in factors if math.isfinite(k)})
        self.inquiry = inquiry
        return cut_short

    def _steps(self) -> None:
        self._late_widths(share=0.5)
        self._baselines(most_seeds=1)
        self._baselines(share=0.1)
        self._late_widths(share=0.9)
        if self.bench.assess().verdict.reason is Reason.TOO_NOISY:
            self._move(0.9 * self._lab.left)
        self._limit(share=0.4)
        kept = self._lab.left / 2  # for the remedies
        while self._move(self._lab.left - kept):
            pass
        self._remedies()
        self._baselines()
        self._late_widths(share=math.inf)
        self._limit(share=0.8)
        while self._move(math.inf):
            if self.bench.assess().verdict.kind is Kind.MEASURED:
                self._baselines()
        self._limit(share=math.inf)
        self._baselines(_MOST_SEEDS_BESIDE)
        self._remedies(_MOST_SEEDS_BESIDE)

    def _width(self, factor: float) -> Recipe:
        return recipes.width(self._request, factor)

    def _start(self, factor: float) -> float:
        """Where a new search begins: at the rate of the nearest finite width."""
        entries = [e for e in self.bench.inquiry.entries if e.role is Role.WIDTH]
        rates = {e.width_factor: e.rate for e in entries if math.isfinite(e.width_factor)}
        nearest = min(rates, key=lambda known: abs(math.log(known / factor)), default=None)
        return rates[nearest] if nearest else first_rate(self._request.settings)

    def _run(self, seeds: Mapping[Recipe, int], within: float = math.inf, doing: str = "") -> bool:
        """Runs recipes, unless that would take more than `within` seconds."""
        if not seeds:
            return False
        start = self._start(max(recipe.width_factor for recipe in seeds))
        seconds = self.bench.seconds(seeds, start)
        if seconds > max(within, 0):
            return False
        if doing and seconds:
            _LOG.info(doing)
        self.bench.run(seeds, start)
        return True

    def _late_widths(self, share: float) -> None:
        """The widths of the grid that did not fit at first."""
        for recipe in map(self._width, filter(math.isfinite, self._request.widths)):
            if not self.bench.entry(recipe):
                doing = f"Adding width factor {recipe.width_factor}."
                self._run({recipe: FIRST_SEEDS}, share * self._lab.left, doing)

    def _baselines(self, most_seeds: int = FIRST_SEEDS, share: float = math.inf) -> None:
        if focus := self.bench.assess().focus:
            found = recipes.baselines(self._request, focus.factor, self._task.data.clients)
            self._beside(focus, found, most_seeds, share, "baselines")

    def _remedies(self, most_seeds: int = FIRST_SEEDS) -> None:
        focus = self.bench.assess().focus
        if focus and (focus.evidence.learned or focus.evidence.control_learned):
            found = recipes.remedies(self._request, focus.factor)
            self._beside(focus, found, most_seeds, math.inf, "remedies")

    def _beside(
        self, focus: Width, found: list[Recipe], most_seeds: int, share: float, name: str
    ) -> None:
        """Runs recipes at the chosen width: side by side, or one by one where time is short."""
        seeds = min(max(len(focus.runs), FIRST_SEEDS), most_seeds)
        doing = f"Training the {name} at width factor {focus.factor}."
        if not self._run(dict.fromkeys(found, seeds), min(share, 0.5) * self._lab.left, doing):
            for recipe in found:
                self._run({recipe: seeds}, share * self._lab.left, doing)

    def _limit(self, share: float) -> None:
        """Infinite width, whose search begins at the largest η₀ that is stable under MSE."""
        recipe, start = self._width(math.inf), 1.0
        if math.inf not in self._request.widths or self._no_limit:
            return
        if not self.bench.entry(recipe):
            seconds = self.bench.seconds({recipe: FIRST_SEEDS}, start) + self._feature_seconds()
            if seconds > share * self._lab.left:
                return
            _LOG.info("Training the infinitely wide network.")
            (cell,) = recipe.search_cells(start, 1, 1, 1).values()
            try:
                start = 2 / self._lab.largest_eigenvalue(cell)
            except UserError as error:
                self._no_limit = str(error).rstrip(".")
                return
        self.bench.run({recipe: FIRST_SEEDS}, start)

    def _feature_seconds(self) -> float:
        """Roughly the time for the kernel's features, of which each seed has its own."""
        data = self._task.data
        rows, rank = len(data.x_train) + len(data.x_test), self._request.settings.kernel_rank
        rank = min(rank, len(data.x_train))
        return (
            FIRST_SEEDS * 2 * rows * rank * (rank + data.x_train[0].size) / _KERNEL_FLOPS_PER_SECOND
        )

    def _move(self, within: float) -> bool:
        """Adds a width or seeds where they can change the answer. Returns whether it did."""
        judgement, bench = self.bench.assess().judgement, self.bench
        added = [w for w in judgement.finite if w.width_factor not in self._request.widths]
        free = "width_factor" not in self._request.fixed and len(added) < moves.MOST_NEW_WIDTHS
        if free and (factor := moves.new_width(judgement)):
            recipe, doing = self._width(factor), f"Adding width factor {factor}."
            known = bench.entry(recipe) or (recipe.title, factor) in bench.failures
            if not known and self._run({recipe: FIRST_SEEDS}, within, doing):
                return True
        asked = {
            self._width(k): count for k, count in reversed(moves.more_seeds(judgement).items())
        }
        seeds = {recipe: count for recipe, count in asked.items() if count > bench.seeds_of(recipe)}
        counts = [f"{count} at width factor {r.width_factor}" for r, count in seeds.items()]
        return self._run(seeds, within, f"Adding seeds, to {listed(counts)}.")

    def _notes(self, finished: bool, cut_short: bool) -> list[str]:
        notes = recipes.untried_remedies(self._request)
        if self._no_limit:
            notes.append(f"Infinite width was skipped: {self._no_limit}.")
        for (title, factor), reason in (self._bench.failures if self._bench else {}).items():
            notes.append(f"Training ({title}) failed at width factor {factor}: {reason}")
        if cut_short:
            notes.append("There was no time to train until the curves were flat.")
        if not finished:
            missing = listed(self._missing())
            notes.append(f"The time ran out before {missing}. The same command goes on from here.")
        return notes

    def _missing(self) -> list[str]:
        entries = self.inquiry.entries
        have = {entry.width_factor for entry in entries if entry.role is Role.WIDTH}
        skipped = {math.inf} if self._no_limit else set()
        widths = [k for k in self._request.widths if k not in have | skipped]
        missing = ["infinite width" if math.isinf(k) else f"width factor {k}" for k in widths]
        roles = {entry.role for entry in entries}
        missing += [] if Role.POOLED in roles else ["the baselines"]
        missing += [] if Role.REMEDY in roles else ["the remedies"]
        return missing or ["all useful seeds and widths were added"]
