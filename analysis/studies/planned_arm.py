"""An arm that a study means to run, and its cells."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, Self

from analysis import ways
from analysis.results.load import Replicate
from analysis.results.study_file import REFERENCES, RUNS, SEARCH, StoredArm
from analysis.settings import Settings
from analysis.studies.request import Request
from analysis.sweeps import grid
from analysis.ways import Method, Way


@dataclasses.dataclass(frozen=True)
class Cell:
    """A run that a study needs. The first three fields tell it from any other.

    Attributes:
        sweep: The folder of the study that holds it.
        changes: How it differs from the request's settings.
        origin: For personal models, the cell whose finished run can be copied and not repeated.
    """

    sweep: str
    name: str
    rounds: int
    arm: "PlannedArm" = dataclasses.field(compare=False, repr=False)
    changes: dict[str, object] = dataclasses.field(compare=False, repr=False)
    origin: "Cell | None" = dataclasses.field(default=None, compare=False, repr=False)

    @functools.cached_property
    def settings(self) -> Settings:
        return self.arm.request.settings.replace(**self.changes)


@dataclasses.dataclass(frozen=True, eq=False)
class PlannedArm:
    """A way of training at one width.

    Attributes:
        length: The rounds of the user's own training.
        values: Of the settings that its way searches beside the rate.
        base: For personal models, the arm whose model they go on from.
        tried: Each rate that its search tried, with its validation score, or None if it diverged.
        count: The replicates that it has.
    """

    request: Request
    way: Way
    width_factor: float
    length: int
    rate: float | None = None
    values: dict[str, object] = dataclasses.field(default_factory=dict)
    base: "PlannedArm | None" = None
    tried: Sequence[tuple[float, float | None]] = ()
    count: int = 0

    def but(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    @property
    def rate_flag(self) -> str:
        if self.base:
            return "personalize_rate"
        scaled = "eta0" in self.request.allowed and "learning_rate" not in self.request.allowed
        return "eta0" if scaled or math.isinf(self.width_factor) else "learning_rate"

    @property
    def rounds(self) -> int:
        if self.base:
            return self.base.rounds
        same = not self.way.stretches or self.request.fixed & {"rounds", "learning_rate_decay"}
        return self.length * (1 if same else self.request.settings.local_steps)

    def search_cells(self) -> list[Cell]:
        """The runs that score its rate.

        Infinite width's features are dear and it decides nothing, so it searches on the rows of
        its first gap, whose features it shares.
        """
        if (key := (SEARCH, self._key)) not in (known := self.request.memo):
            request, infinite = self.request, math.isinf(self.width_factor)
            replicates = request.replicates(1) if infinite else request.search_replicates
            known[key] = [self._cell(SEARCH, replicate) for replicate in replicates]
        return known[key]

    def cells(self) -> list[Cell]:
        """Its runs, replicate by replicate. The user's own way has a control for each."""
        if (key := (self.count, self._key)) not in (known := self.request.memo):
            sweep = REFERENCES if self.way is ways.TREES else RUNS
            sides = (False, True) if self.way is ways.OWN else (False,)
            replicates = self.request.replicates(self.count)
            known[key] = [self._cell(sweep, one, side) for one in replicates for side in sides]
        return known[key]

    def stored(self) -> StoredArm:
        names, base = [cell.name for cell in self.cells()], self.base.way.id if self.base else None
        facts = self.way.id, self.width_factor, self.rounds, self.rate, list(self.tried)
        return StoredArm(*facts, names, base)

    @property
    def _key(self) -> tuple[object, ...]:
        """All that a replicate's cells depend on. The policy asks for them at each of its calls."""
        base = self.base and self.base._key
        return self.way, self.width_factor, self.length, self.rate, *self.values.items(), base

    def _cell(self, sweep: str, replicate: Replicate, control: bool = False) -> Cell:
        request, rounds = self.request, self.rounds
        own = {**request.ways[self.way], **self.values}
        if self.base:
            origin, own = self.base._cell(sweep, replicate), own | {self.rate_flag: self.rate}
            name = f"{origin.name},{grid.name_of({'rounds': rounds} | own)}"
            return Cell(sweep, grid.shortened(name), rounds, self, origin.changes | own, origin)
        if sweep != REFERENCES:
            own |= {"width_factor": self.width_factor, self.rate_flag: self.rate}
            # The runs that choose the length have none in their name, and are extended.
            if sweep == RUNS or "rounds" in request.fixed or self.way is not ways.OWN:
                own["rounds"] = rounds
        own |= {"folds": request.folds, "fold": replicate.fold} if request.folds > 1 else {}
        own |= {"seed": replicate.seed} | ({"shuffle_clients": True} if control else {})
        shown = {name: value for name, value in own.items() if value is not None}
        name = ",".join(filter(None, (request.prefix, grid.name_of(shown))))
        spacing = self._spacing(sweep)
        changes: dict[str, object] = {"learning_rate": None, "eta0": None, "rounds": rounds}
        changes |= {name: value for name, value in spacing.items() if name not in request.fixed}
        return Cell(sweep, grid.shortened(name), rounds, self, changes | own)

    def _spacing(self, sweep: str) -> dict[str, int]:
        """Only the user's own way is judged by its curves. A search reads the last fifth."""
        rounds = self.rounds
        if self.way is not ways.OWN:
            twice = sweep == SEARCH and self.way.method is not Method.ALONE
            return {"eval_every": max(9 * rounds // 10, 1) if twice else rounds}
        if sweep == SEARCH:
            return {"eval_every": self.request.spacing}
        return {"eval_every": max(rounds // 10, 1), "final_eval_every": max(rounds // 60, 1)}
