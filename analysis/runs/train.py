"""One run, from settings to a finished run folder."""

import dataclasses
import logging
import math
import time
from pathlib import Path

from analysis.runs.identity import (
    HASHED,
    check_resumable,
    require_same_probe,
    require_same_rows,
    require_unchanged,
)
from analysis.settings import Settings
from tasks.source import DEFAULT_CLIENTS, Source
from tasks.task import load_task, read_source
from tff_wide import machine
from tff_wide.errors import DamagedError, DivergedError
from tff_wide.storage import files
from tff_wide.storage.config import RunConfig
from tff_wide.storage.run_folder import RunFolder
from tff_wide.storage.status import State

_LOG = logging.getLogger(__name__)


def train(settings: Settings, output_dir: str | Path, *, progress: bool = False) -> None:
    """Trains into a run folder. Called again, it resumes the run or extends it to more rounds.

    Args:
        settings: The run.
        output_dir: The run folder (docs/run-format.md). Damaged files in it are restored, and a
            run that is finished and whole is left as it is, but for new `personalize` settings.
        progress: Whether to show a progress bar.

    Raises:
        UserError: For bad settings or data, or a folder that holds another run.
        DivergedError: If a loss or a weight stops being finite. If only a personal model's does,
            the run is finished all the same.
    """
    train_from(None, settings, output_dir, progress=progress)


def train_from(
    source: Source | None,
    settings: Settings,
    output_dir: str | Path,
    *,
    progress: bool = False,
    until: float | None = None,
) -> None:
    """`train`, on data that may have been read already.

    At the `time.time()` of `until` it saves a checkpoint and returns, with the run unfinished.
    """
    until = math.inf if until is None else until
    if time.time() >= until:
        return
    folder = RunFolder(output_dir)
    stored = check_resumable(settings, folder)
    for sentence in settings.idle_flags():
        _LOG.warning(sentence)
    settings = settings.keeping_personal(stored)
    if source is None and settings.may_start_tensorflow:
        from tff_wide import backend

        backend.configure(*thread_plan(settings, stored))  # before reading starts the threads
    source = source or read_source(settings)
    require_unchanged(folder, stored, settings, data_hash=source.digest())
    require_same_probe(folder.path, stored)
    task = load_task(settings, source)

    from analysis.runs.prepare import prepare  # TensorFlow takes seconds to import

    threads, per_operation = _configure_threads(settings, stored)
    task = dataclasses.replace(task, settings=task.settings.replace(threads=threads))
    run = prepare(task, folder, stored, per_operation)
    if time.time() >= until:
        return
    with files.exclusive(folder.path):
        _require_trainable(folder, settings, run.config)
        _set_aside_if_lost(folder)
        if not folder.is_done(settings):
            require_same_rows(folder.path, stored, task.test_hash)
        if not folder.is_whole():
            run.train_into(folder, progress, until)
        elif folder.status().round != settings.rounds:
            if not run.train_into(folder.begin_extension(settings.rounds), progress, until):
                return
            folder.adopt_extension()
        elif not folder.is_done(settings):
            run.personalize(folder, progress)
        if message := folder.status().message:
            raise DivergedError(message)


def _require_trainable(folder: RunFolder, settings: Settings, config: RunConfig) -> None:
    """Refuses a folder of another run, and a run that has diverged by these rounds."""
    stored = check_resumable(settings, folder)
    hashes = {key: getattr(config, key) for key in HASHED}
    require_unchanged(folder, stored, settings, **hashes)
    if stored and (status := folder.outcome(settings.rounds)).state is State.DIVERGED:
        raise DivergedError(status.message)


def thread_plan(settings: Settings, stored: RunConfig | None) -> tuple[int, int]:
    """The threads that a run asks for, in all and for each operation.

    Whole clients side by side beat splitting each operation, so an operation gets only the
    threads that the clients leave over. Sums depend on how threads split them, so a resumed run
    asks for what it began with.
    """
    if stored:
        begun = int(str(stored.settings["threads"]))
        threads, clients = settings.threads or begun, begun // stored.threads_per_operation
    else:
        threads = settings.threads or machine.cores()
        clients = settings.clients_per_round or settings.clients or DEFAULT_CLIENTS
    return threads, threads if settings.method.pools else max(1, threads // clients)


def _configure_threads(settings: Settings, stored: RunConfig | None) -> tuple[int, int]:
    from tff_wide import backend

    in_force = backend.configure(*thread_plan(settings, stored))
    if stored and in_force != (begun := (stored.settings["threads"], stored.threads_per_operation)):
        _LOG.warning(
            "The run began with %d threads (%d for each operation) and goes on with %d (%d), so "
            "its last digits may differ from an uninterrupted run's.",
            *begun,
            *in_force,
        )
    return in_force


def _set_aside_if_lost(folder: RunFolder) -> None:
    try:
        folder.config()
    except DamagedError as error:
        kept = folder.set_aside()
        _LOG.warning("%s The run starts again, and its old files are kept in %s.", error, kept)
