"""What a worker is asked to do with a cell, and what it answers."""

import contextlib
import logging
import os
import sys
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import NamedTuple

import cloudpickle

from analysis.runs import train
from analysis.settings import Settings
from tasks.settings import DATASETS, READER_SETTINGS
from tasks.source import Source
from tasks.task import read_source
from tff_wide import machine
from tff_wide.errors import BusyError, DivergedError, UserError
from tff_wide.fields import InMemory
from tff_wide.storage import files
from tff_wide.storage.run_folder import ERROR, RunFolder, State, Status

LOG, BUSY = "log.txt", "busy"

Work = Callable[[Source, Settings, Path], object]


class Job(NamedTuple):
    """One call for a worker to make."""

    folder: Path
    work: bytes  # a function and the cell's settings, by cloudpickle
    source: Source | None  # None on the way to a worker that holds the data already
    kind: str  # jobs of one kind share a traced round
    cwd: str  # what relative paths in the settings start from
    path: list[str]  # the caller's `sys.path`, on which the modules that `work` names are found


class Lost(NamedTuple):
    """In place of a job's result: its process ended, or else it raised an unforeseen error."""

    reason: str
    ended: bool = True


class Ended(NamedTuple):
    """A job's name, its result or `Lost`, and how long the worker spent on it."""

    name: str
    result: object
    seconds: float


Results = Generator[Ended, None, None]


class Sources:
    """The data sets of a pool's cells, each read once."""

    def __init__(self) -> None:
        self._read: dict[tuple[object, ...], Source] = {}

    def of(self, cell: Settings) -> Source:
        # Without `task`, which a study decides after it has read the data.
        key = tuple(getattr(cell, name) for name in READER_SETTINGS)
        if key not in self._read:
            self._read[key] = read_source(cell)
        return self._read[key]


def pack(work: Work, source: Source, settings: Settings, folder: Path) -> Job:
    """Returns a job that calls `work(source, settings, folder)` in a worker."""
    # The source stands in for data in memory, which may be large or not pickle.
    for name in DATASETS:
        if isinstance(data := getattr(settings, name), InMemory):
            settings = settings.replace(**{name: data.emptied()})
    for flag, references in {"model": (settings.model,), **settings.own_parts}.items():
        try:
            cloudpickle.dumps(references)
        except Exception as error:
            raise UserError(
                f"--{flag}={','.join(references)} cannot be sent to a worker process: {error}. "
                "Give a function that makes it, and all that it uses, or name it as file.py:name.",
                "unpicklable",
            ) from error
    pickled = cloudpickle.dumps((work, settings))
    kind = f"{settings.model} {settings.width_factor} {settings.algorithm} {settings.aggregator}"
    path = list(map(os.path.abspath, sys.path))
    return Job(folder.resolve(), pickled, source, kind, os.getcwd(), path)


def train_cell(
    source: Source, settings: Settings, path: Path, until: float | None = None
) -> Status:
    """Trains a cell, with its log in its folder, and returns its status.

    It is left running at the `time.time()` of `until`, or if another process has it (code `BUSY`).
    """
    folder = RunFolder(path)
    try:
        with files.exclusive(path):
            (path / ERROR).unlink(missing_ok=True)
        with _logging_to(path / LOG), contextlib.suppress(DivergedError):
            train.train_from(source, settings, path, until=until)
    except BusyError as error:
        return Status(State.RUNNING, 0, str(error), BUSY)
    except machine.CrowdedError:
        raise
    except UserError as error:
        folder.record_error(error.notice.text, error.notice.code)
        return Status(State.CRASHED, folder.status().round, error.notice.text, error.notice.code)
    return folder.outcome(settings.rounds)


@contextlib.contextmanager
def _logging_to(path: Path) -> Iterator[None]:
    class Log(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            # On a full disk the message is lost, and the run names that fault.
            with contextlib.suppress(OSError), path.open("a", encoding="utf-8") as file:
                print(record.getMessage(), file=file)

    logging.root.addHandler(log := Log())
    try:
        yield
    finally:
        logging.root.removeHandler(log)
