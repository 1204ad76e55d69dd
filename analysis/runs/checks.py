"""What is checked before any cell of a sweep runs, and what `--dry_run` checks alike."""

import logging
import math
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from analysis.runs.identity import check_resumable, require_unchanged
from analysis.runs.pools import Pool
from analysis.settings import Settings
from tasks.source import Source
from tasks.task import load_task
from tff_wide.errors import UserError
from tff_wide.storage.config import RunConfig
from tff_wide.storage.run_folder import CONFIG, RunFolder
from tff_wide.storage.status import State

_LOG = logging.getLogger(__name__)
SKIPPED = (State.FINISHED, State.DIVERGED)


class Checked(NamedTuple):
    """A cell's state, its data, and the config of the run that its folder holds."""

    state: State
    source: Source
    stored: RunConfig | None


def state_of(cell: Settings, folder: RunFolder) -> State:
    """The cell's state. A run that finished at fewer rounds is running."""
    status = folder.outcome(cell.rounds)
    short = status.state is State.FINISHED and status.round != cell.rounds
    return State.RUNNING if short else status.state


def looks_unfinished(cell: Settings, path: Path) -> bool:
    """A quick guess, so that workers can start during the checks."""
    status = RunFolder(path).status()
    return status.state is not State.DIVERGED and status[:2] != (State.FINISHED, cell.rounds)


def check_cells(
    cells: Mapping[str, Settings], root: Path, pool: Pool, deadline: float = math.inf
) -> dict[str, Checked]:
    """Refuses unreadable data and conflicts with stored runs, and warns of idle settings."""
    if (root / CONFIG).exists():
        raise UserError(
            f"--output_dir={root} holds a single run. A sweep needs a folder of its own."
        )
    for sentence in sorted({s for cell in cells.values() for s in cell.idle_flags()}):
        _LOG.warning(sentence)
    checked = {}
    for name, cell in cells.items():
        folder = RunFolder(root / name)
        stored, source = check_resumable(cell, folder), pool.sources.of(cell)
        require_unchanged(folder, stored, cell, data_hash=pool.sources.digest(source))
        checked[name] = Checked(state_of(cell, folder), source, stored)
    _require_some_task(cells, checked)
    return checked


def _require_some_task(cells: Mapping[str, Settings], checked: Mapping[str, Checked]) -> None:
    """A mistake in the data settings of every cell is said once, and nothing is written."""
    if any(found.stored for found in checked.values()):
        return
    refusals = []
    for name, cell in cells.items():
        try:
            load_task(cell, checked[name].source)
            return
        except UserError as error:
            refusals.append(error)
    if refusals:
        raise refusals[0]
