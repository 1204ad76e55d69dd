"""Expands a grid of settings into a sweep's cells, and names their folders."""

import dataclasses
import hashlib
import itertools
import logging
import math
import os
import re
import urllib.parse
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from analysis.settings import Settings
from tasks.settings import DATASETS
from tff_wide import fields
from tff_wide.errors import UserError
from tff_wide.methods import method_of
from tff_wide.settings import FAMILIES, ModelSettings

MOST_CELLS = 10_000
MODEL_ARGUMENT = "model."  # begins an axis over one of --model_args
DEFAULTS = {field.name: field.default for field in dataclasses.fields(Settings)}
_FIELDS = {field.name: field for field in dataclasses.fields(Settings)}
_LONGEST_NAME = 200
_LOG = logging.getLogger(__name__)

Grid = Mapping[str, Sequence[Any]]


def expand(settings: Settings, grid: Grid, seeds: int) -> dict[str, Settings]:
    """Returns the cells by name. A value that a cell cannot use, like α under iid, makes none."""
    axes = checked_axes(settings, grid, fields.count("seeds", seeds))
    made = []
    for values in itertools.product(*axes.values()):
        changes = dict(zip(axes, values, strict=True))
        cleared = _of_other_cells(vars(settings) | changes, axes)
        cell = _changed(settings, changes, cleared)
        made.append((cell, cell.ignored() | cleared))
    # A shared α stays, so that a table's rows can be told apart by it, and so does a setting that
    # no cell uses, so that it is warned of.
    shared = {"alpha", *set.intersection(*(cell.ignored() for cell, _ in made))}
    cells = {}
    for cell, unused in made:
        cell = cell.replace(
            **{
                k: getattr(settings if k in shared else Settings, k)
                for k in unused & _FIELDS.keys()
            }
        )
        cells[name_of(labels(cell, {k: axes[k] for k in axes if k not in unused}))] = cell
    return cells


def idle_flags(cells: Collection[Settings], given: Collection[str] = ()) -> list[str]:
    """Returns a sentence for each setting that no cell reads, if it was changed or is `given`."""

    def causes(cell: Settings) -> dict[str, str]:
        named = cell.ignored().intersection(given)
        return {k: v for k, v in cell.idle().items() if k in named or vars(cell)[k] != DEFAULTS[k]}

    first, *others = map(causes, cells)
    idle = [name for name in first if all(name in other for other in others)]
    return [f"--{name} has no effect {first[name]}." for name in idle]


def warn_of_idle_flags(cells: Collection[Settings], given: Collection[str] = ()) -> None:
    for sentence in idle_flags(cells, given):
        _LOG.warning(sentence)


def labels(cell: Settings, axes: Grid) -> dict[str, Any]:
    """Returns a cell's value on each axis. Objects of one name, like two lambdas, are numbered."""

    def label(value: Any, axis: Iterable[Any]) -> Any:
        if isinstance(value, tuple):
            return tuple(label(item, itertools.chain(*axis)) for item in value)
        if not isinstance(value, fields.InMemory):
            return value
        name = value.strip("<>")
        namesakes = [other for other in dict.fromkeys(axis) if str(other).strip("<>") == name]
        return f"{name}-{namesakes.index(value) + 1}" if namesakes[1:] else name

    values = vars(cell) | {MODEL_ARGUMENT + k: str(v) for k, v in cell.model_arguments.items()}
    return {name: label(values.get(name), axis) for name, axis in axes.items()}


def name_of(changes: Mapping[str, Any]) -> str:
    """Returns a folder's name. Users' text is escaped, so it cannot leave the sweep's folder."""

    def text(value: Any) -> str:
        return urllib.parse.quote("+".join(value) if isinstance(value, tuple) else str(value), "+")

    return joined(*(f"{key}={text(value)}" for key, value in changes.items()))


def joined(*parts: str) -> str:
    """Returns the parts as one folder's name, which ends in a hash if it would be too long."""
    name = ",".join(filter(None, parts))
    if len(name) <= _LONGEST_NAME:
        return name
    return f"{name[:_LONGEST_NAME]}-{hashlib.sha256(name.encode()).hexdigest()[:12]}"


def checked_axes(settings: Settings, grid: Grid, seeds: int) -> dict[str, list[Any]]:
    """Returns the grid's values and the seeds, converted and checked."""
    if not isinstance(grid, Mapping):
        raise UserError(f"--grid must map settings to lists of values, not be {grid!r}.")
    for name in grid:
        if name not in _FIELDS and not re.fullmatch(r"model\.\w+", str(name)):
            raise UserError(f"--grid names {name!r}, which is not a setting of train.")
    if "seed" in grid and seeds > 1:
        raise UserError(f"--seeds must be 1 with --grid=seed=..., not {seeds}.")
    axes = {name: _listed(name, values) for name, values in grid.items()}
    axes.setdefault("seed", range(settings.seed, settings.seed + seeds))
    for name in ("rounds", "threads", "checkpoint_every", "data_dir"):
        if len(axes.get(name, ())) > 1:
            raise UserError(f"--grid cannot vary {name}, as that makes no different run.")
    if not 0 < (count := math.prod(map(len, axes.values()))) <= MOST_CELLS:
        raise UserError(
            f"--grid and --seeds make {count:,} cells; a sweep takes 1 to {MOST_CELLS:,}."
        )
    return {name: [_checked(name, value) for value in values] for name, values in axes.items()}


def _listed(name: str, values: Any) -> Sequence[Any]:
    """An axis's values. Text, a number, or a table given as the data is one value."""
    is_table = hasattr(values, "columns") or isinstance(values, Mapping)
    is_one = is_table and name in (*DATASETS, "model_args")
    if is_one or isinstance(values, str | bytes | os.PathLike) or not isinstance(values, Iterable):
        return [values]
    return values if isinstance(values, Sequence) else list(values)


def _checked(name: str, value: Any) -> Any:
    if name == "model_args":
        return ModelSettings(model="user:model", model_args=value).model_args
    if name in _FIELDS:
        return fields.checked(_FIELDS[name], value)
    argument = name.removeprefix(MODEL_ARGUMENT)
    given: Any = f"{argument}:{value}" if isinstance(value, str) else {argument: value}
    return ModelSettings(model="user:model", model_args=given).model_arguments[argument]


def _changed(settings: Settings, changes: Mapping[str, Any], cleared: set[str]) -> Settings:
    """A copy with the values of the axes, and with the `cleared` settings at their defaults."""
    plain = {name: value for name, value in changes.items() if name in _FIELDS}
    cell = settings.replace(**plain | {name: DEFAULTS[name] for name in cleared & _FIELDS.keys()})
    axes = changes.keys() - _FIELDS.keys() - cleared
    arguments = {name.removeprefix(MODEL_ARGUMENT): changes[name] for name in axes}
    return cell.replace(model_args=cell.model_arguments | arguments) if arguments else cell


def _of_other_cells(values: Mapping[str, Any], axes: Grid) -> set[str]:
    """The settings and axes that this cell would refuse, but that another of the grid takes."""
    method = method_of(values["algorithm"])
    others = list(map(method_of, axes.get("algorithm", ())))
    cleared = {name for other in others for name in other.options} - method.options.keys()
    if method.pools and others:
        cleared.add("clients_per_round")
    if values["client_optimizer"] == "adam" and "sgd" in axes.get("client_optimizer", ()):
        cleared.add("momentum")
    if values["model"] in FAMILIES and any(map(fields.is_own, axes.get("model", ()))):
        cleared |= {"model_args", *(axes.keys() - _FIELDS.keys())}
    return cleared
