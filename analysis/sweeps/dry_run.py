"""`--dry_run`: what a run or a sweep would do, and what it would refuse. It writes nothing."""

import math
import os
from pathlib import Path
from typing import NamedTuple

from analysis.runs import identity
from analysis.settings import Settings
from analysis.sweeps.preflight import ENDED, Cells, Checks
from analysis.workers.pool import open_pool
from tasks.source import Source
from tasks.task import load_task
from tff_wide import machine
from tff_wide.errors import UserError
from tff_wide.settings import FAMILIES
from tff_wide.storage import manifest
from tff_wide.storage.config import RunConfig
from tff_wide.storage.run_folder import RunFolder


class Row(NamedTuple):
    """What one run would take."""

    cell: str
    state: str
    parameters: int
    memory: int  # at its peak, in bytes
    seconds: float  # that are left, roughly; NaN if it would be skipped
    refusal: str  # why it would not start, or no text


def plan_runs(cells: Cells, root: Path, as_sweep: bool = False) -> list[Row]:
    """Returns a row for each cell, or raises what the command would before it starts any."""
    for path in (root / name for name in cells):
        existing = next(folder for folder in (path, *path.absolute().parents) if folder.exists())
        if not (existing.is_dir() and os.access(existing, os.W_OK)):
            raise UserError(
                f"Cannot use --output_dir: {existing} is no folder that can be written."
            )
    with open_pool(1, None) as pool:
        checks = Checks(pool)
        if as_sweep:
            manifest.read_manifest(root)  # refuses a user's own
            checked = checks.sweep(cells, root)
        else:
            checked = {
                name: (cell, checks.state(cell, root / name)) for name, cell in cells.items()
            }
    rows, sized = [], {}
    for name, (cell, state) in checked.items():
        folder = RunFolder(root / name)
        stored = identity.stored_config(folder)
        if (kind := (cell.replace(seed=0), stored is None)) not in sized:
            sized[kind] = _size(cell, pool.sources.of(cell), stored)
        parameters, memory, seconds, refusal = sized[kind]
        if state in ENDED:
            rows.append(Row(name, state, parameters, memory, math.nan, ""))
        else:
            identity.require_same_rows(folder.path, stored)
            shown = "to extend" if folder.is_whole() else state
            left = seconds * (1 - folder.reached() / cell.rounds)
            rows.append(Row(name, shown, parameters, memory, left, refusal))
    return rows


def _size(cell: Settings, source: Source, stored: RunConfig | None) -> tuple[int, int, float, str]:
    """The estimate as far as it can be made, and the first refusal that the run would meet."""
    from analysis import sizing
    from analysis.experiment import with_compiled_loss
    from analysis.runs import infinite_width, probes, solve
    from tff_wide.backend import stack
    from tff_wide.models import assembly

    parameters, memory, seconds = 0, 0, 0.0
    try:
        task = with_compiled_loss(load_task(cell.beside([stored]), source))
        if cell.solves:
            return *solve.estimate(task), ""
        parameters, memory, seconds = sizing.estimate(task)
        memory += (kernels := probes.probe_memory(task))
        sizing.require_run_fits(task)
        if cell.runtime == "native" and not stored:
            stack.require_tff("--runtime=native")
        if kernels:
            remedy = "Probe a fixed subset with --probe_examples."
            machine.require_memory(machine.PROCESS_BYTES + kernels, "Work on the kernels", remedy)
        if cell.infinite:
            infinite_width.Limit(task)
        elif cell.model not in FAMILIES:
            assembly.assemble(task.settings, task.data, stored)
    except UserError as error:
        return parameters, memory, seconds, str(error)
    return parameters, memory, seconds, ""
