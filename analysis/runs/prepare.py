"""Builds a run's model and config, at a finite or at infinite width, and trains it."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from analysis import sizing
from analysis.experiment import Experiment, with_compiled_loss
from analysis.runs import identity, infinite_width, probes
from analysis.settings import Settings
from tasks.task import Task
from tff_wide import backend, limit_model, privacy
from tff_wide.errors import DamagedError, UserError
from tff_wide.models.assembly import Assembled
from tff_wide.settings import FAMILIES
from tff_wide.storage import files, run_folder
from tff_wide.storage.config import RunConfig
from tff_wide.storage.run_folder import RunFolder, State, Status
from tff_wide.training import loop, measurements, personal
from tff_wide.training.measurements import Meter
from tff_wide.training.results import final_results
from tff_wide.training.trainer import Trainer

_LOG = logging.getLogger(__name__)

Arrays = dict[str, np.ndarray]


@dataclasses.dataclass(frozen=True)
class PreparedRun:
    """A run that has been checked, and has written nothing yet.

    Attributes:
        begin: (progress) → the trainer, and the content of features.npz if the run has one.
    """

    task: Task[Settings]
    config: RunConfig
    begin: Callable[[bool], tuple[Trainer, Arrays]]
    probes: Sequence[measurements.Probe] = ()

    def train_into(self, folder: RunFolder, progress: bool, until: float) -> bool:
        """Trains, and says whether it finished before `until`. The caller holds the lock."""
        task, (trainer, features) = self.task, self.begin(progress)
        if self.config.limit_kernel:
            model = f"the infinitely wide network from zero outputs, by {self.config.limit_kernel},"
        else:
            model = f"{self.config.parameters:,} parameters (n = {self.config.width})"
        _LOG.info("Training %s on %s, %d threads.", model, backend.device(), task.settings.threads)
        self._describe(trainer, folder)
        files.write_arrays(
            folder.path / run_folder.PARTITION,
            client_train=task.data.client_train,
            class_counts=task.class_counts,
        )
        if features:
            files.write_arrays(folder.path / run_folder.FEATURES, **features)
        with _computing(self.task.settings):
            meter, names = Meter(trainer, self.probes, progress), task.client_names
            if not loop.train_in_folder(
                trainer, folder, meter, names, progress=progress, until=until
            ):
                return False
            results = final_results(trainer, meter, names)
        results.write(folder)
        folder.finish(trainer.round, results.message)
        return True

    def personalize(self, folder: RunFolder, progress: bool) -> None:
        """Gives a finished run the results of these `--personalize` flags, under the same lock."""
        trainer = self.finished(folder, progress)
        with _computing(self.task.settings):
            meter = Meter(trainer, progress=progress)
            results = final_results(trainer, meter, self.task.client_names)
        # Cut short from here on, the run resumes after its last round.
        folder.write_status(Status(State.RUNNING, self.config.rounds))
        self._describe(trainer, folder)
        results.write(folder)
        folder.finish(self.config.rounds, results.message)

    def finished(self, folder: RunFolder, progress: bool = False) -> Trainer:
        """A trainer whose aggregate is the folder's final model."""
        trainer, _ = self.begin(progress)
        arrays = list(files.read_arrays(folder.path / run_folder.FINAL_WEIGHTS).values())
        trainer.state = trainer.state._replace(weights=trainer.network.from_keras(arrays))
        return trainer

    def _describe(self, trainer: Trainer, folder: RunFolder) -> None:
        folder.write_config(dataclasses.replace(self.config, compiled=trainer.compiled))
        files.write_json(folder.path / run_folder.ENCODING, self.task.encoding.to_json())


@contextlib.contextmanager
def _computing(settings: Settings) -> Iterator[None]:
    try:
        with backend.repeatable(settings.deterministic):
            yield
    except backend.tf.errors.OpError as error:
        cause = error.message.strip().splitlines()[-2:]
        if settings.deterministic and "determinis" in error.message.lower():
            cause.append("Give --deterministic=false to train without that guarantee.")
        if parts := [f"--{flag}={names[0]}" for flag, names in settings.own_parts.items()]:
            cause.append(f"The cause may lie in {' or '.join(parts)}.")
        raise UserError(f"TensorFlow stopped the run: {' '.join(cause)}") from error


def prepare(
    task: Task[Settings], folder: RunFolder, stored: RunConfig | None, per_operation: int
) -> PreparedRun:
    """The run that `task` describes or, given `stored`, that run with the θ⁰ that it began with."""
    if task.settings.runtime == "native" and not backend.stack.HAS_TFF:
        if not stored:
            backend.stack.require_tff("--runtime=native")
        task = dataclasses.replace(task, settings=task.settings.replace(runtime="graph"))
    config = config_of(task := with_compiled_loss(task), per_operation)
    if stored:
        config = dataclasses.replace(config, defaults=stored.defaults, checked=stored.checked)
    return (_infinite if task.settings.infinite else _finite)(task, config, folder, stored)


def _finite(
    task: Task[Settings], config: RunConfig, folder: RunFolder, stored: RunConfig | None
) -> PreparedRun:
    initial = _arrays_if_whole(folder.path / run_folder.INITIAL_WEIGHTS) if stored else {}
    experiment = Experiment.of(task, stored, list(initial.values()) or None)
    network = experiment.network
    if task.settings.personalizes and task.settings.model not in FAMILIES:
        personal.trained_part(network, task.settings.personalize)  # refuses before any training
    with _computing(task.settings):  # as it traces a user's parts
        kept: dict = {"architecture": experiment.architecture, "secret": stored and folder.secret()}
        trainer = Trainer(network, task.data, task.settings, **kept)
    config = dataclasses.replace(
        _with_model(config, experiment.assembled),
        width=network.width,
        parameters=network.parameters,
        rate=task.settings.rate(network.width),
        trainable_arrays=network.trainable_arrays,
        fast_convolutions=network.fast_convolutions,
        privacy=_privacy(trainer) if task.settings.epsilon else None,
        algorithm_title=trainer.problem.parts.algorithm.title
        if "algorithm" in config.parts
        else None,
    )
    return PreparedRun(task, config, lambda _: (trainer, {}), probes.build_probes(experiment))


def _privacy(trainer: Trainer) -> files.Json:
    settings = trainer.settings
    budget = {"unit": settings.privacy_unit, "epsilon": settings.epsilon, "delta": settings.delta}
    statement = privacy.statement(trainer.problem.data, settings)
    return budget | trainer.problem.account._asdict() | {"statement": statement}


def _infinite(
    task: Task[Settings], config: RunConfig, folder: RunFolder, stored: RunConfig | None
) -> PreparedRun:
    settings = task.settings
    sizing.require_run_fits(task)
    kept = _arrays_if_whole(folder.path / run_folder.FEATURES) if stored else {}
    wide = infinite_width.Limit(task, infinite_width.stand_in_of(stored, kept))

    def begin(progress: bool) -> tuple[Trainer, Arrays]:
        begun = _arrays_if_whole(folder.path / run_folder.FEATURES).get("rows")
        data, rows = wide.features(infinite_width.cache_for(folder.path), begun, progress)
        features = {"rows": rows, "landmarks": task.data.x_train[rows]}
        if wide.stand_in:
            stand_in = wide.stand_in.network
            features["width"] = np.array(stand_in.width)
            features |= {f"arr_{i}": w for i, w in enumerate(stand_in.model.get_weights())}
        trainer = Trainer(
            limit_model.linear_network(len(rows), data.outputs, settings.dtype),
            data,
            limit_model.without_vanishing_terms(settings),
            architecture="linear",
        )
        return trainer, features

    if wide.stand_in:
        config = _with_model(config, wide.stand_in)
    return PreparedRun(task, dataclasses.replace(config, limit_kernel=wide.description), begin)


def _arrays_if_whole(path: Path) -> Arrays:
    with contextlib.suppress(FileNotFoundError, DamagedError):
        return files.read_arrays(path)
    return {}


def config_of(task: Task[Settings], per_operation: int) -> RunConfig:
    """All of the config that does not depend on the model."""
    data = task.data
    return RunConfig(
        settings=task.settings.resolved(),
        width=None,
        parameters=None,
        example_shape=data.input_shape,
        outputs=data.outputs,
        train_examples=len(data.x_train),
        test_examples=len(data.x_test),
        validation_examples=0 if data.x_validation is None else len(data.x_validation),
        class_names=task.class_names,
        client_names=task.client_names,
        default_clients=task.default_clients,
        defaults=task.defaults,
        target_spread=None if data.target_spread is None else data.target_spread.tolist(),
        class_weights=None if data.class_weights is None else data.class_weights.tolist(),
        empty_clients=int((data.sizes == 0).sum()),
        data_hash=task.data_hash,
        test_hash=task.test_hash,
        anchors_hash=identity.anchors_hash(task.settings),
        parts=identity.part_hashes(task.settings),
        held_out=task.held_out,
        constant_scores=measurements.constant_scores(data, task.settings.criterion),
        threads_per_operation=per_operation,
        device=backend.device(),
        versions=backend.versions(),
    )


def _with_model(config: RunConfig, model: Assembled) -> RunConfig:
    return dataclasses.replace(
        config,
        model_hash=model.model_hash,
        family_hash=model.family_hash,
        fingerprint=model.fingerprint,
        keras_model=model.keras_model,
    )
