"""Turns the cells that the policy asks for into its results, from the folder or by running them."""

import collections
import contextlib
import functools
import shutil
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from analysis.results.load import Run, load_reference, load_run
from analysis.results.study_file import FINAL, REFERENCES
from analysis.runs import identity
from analysis.settings import Settings
from analysis.studies import boosted_trees
from analysis.studies.forecast import Pace
from analysis.studies.planned_arm import Cell
from analysis.sweeps import preflight, sweep
from analysis.workers import jobs
from tff_wide.storage import manifest
from tff_wide.storage.run_folder import RunFolder, State

_ATTEMPTS = 2


class Executor:
    """A study's folder and workers.

    Attributes:
        results: The runs of the cells that have ended, in this call or in an earlier one.
        failures: Why each cell crashed that is not tried again in this call.
        pace: How long runs take here.
    """

    def __init__(self, root: Path, checks: preflight.Checks, deadline: float) -> None:
        self.results: dict[Cell, Run] = {}
        self.failures: dict[Cell, str] = {}
        self.pace = Pace()
        self._root, self._checks, self._deadline = root, checks, deadline
        self._crashes: collections.Counter[Cell] = collections.Counter()

    @property
    def has_time(self) -> bool:
        return time.monotonic() < self._deadline

    def load(self, cells: Sequence[Cell]) -> list[Cell]:
        """Takes the results that are stored, and returns the cells to run. It writes nothing."""
        cells = [cell for cell in cells if cell not in self.failures]
        for cell in cells:
            path, is_run = self._path(cell), cell.sweep != REFERENCES
            if not is_run or self._checks.state(self._settings(cell), path) in preflight.ENDED:
                self._take(cell)
        return [cell for cell in cells if cell not in self.results]

    def run(self, todo: Sequence[Cell], on_result: Callable[[], object]) -> None:
        """Runs these cells until the deadline. One that it stops has not crashed."""
        for name in {cell.sweep for cell in todo} - {REFERENCES, FINAL}:
            listed = {c.name: self._settings(c).resolved() for c in todo if c.sweep == name}
            manifest.update(self._root / name, listed)
        cells = {self._path(cell): cell for cell in todo}
        work = {path: self._job(cell) for path, cell in cells.items()}
        with contextlib.closing(sweep.run(work, self._checks.pool, self._deadline)) as ended:
            for path, status, seconds in ended:
                cell = cells[path]
                if status.state in preflight.ENDED or status.code == cell.arm.expected_refusal:
                    self._take(cell, seconds)
                if cell in self.results:
                    on_result()
                elif self.has_time or status.state is State.CRASHED:
                    self._crashes[cell] += 1
                    if self._crashes[cell] == _ATTEMPTS:
                        self.failures[cell] = status.message

    def _path(self, cell: Cell) -> Path:
        return self._root / cell.sweep / cell.name

    def _settings(self, cell: Cell) -> Settings:
        """A run that has been extended since keeps its rounds."""
        stored = identity.stored_config(RunFolder(self._path(cell)))
        longer = stored and stored.rounds > cell.rounds
        return cell.settings.replace(rounds=stored.rounds) if stored and longer else cell.settings

    def _take(self, cell: Cell, seconds: float = 0) -> None:
        if cell.sweep == REFERENCES:
            run = load_reference(self._path(cell))
        else:
            run = load_run(self._path(cell), cell.name, self._settings(cell).resolved())
        if run and (run.ended or run.code == cell.arm.expected_refusal):
            self.results[cell] = run
            self.pace.observe(run, seconds)

    def _job(self, cell: Cell) -> jobs.Job:
        path = self._path(cell)
        if cell.sweep == REFERENCES:
            fit, source = boosted_trees.fit, self._checks.pool.sources.of(cell.settings)
            return jobs.pack(
                functools.partial(fit, name=cell.name), source, cell.settings, path.parent
            )
        origin = self.results.get(cell.origin) if cell.origin else None
        usable = origin and origin.finished and origin.config.rounds == cell.rounds
        if origin and usable and not any(path.iterdir()):
            partial = path.with_name(f".damaged-copy-of-{path.name}"[:250])  # reports skip it
            shutil.rmtree(partial, ignore_errors=True)
            shutil.copytree(origin.path, partial, ignore=shutil.ignore_patterns(".*"))
            path.rmdir()
            partial.rename(path)
        return sweep.training(self._settings(cell), path, self._checks, self._deadline)
