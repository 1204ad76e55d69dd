"""What is checked before any cell of a sweep runs, and what `--dry_run` checks alike."""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from analysis.runs import identity
from analysis.settings import Settings, place_of
from analysis.workers import jobs
from analysis.workers.pool import Pool
from analysis.workers.worker import Lost
from tasks.settings import READER_SETTINGS
from tasks.source import Source
from tasks.task import load_task
from tff_wide.errors import UserError
from tff_wide.settings import FAMILIES
from tff_wide.storage.config import RunConfig
from tff_wide.storage.run_folder import CONFIG, RunFolder
from tff_wide.storage.status import State

SKIPPED = (State.FINISHED, State.DIVERGED)
_FILES = ("dataset", "test_dataset")

Runs = Mapping[Path, RunConfig]


class Checked(NamedTuple):
    """A cell's state and its data."""

    state: State
    source: Source


def stored_runs(root: Path) -> Runs:
    """The runs in a sweep's folder whose settings can be read."""
    if (root / CONFIG).exists():
        raise UserError(
            f"--output_dir={root} holds a single run. A sweep needs a folder of its own."
        )
    runs = {}
    for path in sorted(root.glob("[!.]*")):
        with contextlib.suppress(UserError, OSError):  # it matters only if it is a cell's
            if config := RunFolder(path).config():
                runs[path] = config
    return runs


def require_same_rows(root: Path, runs: Runs) -> None:
    """Refuses to add to a sweep or a study whose runs have other held-out rows than new ones."""
    for config in runs.values():
        identity.require_same_rows(root, config)


def state_of(cell: Settings, folder: RunFolder) -> State:
    """The cell's state. A finished run that has rounds or personal models to add is running."""
    state = folder.outcome(cell.rounds).state
    return State.RUNNING if state is State.FINISHED and not folder.is_done(cell) else state


def looks_unfinished(cell: Settings, path: Path) -> bool:
    """A quick guess, so that workers can start during the checks."""
    with contextlib.suppress(OSError):
        status = RunFolder(path).status()
        return status.state is not State.DIVERGED and status[:2] != (State.FINISHED, cell.rounds)
    return False


class Checks:
    """Compares cells with stored runs. A user's model may crash, so the pool's workers build it."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool

    def of(self, cells: Mapping[str, Settings], root: Path, others: Runs) -> dict[str, Checked]:
        """Refuses unreadable data, and a cell that conflicts with its own or the `others` runs."""
        checked, new = {}, {}
        for cell in {cell.anchors: cell for cell in cells.values() if cell.has_pool}.values():
            now = identity.anchors_hash(cell)
            for path, other in others.items():
                if other.anchors_hash and other.settings["anchors"] == cell.anchors:
                    identity.require_unchanged(RunFolder(path), other, cell, anchors_hash=now)
        for name, cell in cells.items():
            folder = RunFolder(root / name)
            if stored := identity.check_resumable(cell, folder):
                if flag := self.changed(cell, folder.path, stored):
                    raise identity.changed(flag, folder, stored, cell)
                source = self._pool.sources.of(cell, stored.data_hash)
                checked[name] = Checked(state_of(cell, folder), source)
            else:
                new[name] = cell
        kinds = {_pointers(cell): cell for cell in cells.values()}
        sources = {
            kind: self._join(kinds[kind], list(kinds.values()), others)
            for kind in dict.fromkeys(map(_pointers, new.values()))
        }
        for name, cell in new.items():
            state = state_of(cell, RunFolder(root / name))
            state = State.DAMAGED if state in SKIPPED else state  # its settings are lost
            checked[name] = Checked(state, sources[_pointers(cell)])
        key = "has a task", *kinds
        if len(new) == len(cells) and key not in self._pool.known:
            _require_some_task(cells, checked)
            self._pool.known[key] = True
        return {name: checked[name] for name in cells}

    def changed(self, cell: Settings, path: Path, stored: RunConfig) -> str | None:
        """Which of `dataset` and `model` is not the stored run's, if one is not."""
        if not self._has_data(cell, stored):
            return "dataset"
        return None if self._has_model(cell, path, stored) else "model"

    def _has_data(self, cell: Settings, stored: RunConfig) -> bool:
        return self._pool.sources.of(cell, stored.data_hash).digest() == stored.data_hash

    def _has_model(self, cell: Settings, path: Path, stored: RunConfig) -> bool:
        if cell.model in FAMILIES:
            return stored.model_hash is None
        key = cell.model, stored.model_hash
        if key not in self._pool.known:
            source = self._pool.sources.of(cell, stored.data_hash)
            job = jobs.pack(jobs.hash_model, source, cell.as_in(stored), path)
            for _, answer in list(self._pool.run({path.name: job})):
                if isinstance(answer, Lost | UserError):
                    reason = (
                        answer.reason.partition("\n")[0] if isinstance(answer, Lost) else answer
                    )
                    raise UserError(
                        f"--model={cell.model} cannot be compared with {path}: {reason}"
                    )
                self._pool.known[key] = isinstance(answer, set) and stored.model_hash in answer
        return bool(self._pool.known[key])

    def _join(self, cell: Settings, asked: list[Settings], others: Runs) -> Source:
        """A new cell's data, read as for the stored runs. Refuses files edited since those."""
        data_hash = None
        for path, stored in others.items():
            readers = [other for other in asked if self._has_data(other, stored)]
            if _names_data(cell, stored):
                if not readers:
                    raise identity.changed("dataset", RunFolder(path), stored, cell)
                data_hash = stored.data_hash if cell in readers else data_hash
            builders = [other for other in readers if _names_model(other, stored)]
            if cell in builders and not any(self._has_model(c, path, stored) for c in builders):
                raise identity.changed("model", RunFolder(path), stored, cell)
        return self._pool.sources.of(cell, data_hash)


def _pointers(cell: Settings) -> tuple[object, ...]:
    return tuple(getattr(cell, name) for name in (*READER_SETTINGS, "model"))


def _names_data(cell: Settings, stored: RunConfig) -> bool:
    """Whether the run was begun on the same files, read with the same settings."""
    changes = identity.spelled_otherwise(cell, stored, READER_SETTINGS)
    return all(
        name in _FILES and place_of(str(here)) == place_of(str(there))
        for name, (here, there) in changes.items()
    )


def _names_model(cell: Settings, stored: RunConfig) -> bool:
    there = str(stored.settings.get("model"))
    return cell.model not in FAMILIES and place_of(cell.model) == place_of(there)


def _require_some_task(cells: Mapping[str, Settings], checked: Mapping[str, Checked]) -> None:
    """A mistake in the data settings of every cell is said once, and nothing is written."""
    refusals = []
    for name, cell in cells.items():
        try:
            load_task(cell, checked[name].source)
            return
        except UserError as error:
            refusals.append(error)
    if refusals:
        raise refusals[0]
