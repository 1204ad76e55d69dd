"""Opens a finished run, and gives each of its models: the shared one, and the clients' own."""

import dataclasses
import functools
import logging
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from analysis.runs import infinite_width, prepare
from analysis.settings import Settings
from analysis.theory.limit import Basis, SolverBasis, analytic_kernel
from tasks.encode.encoding import Encoding
from tasks.source import Schema
from tasks.task import Task, load_task, read_source
from tff_wide import fields, limit_model, privacy
from tff_wide.backend import tf
from tff_wide.calibration import Correction
from tff_wide.errors import DivergedError, UserError
from tff_wide.models import assembly, stored_layers
from tff_wide.models.network import Network
from tff_wide.settings import FAMILIES, TrainingSettings
from tff_wide.storage import files, run_folder
from tff_wide.storage.config import RunConfig
from tff_wide.storage.run_folder import RunFolder, State
from tff_wide.training.personal import PersonalModels

_LOG = logging.getLogger(__name__)
_ROWS_PER_BATCH = 512
_MOST_ERROR = 0.01  # of the outputs on data that is read again, relative to their size

Arrays = list[np.ndarray]


class Predictor(NamedTuple):
    """One of a run's models: its weights in Keras's order, and how its probabilities change."""

    run: "StoredRun"
    arrays: Arrays
    correction: Correction | None
    privacy: str = ""  # what it guarantees, if its run had a budget

    def outputs(self, x: np.ndarray, schema: Schema | None, rows: np.ndarray) -> np.ndarray:
        """[rows, outputs]. Only a batch at a time is encoded, which may take far more memory."""
        run, weights = self.run, self.run.network.from_keras(self.arrays)
        batches = np.split(rows, range(_ROWS_PER_BATCH, len(rows), _ROWS_PER_BATCH))
        outputs = [run.forward(weights, run.inputs(x[some], schema)).numpy() for some in batches]
        return np.concatenate(outputs, dtype=float)


class StoredRun:
    """A finished run. No code that its folder names is run; see `load_model` for the arguments.

    Attributes:
        network: Any of the run's models, as a function of its weights.
        basis: At infinite width, what makes its inputs of the encoded rows.
        has_own: Whether the clients have models of their own.
    """

    def __init__(self, path: Path, model: object = None, dataset: object = None) -> None:
        self.folder, self._model, self._dataset = RunFolder(path), model, dataset
        self.config = config = _finished(self.folder)
        self.settings = settings = _model_settings(self.folder, config, model)
        self.has_own = settings.personalizes or settings.method.isolates
        if (path / run_folder.ENCODING).exists():
            self.encoding = Encoding.from_json(files.read_json(path / run_folder.ENCODING))
            self._shape, self._outputs = tuple(config.example_shape or ()), config.outputs or 0
        else:
            again = self._task(run_folder.ENCODING)
            self.encoding = again.encoding
            self._shape, self._outputs = again.data.input_shape, again.data.outputs
        self._final = self.arrays(run_folder.FINAL_WEIGHTS)
        self.basis = self._basis() if settings.infinite else None
        self.network = self.build([a[0] if settings.method.isolates else a for a in self._final])

    def arrays(self, name: str) -> Arrays:
        return list(files.read_arrays(self.folder.path / name).values())

    def build(self, arrays: Arrays) -> Network:
        """A new network that holds these weights."""
        if not self.basis:
            return self._restore(self.config, arrays)
        network = limit_model.linear_network(len(arrays[0]), self._outputs, self.settings.dtype)
        network.model.set_weights(arrays)
        return network

    def inputs(self, x: np.ndarray, schema: Schema | None) -> np.ndarray:
        """What the network takes, for rows as they were read."""
        x = self.encoding.encode(x, schema)
        return (self.basis.features(x) if self.basis else x).astype(self.network.dtype)

    @functools.cached_property
    def forward(self) -> Callable[..., tf.Tensor]:
        """(weights, inputs) → outputs, traced once."""
        signature = self.network.spec, self.network.input_spec
        return tf.function(self.network.predict, input_signature=signature, autograph=False)

    @functools.cached_property
    def shared(self) -> Predictor | None:
        """The model for all. Clients that trained alone have one only if a study has added it."""
        if not self.settings.method.isolates:
            correction = self.config.correction(fitted=not self.has_own)
            return Predictor(self, self._final, correction, self.config.statement)
        if (path := self.folder.path / run_folder.SHARED).exists():
            return StoredRun(path, self._model, self._dataset).shared
        return None

    def own(self, arrays: Arrays) -> Predictor:
        """A client's model with these weights."""
        statement, is_fine_tuned = self.config.statement, self.settings.personalizes
        statement = privacy.NO_GUARANTEE if statement and is_fine_tuned else statement
        return Predictor(self, arrays, self.config.correction(), statement)

    def of(self, client: int) -> Predictor | None:
        """The model of the client at this position, or None if it had no rows to train one on."""
        if not self._sizes[client]:
            return None
        if self.settings.method.isolates:
            return self.own([array[client] for array in self._final])
        return self.own(self._personal(client))

    @functools.cached_property
    def _sizes(self) -> np.ndarray:
        owners = files.read_arrays(self.folder.path / run_folder.PARTITION)["client_train"]
        return np.bincount(owners, minlength=len(self.config.client_names))

    @functools.cached_property
    def _personal(self) -> Callable[[int], Arrays]:
        folder, config = self.folder, self.config
        if message := folder.status().message:
            raise DivergedError(message)
        if (path := folder.path / run_folder.PERSONAL_WEIGHTS).exists():
            stacked, names = files.read_arrays(path), [f"arr_{i}" for i in range(len(self._final))]
            pairs = list(zip(names, self._final, strict=True))
            return lambda client: [stacked[n][client] if n in stacked else a for n, a in pairs]
        if self.settings.solves:
            raise UserError(f"{path} is lost. Solve the run again in a new --output_dir.")
        again = self._task(run_folder.PERSONAL_WEIGHTS)
        prepared = prepare.prepare(again, folder, config, config.threads_per_operation)
        trainer, stored = prepared.finished(folder), folder.path / run_folder.TEST_OUTPUTS
        then = files.read_arrays(stored)["outputs"][:_ROWS_PER_BATCH]
        x = tf.constant(trainer.data.x_test[: len(then)])
        now, most = trainer.network.predict(trainer.state.weights, x), np.linalg.norm(then)
        if now.shape != then.shape or np.linalg.norm(now - then) > _MOST_ERROR * most:
            raise UserError(f"This data is not that of {folder.path}: its rows get other outputs.")
        models = PersonalModels(trainer)
        return lambda client: trainer.network.to_keras(next(models.of([client]))[1])

    def _basis(self) -> Basis:
        features = files.read_arrays(self.folder.path / run_folder.FEATURES)
        if self.settings.solves:
            return SolverBasis(self.settings, features["landmarks"])
        if begun := infinite_width.stand_in_of(self.config, features):
            kernel = infinite_width.estimated_kernel(self._restore(*begun))
        else:
            kernel = analytic_kernel(self.settings)
        return Basis(kernel, features["landmarks"])

    def _restore(self, config: RunConfig, arrays: Arrays) -> Network:
        settings = self.settings.at_finite_width()
        try:
            return assembly.restore(settings, self._shape, self._outputs, config, arrays)
        except UserError as error:
            if self._model is None and config.model_hash:
                raise _asking_for_model(self.folder, config) from error
            raise

    def _task(self, missing: str) -> Task[Settings]:
        return _task_again(self.folder, self.config, self.settings, self._dataset, missing)


def _finished(folder: RunFolder) -> RunConfig:
    config, status = folder.config(), folder.outcome()
    if config is None:
        cells = run_folder.find_runs(folder.path)
        hint = f" Give one of the run folders in it, such as {cells[0]}." if cells else ""
        raise UserError(f"{folder.path} is not a run folder.{hint}")
    if status.state is not State.FINISHED:
        raise UserError(f"{folder.path} has no final model: it is {status.state}. {status.message}")
    return config


def _model_settings(folder: RunFolder, config: RunConfig, model: object) -> TrainingSettings:
    """Returns the run's settings, with a model that runs no code but the caller's."""
    values: dict = {k: v for k, v in config.settings.items() if k in fields.names(TrainingSettings)}
    if model is not None and not config.model_hash:
        raise UserError(f"{folder.path} trained the built-in {values['model']}. Give no model.")
    if model is None and values["model"] not in FAMILIES:
        if not config.keras_model:
            raise _asking_for_model(folder, config)
        model = stored_layers.StoredLayers(config.keras_model)
    values["model"] = values["model"] if model is None else model
    return TrainingSettings(**values | {"loss": config.criterion.name})


def _asking_for_model(folder: RunFolder, config: RunConfig) -> UserError:
    name = str(config.settings["model"])
    given = "function" if name.startswith("<") else repr(name)
    return UserError(
        f"{folder.path} trained the model {name}, which cannot be rebuilt from what is stored, "
        f"and no code that a folder names is run. If you trust it, pass it: load_model(run_dir, "
        f"model={given}), or --model on the command line."
    )


def _task_again(
    folder: RunFolder, config: RunConfig, training: TrainingSettings, dataset: object, missing: str
) -> Task[Settings]:
    """Reads the data of a run that lacks the file `missing`, and holds out the rows that it did."""
    settings = Settings().replace(**{**config.settings, "model": training.model})
    settings = settings if config.checked else settings.replace(keep_columns="*")
    code = [*settings.own_parts, *(settings.read_by_code if dataset is None else ())]
    if dataset is not None:
        settings = settings.replace(**dict.fromkeys(settings.read_by_code) | {"dataset": dataset})
    paths = {part: folder.path / name for part, name in run_folder.OUTPUTS.items()}
    stored = {part: files.read_arrays(path) for part, path in paths.items() if path.exists()}
    held = {part: arrays["rows"] for part, arrays in stored.items() if "rows" in arrays}
    if settings.test_per_class:  # which keeps only some of the rows that were held out
        held.pop("test", None)
    try:
        if code:
            named = f"--{code[0]}={getattr(settings, code[0])}"
            raise UserError(f"{named} is code, and no code that a folder names is run.")
        task = load_task(settings, dataclasses.replace(read_source(settings), held_out=held))
        _require_the_runs_data(
            task, folder, config, same_split=missing == run_folder.PERSONAL_WEIGHTS
        )
    except UserError as error:
        raise UserError(
            f"{folder.path} has no {missing}, which is made again from the run's data: {error} "
            "Pass that data, with a test set as a pair: load_model(run_dir, dataset=...).",
            "needs_data",
        ) from error
    doubt = " The data does not read exactly as it did then: check that it is unchanged."
    _LOG.warning(
        "%s has no %s, so that is fitted again, and the model's digits may differ.%s",
        *(folder.path, missing, doubt if task.data_hash != config.data_hash else ""),
    )
    return task


def _require_the_runs_data(
    task: Task[Settings], folder: RunFolder, config: RunConfig, same_split: bool
) -> None:
    """Refuses other classes or counts of them, and with `same_split` other rows for a client."""
    then = files.read_arrays(folder.path / run_folder.PARTITION)
    same = np.array_equal(task.class_counts.sum(axis=0), then["class_counts"].sum(axis=0))
    same &= not task.data.classification or task.class_names == tuple(config.class_names)
    same &= not same_split or np.array_equal(task.data.client_train, then["client_train"])
    if not same:
        raise UserError(f"--dataset={task.settings.dataset} has other rows than it trained on.")
