"""`--dry_run`: what a run or a sweep would do."""

import functools
import math
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from analysis.runs import checks
from analysis.runs.dispatch import open_pool
from analysis.runs.grid import Grid, cells_in
from analysis.settings import Settings
from tasks.task import load_task
from tff_wide import machine
from tff_wide.storage.run_folder import RunFolder

if TYPE_CHECKING:
    import pandas as pd


def plan_sweep(
    settings: Settings, root: Path, *, grid: Grid, seeds: int, workers: int
) -> "pd.DataFrame":
    """`plan_runs` for the cells that `sweep` would run with these arguments."""
    cells = {
        name: cell.replace(threads=cell.threads or machine.thread_share(workers))
        for name, cell in cells_in(root, settings, grid, seeds).items()
    }
    return plan_runs(cells, root)


def plan_runs(cells: Mapping[str, Settings], root: Path) -> "pd.DataFrame":
    """Each cell's state, parameters, peak memory in bytes and rough seconds left. Writes nothing.

    A cell that would be skipped has NaN seconds.
    """
    import pandas as pd

    from analysis import sizing

    with open_pool(1, None) as pool:
        checked, rows = checks.check_cells(cells, root, pool), []

    @functools.cache
    def estimate(cell: Settings) -> sizing.Estimate:
        return sizing.estimate(load_task(cell, pool.sources.of(cell)))

    for name, cell in cells.items():
        folder, state = RunFolder(root / name), checked[name].state
        whole = estimate(cell.replace(seed=0))
        left = math.nan if state in checks.SKIPPED else 1 - folder.reached() / cell.rounds
        shown = "to extend" if state not in checks.SKIPPED and folder.is_whole() else state.value
        rows.append(
            {"cell": name, "state": shown, **whole._asdict(), "seconds": left * whole.seconds}
        )
    return pd.DataFrame(rows)
