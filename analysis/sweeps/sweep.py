"""A grid of runs in one folder, which can be stopped, started again and widened."""

import contextlib
import logging
from collections.abc import Mapping
from pathlib import Path

import tqdm

from analysis.settings import Settings
from analysis.sweeps import preflight
from analysis.sweeps.cell_folders import cells_in
from analysis.sweeps.grid import Grid
from analysis.workers import jobs
from analysis.workers.pool import Pool, open_pool
from analysis.workers.worker import Lost
from tff_wide import fields
from tff_wide.storage import files, manifest
from tff_wide.storage.run_folder import RunFolder
from tff_wide.storage.status import State, Status

_LOG = logging.getLogger(__name__)


def sweep(
    settings: Settings,
    output_dir: str | Path,
    *,
    grid: Grid | None = None,
    seeds: int = 1,
    workers: int = 1,
    scheduler: str | None = None,
    progress: bool = False,
) -> dict[str, str]:
    """Runs `settings` with every combination of the grid's values, for each seed.

    Finished cells are skipped and cut ones resumed. A cell that fails stops no other.

    Args:
        settings: What the cells share. Their seeds count up from `settings.seed`.
        output_dir: Gets a run folder for each cell.
        grid: Values for some settings, as in `{"width_factor": [1, 2, 4]}`.
        seeds: The number of seeds.
        workers: Local processes, among which the cores are shared.
        scheduler: The address of a Dask scheduler, in place of local processes.
        progress: Whether to show a progress bar.

    Returns:
        Each cell's folder name and state: finished, diverged or crashed.
    """
    root = fields.folder(output_dir)
    with open_pool(workers, scheduler) as pool:
        cells = cells_in(root, settings, {} if grid is None else grid, seeds, pool)
        states = run_cells(cells, root, pool, progress=progress)
    return {name: state.value for name, state in states.items()}


def run_cells(
    cells: Mapping[str, Settings],
    root: Path,
    pool: Pool,
    *,
    progress: bool = False,
) -> dict[str, State]:
    """Runs the cells that have work left. A conflict with a stored run is refused before any.

    Args:
        cells: Settings by the name of their folder in `root`.
        root: The sweep's folder.
        pool: From `open_pool`. It keeps its workers and the data that was read between calls.
        progress: Whether to show a progress bar.

    Returns:
        Each cell's state.
    """
    pool.start(sum(preflight.looks_unfinished(cell, root / name) for name, cell in cells.items()))
    stored = preflight.stored_runs(root)
    checked = preflight.Checks(pool).of(cells, root, stored)
    states = {name: found.state for name, found in checked.items()}
    pending = {
        name: jobs.pack(jobs.train_cell, found.source, cells[name], root / name)
        for name, found in checked.items()
        if found.state not in preflight.SKIPPED
    }
    if pending:
        preflight.require_same_rows(root, stored)
    if progress:
        _LOG.info("%s: %d cells, %d to run.", root, len(cells), len(pending))
    listed = {name: cell.resolved() for name, cell in cells.items()}
    if not pending and manifest.lists(root, listed):
        return states
    with files.exclusive(root), contextlib.closing(pool.run(pending)) as ended:
        manifest.update_manifest(root, listed)
        shown = None if progress and pending else True
        for name, result in tqdm.tqdm(ended, total=len(pending), unit="cell", disable=shown):
            status = recorded(RunFolder(root / name), result)
            if status.state is not State.FINISHED:
                _LOG.warning("%s %s: %s", name, status.state, status.message)
            states[name] = status.state
    return states


def recorded(folder: RunFolder, result: object) -> Status:
    """The state as the worker saw it. A shared file system may show it here only later."""
    if isinstance(result, Lost):
        folder.record_error(result.reason)
        result = Status(State.CRASHED, message=result.reason.partition("\n\n")[0])
    assert isinstance(result, Status)
    return result
