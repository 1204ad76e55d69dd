"""What the user fixed, and what a study is left to decide."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

from analysis.reporting.text.commands import as_flags, grid_flag
from analysis.results.variants import RATES, SPLITS, split_title
from analysis.settings import NAMES, Settings
from analysis.sweeps import grid as grids
from analysis.sweeps.grid import Grid
from tasks.source import Source
from tff_wide import fields
from tff_wide.errors import UserError

WIDTHS = (1, 4, 16, math.inf)
# Settings that a study would change, so that giving one at its default still fixes it.
DECIDED = {"width_factor", "rounds", "local_steps", "algorithm", "partition", "alpha"}
DECIDED |= {"validation_fraction", "eval_every"}
_OWN_AXES = ("width_factor", "seed", *RATES)
_VALIDATION_ROWS = 2000
_FIELDS = {field.name: field for field in dataclasses.fields(Settings)}


@dataclasses.dataclass(frozen=True)
class Request:
    """One non-IID setting to study.

    Attributes:
        title: Its name in a report.
        prefix: The start of its cells' folder names.
        settings: What its cells share.
        fixed: The names of the settings that the user gave.
        widths: The width factors to begin with, narrowest first.
        rates: The values that the user allows, by `learning_rate` or `eta0`.
        seeds: The user's seeds, or none if the study decides how many.
    """

    title: str
    prefix: str
    settings: Settings
    fixed: frozenset[str]
    widths: tuple[float, ...]
    rates: dict[str, list[float]]
    seeds: tuple[int, ...]

    def first_seeds(self, count: int) -> list[int]:
        """The seeds that measure gaps: the user's, or else this many."""
        return list(self.seeds or range(self.settings.seed, self.settings.seed + count))

    def search_seeds(self, count: int) -> list[int]:
        """Seeds that measure no gap, so that a lucky run cannot both win and be counted."""
        first = max(self.seeds, default=self.settings.seed) + 1000
        return list(range(first, first + count))


class Given:
    """The user's settings, grid and seeds. A setting that is not at its default counts as given."""

    def __init__(self, settings: Settings, grid: Grid, seeds: int | None) -> None:
        self._axes = grids.checked_axes(
            settings, grid, 1 if seeds is None else fields.count("seeds", seeds)
        )
        if seeds is None and "seed" not in grid:
            del self._axes["seed"]
        self._settings, self._seeds = settings, seeds
        self._changed = {
            name: value
            for name, value in vars(settings).items()
            if value != _FIELDS[name].default and name not in grid
        }

    def flags(self) -> list[str]:
        """The settings as flags, without the grid."""
        single = {k: values[0] for k, values in self._axes.items() if len(values) == 1}
        values = {k: v for k, v in single.items() if k != "seed"} | self._changed
        return as_flags({name: values[name] for name in NAMES if name in values})

    def grid_flags(self) -> list[str]:
        axes = {name: values for name, values in self._axes.items() if len(values) > 1}
        if self._seeds is None and "seed" in self._axes:
            axes["seed"] = self._axes["seed"]
        elif self._seeds:
            axes.pop("seed", None)
        counted = [f"--seeds={self._seeds}"] if self._seeds else []
        return [grid_flag(name, values) for name, values in axes.items()] + counted

    def requests(self, read: Callable[[Settings], Source]) -> list[Request]:
        """A request for each non-IID setting of the grid. `read` gives a setting's data."""
        fixed = frozenset({*self._axes, *self._changed})
        widths = sorted(set(self._values("width_factor") or WIDTHS))
        if math.isinf(widths[0]):
            raise UserError("A study needs a finite --width_factor, as it never recommends inf.")
        rates = {name: sorted(set(values)) for name in RATES if (values := self._values(name))}
        base = self._settings.replace(width_factor=widths[0])
        if "partition" not in fixed:
            base = base.replace(partition="dirichlet")
        others = {k: values for k, values in self._axes.items() if k not in _OWN_AXES}
        varied = [name for name, values in others.items() if len(values) > 1]
        found = []
        for cell in grids.expand(base, others, 1).values():
            if cell.partition == "iid" or cell.shuffle_clients or not cell.method.federates:
                continue  # a study makes its own controls and baselines
            cell = _completed(cell, read(cell), fixed)
            own = {k: getattr(cell, k) for k in varied if k not in cell.ignored()}
            named = [f"{k}={v}" for k, v in own.items() if k not in SPLITS and v is not None]
            title = ", ".join([*named, split_title(vars(cell))])
            seeds = tuple(dict.fromkeys(self._axes.get("seed", ())))
            prefix = grids.name_of(own)
            found.append(Request(title, prefix, cell, fixed, tuple(widths), rates, seeds))
        if not found:
            raise UserError(
                "A study needs a non-IID --partition and a federated --algorithm, without "
                "--shuffle_clients. It adds the IID control and the baselines itself."
            )
        if len({request.prefix for request in found}) < len(found):
            raise UserError("--grid has two objects of one name. Study each in its own folder.")
        return found

    def _values(self, name: str) -> list[Any]:
        return self._axes.get(name) or ([self._changed[name]] if name in self._changed else [])


def _completed(cell: Settings, source: Source, fixed: frozenset[str]) -> Settings:
    """With the default split, one test set for all seeds, and rows for validation."""
    changes: dict[str, object] = {}
    own_clients = source.client_train is not None and cell.clients in (None, source.default_clients)
    if own_clients and not fixed & {"partition", "alpha"}:
        changes["partition"] = "natural"
    if cell.test_seed is None and (source.x_test is None or cell.test_per_class):
        changes["test_seed"] = cell.seed
    if "validation_fraction" not in fixed:
        rows = _VALIDATION_ROWS if cell.train_per_class else len(source.x_train)
        changes["validation_fraction"] = min(max(round(_VALIDATION_ROWS / rows, 2), 0.05), 0.2)
    return cell.replace(**changes)
