"""Searches learning rates by their validation scores on the non-IID split."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

from analysis.inference import constant_guess, convergence
from analysis.results.load import Run
from analysis.results.question import Question
from analysis.results.study_file import SEARCH
from analysis.studies.lab import Lab
from analysis.studies.recipes import Cells, Recipe
from tff_wide.metrics import LOSS
from tff_wide.storage.status import State

LADDER = [float(f"{digit}e{power}") for power in range(-9, 7) for digit in (1, 3)]
_MOST_RATES = 14
_TIED_ROWS = 3


class Tried(NamedTuple):
    """How a rate did on the validation rows, as means over the search's seeds.

    Attributes:
        score, loss: Over the last fifth of the rounds.
        tie: A score that is behind by less than this is as good.
        rising: Whether the score was still improving.
        learned: Whether it beats a constant guess at all.
    """

    score: float
    loss: float
    tie: float
    rising: bool
    learned: bool


@dataclasses.dataclass
class Search:
    """The search for one recipe's rate, at one length.

    Attributes:
        start: The rate around which it begins.
        tried: By rate. A rate that failed has None.
        crash: Why a run crashed, if one did.
    """

    recipe: Recipe
    question: Question
    start: float
    tried: dict[float, Tried | None] = dataclasses.field(default_factory=dict)
    crash: str = ""

    @property
    def best(self) -> float | None:
        """Of the rates that tie for the best score, the one with the lowest loss.

        On few validation rows a score alone would often pick a rate that overfits.
        """
        found = {rate: tried for rate, tried in self.tried.items() if tried}
        if not found:
            return None
        metric, scores = self.question.metric, [tried.score for tried in found.values()]
        top = max(scores) if metric.higher_is_better else min(scores)
        tied = [
            r
            for r, t in found.items()
            if t.score == top or (top and metric.gap(top, t.score) < t.tie)
        ]
        return min(tied, key=lambda rate: (found[rate].loss, abs(math.log(rate / self.start))))

    @property
    def flat(self) -> bool:
        """Whether the best rate's score has stopped improving."""
        found = self.tried.get(self.best or 0)
        return not (found and found.rising)

    def wanted(self) -> list[float]:
        """The rates to try next. There are none once the best has a tried one on each side."""
        if (allowed := self.recipe.allowed_rates) is not None:
            return [rate for rate in allowed if rate not in self.tried]
        if self.crash or len(self.tried) >= _MOST_RATES:
            return []
        if not self.tried:
            near = neighbours(self.start, 1)
        elif (best := self.best) is None:
            near = neighbours(min(self.tried), 2)[:2]
        elif (found := self.tried[best]) and found.learned:
            near = neighbours(best, 1)
        else:  # nothing learns, so the scores point nowhere
            near = neighbours(self.start, 3) + neighbours(best, 1)
        return sorted({rate for rate in near if rate not in self.tried})

    def scores(self) -> list[tuple[float, float | None]]:
        return [
            (rate, found.score if found else None) for rate, found in sorted(self.tried.items())
        ]


def neighbours(rate: float, reach: int) -> list[float]:
    """The ladder's nearest rate, and `reach` more on each side of it."""
    index = min(range(len(LADDER)), key=lambda i: abs(math.log(LADDER[i] / rate)))
    return LADDER[max(index - reach, 0) : index + reach + 1]


@dataclasses.dataclass(frozen=True)
class Searcher:
    """Runs searches side by side.

    Attributes:
        seeds: How many runs score each rate.
        spacing: Rounds between their measurements.
    """

    lab: Lab
    rounds: int
    seeds: int
    spacing: int

    def cells(self, recipe: Recipe, rates: Sequence[float]) -> Cells:
        return {
            name: cell
            for rate in rates
            for name, cell in recipe.search_cells(
                rate, self.rounds, self.seeds, self.spacing
            ).items()
        }

    def seconds(self, searches: Sequence[Search]) -> float:
        """Roughly how long these searches need, with one widening each."""
        cells = [self.cells(search.recipe, search.wanted()) for search in searches]
        return 4 / 3 * self.lab.seconds(SEARCH, {k: v for own in cells for k, v in own.items()})

    def run(self, searches: Sequence[Search]) -> None:
        """Tries rates until no search wants another."""
        while wanted := [(search, rate) for search in searches for rate in search.wanted()]:
            cells = [self.cells(search.recipe, [rate]) for search, rate in wanted]
            runs = self.lab.run(SEARCH, {k: v for own in reversed(cells) for k, v in own.items()})
            for (search, rate), own in zip(wanted, cells, strict=True):
                ended = [runs[name] for name in own]
                rounds = self.rounds * search.recipe.stretch
                search.tried[rate] = _score(ended, rounds, search.question)
                search.crash = next(
                    (r.reason for r in ended if r.state is State.CRASHED), search.crash
                )


def _score(runs: Sequence[Run], rounds: int, question: Question) -> Tried | None:
    if not all(run.finished for run in runs):
        return None
    metric = question.metric
    scores, losses = (
        convergence.mean_curve(runs, known.column("validation")).loc[:rounds]
        for known in (metric, LOSS)
    )
    if scores.empty:  # such as the AUC of rows of one class
        return None
    score, loss = (float(c[5 * c.index > 4 * c.index[-1]].mean()) for c in (scores, losses))
    constant = constant_guess.constant_score(runs[0], metric)
    learned = score > constant if metric.higher_is_better else score < constant
    config = runs[0].config
    held_out = runs[0].settings["validation_fraction"]
    rows = round((config.train_examples or 0) * held_out / (1 - held_out))
    tie = _TIED_ROWS / max(rows, 1) / math.sqrt(len(runs))
    rising = convergence.still_improving(scores, question, rows)
    return Tried(score, loss, tie, rising, learned) if math.isfinite(score + loss) else None
