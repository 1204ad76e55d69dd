"""Settles how many rounds a study trains, and each width's rate at that length."""

import dataclasses
import logging
import math
from typing import NamedTuple

from analysis.inference.verdict import FIRST_SEEDS
from analysis.results.question import Question
from analysis.results.study_file import RUNS, SEARCH, Inquiry, Role
from analysis.settings import Settings
from analysis.studies import recipes
from analysis.studies.lab import Lab
from analysis.studies.rates import Search, Searcher, neighbours
from analysis.studies.recipes import Cells, Recipe
from analysis.studies.request import Request
from tasks.task import Task
from tff_wide.errors import UserError
from tff_wide.storage.status import State

_LOG = logging.getLogger(__name__)
_LENGTHS = (20, 40, 100, 200, 400, 800, 1600, 3200, 6400)
_PILOT, _SHORT, _USUAL = _LENGTHS[:3]
_CORE_SHARE = 0.45  # of the time left, for the search and the first seeds of the first widths
_FEW_VALIDATION_ROWS = 500
_MANY_ROWS = 10_000  # beyond which measuring costs as much as training


class Tuned(NamedTuple):
    """The outcome of tuning.

    Attributes:
        searches: One for each first width that fits in the time.
        cut_short: Whether the curves still rose, and more time would have bought more rounds.
    """

    searcher: Searcher
    searches: list[Search]
    cut_short: bool


def first_rate(settings: Settings) -> float:
    """The default rate, less what momentum adds to it."""
    default = settings.replace(eta0=None, learning_rate=None).rate(width=1)
    return neighbours(default * (1 - settings.momentum), 0)[0]


@dataclasses.dataclass
class Tuner:
    """Tunes a request. `earlier` is what an earlier call left of it, if anything."""

    lab: Lab
    request: Request
    question: Question
    task: Task[Settings]
    earlier: Inquiry

    def __post_init__(self) -> None:
        rows = len(self.task.data.x_train) + len(self.task.data.x_test)
        self._spacing = 20 if rows > _MANY_ROWS else 10
        self._fixed = self.request.settings.rounds if "rounds" in self.request.fixed else None
        finite = (factor for factor in self.request.widths if math.isfinite(factor))
        self._recipes = [recipes.width(self.request, factor) for factor in finite]
        entries = (entry for entry in self.earlier.entries if entry.role is Role.WIDTH)
        self._starts = {entry.width_factor: entry.rate for entry in entries}

    def pilot_cells(self, recipe: Recipe | None = None) -> Cells:
        """A short run of one width or of each, which shows its speed and is later extended."""
        cells: Cells = {}
        for own in [recipe] if recipe else self._recipes:
            allowed = own.allowed_rates
            rate = allowed[len(allowed) // 2] if allowed else self._start(own)
            full = own.search_cells(rate, self._fixed or _PILOT, 1, self._spacing)
            cells |= {
                k: c.replace(rounds=min(c.rounds, 2 * self._spacing)) for k, c in full.items()
            }
        return cells

    def tune(self) -> Tuned:
        """Searches the rates, and doubles the rounds while the curves rise and time allows."""
        chosen = self._affordable(self._pilot())
        searcher = self._first_searcher(chosen)
        while True:
            free = any(len(recipe.allowed_rates or ()) != 1 for recipe in chosen)
            doing = "Searching each width's rate" if free else "Trying the given rate at each width"
            _LOG.info("%s, over %d rounds.", doing, searcher.rounds)
            searches = self._searches(chosen)
            searcher.run(searches)
            self._starts |= {s.recipe.width_factor: s.best for s in searches if s.best}
            longer = next((rounds for rounds in _LENGTHS if rounds > searcher.rounds), None)
            if self._fixed or longer is None or all(search.flat for search in searches):
                return Tuned(searcher, searches, cut_short=False)
            next_searcher = dataclasses.replace(searcher, rounds=longer)
            if not self._fits(chosen, next_searcher):
                return Tuned(searcher, searches, cut_short=True)
            searcher = next_searcher

    def _start(self, recipe: Recipe) -> float:
        return self._starts.get(recipe.width_factor) or first_rate(self.request.settings)

    def _searches(self, chosen: list[Recipe]) -> list[Search]:
        return [Search(recipe, self.question, self._start(recipe)) for recipe in chosen]

    def _pilot(self) -> list[Recipe]:
        """The widths whose pilot ended soon enough. The narrowest may take all the time."""
        runs = self.lab.run(SEARCH, self.pilot_cells(), share=0.3)
        runs |= self.lab.run(SEARCH, self.pilot_cells(self._recipes[0]))
        if all(run.state is State.CRASHED for run in runs.values()):
            raise UserError(next(iter(runs.values())).reason)
        return [
            recipe for recipe in self._recipes if self.pilot_cells(recipe).keys() <= runs.keys()
        ]

    def _affordable(self, piloted: list[Recipe]) -> list[Recipe]:
        """Leaves the widest for later until the others fit. Those that have begun stay."""
        short = Searcher(self.lab, self._fixed or self.earlier.rounds or _SHORT, 1, self._spacing)
        while len(piloted) > 1 and piloted[-1].width_factor not in self._starts:
            if self._fits(piloted, short, share=0.9):
                break
            piloted = piloted[:-1]
        return piloted

    def _first_searcher(self, chosen: list[Recipe]) -> Searcher:
        if self.earlier.rounds:
            return Searcher(self.lab, self.earlier.rounds, self.earlier.search_seeds, self._spacing)
        validation = self.task.data.x_validation
        noisy = validation is not None and len(validation) < _FEW_VALIDATION_ROWS
        lengths = [self._fixed] if self._fixed else [_USUAL, _SHORT, _PILOT]
        options = [Searcher(self.lab, rounds, 1, self._spacing) for rounds in lengths]
        thorough = dataclasses.replace(options[0], seeds=min(len(self.request.first_seeds(3)), 3))
        if noisy and self._fits(chosen, thorough, share=0.25):
            return thorough
        return next((option for option in options if self._fits(chosen, option)), options[-1])

    def _fits(self, chosen: list[Recipe], searcher: Searcher, share: float = _CORE_SHARE) -> bool:
        cells: Cells = {}
        for recipe in chosen:
            for seed in self.request.first_seeds(FIRST_SEEDS):
                cells |= recipe.trial_cells(self._start(recipe), searcher.rounds, seed)
        needed = searcher.seconds(self._searches(chosen)) + self.lab.seconds(RUNS, cells)
        return needed < share * self.lab.left
