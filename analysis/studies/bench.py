"""Turns recipes into the entries of an inquiry: it finds their rates and runs their seeds."""

import dataclasses
import itertools
import logging
from collections.abc import Callable, Mapping

from analysis.inference.assessment import Assessment
from analysis.results import pairing
from analysis.results.load import Run
from analysis.results.question import Question
from analysis.results.study_file import RUNS, Entry, Inquiry, Role
from analysis.studies.lab import Lab
from analysis.studies.rates import Search, Searcher
from analysis.studies.recipes import Cells, Recipe
from tff_wide.storage.status import State

_LOG = logging.getLogger(__name__)
_MOST_RETREATS = 3


@dataclasses.dataclass
class Bench:
    """An inquiry whose rounds are settled.

    Attributes:
        save: Stores the inquiry as it stands. It is called before any run that the inquiry names.
        failures: For each recipe that no rate could train, why.
    """

    lab: Lab
    question: Question
    inquiry: Inquiry
    searcher: Searcher
    save: Callable[[], None]
    failures: dict[tuple[str, float], str] = dataclasses.field(default_factory=dict)
    _runs: dict[str, Run] = dataclasses.field(default_factory=dict)

    def entry(self, recipe: Recipe) -> Entry | None:
        key = recipe.title, recipe.width_factor
        return next((e for e in self.inquiry.entries if (e.title, e.width_factor) == key), None)

    def seeds_of(self, recipe: Recipe) -> int:
        """How many seeds have been asked of a recipe."""
        entry = self.entry(recipe)
        return len(entry.cells) // (2 if recipe.role is Role.WIDTH else 1) if entry else 0

    def assess(self) -> Assessment:
        return Assessment(pairing.of_inquiry(self.inquiry, self._runs, ""), self.question)

    def seconds(self, seeds: Mapping[Recipe, int], start: float) -> float:
        """Roughly how long `run` needs."""
        new = [Search(recipe, self.question, start) for recipe in seeds if not self.entry(recipe)]
        cells: Cells = {}
        for recipe, count in seeds.items():
            rate = entry.rate if (entry := self.entry(recipe)) else start
            for own in self._by_seed(recipe, rate, count):
                cells |= own
        return self.searcher.seconds(new) + self.lab.seconds(RUNS, cells)

    def run(self, seeds: Mapping[Recipe, int], start: float) -> None:
        """Gives each recipe at least its number of seeds. New ones search from the rate `start`."""
        new = [Search(recipe, self.question, start) for recipe in seeds if not self.entry(recipe)]
        self.searcher.run([search for search in new if len(search.wanted()) > 1])
        for search in new:
            self.enter(search)
        seeds = {recipe: count for recipe, count in seeds.items() if self.entry(recipe)}
        self._trials(seeds)
        for _ in range(_MOST_RETREATS):
            if not (retreated := {r: count for r, count in seeds.items() if self._retreat(r)}):
                return
            self._trials(retreated)

    def enter(self, search: Search) -> None:
        """Adds a recipe to the inquiry, at its best rate or else its lowest."""
        recipe = search.recipe
        if search.crash and search.best is None:
            self.failures[recipe.title, recipe.width_factor] = search.crash
        elif not self.entry(recipe):
            rate = search.best or min(search.tried or search.wanted())
            rounds = self.inquiry.rounds * recipe.stretch
            self.inquiry.entries.append(
                Entry(recipe.role, recipe.title, recipe.width_factor, rounds, rate, search.scores())
            )

    def _by_seed(self, recipe: Recipe, rate: float, count: int) -> list[Cells]:
        seeds = recipe.request.first_seeds(max(count, self.seeds_of(recipe)))
        return [recipe.trial_cells(rate, self.inquiry.rounds, seed) for seed in seeds]

    def _trials(self, seeds: Mapping[Recipe, int]) -> None:
        """Runs seed after seed, so that the deadline leaves whole pairs at every width."""
        columns = []
        for recipe, count in seeds.items():
            entry = self.entry(recipe)
            assert entry
            columns.append(self._by_seed(recipe, entry.rate, count))
            entry.cells = [name for cells in columns[-1] for name in cells]
        self.save()
        rows = itertools.zip_longest(*columns, fillvalue={})
        cells = {name: cell for row in rows for own in row for name, cell in own.items()}
        self._runs |= self.lab.run(RUNS, cells)

    def _retreat(self, recipe: Recipe) -> bool:
        """Moves to a lower rate if some seed diverged at the chosen one. No test score is read."""
        entry = self.entry(recipe)
        assert entry
        if not any(self._runs[name].state is State.DIVERGED for name in entry.cells):
            return False
        if entry.rate <= min(recipe.allowed_rates or [0]) or not any(
            score is not None for _, score in entry.tried
        ):
            return False
        search = Search(recipe, self.question, entry.rate)
        search.tried = {rate: None for rate, _ in entry.tried if rate >= entry.rate}
        self.searcher.run([search])
        if search.best is None or not search.best < entry.rate:
            return False
        _LOG.info("A seed diverged at the rate %g, so %g is used.", entry.rate, search.best)
        entry.rate, entry.tried = search.best, search.scores()
        return True
