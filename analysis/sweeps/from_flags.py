"""Joins presets and a user's changes into sweeps."""

import logging
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from analysis.settings import Settings
from analysis.sweeps import grid as grids
from analysis.sweeps.grid import Grid
from analysis.sweeps.presets import MINI_MNIST, PRESETS
from tff_wide.errors import UserError
from tff_wide.methods import OPTION_NAMES
from tff_wide.settings import FAMILIES
from tff_wide.storage.manifest import read_manifest
from tff_wide.storage.run_folder import State

_LOG = logging.getLogger(__name__)
_ALTERNATIVES = ({"learning_rate", "eta0"}, {"local_steps", "local_epochs"})
_NEEDED_BY_OTHERS = {"dataset", "eta0"}  # by the flags of a table, and by --width_factor=inf
_DRAWING = {"init", "sigma_w"}
_CHOOSE_DATA = {"dataset", "classes", "train_per_class", "test_per_class", "probe_examples"}


class Sweep(NamedTuple):
    """The arguments of one call of `sweep`, and whether predictions follow it."""

    settings: Settings
    folder: Path
    grid: Grid
    seeds: int
    predict: bool = False
    may_diverge: bool = False


def make_sweep(values: Mapping[str, Any], folder: Path, grid: Grid, seeds: int) -> Sweep:
    """Returns a sweep from flags, of which some may suit only some algorithms or models."""
    options = {k: [values[k]] for k in OPTION_NAMES if k in values and "algorithm" in grid}
    shared = {name: value for name, value in values.items() if name not in {*options, *grid}}
    for name in _NEEDED_BY_OTHERS & grid.keys():
        shared[name] = grid[name][0]
    if own_models := [model for model in grid.get("model", ()) if model not in FAMILIES]:
        shared["model"] = own_models[0]  # for --model_args
    sweep = Sweep(Settings(**shared), folder, {**options, **grid}, seeds)
    grids.expand(sweep.settings, sweep.grid, seeds)  # checks every cell
    return sweep


def preset_sweeps(
    experiment: str,
    preset: str,
    root: Path,
    changes: Mapping[str, Any],
    grid: Grid,
    seeds: int | None,
) -> list[Sweep]:
    """Returns a preset's sweeps. `changes` and `grid` replace its values; `model` picks a part."""
    parts = PRESETS[experiment][preset]
    in_subfolders = len(parts) > 1
    if "model" in changes and "fnn" in parts:
        name = changes["model"] if changes["model"] in parts else "fnn"
        parts = {name: parts[name]}
    sweeps = []
    for name, part in parts.items():
        values = _without(part.settings, {*changes, *grid})
        axes = _without(part.grid, set(changes))
        count = seeds or (1 if "seed" in grid else part.seeds)
        folder = root / name if in_subfolders else root
        for drawn, models in _by_start(values, changes, grid):
            sweep = make_sweep(drawn | dict(changes), folder, axes | dict(grid) | models, count)
            sweep = sweep._replace(predict=part.predict, may_diverge=bool(part.without_privacy))
            sweeps.append(sweep)
            if part.without_privacy and "epsilon" not in {*changes, *grid}:
                rates = _without({"learning_rate": part.without_privacy}, {*changes, *grid})
                sweeps.append(sweep._replace(grid={**sweep.grid, **rates, "epsilon": [None]}))
        other_model = changes.get("model", "fnn") != "fnn" or "model" in grid
        if part.limit and not (
            other_model or {"width_factor", "learning_rate"} & {*changes, *grid}
        ):
            sweeps += _at_the_limit(sweep)
    return sweeps


def _by_start(
    values: dict[str, Any], changes: Mapping[str, Any], grid: Grid
) -> list[tuple[dict[str, Any], dict[str, list[str]]]]:
    """A preset's values for built-in models and for the user's, each with their part of the grid.

    A user's model keeps its weights, which may be pretrained, unless the user gives `--init`.
    """
    if "init" in changes or "init" in grid:
        return [(values, {})]
    models = grid.get("model", [changes.get("model", "fnn")])
    kinds = [
        (values, [model for model in models if model in FAMILIES]),
        (_without(values, _DRAWING), [model for model in models if model not in FAMILIES]),
    ]
    return [(kept, {"model": some} if "model" in grid else {}) for kept, some in kinds if some]


def _at_the_limit(sweep: Sweep) -> list[Sweep]:
    """The same sweep at infinite width, if its settings have that limit once clipping is off."""
    grid = {**sweep.grid, "width_factor": [math.inf], "clip_norm": [None], "weight_decay": [0]}
    try:
        cells = grids.expand(sweep.settings, grid, sweep.seeds)
    except UserError as error:
        _LOG.info("Infinite width is left out. %s", error)
        return []
    _LOG.info("Infinite width is trained without clipping, which has no such limit.")
    return [] if any(cell.probes for cell in cells.values()) else [sweep._replace(grid=grid)]


def theory_settings(changes: Mapping[str, Any]) -> Settings:
    """Settings for `kernel` and `predict`. All the embedded digits would not fit in a kernel."""
    if _CHOOSE_DATA & changes.keys():
        return Settings(**changes)
    preset = _without(MINI_MNIST | {"width_factor": 64}, set(changes))
    _LOG.info("Using the setting of Fig. 3: %s", " ".join(f"--{k}={v}" for k, v in preset.items()))
    return Settings(**preset, **changes)


def _without(preset: Mapping[str, Any], given: set[str]) -> dict[str, Any]:
    """The values of a preset that the user has not replaced. Either of a pair replaces both."""
    replaced = given.union(*(pair for pair in _ALTERNATIVES if pair & given))
    return {name: value for name, value in preset.items() if name not in replaced}


def add_predictions(root: Path, states: Mapping[str, str]) -> None:
    """Stores the kernel's curves in each finished FedAvg run of a sweep, where the theory holds."""
    from analysis.runs import predict

    for name, values in read_manifest(root).items():
        covered = values["algorithm"] == "fedavg" and values["width_factor"] != "inf"
        due = states.get(name) == State.FINISHED and not predict.has_prediction(root / name)
        if due and covered:
            try:
                predict.predict(Settings().replace(**values), root / name)
            except UserError as error:
                _LOG.warning("%s has no prediction. %s", name, error)
