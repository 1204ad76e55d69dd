"""One run, from settings to a finished run folder."""

import contextlib
import dataclasses
import logging
import math
import time
from pathlib import Path
from typing import TYPE_CHECKING

from analysis.runs import identity
from analysis.settings import Settings
from tasks.source import DEFAULT_CLIENTS, Source
from tasks.task import Task, load_task, read_source
from tff_wide import machine
from tff_wide.errors import DamagedError, DivergedError, UserError
from tff_wide.storage import files
from tff_wide.storage.config import RunConfig
from tff_wide.storage.run_folder import RunFolder, State

if TYPE_CHECKING:
    from analysis.runs.prepare import PreparedRun

_LOG = logging.getLogger(__name__)
_MOST_LOWERINGS = 2
_BLOWN_UP = 3  # times the first loss, in a run that ended before it overflowed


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
    train_from(None, settings, output_dir, progress=progress, may_lower_rate=True)


def train_from(
    source: Source | None,
    settings: Settings,
    output_dir: str | Path,
    *,
    progress: bool = False,
    until: float | None = None,
    may_lower_rate: bool = False,
) -> None:
    """`train`, on data that may have been read already.

    At the `time.time()` of `until` it saves a checkpoint and returns, with the run unfinished.
    Cells of a sweep are compared at one rate, so only a single run `may_lower_rate`.
    """
    until = math.inf if until is None else until
    if time.time() >= until:
        return
    folder = RunFolder(output_dir)
    stored = identity.check_resumable(settings, folder)
    for sentence in settings.idle_flags():
        _LOG.warning(sentence)
    may_lower_rate &= not (settings.learning_rate or settings.eta0 or settings.own_parts)
    may_lower_rate &= not settings.epsilon  # each start would spend the budget again
    may_lower_rate &= not stored or stored.checked
    settings = settings.keeping_personal(stored).beside([stored]).at_the_rate_of(stored)
    if settings.own_parts or (source is None and settings.may_start_tensorflow):
        from tff_wide import backend

        backend.configure(*thread_plan(settings, stored))  # before a user's code starts the threads
    source = source or read_source(settings)
    identity.require_same_hashes(folder, stored, settings, {"dataset": source.digest()})
    task = load_task(settings, source)

    from analysis.runs.prepare import prepare  # TensorFlow takes seconds to import
    from tff_wide import backend

    threads, per_operation = backend.configure(*thread_plan(settings, stored))
    task = dataclasses.replace(task, settings=task.settings.replace(threads=threads))
    if settings.solves:
        return _solve(task, folder, settings, per_operation)
    run = prepare(task, folder, stored, per_operation)
    if time.time() >= until:
        return
    with files.exclusive(folder.path):
        _require_trainable(folder, settings, run.config)
        _set_aside_if_lost(folder)
        if not folder.is_done(settings):
            identity.require_same_rows(folder.path, stored, task.test_hash)
            _warn_if_digits_differ(stored, run.config)
        if not folder.is_whole():
            lowerings = _MOST_LOWERINGS * (may_lower_rate and not task.data.classification)
            _train_or_lower(run, folder, progress, until, lowerings)
        elif folder.status().round != settings.rounds:
            if not run.train_into(folder.begin_extension(settings.rounds), progress, until):
                return
            folder.adopt_extension()
        elif not folder.is_done(settings):
            run.personalize(folder, progress)
        if message := folder.status().message:
            raise DivergedError(message)


def _solve(task: Task[Settings], folder: RunFolder, given: Settings, per_operation: int) -> None:
    """A solved run has no checkpoint: whatever it lacks, it is solved anew."""
    from analysis.runs import solve

    solve.estimate(task)  # refuses before anything is written
    with files.exclusive(folder.path):
        identity.check_resumable(given, folder)
        _set_aside_if_lost(folder)
        if not folder.is_done(given):
            solve.solve_into(task, folder, per_operation)


def _train_or_lower(
    run: "PreparedRun", folder: RunFolder, progress: bool, until: float, lowerings: int
) -> None:
    """Starts again at a lower rate if the run diverges: a client's few outliers can do that."""
    from analysis.runs.prepare import prepare

    for _ in range(lowerings):
        with contextlib.suppress(DivergedError):
            run.train_into(folder, progress, until)
            first, *_, last = (row["train_loss"] or 0 for row in folder.rows())
            if last <= _BLOWN_UP * first:
                return
        # By a wide step, as a rate that only just holds still kills most units.
        rate = float(f"{run.task.settings.rate(width=1) / 10:.1g}")
        _LOG.info("That diverged, so it starts again with --learning_rate=%g.", rate)
        folder.clear()
        settings = run.task.settings.replace(learning_rate=rate)
        defaults = run.task.defaults | {"learning_rate": rate}
        task = dataclasses.replace(run.task, settings=settings, defaults=defaults)
        run = prepare(task, folder, None, run.config.threads_per_operation)
    run.train_into(folder, progress, until)


def _require_trainable(folder: RunFolder, settings: Settings, config: RunConfig) -> None:
    """Refuses a folder of another run, and a run that has diverged by these rounds."""
    if not (stored := identity.check_resumable(settings, folder)):
        return
    identity.require_same_hashes(folder, stored, settings, identity.stored_hashes(config))
    if stored.parts.keys() != config.parts.keys():  # a model's compile() has come or gone
        raise identity.changed("loss", folder, stored, settings)
    if settings.has_secret and folder.reached() and folder.outcome().state is not State.DIVERGED:
        _require_same_steps(folder, stored, config)
    if stored.parts != config.parts:
        _LOG.warning("Your code has changed. No round of it was kept, so the run starts again.")
    elif (status := folder.outcome(settings.rounds)).state is State.DIVERGED:
        raise DivergedError(status.message)


def _require_same_steps(folder: RunFolder, stored: RunConfig, config: RunConfig) -> None:
    """The same noise on other gradients would give those away, and new noise costs more budget."""
    if folder.is_whole() or ((last := folder.load()) and last.round == stored.rounds):
        return
    then, now = (
        [*_conditions(run), *map(" ".join, run.versions.items())] for run in (stored, config)
    )
    causes = [f"it began with {before}" for before in then if before not in now]
    causes += ["your code has changed"] * (stored.parts != config.parts)
    causes += ["its secret is gone"] * (folder.secret() is None)
    if causes:
        raise UserError(
            f"The private run in {folder.path} can repeat a step only exactly, and {causes[0]}. "
            "Restore that, or choose another --output_dir: that run spends a budget of its own.",
            "budget_spent",
        )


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


def _conditions(run: RunConfig) -> list[str]:
    return [
        f"tff-wide {run.versions.get('tff-wide')}",
        f"--runtime={run.settings['runtime']}",
        f"the {run.device.partition(':')[0]}",
        f"{run.settings['threads']} threads ({run.threads_per_operation} for each operation)",
    ]


def _warn_if_digits_differ(stored: RunConfig | None, config: RunConfig) -> None:
    """Resuming is bit for bit only with the same version, runtime, device and threads."""
    for before, now in zip(_conditions(stored or config), _conditions(config), strict=True):
        if before != now:
            _LOG.warning(
                "The run was trained with %s and goes on from its weights with %s, so its digits "
                "may differ from an uninterrupted run's.",
                *(before, now),
            )


def _set_aside_if_lost(folder: RunFolder) -> None:
    try:
        folder.config()
    except DamagedError as error:
        kept = folder.set_aside()
        _LOG.warning("%s The run starts again, and its old files are kept in %s.", error, kept)
