"""What a worker can be asked to do with a cell, and how that is packed for it."""

import contextlib
import functools
import logging
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import cloudpickle

from analysis.runs import training
from analysis.runs.workers import Job, Request
from analysis.settings import Settings
from tasks.source import Source
from tff_wide import machine
from tff_wide.errors import BusyError, DivergedError, UserError
from tff_wide.storage import files
from tff_wide.storage.run_folder import ERROR, RunFolder
from tff_wide.storage.status import State, Status

LOG = "log.txt"
_PACKAGES = ("analysis", "tasks", "tff_wide")

Work = Callable[[Source, Settings, Path], object]


def pack(work: Work, source: Source, settings: Settings, folder: Path) -> Job:
    """A job that calls `work(source, settings, folder)` in a worker."""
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


def train_cell(source: Source, settings: Settings, path: Path) -> Status:
    """Trains a cell, with its log in its folder. Running means that another process has it."""
    folder = RunFolder(path)
    try:
        with files.exclusive(path):
            (path / ERROR).unlink(missing_ok=True)
        with _logging_to(path / LOG), contextlib.suppress(DivergedError):
            training.train_from(source, settings, path)
    except BusyError as error:
        return Status(State.RUNNING, 0, str(error))
    except machine.CrowdedError:
        raise
    except UserError as error:
        folder.record_error(str(error))
        return Status(State.CRASHED, folder.status().round, str(error))
    return folder.outcome(settings.rounds)


@contextlib.contextmanager
def _logging_to(path: Path) -> Iterator[None]:
    with contextlib.closing(logging.FileHandler(path, encoding="utf-8")) as handler:
        logging.basicConfig(handlers=[handler], format="%(message)s", force=True)
        for package in _PACKAGES:
            logging.getLogger(package).setLevel(logging.INFO)
        try:
            yield
        finally:
            logging.basicConfig(handlers=[logging.NullHandler()], force=True)
