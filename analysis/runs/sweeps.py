"""A grid of runs in one folder, which can be stopped, started again and widened."""

import contextlib
import dataclasses
import functools
import logging
import math
from collections.abc import Mapping
from pathlib import Path

import pandas as pd
import tqdm

from analysis.runs import dispatch, grid, workers
from analysis.runs.grid import Grid
from analysis.runs.identity import check_resumable, require_unchanged
from analysis.settings import Settings
from tasks.source import Source
from tasks.task import load_task, read_source
from tff_wide import machine
from tff_wide.errors import UserError
from tff_wide.storage import files
from tff_wide.storage.manifest import read_manifest, write_manifest
from tff_wide.storage.run_folder import RunFolder

_LOG = logging.getLogger(__name__)
_SKIPPED = ("finished", "diverged")
_READER_SETTINGS = (
    "dataset",
    "data_dir",
    "label_column",
    "client_column",
    "ignore_columns",
    "decimal",
    "sequences",
)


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
    if workers < 1 or (scheduler and workers > 1):
        raise UserError(f"--workers must be at least 1, and 1 with --scheduler, not {workers}.")
    root = Path(output_dir)
    cells = _cells(settings, grid or {}, seeds, root)
    for sentence in sorted({s for cell in cells.values() for s in cell.idle_flags()}):
        _LOG.warning(sentence)
    pending = _pending(cells, root)
    with files.exclusive(root):
        known = {**read_manifest(root)} | {name: cell.resolved() for name, cell in cells.items()}
        write_manifest(root, known)
        _LOG.info("%s: %d cells, %d to run.", root, len(cells), len(pending))
        if pending:
            _run(pending, root, workers, scheduler, progress)
    return {name: RunFolder(root / name).outcome(cell.rounds).state for name, cell in cells.items()}


def plan_sweep(
    settings: Settings, root: Path, *, grid: Grid, seeds: int, workers: int
) -> pd.DataFrame:
    """`plan_runs` for the cells that `sweep` would run with these arguments."""
    cells = {
        name: cell.replace(threads=cell.threads or _thread_share(workers))
        for name, cell in _cells(settings, grid, seeds, root).items()
    }
    return plan_runs(cells, root)


def plan_runs(cells: Mapping[str, Settings], root: Path) -> pd.DataFrame:
    """Each cell's state, parameters, peak memory in bytes and rough seconds left. Writes nothing.

    A cell that would be skipped has NaN seconds.
    """
    from analysis import sizing

    sources, rows = _Sources(), []

    @functools.cache
    def estimate(cell: Settings) -> sizing.Estimate:
        return sizing.estimate(load_task(cell, sources.of(cell)))

    for name, cell in cells.items():
        folder = RunFolder(root / name)
        state, whole = _state(cell, folder, sources), estimate(cell.replace(seed=0))
        left = math.nan if state in _SKIPPED else 1 - folder.reached() / cell.rounds
        rows.append(
            {"cell": name, "state": state, **whole._asdict(), "seconds": left * whole.seconds}
        )
    return pd.DataFrame(rows)


def _cells(settings: Settings, axes: Grid, seeds: int, root: Path) -> dict[str, Settings]:
    if (root / "config.json").exists():
        raise UserError(
            f"--output_dir={root} holds a single run. A sweep needs a folder of its own."
        )
    return grid.place(grid.expand(settings, axes, seeds), root)


class _Sources:
    """Reads each data set once."""

    def __init__(self) -> None:
        self._read: dict[tuple[object, ...], Source] = {}
        self.digest = functools.cache(Source.digest)

    def of(self, cell: Settings) -> Source:
        key = tuple(getattr(cell, name) for name in _READER_SETTINGS)
        if key not in self._read:
            self._read[key] = read_source(cell)
        return self._read[key]


def _state(cell: Settings, folder: RunFolder, sources: _Sources) -> str:
    """The stored run's state, or "to extend". A conflict with that run is refused."""
    stored = check_resumable(cell, folder)
    require_unchanged(folder, stored, cell, data_hash=sources.digest(sources.of(cell)))
    state = folder.outcome(cell.rounds).state
    return "to extend" if state == "finished" and stored and stored.rounds != cell.rounds else state


def _pending(cells: Mapping[str, Settings], root: Path) -> dict[str, Settings]:
    """The cells with work left. Unreadable data and conflicts with stored runs are refused."""
    sources, pending = _Sources(), {}
    for name, cell in cells.items():
        folder = RunFolder(root / name)
        if _state(cell, folder, sources) not in _SKIPPED:
            pending[name] = cell
        elif (source := cell.model_file) and _newer(source, folder.path / "config.json"):
            _LOG.warning(
                "%s was edited after some cells had finished, and they are not run again. If the "
                "model has changed, use a new --output_dir.",
                source,
            )
    refusals = []
    for cell in pending.values():  # a mistake in the data settings of every cell is said once
        try:
            load_task(cell, sources.of(cell))
            return pending
        except UserError as error:
            refusals.append(error)
        if len(refusals) == len(cells):
            raise refusals[0]
    return pending


def _newer(first: Path, second: Path) -> bool:
    return first.stat().st_mtime > second.stat().st_mtime


def _thread_share(processes: int) -> int:
    return max(1, machine.cores() // processes)


def _run(
    cells: Mapping[str, Settings], root: Path, processes: int, scheduler: str | None, progress: bool
) -> None:
    share = _thread_share(processes)
    jobs = []
    for name, cell in cells.items():
        if not (scheduler or cell.threads or (root / name / "config.json").exists()):
            cell = dataclasses.replace(cell, threads=share)
        jobs.append(workers.job(cell, root / name))
    if scheduler:
        ended = dispatch.run_on_cluster(jobs, scheduler)
    else:
        ended = dispatch.run_locally(jobs, processes, share)
    with contextlib.closing(ended):
        for job in tqdm.tqdm(
            ended, total=len(jobs), unit="cell", disable=None if progress else True
        ):
            folder = RunFolder(job["folder"])
            state, _, reason = folder.outcome()
            if state != "finished":
                _LOG.warning("%s %s: %s", folder.path.name, state, reason)
