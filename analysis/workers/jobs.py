"""What a worker can be asked to do with a cell, and how that is packed for it."""

import contextlib
import functools
import logging
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import cloudpickle

from analysis.runs import train
from analysis.settings import Settings
from analysis.workers.worker import Job, Request
from tasks.source import Source
from tasks.task import load_task
from tff_wide import machine
from tff_wide.errors import BusyError, DivergedError, UserError
from tff_wide.fields import InMemory
from tff_wide.storage import files
from tff_wide.storage.run_folder import ERROR, RunFolder
from tff_wide.storage.status import State, Status

LOG = "log.txt"
_PACKAGES = ("analysis", "tasks", "tff_wide")

Work = Callable[[Source, Settings, Path], object]


def pack(work: Work, source: Source, settings: Settings, folder: Path) -> Job:
    """A job that calls `work(source, settings, folder)` in a worker."""
    held = {name: getattr(settings, name) for name in ("dataset", "test_dataset")}
    # The source stands in for data in memory, which may be large or not pickle.
    settings = settings.replace(
        **{name: value.emptied() for name, value in held.items() if isinstance(value, InMemory)}
    )
    try:
        pickled = cloudpickle.dumps((work, settings))
    except Exception as error:
        raise UserError(
            f"--model={settings.model} cannot be sent to a worker process: {error}. Let the "
            "function make what it uses, or put it in a file and name it as file.py:function."
        ) from error
    path = tuple(map(os.path.abspath, sys.path))
    request = Request(folder.resolve(), pickled, os.getcwd(), path)
    kind = settings.model, settings.width_factor, settings.algorithm
    return Job(request, id(source), functools.partial(cloudpickle.dumps, source), kind)


def train_cell(
    source: Source, settings: Settings, path: Path, until: float | None = None
) -> Status:
    """Trains a cell, with its log in its folder. Running means that another process has it, or
    that the `time.time()` of `until` came first."""
    folder = RunFolder(path)
    try:
        with files.exclusive(path):
            (path / ERROR).unlink(missing_ok=True)
        with _logging_to(path / LOG), contextlib.suppress(DivergedError):
            train.train_from(source, settings, path, until=until)
    except BusyError as error:
        return Status(State.RUNNING, 0, str(error))
    except machine.CrowdedError:
        raise
    except UserError as error:
        folder.record_error(str(error))
        return Status(State.CRASHED, folder.status().round, str(error))
    return folder.outcome(settings.rounds)


def hash_model(source: Source, settings: Settings, path: Path) -> set[str] | UserError:
    """The hashes that a run of this model may hold, or why the model cannot be built."""
    from tff_wide.models import assembly

    try:
        with machine.shared_by(1):
            data = load_task(settings, source).data
        stored, shapes = RunFolder(path).config(), (data.input_shape, data.outputs)
        return assembly.model_hashes(
            settings.at_finite_width(), *shapes, stored.fingerprint if stored else None
        )
    except UserError as error:
        return UserError(str(error))


class _Log(logging.Handler):
    """Adds each message to a file. On a full disk it is lost, and the run names that fault."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path = path

    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(OSError), self._path.open("a", encoding="utf-8") as file:
            print(record.getMessage(), file=file)


@contextlib.contextmanager
def _logging_to(path: Path) -> Iterator[None]:
    logging.basicConfig(handlers=[_Log(path)], force=True)
    for package in _PACKAGES:
        logging.getLogger(package).setLevel(logging.INFO)
    try:
        yield
    finally:
        logging.basicConfig(handlers=[logging.NullHandler()], force=True)
