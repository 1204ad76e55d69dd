"""Gives each cell of a grid its folder, among those that a sweep has already."""

import collections
import logging
from collections.abc import Mapping
from pathlib import Path

from analysis.results.variants import PERSONAL
from analysis.settings import Settings
from analysis.sweeps import grid, preflight
from analysis.workers.pool import Pool
from tff_wide.algorithms import OPTION_NAMES
from tff_wide.fields import stored
from tff_wide.storage.config import RunConfig

_LOG = logging.getLogger(__name__)
_KEYS = ("seed", "width_factor", "partition", "algorithm")
# What a report compares. Another value of these adds cells, where any other setting is refused.
_COMPARED = {
    *("width_factor", "partition", "alpha", "classes_per_client", "shuffle_clients"),
    *("algorithm", *OPTION_NAMES, "fold"),
}


def cells_in(
    root: Path, settings: Settings, axes: grid.Grid, seeds: int, pool: Pool
) -> dict[str, Settings]:
    """A grid's cells, by the names of their folders in `root`. Warns of idle settings."""
    cells = grid.expand(settings, axes, seeds)
    for sentence in grid.idle_flags(cells.values(), axes.keys()):
        _LOG.warning(sentence)
    return _place(cells, root, preflight.stored_runs(root), preflight.Checks(pool))


def _place(
    cells: Mapping[str, Settings], root: Path, runs: preflight.Runs, compare: preflight.Checks
) -> dict[str, Settings]:
    """A cell that is stored already keeps its folder, whatever its name."""
    alike = collections.defaultdict(list)
    for path, config in runs.items():
        alike[tuple(map(config.settings.get, _KEYS))].append(path)
    placed: dict[str, Settings] = {}
    # A run takes other personal models, unless the grid compares them.
    in_grid = len({tuple(getattr(cell, k) for k in PERSONAL) for cell in cells.values()}) > 1
    for name, cell in cells.items():
        candidates = alike[tuple(stored(getattr(cell, key)) for key in _KEYS)]
        matches = (
            path.name
            for path in sorted(candidates, key=lambda path: path.name != name)
            if path.name == name or _personal(cell, runs[path]) or not in_grid
            if not cell.changes(runs[path]) and not compare.changed(cell, path, runs[path])
        )
        placed[next(matches, "") or _free_name(name, cell, root, runs)] = cell
    return placed


def _personal(cell: Settings, config: RunConfig) -> bool:
    asked = cell.resolved()
    return all(
        asked[name] == config.settings.get(name, getattr(Settings, name)) for name in PERSONAL
    )


def _free_name(name: str, cell: Settings, root: Path, runs: preflight.Runs) -> str:
    """The name, with the settings in front that set this cell apart from a run that has it."""
    while root / name in runs:
        changes = cell.changes(runs[root / name])
        if not changes or changes.keys() - _COMPARED:
            break  # the checks say what the conflict is
        shown = {key: here for key, (here, _) in changes.items() if here is not None}
        name = grid.shortened(f"{grid.name_of(shown)},{name}")
    return name
