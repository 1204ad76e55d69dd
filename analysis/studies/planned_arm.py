"""An arm that a study means to run, its cells, and waiting for their results."""

import dataclasses
import functools
import hashlib
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self, TypeVar

from analysis import ways
from analysis.results.load import Replicate, Run
from analysis.results.study_file import FINAL, REFERENCES, RUNS, SEARCH, StoredArm
from analysis.settings import Settings
from analysis.studies.request import Request
from analysis.sweeps import grid
from tasks.split import clients
from tff_wide.storage.run_folder import SHARED

_COSTLY = 16  # the width factor from which one replicate scores a rate
_UNNAMED = ("aggregator", "probes")
_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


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
        final: The name of its fit on all rows, once that has finished.
    """

    request: Request
    way: ways.Way
    width_factor: float
    length: int
    rate: float | None = None
    values: dict[str, object] = dataclasses.field(default_factory=dict)
    base: "PlannedArm | None" = None
    tried: Sequence[tuple[float, float | None]] = ()
    count: int = 0
    final: str | None = None

    def but(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    @property
    def rate_flag(self) -> str:
        if self.base:
            return "personalize_rate"
        scaled = "eta0" in self.request.allowed and "learning_rate" not in self.request.allowed
        return "eta0" if scaled or math.isinf(self.width_factor) else "learning_rate"

    @property
    def given_rates(self) -> Sequence[float]:
        return self.request.allowed.get(self.rate_flag, ())

    @property
    def searched(self) -> tuple[dict[str, Sequence[object]], str | None]:
        """The values to search beside its rate, and the one of them that needs a rate for each."""
        values = self.request.values_of(self.way)
        if "epsilon" in self.values:
            values.pop("privacy_clip", None)
        return values, "privacy_clip" if "privacy_clip" in values else self.way.own_rates

    @property
    def _has_gap(self) -> bool:
        return self.way is ways.OWN and self.values.keys().isdisjoint(("new_clients", "epsilon"))

    def without_privacy(self) -> Self:
        """To be searched anew."""
        values = {name: value for name, value in self.values.items() if name != "privacy_clip"}
        return self.but(values=values | {"epsilon": "none"}, tried=(), final=None)

    @property
    def expected_refusal(self) -> str | None:
        """The code of a refusal that only says that this arm does not suit the data or model."""
        if self.way in ways.MESSAGES:
            return "unsuited_message"
        return "no_limit" if math.isinf(self.width_factor) and not self.way.solves else None

    @property
    def rounds(self) -> int:
        if self.base:
            return self.base.rounds
        same = not self.way.stretches or self.request.fixed & {"rounds", "learning_rate_decay"}
        return self.length * (1 if same else self.request.settings.local_steps)

    def search_cells(self) -> list[Cell]:
        """The runs that score its rate. Infinite width shares its first gap's costly features."""
        request, infinite = self.request, math.isinf(self.width_factor)
        replicates = request.replicates(1) if infinite else request.search_replicates
        replicates = replicates[: 1 if self.width_factor >= _COSTLY else None]
        return [self._cell(SEARCH, replicate) for replicate in replicates]

    def cells(self) -> list[Cell]:
        """Its runs, replicate by replicate. The user's own way has a control for each."""
        sweep = REFERENCES if self.way is ways.TREES else RUNS
        sides = (False, True) if self._has_gap else (False,)
        replicates = self.request.replicates(self.count)
        return [self._cell(sweep, replicate, side) for replicate in replicates for side in sides]

    def newcomer_cells(self) -> list[Cell]:
        """Its first replicate again, without each group of the clients in turn."""
        data, first = self.request.task.data, Replicate(self.request.settings.seed)
        tested = clients.groups_of(data.sizes)[data.test_owners[data.test_owners >= 0]]
        without = (self.but(values=self.values | {"new_clients": g}) for g in {*tested.tolist()})
        return sorted((arm._cell(RUNS, first) for arm in without), key=lambda cell: cell.name)

    def final_cells(self, calibration: tuple[str, ...], shared: "PlannedArm | None") -> list[Cell]:
        """Its fit on all rows and, inside that, the fit of any `shared` arm for new clients."""
        fits = {self: self._on_all_rows() | {"calibration": calibration}}
        fits |= {shared: shared._on_all_rows()} if shared else {}
        digest = hashlib.sha256(repr([self.request.prefix, *fits.values()]).encode()).hexdigest()
        name = f"{self.way.id}-{digest[:8]}"
        named = zip((name, f"{name}/{SHARED}"), fits.items(), strict=False)
        return [Cell(FINAL, name, arm.rounds, arm, changes) for name, (arm, changes) in named]

    def _on_all_rows(self) -> dict[str, object]:
        request = self.request
        cell = self._cell(RUNS, request.replicates(1)[0])
        changes = cell.changes | {"probes": ()}
        changes.pop("noise_seed", None)
        changes |= dict.fromkeys(("folds", "test_seed", "test_per_class", "final_eval_every"))
        changes |= {} if self.way.solves else {"eval_every": self.rounds}
        changes |= {} if request.task.has_test_set else {"test_fraction": 0}
        keeps_validation = cell.settings.sends_outputs and cell.settings.anchors == "validation"
        return changes | {"fold": 0} | ({} if keeps_validation else {"validation_fraction": 0})

    def stored(self) -> StoredArm:
        names, base = [cell.name for cell in self.cells()], self.base.way.id if self.base else None
        facts = self.way.id, self.width_factor, self.rounds, self.rate, list(self.tried)
        return StoredArm(*facts, names, base, self.final)

    @functools.cached_property
    def _key(self) -> tuple[object, ...]:
        base = self.base and self.base._key
        return self.way, self.width_factor, self.length, self.rate, *self.values.items(), base

    def _cell(self, sweep: str, replicate: Replicate, control: bool = False) -> Cell:
        """Each is made once, as the policy asks for them all at each of its calls."""
        if (key := (self._key, sweep, replicate, control)) not in self.request.memo:
            self.request.memo[key] = self._new_cell(sweep, replicate, control)
        return self.request.memo[key]

    def _new_cell(self, sweep: str, replicate: Replicate, control: bool) -> Cell:
        request, rounds = self.request, self.rounds
        named = {**request.ways[self.way], **self.values}  # what its folder's name shows
        if self.base:
            origin, named = self.base._cell(sweep, replicate), named | {self.rate_flag: self.rate}
            name = grid.joined(origin.name, grid.name_of({"rounds": rounds} | named))
            return Cell(sweep, name, rounds, self, origin.changes | named, origin)
        if sweep != REFERENCES and not self.way.solves:
            named |= {"width_factor": self.width_factor, self.rate_flag: self.rate}
            if math.isinf(self.width_factor) and request.limit_rank:
                named["kernel_rank"] = request.limit_rank
            # The runs that choose the length have none in their name, and are extended.
            is_fixed = "rounds" in request.fixed or request.settings.epsilon
            if sweep == RUNS or is_fixed or self.way is not ways.OWN:
                named["rounds"] = rounds
        named |= {"folds": request.folds, "fold": replicate.fold} if request.folds > 1 else {}
        named |= {"seed": replicate.seed} | ({"shuffle_clients": True} if control else {})
        changes = {"learning_rate": None, "eta0": None, "rounds": rounds, **self._measures(sweep)}
        if request.settings.has_secret and "epsilon" not in self.values:
            changes["noise_seed"] = replicate.seed
        name = grid.name_of({k: v for k, v in named.items() if v is not None and k not in _UNNAMED})
        return Cell(sweep, grid.joined(request.prefix, name), rounds, self, changes | named)

    def _measures(self, sweep: str) -> dict[str, object]:
        """Only the user's own way is probed, and judged by its curves. A search reads their end."""
        rounds, is_own = self.rounds, self._has_gap
        if self.way.solves:
            return {}
        if not is_own:
            twice = sweep == SEARCH and self.way is not ways.ALONE
            spacing = {"eval_every": max(9 * rounds // 10, 1) if twice else rounds}
        elif sweep == SEARCH:
            spacing = {"eval_every": self.request.search_spacing}
        else:
            spacing = {"eval_every": max(rounds // 10, 1), "final_eval_every": max(rounds // 60, 1)}
        free = {name: value for name, value in spacing.items() if name not in self.request.fixed}
        return {**free} if is_own and sweep == RUNS else {**free, "probes": ()}


Results = Mapping[Cell, Run]  # of the cells that have ended


class Waiting(Exception):
    """The cells that must end before anything more can be decided."""

    def __init__(self, cells: Iterable[Cell]) -> None:
        self.cells = list(dict.fromkeys(cells))


def need(cells: Sequence[Cell], results: Results) -> list[Run]:
    """Returns the runs of all these cells, or raises `Waiting`: no decision rests on a part."""
    if missing := [cell for cell in cells if cell not in results]:
        raise Waiting(missing)
    return [results[cell] for cell in cells]


def each(step: Callable[[_Item], _Result], items: Iterable[_Item]) -> list[_Result]:
    """Maps a step over items that do not depend on each other. They wait for cells together."""
    done, cells = [], []
    for item in items:
        try:
            done.append(step(item))
        except Waiting as waiting:
            cells += waiting.cells
    if cells:
        raise Waiting(cells)
    return done
