"""Runs cells in workers. A sweep asks for all of its cells at once, and a study step by step."""

import contextlib
import functools
import logging
import math
import time
from collections.abc import Generator, Mapping
from pathlib import Path

import tqdm

from analysis.runs import identity
from analysis.settings import Settings
from analysis.sweeps.grid import Grid, expand, warn_of_idle_flags
from analysis.sweeps.preflight import ENDED, Cells, Checks
from analysis.workers import jobs
from analysis.workers.pool import Pool, open_pool
from tasks.source import Source
from tff_wide import fields
from tff_wide.errors import UserError
from tff_wide.storage import files, manifest
from tff_wide.storage.run_folder import RunFolder, State, Status

_LOG = logging.getLogger(__name__)
_GRACE_SECONDS = 3  # past a deadline, for the running cells to save their progress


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
        grid: Values for some settings, as in `{"width_factor": [1, 2, 4], "model.depth": [1, 3]}`.
        seeds: The number of seeds.
        workers: Local processes, among which the cores are shared.
        scheduler: The address of a Dask scheduler, in place of local processes.
        progress: Whether to show a progress bar.

    Returns:
        Each cell's folder name and state: finished, diverged or crashed.
    """
    root, cells = fields.folder(output_dir), expand(settings, {} if grid is None else grid, seeds)
    warn_of_idle_flags(cells.values(), grid or ())
    with open_pool(workers, scheduler) as pool:
        return run_cells(cells, root, pool, progress)


def run_cells(cells: Cells, root: Path, pool: Pool, progress: bool = False) -> dict[str, str]:
    """Runs the cells that have work left, and returns the states of all by folder name."""
    pool.start(sum(not (root / name).exists() for name in cells))  # while the data is read
    checked = (checks := Checks(pool)).sweep(cells, root)
    states = {name: state.value for name, (_, state) in checked.items()}
    todo = {root / name: cell for name, (cell, state) in checked.items() if state not in ENDED}
    if progress:
        _LOG.info("%s: %d cells, %d to run.", root, len(checked), len(todo))
    if not todo and manifest.is_current(root, checked.keys()):
        return states
    work = {path: training(cell, path, checks) for path, cell in todo.items()}
    with files.exclusive(root), contextlib.closing(run(work, pool)) as ended:
        manifest.update(root, {name: cell.resolved() for name, (cell, _) in checked.items()})
        hidden = None if progress and todo else True  # None leaves it to tqdm to find a terminal
        for path, status, _ in tqdm.tqdm(ended, total=len(todo), unit="cell", disable=hidden):
            if status.state is not State.FINISHED:
                _LOG.warning("%s %s: %s", path.name, status.state, status.message)
            states[path.name] = status.state.value
    return states


def training(cell: Settings, path: Path, checks: Checks, deadline: float = math.inf) -> jobs.Job:
    """Returns the job that trains a cell, until the `time.monotonic()` of `deadline`."""
    until = time.time() + deadline - time.monotonic()
    train = functools.partial(_train_unedited, checks.hashes(cell), until)
    return jobs.pack(train, checks.pool.sources.of(cell), cell, path)


def run(
    work: Mapping[Path, jobs.Job], pool: Pool, deadline: float = math.inf
) -> Generator[tuple[Path, Status, float], None, None]:
    """Yields each job's folder, its status as the worker saw it, and its seconds, as it ends."""
    named = {str(path): job for path, job in work.items()}
    with contextlib.closing(pool.as_completed(named, deadline + _GRACE_SECONDS)) as ended:
        for name, status, seconds in ended:
            if isinstance(status, jobs.Lost):
                RunFolder(name).record_error(status.reason)
                status = Status(State.CRASHED, message=status.reason.partition("\n\n")[0])
            assert isinstance(status, Status)
            yield Path(name), status, seconds


def _train_unedited(
    hashes: identity.Hashes, until: float, source: Source, cell: Settings, path: Path
) -> Status:
    """A file that is edited while the sweep runs would put two versions in one curve."""
    with contextlib.suppress(UserError):  # `train_cell` meets it too, and records it
        for flag, now in identity.part_hashes(cell).items():
            if now != hashes[flag]:
                text = f"--{flag} was edited while this command ran. Restore it."
                RunFolder(path).record_error(text, "edited")
                return Status(State.CRASHED, 0, text, "edited")
    return jobs.train_cell(source, cell, path, until)
