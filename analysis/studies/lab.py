"""Runs a study's cells until its deadline, and estimates what more would take."""

import contextlib
import logging
import math
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

import tqdm

from analysis.results.load import Run, load_run
from analysis.runs import identity, infinite_width
from analysis.settings import Settings
from analysis.sweeps import preflight, sweep
from analysis.theory import limit
from analysis.workers import jobs
from analysis.workers.pool import Pool
from analysis.workers.process import Lost
from tasks.source import Source
from tasks.task import load_task
from tff_wide.errors import UserError
from tff_wide.storage.run_folder import RunFolder
from tff_wide.storage.status import State

_ENDED = (State.FINISHED, State.DIVERGED, State.CRASHED)
_SET_UP_SECONDS = 0.3
_PRIOR_SECONDS = 10.0  # the weight of the first guess at how far estimates fall short
_EIGENVALUE_RANK = 256  # the largest eigenvalue needs few features


class OutOfTime(Exception):
    """The deadline came before the cells ended."""


class Lab:
    """A study's folder and workers.

    Attributes:
        deadline: The `time.monotonic()` at which cells are stopped.
    """

    def __init__(self, root: Path, pool: Pool, deadline: float, counter: tqdm.tqdm) -> None:
        self.root, self.deadline = root, deadline
        self._pool, self._counter = pool, counter
        self._ended: dict[tuple[Path, int], Run] = {}
        self._per_round: dict[float, float] = {}
        self._spent, self._expected = 1.3 * _PRIOR_SECONDS, _PRIOR_SECONDS

    @property
    def left(self) -> float:
        """Seconds until the deadline."""
        return self.deadline - time.monotonic()

    def source(self, settings: Settings) -> Source:
        return self._pool.sources.of(settings)

    def check(self, sweep: str, cells: Mapping[str, Settings]) -> None:
        """Refuses cells whose settings, data or model conflict with the stored runs."""
        folder = self.root / sweep
        asked = {name: _at_least_stored(cell, folder / name) for name, cell in cells.items()}
        with _quietly():
            preflight.Checks(self._pool, self.deadline).of(
                asked, folder, preflight.stored_runs(folder)
            )

    def run(self, sweep: str, cells: Mapping[str, Settings], share: float = 1) -> dict[str, Run]:
        """Trains cells in their order, and returns those that ended, by name.

        A cell that is stored with more rounds keeps them.

        Args:
            sweep: The name of their folder in the study's.
            share: They are stopped after this share of the time that is left.

        Raises:
            OutOfTime: If the deadline itself stopped some.
        """
        folder = self.root / sweep
        todo = {
            name: _at_least_stored(cell, folder / name)
            for name, cell in cells.items()
            if (folder / name, cell.rounds) not in self._ended
        }
        if todo:
            states = self._train(folder, todo, time.monotonic() + share * self.left)
            for name in (name for name, state in states.items() if state in _ENDED):
                run = load_run(folder / name, name, todo[name].resolved())
                self._ended[folder / name, cells[name].rounds] = run
                self._time(run)
                self._counter.update()
        found = {name: self._ended.get((folder / name, c.rounds)) for name, c in cells.items()}
        if share == 1 and not all(found.values()):
            raise OutOfTime
        return {name: run for name, run in found.items() if run}

    def _train(self, folder: Path, cells: Mapping[str, Settings], until: float) -> dict[str, State]:
        warm, start = bool(self._per_round), time.monotonic()
        expected = self.seconds(folder.name, cells) if warm else 0.0
        with _quietly():
            states = sweep.run_cells(cells, folder, self._pool, deadline=until)
        if expected and all(state in _ENDED for state in states.values()):
            self._expected += expected * self._expected / self._spent
            self._spent += time.monotonic() - start
        return states

    def _time(self, run: Run) -> None:
        """Keeps the time of a round at the run's width. The first rounds include compiling."""
        seconds = run.curve("train_seconds")
        if run.finished and len(seconds) > 1 and run.width_factor not in self._per_round:
            first = min(1, len(seconds) - 2)
            rounds = seconds.index[-1] - seconds.index[first]
            self._per_round[run.width_factor] = (seconds.iloc[-1] - seconds.iloc[first]) / rounds

    def seconds(self, sweep: str, cells: Mapping[str, Settings]) -> float:
        """Roughly how long the workers need for what is left of these cells."""
        each = []
        for name, cell in cells.items():
            status = RunFolder(self.root / sweep / name).status()
            if status.state is not State.DIVERGED and status.round < cell.rounds:
                work = (cell.rounds - status.round) * self._round_seconds(cell.width_factor)
                each.append(_SET_UP_SECONDS + work)
        shared = sum(each) / max(self._pool.size, 1)
        return max([shared, *each]) * self._spent / self._expected

    def _round_seconds(self, factor: float) -> float:
        """Measured, or else scaled from the widest that is. The limit is taken to cost as much."""
        if factor in self._per_round or not self._per_round:
            return self._per_round.get(factor, 0.0)
        widest = max(known for known in self._per_round if math.isfinite(known))
        growth = 1.5 if math.isinf(factor) else (factor / widest) ** 1.25
        return self._per_round[widest] * growth

    def largest_eigenvalue(self, cell: Settings) -> float:
        """λ_max of the limit kernel over the number of rows, found by a worker.

        Raises:
            UserError: If the model has no infinite-width limit.
        """
        (self.root / infinite_width.CACHE).mkdir(
            exist_ok=True
        )  # so that both sweeps share features
        cell = cell.replace(kernel_rank=min(cell.kernel_rank, _EIGENVALUE_RANK))
        job = jobs.pack(_eigenvalue, self.source(cell), cell, self.root)
        for _, answer in list(self._pool.run({"eigenvalue": job}, self.deadline)):
            if isinstance(answer, Lost | UserError):
                raise UserError(answer.reason if isinstance(answer, Lost) else str(answer))
            assert isinstance(answer, float)
            return answer
        raise OutOfTime


def _eigenvalue(source: Source, settings: Settings, folder: Path) -> float | UserError:
    try:
        data, _ = infinite_width.Limit(load_task(settings, source)).features(None)
    except UserError as error:
        return UserError(str(error))
    return float(limit.largest_eigenvalue(data.x_train))


def _at_least_stored(cell: Settings, path: Path) -> Settings:
    stored = identity.stored_config(RunFolder(path))
    return cell.replace(rounds=stored.rounds) if stored and stored.rounds > cell.rounds else cell


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Drops a sweep's notes: the study has described the data, and expects some rates to fail."""
    loggers = [logging.getLogger(name) for name in (sweep.__name__, load_task.__module__)]
    before = [logger.disabled for logger in loggers]
    for logger in loggers:
        logger.disabled = True
    try:
        yield
    finally:
        for logger, disabled in zip(loggers, before, strict=True):
            logger.disabled = disabled
