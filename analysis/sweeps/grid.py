"""Expands a grid of settings into a sweep's cells, and names their folders."""

import dataclasses
import hashlib
import itertools
import math
import os
import urllib.parse
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from analysis.settings import NAMES, Settings
from tff_wide import fields
from tff_wide.algorithms import ALGORITHMS, OPTION_NAMES
from tff_wide.errors import UserError

MOST_CELLS = 10_000
_LONGEST_NAME = 200
_FIELDS = {field.name: field for field in dataclasses.fields(Settings)}

Grid = Mapping[str, Sequence[Any]]


def expand(settings: Settings, grid: Grid, seeds: int) -> dict[str, Settings]:
    """The cells by name. A value that a cell cannot use, like α under iid, makes no new cell."""
    axes = checked_axes(settings, grid, fields.count("seeds", seeds))
    made = []
    for values in itertools.product(*axes.values()):
        changes = dict(zip(axes, values, strict=True))
        cleared = _of_other_cells(vars(settings) | changes, axes)
        cell = settings.replace(**changes | _defaults(cleared))
        made.append((cell, cell.ignored() | cleared))
    unused_by_all = set.intersection(*(cell.ignored() for cell, _ in made))
    cells: dict[str, Settings] = {}
    for cell, unused in made:
        # A shared α stays, so that a table's rows can be told apart by it, and so does a setting
        # that no cell uses, so that it is warned of.
        shared = {name: getattr(settings, name) for name in unused & {"alpha", *unused_by_all}}
        cell = cell.replace(**_defaults(unused) | shared)
        name = name_of({key: _label(cell, key, axes[key]) for key in axes if key not in unused})
        cells[name] = cell
    return cells


def idle_flags(cells: Collection[Settings], given: Collection[str] = ()) -> list[str]:
    """A sentence for each setting that no cell reads, if it was changed or is among `given`."""
    said = [
        {sentence.split()[0]: sentence for sentence in c.idle_flags() + c.idle_defaults(given)}
        for c in cells
    ]
    return [sentence for flag, sentence in said[0].items() if all(flag in s for s in said)]


def name_of(changes: Mapping[str, Any]) -> str:
    """A folder name. Users' text is escaped, so it cannot leave the sweep's folder."""

    def text(value: Any) -> str:
        return urllib.parse.quote("+".join(value) if isinstance(value, tuple) else str(value), "+")

    return shortened(",".join(f"{key}={text(value)}" for key, value in changes.items()))


def shortened(name: str) -> str:
    if len(name) <= _LONGEST_NAME:
        return name
    return f"{name[:_LONGEST_NAME]}-{hashlib.sha256(name.encode()).hexdigest()[:12]}"


def checked_axes(settings: Settings, grid: Grid, seeds: int) -> dict[str, list[Any]]:
    """The grid's values and the seeds, converted and checked."""
    if not isinstance(grid, Mapping):
        raise UserError(f"--grid must map settings to lists of values, not be {grid!r}.")
    if unknown := [name for name in grid if name not in NAMES]:
        raise UserError(f"--grid names {unknown[0]!r}, which is not a setting of train.")
    if "seed" in grid and seeds > 1:
        raise UserError(f"--seeds must be 1 with --grid=seed=..., not {seeds}.")
    axes = {name: _listed(name, values) for name, values in grid.items()}
    axes.setdefault("seed", range(settings.seed, settings.seed + seeds))
    for name in ("rounds", "threads", "checkpoint_every", "data_dir"):
        if len(axes.get(name, ())) > 1:
            raise UserError(f"--grid cannot vary {name}, as that makes no different run.")
    count = math.prod(len(values) for values in axes.values())
    if not 0 < count <= MOST_CELLS:
        raise UserError(
            f"--grid and --seeds make {count:,} cells; a sweep takes 1 to {MOST_CELLS:,}."
        )
    return {k: [fields.checked(_FIELDS[k], v) for v in values] for k, values in axes.items()}


def _listed(name: str, values: Any) -> Sequence[Any]:
    """An axis's values. Text, a number, or a table given as the data set is one value."""
    is_table = hasattr(values, "columns") or isinstance(values, Mapping)
    if isinstance(values, str | bytes | os.PathLike) or not isinstance(values, Iterable):
        return [values]
    if is_table and _FIELDS[name].metadata["objects"]:
        return [values]
    return values if isinstance(values, Sequence) else list(values)


def _of_other_cells(values: Mapping[str, Any], axes: Grid) -> set[str]:
    """The settings that this cell would refuse but another cell of the grid takes."""
    method = ALGORITHMS[values["algorithm"]]
    others = [ALGORITHMS[algorithm] for algorithm in axes.get("algorithm", ())]
    taken = {name for name in OPTION_NAMES if any(name in other.options for other in others)}
    cleared = taken - method.options.keys()
    if method.pools and others:
        cleared.add("clients_per_round")
    if values["client_optimizer"] == "adam" and "sgd" in axes.get("client_optimizer", ()):
        cleared.add("momentum")
    return cleared


def _defaults(names: Iterable[str]) -> dict[str, Any]:
    return {name: _FIELDS[name].default for name in names}


def _label(cell: Settings, name: str, axis: Sequence[Any]) -> Any:
    """A cell's value as its name shows it. Objects of one name, like two tables, are numbered."""
    value = getattr(cell, name)
    if isinstance(value, fields.InMemory):
        namesakes = [other for other in axis if str(other) == str(value)]
        return value.strip("<>") + (f"-{namesakes.index(value) + 1}" if namesakes[1:] else "")
    return value
