"""`--dry_run`: what a run or a sweep would do, and what it would refuse."""

import logging
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from analysis.runs import identity
from analysis.settings import Settings
from analysis.sweeps import preflight
from analysis.sweeps.cell_folders import cells_in
from analysis.sweeps.grid import Grid, idle_flags
from analysis.workers.pool import Pool, open_pool
from tasks.source import Source
from tasks.task import load_task
from tff_wide import machine
from tff_wide.errors import UserError
from tff_wide.settings import FAMILIES
from tff_wide.storage import manifest
from tff_wide.storage.config import RunConfig
from tff_wide.storage.run_folder import RunFolder

if TYPE_CHECKING:
    import pandas as pd

_LOG = logging.getLogger(__name__)


def plan_sweep(
    settings: Settings,
    root: Path,
    *,
    grid: Grid,
    seeds: int,
    workers: int,
    scheduler: str | None = None,
) -> "pd.DataFrame":
    """`plan_runs` for the cells that `sweep` would run with these arguments."""
    with open_pool(workers, scheduler), open_pool(1, None) as pool:
        cells = {
            name: cell.replace(threads=cell.threads or machine.thread_share(workers))
            for name, cell in cells_in(root, settings, grid, seeds, pool).items()
        }
        manifest.read_manifest(root)
        return _plan(cells, root, pool, preflight.stored_runs(root))


def plan_runs(cells: Mapping[str, Settings], root: Path) -> "pd.DataFrame":
    """Each run's state, parameters, peak memory in bytes and rough seconds left. Writes nothing.

    A run that would be skipped has NaN seconds, and `refusal` says why one would not start.
    """
    for sentence in idle_flags(cells.values()):
        _LOG.warning(sentence)
    with open_pool(1, None) as pool:
        return _plan(cells, root, pool, {})


def _plan(
    cells: Mapping[str, Settings], root: Path, pool: Pool, others: preflight.Runs
) -> "pd.DataFrame":
    import pandas as pd

    for name in cells:
        _require_writable(root / name)
    checked = preflight.Checks(pool).of(cells, root, others)
    if any(found.state not in preflight.SKIPPED for found in checked.values()):
        preflight.require_same_rows(root, others)
    rows = []
    sized: dict[tuple[Settings, bool], dict[str, Any]] = {}
    for name, cell in cells.items():
        folder, (state, source) = RunFolder(root / name), checked[name]
        stored = identity.stored_config(folder)
        if (kind := (cell.replace(seed=0), stored is None)) not in sized:
            sized[kind] = _size(cell, source, stored)
        row = {"cell": name, "state": state.value, **sized[kind]}
        if state in preflight.SKIPPED:
            row |= {"seconds": math.nan, "refusal": ""}
        else:
            identity.require_same_rows(folder.path, stored)
            row["seconds"] *= 1 - folder.reached() / cell.rounds
            row["state"] = "to extend" if folder.is_whole() else row["state"]
        rows.append(row)
    return pd.DataFrame(rows)


def _size(cell: Settings, source: Source, stored: RunConfig | None) -> dict[str, Any]:
    """The estimate as far as it can be made, and the first refusal that the run would meet."""
    from analysis import sizing
    from analysis.runs import infinite_width, probes
    from tff_wide.backend import stack
    from tff_wide.models import assembly, run_costs

    estimate, refusal = sizing.Estimate(0, 0, 0.0), ""
    try:
        task = load_task(cell, source)
        estimate = sizing.estimate(task)
        kernels = probes.probe_memory(task)
        estimate = estimate._replace(memory=estimate.memory + kernels)
        sizing.require_run_fits(task)
        if cell.runtime == "native" and not stored:
            stack.require_tff("--runtime=native")
        if kernels:
            remedy = "Probe a fixed subset with --probe_examples."
            machine.require_memory(run_costs.PROCESS_BYTES + kernels, "Work on the kernels", remedy)
        if cell.infinite:
            infinite_width.Limit(task)
        elif cell.model not in FAMILIES:
            assembly.assemble(task.settings, task.data, stored)
    except UserError as error:
        refusal = str(error)
    return {**estimate._asdict(), "refusal": refusal}


def _require_writable(path: Path) -> None:
    existing = next(folder for folder in (path, *path.absolute().parents) if folder.exists())
    if not (existing.is_dir() and os.access(existing, os.W_OK)):
        raise UserError(f"Cannot use --output_dir: {existing} is no folder that can be written to.")
