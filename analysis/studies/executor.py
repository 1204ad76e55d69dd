"""Runs the cells that the policy asks for, until it asks for none or the deadline comes."""

import collections
import contextlib
import functools
import logging
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from analysis import ways
from analysis.results.load import Run, load_reference, load_run
from analysis.results.study_file import REFERENCES
from analysis.results.variants import SPACINGS
from analysis.runs import identity
from analysis.settings import Settings
from analysis.studies import boosted_trees
from analysis.studies.forecast import Pace
from analysis.studies.planned_arm import Cell
from analysis.sweeps import preflight, sweep
from analysis.workers import jobs
from analysis.workers.pool import Pool
from analysis.workers.worker import Job, Lost
from tasks.source import Source
from tasks.task import load_task
from tff_wide.storage import manifest
from tff_wide.storage.run_folder import RunFolder
from tff_wide.storage.status import State

_ATTEMPTS = 2
_GRACE_SECONDS = 3  # past the deadline, for the running cells to save their progress
_NO_LIMIT = "--width_factor=inf"  # the start of a refusal that no attempt changes


class Executor:
    """A study's folder and workers.

    Attributes:
        results: The runs of the cells that have ended, in this call or in an earlier one.
        pace: How long they take here.
    """

    def __init__(self, root: Path, pool: Pool, deadline: float) -> None:
        self.results: dict[Cell, Run] = {}
        self.pace = Pace()
        self._root, self._pool, self._deadline = root, pool, deadline
        self._crashes: dict[Cell, list[str]] = collections.defaultdict(list)

    @property
    def failures(self) -> dict[Cell, str]:
        """Why each cell crashed that is not tried again in this call."""
        return {cell: why[-1] for cell, why in self._crashes.items() if len(why) >= _ATTEMPTS}

    def prepare(self, cells: Sequence[Cell]) -> dict[Cell, Settings]:
        """Loads the cells that are stored, and returns those to run. It writes nothing.

        Raises:
            UserError: If a cell's settings, data or model conflict with the stored runs.
        """
        cells = [cell for cell in cells if cell not in self.failures]
        todo = {cell: self._asked(cell) for cell in cells}
        for name in sorted({cell.sweep for cell in cells} - {REFERENCES}):
            folder, own = self._root / name, [cell for cell in cells if cell.sweep == name]
            with _quietly():
                checked = preflight.Checks(self._pool).of(
                    {cell.name: todo[cell] for cell in own}, folder, preflight.stored_runs(folder)
                )
            for cell in own:
                if checked[cell.name].state in preflight.SKIPPED:
                    self._load(cell, todo[cell])
        for cell in cells:
            if cell.sweep == REFERENCES:
                self._load(cell, todo[cell])
        return {cell: asked for cell, asked in todo.items() if cell not in self.results}

    def start(self, cells: int) -> None:
        """Gets workers ready for this many cells, without waiting for them."""
        self._pool.start(cells if self.has_time else 0)

    @property
    def has_time(self) -> bool:
        return time.monotonic() < self._deadline

    def run(self, todo: dict[Cell, Settings], ended: Callable[[], object]) -> None:
        """Runs what `prepare` gave, and calls `ended` for each result."""
        for name in {cell.sweep for cell in todo} - {REFERENCES}:
            (self._root / name).mkdir(exist_ok=True)
            listed = {cell.name: todo[cell].resolved() for cell in todo if cell.sweep == name}
            manifest.update_manifest(self._root / name, listed)
        cells = {f"{cell.sweep}/{cell.name}": cell for cell in todo}
        work = {key: self._job(cell, todo[cell]) for key, cell in cells.items()}
        answers = self._pool.run(work, self._deadline + _GRACE_SECONDS)
        with contextlib.closing(answers):
            for key, answer in answers:
                if self._take(cells[key], todo[cells[key]], answer):
                    ended()

    def _take(self, cell: Cell, asked: Settings, answer: Any) -> bool:
        """Whether a job gave a result. One that the deadline stopped has not crashed."""
        result, seconds = (answer, None) if isinstance(answer, Lost) else answer
        status = sweep.recorded(RunFolder(self._path(cell)), result)
        if run := self._load(cell, asked):
            self.pace.observe(run, seconds)
        elif self.has_time or status.state is State.CRASHED:
            self._crashes[cell].append(status.message)
        return run is not None

    def _path(self, cell: Cell) -> Path:
        return self._root / cell.sweep / cell.name

    def _asked(self, cell: Cell) -> Settings:
        """A run that is stored with more rounds keeps them, and another way's run its spacing."""
        path, settings = self._path(cell), cell.settings
        stored = None if cell.sweep == REFERENCES else identity.stored_config(RunFolder(path))
        if stored is None:
            return settings
        free = set() if cell.arm.way is ways.OWN else {*SPACINGS} - cell.arm.request.fixed
        spacing = {name: stored.settings.get(name) for name in free}
        return settings.replace(rounds=max(stored.rounds, settings.rounds), **spacing)

    def _load(self, cell: Cell, asked: Settings) -> Run | None:
        """Takes the cell's run if it is a result. A crash is none."""
        path = self._path(cell)
        if cell.sweep == REFERENCES:
            run = load_reference(path)
        else:
            run = load_run(path, cell.name, asked.resolved())
            has_ended = preflight.state_of(asked, RunFolder(path)) in preflight.SKIPPED
            unsuited = cell.arm.way in ways.MESSAGES and "--message" in run.reason
            run = run if has_ended or unsuited or run.reason.startswith(_NO_LIMIT) else None
        if run:
            self.results[cell] = run
            self.pace.observe(run, None)
        return run

    def _job(self, cell: Cell, asked: Settings) -> Job:
        path = self._path(cell)
        stored = None if cell.sweep == REFERENCES else identity.stored_config(RunFolder(path))
        source = self._pool.sources.of(asked, stored.data_hash if stored else None)
        if cell.sweep == REFERENCES:
            fit = functools.partial(boosted_trees.fit, name=cell.name)
            return jobs.pack(functools.partial(_timed, fit), source, asked, path.parent)
        origin = self.results.get(cell.origin) if cell.origin else None
        if origin and origin.finished and origin.config.rounds == asked.rounds and not stored:
            _copy_run(origin.path, path)
        until = time.time() + self._deadline - time.monotonic()
        train = functools.partial(jobs.train_cell, until=until)
        return jobs.pack(functools.partial(_timed, train), source, asked, path)


def _timed(work: jobs.Work, source: Source, settings: Settings, path: Path) -> tuple[object, float]:
    began = time.monotonic()
    return work(source, settings, path), time.monotonic() - began


def _copy_run(origin: Path, path: Path) -> None:
    """Whole or not at all."""
    partial = path.with_name(f".damaged-copy-of-{path.name}"[:250])
    shutil.rmtree(partial, ignore_errors=True)
    shutil.copytree(origin, partial, ignore=shutil.ignore_patterns(".*"))
    shutil.rmtree(path, ignore_errors=True)
    partial.rename(path)


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The study has described the data already."""
    logger = logging.getLogger(load_task.__module__)
    before, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = before
