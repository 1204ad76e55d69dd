"""The steps of a study on one non-IID setting, in the order that matters most."""

import contextlib
import dataclasses
import logging
import math
from collections.abc import Callable, Mapping

from analysis.inference.assessment import Width
from analysis.inference.verdict import FIRST_SEEDS, Reason
from analysis.reporting.text.phrases import listed
from analysis.results.question import Question
from analysis.results.study_file import SEARCH, Inquiry, Role
from analysis.settings import Settings
from analysis.studies import moves, notes, overview, recipes
from analysis.studies.bench import Bench
from analysis.studies.lab import Lab, OutOfTime
from analysis.studies.recipes import Recipe
from analysis.studies.request import Request
from analysis.studies.tuning import Tuner, first_rate
from analysis.theory import limit
from tasks.task import Task, load_task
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
        """Each step is first done as far as it is cheap, so that a short study has some of all."""
        lab = self._lab
        self._late_widths(share=0.5)
        self._baselines(most_seeds=1)
        self._baselines(share=0.1)
        self._late_widths(share=math.inf if "width_factor" in self._request.fixed else 0.9)
        if self.bench.assess().verdict.reason is Reason.TOO_NOISY:
            self._add_seeds(0.9 * lab.left)
        self._limit(share=0.4)
        kept = lab.left / 2  # for the remedies
        while self._add_width(lab.left - kept) or self._add_seeds(lab.left - kept):
            pass
        self._remedies()
        self._baselines()
        self._late_widths(share=math.inf)
        self._limit(share=0.8)
        while self._add_width(lab.left) or self._add_seeds(math.inf):
            pass
        while True:
            self._baselines(_MOST_SEEDS_BESIDE)
            self._limit(share=math.inf)
            self._remedies(_MOST_SEEDS_BESIDE)
            if not (self._add_width(math.inf) or self._add_seeds(math.inf)):
                return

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
            seconds = self.bench.seconds({recipe: FIRST_SEEDS}, start) + _feature_seconds(
                self._task
            )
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

    def _add_width(self, within: float) -> bool:
        """Adds a width if one can change the answer. Returns whether it did."""
        judgement = self.bench.assess().judgement
        added = [w for w in judgement.finite if w.width_factor not in self._request.widths]
        free = "width_factor" not in self._request.fixed and len(added) < moves.MOST_NEW_WIDTHS
        if not (free and (factor := moves.new_width(judgement))):
            return False
        recipe = self._width(factor)
        known = self.bench.entry(recipe) or (recipe.title, factor) in self.bench.failures
        return not known and self._run(
            {recipe: FIRST_SEEDS}, within, f"Adding width factor {factor}."
        )

    def _add_seeds(self, within: float) -> bool:
        """Adds seeds where they can change the answer. Returns whether it did."""
        wanted = moves.more_seeds(self.bench.assess().judgement)
        asked = {self._width(factor): count for factor, count in reversed(wanted.items())}
        seeds = {r: count for r, count in asked.items() if count > self.bench.seeds_of(r)}
        counts = [f"{count} at width factor {r.width_factor}" for r, count in seeds.items()]
        return self._run(seeds, within, f"Adding seeds, to {listed(counts)}.")

    def _notes(self, finished: bool, cut_short: bool) -> list[str]:
        found = notes.untried_remedies(self._request)
        if self._no_limit:
            found.append(f"Infinite width was skipped: {self._no_limit}.")
        for (title, factor), reason in (self._bench.failures if self._bench else {}).items():
            found.append(f"Training ({title}) failed at width factor {factor}: {reason}")
        if cut_short:
            found.append(notes.CUT_SHORT)
        if not finished:
            has_limit = math.inf in self._request.widths and not self._no_limit
            found.append(notes.unfinished(self._request, self.inquiry, has_limit=has_limit))
        return found


def _feature_seconds(task: Task[Settings]) -> float:
    """Roughly the time for the limit kernel's features, of which each seed has its own."""
    data = task.data
    rows, rank = (
        len(data.x_train) + len(data.x_test),
        min(task.settings.kernel_rank, len(data.x_train)),
    )
    return FIRST_SEEDS * 2 * rows * rank * (rank + data.x_train[0].size) / _KERNEL_FLOPS_PER_SECOND
