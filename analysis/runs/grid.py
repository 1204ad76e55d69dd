"""Expands a grid of settings into a sweep's cells, and gives each cell its folder."""

import dataclasses
import hashlib
import itertools
import math
import urllib.parse
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from analysis.runs.identity import stored_config
from analysis.settings import NAMES, Settings
from tff_wide import fields
from tff_wide.algorithms import ALGORITHMS, OPTION_NAMES
from tff_wide.errors import UserError
from tff_wide.storage.config import RunConfig
from tff_wide.storage.run_folder import RunFolder

MOST_CELLS = 10_000
_LONGEST_NAME = 200

Grid = Mapping[str, Sequence[Any]]


def cells_in(root: Path, settings: Settings, grid: Grid, seeds: int) -> dict[str, Settings]:
    """A grid's cells, by the names of their folders in `root`."""
    return place(expand(settings, grid, seeds), root)


def expand(settings: Settings, grid: Grid, seeds: int) -> dict[str, Settings]:
    """The cells by name. A value that a cell cannot use, like α under iid, makes no new cell."""
    if unknown := [name for name in grid if name not in NAMES]:
        raise UserError(f"--grid names {unknown[0]!r}, which is not a setting of train.")
    for name in ("rounds", "threads", "checkpoint_every", "data_dir"):
        if len(grid.get(name, ())) > 1:
            raise UserError(f"--grid cannot vary {name}, as that makes no different run.")
    if seeds < 1 or ("seed" in grid and seeds > 1):
        raise UserError(f"--seeds must be at least 1, and 1 with --grid=seed=..., not {seeds}.")
    axes = {**grid, "seed": grid.get("seed", range(settings.seed, settings.seed + seeds))}
    count = math.prod(len(values) for values in axes.values())
    if not 0 < count <= MOST_CELLS:
        raise UserError(
            f"--grid and --seeds make {count:,} cells; a sweep takes 1 to {MOST_CELLS:,}."
        )

    by_name = {field.name: field for field in dataclasses.fields(Settings)}
    axes = {
        name: [fields.checked(by_name[name], v) for v in values] for name, values in axes.items()
    }
    cells = {}
    for values in itertools.product(*axes.values()):
        changes = dict(zip(axes, values, strict=True))
        unused = _unused(vars(settings) | changes, axes)
        changes = {name: value for name, value in changes.items() if name not in unused}
        cleared = {name: None for name in unused if name != "alpha"}
        cells[_name(changes)] = settings.replace(**changes, **cleared)
    return cells


def _unused(values: Mapping[str, Any], axes: Grid) -> list[str]:
    """The settings that this cell ignores but another cell of the grid takes."""
    takes = {
        name: [
            name in ALGORITHMS[algorithm].options
            for algorithm in (values["algorithm"], *axes.get("algorithm", ()))
        ]
        for name in OPTION_NAMES
    }
    unused = [name for name, (own, *others) in takes.items() if not own and any(others)]
    if ALGORITHMS[values["algorithm"]].pools and "algorithm" in axes:
        unused.append("clients_per_round")
    if not values["partition"].startswith("dirichlet"):
        unused.append("alpha")
    return unused


def _name(changes: Mapping[str, Any]) -> str:
    """A folder name. Users' text is escaped, so it cannot leave the sweep's folder."""

    def text(value: Any) -> str:
        return urllib.parse.quote("+".join(value) if isinstance(value, tuple) else str(value), "+")

    name = ",".join(f"{key}={text(value)}" for key, value in changes.items())
    if len(name) > _LONGEST_NAME:
        name = f"{name[:_LONGEST_NAME]}-{hashlib.sha256(name.encode()).hexdigest()[:12]}"
    return name


def place(cells: Mapping[str, Settings], folder: Path) -> dict[str, Settings]:
    """The cells by folder name. One that is stored already keeps its folder, whatever its name."""
    stored: dict[tuple[Any, ...], list[tuple[str, RunConfig]]] = {}
    keys = ("seed", "width_factor", "partition", "algorithm", "local_steps")
    for path in sorted(folder.glob("*/config.json")):
        if config := stored_config(RunFolder(path.parent)):
            stored.setdefault(tuple(map(config.settings.get, keys)), []).append(
                (path.parent.name, config)
            )
    placed = {}
    for name, cell in cells.items():
        candidates = stored.get(tuple(getattr(cell, key) for key in keys), [])
        matches = [found for found, config in candidates if not cell.differences(config)]
        placed[name if name in matches or not matches else matches[0]] = cell
    return placed
