"""One run, from settings to a finished run folder."""

import importlib.metadata
import logging
import platform
from pathlib import Path
from typing import TYPE_CHECKING, Any

from analysis.settings import Settings
from tasks.source import DEFAULT_CLIENTS
from tff_wide.storage import files
from tff_wide.errors import DivergedError, UserError
from tff_wide.storage.run_folder import MANIFEST, RunFolder

if TYPE_CHECKING:
    from analysis.experiment import Experiment

_LOG = logging.getLogger(__name__)
_AS_BEGUN = ("versions", "threads", "threads_per_operation", "device")
_PACKAGES = ("tff-wide", "tensorflow", "tensorflow-federated", "keras", "numpy")


def train(settings: Settings, output_dir: str | Path, *, progress: bool = False) -> None:
    """Trains into a run folder. Called again, it resumes the run or extends it to more rounds.

    Raises:
        UserError: For bad settings or data, or a folder that holds another run.
        DivergedError: If a loss or a weight stops being finite.
    """
    folder = RunFolder(output_dir)
    stored = check_resumable(settings, folder)
    for sentence in settings.idle_flags():
        _LOG.warning(sentence)

    from analysis.runs import probes
    from analysis.experiment import Experiment
    from tff_wide import backend
    from tff_wide.training import loop
    from tff_wide.training import trainer

    threads, per_operation = _configure_threads(settings, stored)
    experiment = Experiment(settings.replace(threads=threads))
    task, network = experiment.task, experiment.network
    run_probes = probes.build_probes(experiment)
    config = _config(experiment) | {
        "threads_per_operation": per_operation,
        "device": backend.device(),
    }

    with files.exclusive(folder.path):
        stored = check_resumable(task.settings, folder)
        require_unchanged(folder, stored, settings, **experiment.hashes())
        status = folder.status()
        if status["state"] == "diverged":
            raise DivergedError(status["message"])
        _LOG.info(
            "Training %s parameters (n = %d) on %s, %d threads.",
            *(f"{network.parameters:,}", network.width, config["device"], threads),
        )
        folder.write_config(config | {key: stored[key] for key in _AS_BEGUN if stored})
        files.write_arrays(
            folder.path / "partition.npz",
            client_train=task.data.client_train,
            class_counts=task.class_counts,
        )
        run = trainer.Trainer(network, task.data, task.settings)
        try:
            loop.train_in_folder(run, folder, probes=run_probes, progress=progress)
        except backend.tf.errors.OpError as error:
            cause = error.message.strip().splitlines()[-2:]
            raise UserError(f"TensorFlow stopped the run: {' '.join(cause)}") from error


def check_resumable(settings: Settings, folder: RunFolder) -> dict[str, Any]:
    """The folder's config, or {} if it is new. Refuses settings that would change its run."""
    if (folder.path / MANIFEST).exists():
        raise UserError(f"{folder.path} holds a sweep. A run needs a folder of its own.")
    stored = folder.config()
    if stored is None:
        return {}
    if differences := settings.differences(stored):
        raise UserError(
            f"{folder.path} holds a run with other settings: {'; '.join(differences)}. "
            "Choose another --output_dir."
        )
    if settings.rounds < stored["rounds"] and settings.rounds <= (reached := folder.reached()):
        raise UserError(
            f"--rounds={settings.rounds}, but {folder.path} has reached round {reached} of "
            f"{stored['rounds']}. A run can be extended, not cut back."
        )
    return stored


def require_unchanged(
    folder: RunFolder, stored: dict[str, Any], settings: Settings, **hashes: str
) -> None:
    """Refuses a `data_hash` or `model_hash` that is not the stored run's."""
    for key, value in hashes.items():
        flag = {"data_hash": "dataset", "model_hash": "model"}[key]
        if stored and stored[key] != value:
            raise UserError(
                f"--{flag}={getattr(settings, flag)} has changed since {folder.path} was started. "
                "Restore it, or choose another --output_dir."
            )


def _configure_threads(settings: Settings, stored: dict[str, Any]) -> tuple[int, int]:
    """Sums depend on how threads split them, so a resumed run asks for what it began with."""
    from tff_wide import backend

    begun = stored.get("threads"), stored.get("threads_per_operation", 1)
    if stored:
        clients = stored["threads"] // begun[1]
    elif settings.algorithm == "centralized":
        clients = 1
    else:
        clients = settings.clients_per_round or settings.clients or DEFAULT_CLIENTS
    in_force = backend.configure(settings.threads or begun[0], clients)
    if stored and in_force != begun:
        _LOG.warning(
            "The run began with %d threads (%d for each operation) and goes on with %d (%d), so "
            "its last digits may differ from an uninterrupted run's.",
            *begun,
            *in_force,
        )
    return in_force


def _config(experiment: "Experiment") -> dict[str, Any]:
    task, network = experiment.task, experiment.network
    trainable = {variable.ref() for variable in network.variables.trainable}
    versions = {name: importlib.metadata.version(name) for name in _PACKAGES}
    return {
        **task.settings.resolved(),
        "width": network.width,
        "parameters": network.parameters,
        "rate": task.settings.rate(network.width),
        "trainable_arrays": [
            i for i, w in enumerate(network.model.weights) if w.ref() in trainable
        ],
        "train_examples": len(task.data.x_train),
        "test_examples": len(task.data.x_test),
        "class_names": task.class_names,
        "client_names": task.client_names,
        "default_clients": task.default_clients,
        "empty_clients": int((task.data.sizes == 0).sum()),
        **experiment.hashes(),
        "versions": {"python": platform.python_version(), **versions},
    }
