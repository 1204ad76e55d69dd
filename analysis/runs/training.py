"""One run, from settings to a finished run folder."""

import dataclasses
import importlib.metadata
import logging
import platform
from pathlib import Path
from typing import TYPE_CHECKING

from analysis.runs.identity import check_resumable, require_unchanged
from analysis.settings import Settings
from tasks.source import DEFAULT_CLIENTS, Source
from tff_wide import machine
from tff_wide.errors import DamagedError, DivergedError, UserError
from tff_wide.storage import files
from tff_wide.storage.config import RunConfig
from tff_wide.storage.run_folder import PARTITION, RunFolder
from tff_wide.storage.status import State

if TYPE_CHECKING:
    from analysis.experiment import Experiment

_LOG = logging.getLogger(__name__)
_PACKAGES = ("tff-wide", "tensorflow", "tensorflow-federated", "keras", "numpy")


def train(settings: Settings, output_dir: str | Path, *, progress: bool = False) -> None:
    """Trains into a run folder. Called again, it resumes the run or extends it to more rounds.

    Args:
        settings: The run.
        output_dir: The run folder (docs/run-format.md). Damaged files in it are restored, and a
            run that is finished and whole is left as it is.
        progress: Whether to show a progress bar.

    Raises:
        UserError: For bad settings or data, or a folder that holds another run.
        DivergedError: If a loss or a weight stops being finite.
    """
    train_from(None, settings, output_dir, progress=progress)


def train_from(
    source: Source | None, settings: Settings, output_dir: str | Path, *, progress: bool = False
) -> None:
    """`train`, on data that may have been read already."""
    folder = RunFolder(output_dir)
    stored = check_resumable(settings, folder)
    for sentence in settings.idle_flags():
        _LOG.warning(sentence)

    from analysis.experiment import Experiment
    from analysis.runs import probes
    from tff_wide import backend
    from tff_wide.training import loop, trainer

    threads = _configure_threads(settings, stored)
    experiment = Experiment(settings.replace(threads=threads[0]))
    task, network = experiment.task, experiment.network
    run_probes = probes.build_probes(experiment)

    with files.exclusive(folder.path):
        stored = check_resumable(task.settings, folder)
        require_unchanged(folder, stored, settings, **experiment.hashes())
        status = folder.outcome(settings.rounds)
        if status.state is State.DIVERGED:
            raise DivergedError(status.message)
        finished = stored is not None and status.state is State.FINISHED
        if stored and finished and stored.rounds == settings.rounds:
            return
        _set_aside_if_lost(folder)
        run = trainer.Trainer(
            network,
            task.data,
            task.settings,
            compiled=stored.compiled if stored else None,
            architecture=experiment.architecture,
        )
        config = dataclasses.replace(_config(experiment, threads[1], stored), compiled=run.compiled)
        _LOG.info(
            "Training %s parameters (n = %d) on %s, %d threads.",
            *(f"{network.parameters:,}", network.width, backend.device(), threads[0]),
        )
        target = folder.begin_extension(settings.rounds) if finished else folder
        target.write_config(config)
        files.write_arrays(
            target.path / PARTITION,
            client_train=task.data.client_train,
            class_counts=task.class_counts,
        )
        try:
            loop.train_in_folder(
                run, target, task.client_names, probes=run_probes, progress=progress
            )
        except backend.tf.errors.OpError as error:
            cause = error.message.strip().splitlines()[-2:]
            raise UserError(f"TensorFlow stopped the run: {' '.join(cause)}") from error
        target.finish(run.round)
        if finished:
            folder.adopt_extension()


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
        _LOG.warning(
            "%s The run starts again; its files are kept in %s.", error, folder.set_aside()
        )


def _config(experiment: "Experiment", per_operation: int, stored: RunConfig | None) -> RunConfig:
    from tff_wide import backend

    task, network = experiment.task, experiment.network
    trainable = {variable.ref() for variable in network.variables.trainable}
    versions = {name: importlib.metadata.version(name) for name in _PACKAGES}
    config = RunConfig(
        settings=task.settings.resolved(),
        width=network.width,
        parameters=network.parameters,
        rate=task.settings.rate(network.width),
        trainable_arrays=[i for i, w in enumerate(network.model.weights) if w.ref() in trainable],
        train_examples=len(task.data.x_train),
        test_examples=len(task.data.x_test),
        class_names=task.class_names,
        client_names=task.client_names,
        default_clients=task.default_clients,
        empty_clients=int((task.data.sizes == 0).sum()),
        data_hash=task.data_hash,
        model_hash=experiment.hashes()["model_hash"],
        threads_per_operation=per_operation,
        device=backend.device(),
        versions={"python": platform.python_version(), **versions},
    )
    if stored is None:
        return config
    return dataclasses.replace(
        config,
        settings={**config.settings, "threads": stored.settings["threads"]},
        threads_per_operation=stored.threads_per_operation,
        device=stored.device,
        versions=stored.versions,
    )
