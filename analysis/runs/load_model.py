"""A finished run's model, for predictions on raw rows."""

import dataclasses
import functools
import logging
from collections.abc import Callable
from pathlib import Path

import numpy as np

from analysis.runs import infinite_width, prepare
from analysis.settings import Settings
from analysis.theory.limit import Basis, SolverBasis, analytic_kernel
from tasks.encode.encoding import Encoding
from tasks.split.clients import number_of
from tasks.task import Task, load_task, read_source
from tasks.wording import listed
from tff_wide import backend, fields, limit_model, metrics
from tff_wide.backend import tf
from tff_wide.errors import DivergedError, UserError
from tff_wide.models import assembly, stored_layers
from tff_wide.models.adapters import Model
from tff_wide.models.network import Network
from tff_wide.settings import FAMILIES, TrainingSettings
from tff_wide.storage import files, run_folder
from tff_wide.storage.config import RunConfig
from tff_wide.storage.run_folder import RunFolder, State
from tff_wide.training.personal import PersonalModels

_LOG = logging.getLogger(__name__)
_ROWS_PER_BATCH = 256
_MOST_ERROR = 0.01  # of the outputs on data that is read again, relative to their size


@dataclasses.dataclass(frozen=True, eq=False)
class TrainedModel:
    """A run's final model, with the encoding of its inputs and labels."""

    _network: Network
    _encoding: Encoding
    _config: RunConfig
    _basis: Basis | None = None

    @property
    def keras_model(self) -> Model:
        """The model as its function built it, with the final weights. It takes `inputs(rows)`."""
        return self._network.model

    @property
    def classes(self) -> np.ndarray:
        """The labels, in the order of `predict_proba`'s columns."""
        self._require_classes()
        return np.asarray(self._encoding.labels(np.arange(len(self._config.class_names))))

    def inputs(self, rows: object) -> np.ndarray:
        """The rows encoded and scaled as in training; at infinite width, their kernel features.

        Args:
            rows: A DataFrame or a table's path with the run's input columns, or an array of
                examples, in the form that the run read.
        """
        x = self._encoding.inputs(rows)
        return (self._basis.features(x) if self._basis else x).astype(self._network.dtype)

    def predict(self, rows: object) -> np.ndarray:
        """For each row, its label as the data spells it, or its targets in the data's units.

        Args:
            rows: A DataFrame or a table's path with the run's input columns, or an array of
                examples, in the form that the run read.
        """
        outputs = self._outputs(rows)
        if self._config.settings["task"] == "classification":
            return self.classes[metrics.class_of(outputs)]
        return self._encoding.targets(outputs)

    def predict_proba(self, rows: object) -> np.ndarray:
        """[rows, classes]. Under MSE they are the outputs, cut at 0 and scaled to sum to 1.

        Args:
            rows: A DataFrame or a table's path with the run's input columns, or an array of
                examples, in the form that the run read.
        """
        self._require_classes()
        return self._config.criterion.probabilities(self._outputs(rows))

    def _require_classes(self) -> None:
        if self._config.settings["task"] != "classification":
            raise UserError("This run is a regression, so it has no classes and no probabilities.")

    def _outputs(self, rows: object) -> np.ndarray:
        x, weights = self.inputs(rows), self._network.initial_weights()
        batches = np.split(x, range(_ROWS_PER_BATCH, len(x), _ROWS_PER_BATCH))
        outputs = [self._network.predict(weights, tf.constant(batch)) for batch in batches]
        return np.concatenate(outputs, dtype=float)


def load_model(
    run_dir: str | Path,
    model: Callable[..., Model] | str | None = None,
    *,
    client: int | str | None = None,
    dataset: object = None,
) -> TrainedModel:
    """The final model of a finished run. No code that the folder names is run.

    Args:
        run_dir: A run folder, or one cell of a sweep or a study.
        model: The model's function or its `module:function`, where it is not made of Keras's
            own plain layers. It must build the same model.
        client: The id of the client whose model to load: its personal model under
            `--personalize`, or its own under `--algorithm=local`.
        dataset: The run's data, in any form that `Settings` takes. It is asked for only where a
            model was not stored whole and the run's own files will not do.

    Returns:
        An object with `keras_model`, `predict(rows)`, `predict_proba(rows)`, `classes` and
        `inputs(rows)`.
    """
    backend.configure(None)
    folder = RunFolder(run_dir)
    config = _finished(folder)
    settings = _model_settings(folder, config, model)
    task = functools.partial(_task_again, folder, config, settings, dataset)
    if (path := folder.path / run_folder.ENCODING).exists():
        encoding = Encoding.from_json(files.read_json(path))
        shape, outputs = tuple(config.example_shape or ()), config.outputs or 0
    else:
        again = task(run_folder.ENCODING)
        encoding, shape, outputs = again.encoding, again.data.input_shape, again.data.outputs

    def restore(begun: RunConfig, weights: list[np.ndarray]) -> Network:
        try:
            return assembly.restore(settings.at_finite_width(), shape, outputs, begun, weights)
        except UserError as error:
            if model is None and config.model_hash:
                raise _asking_for_model(folder, config) from error
            raise

    arrays = _final_arrays(folder, config, settings, client, task)
    if not settings.infinite:
        return TrainedModel(restore(config, arrays), encoding, config)
    features = files.read_arrays(folder.path / run_folder.FEATURES)
    if settings.solves:
        network = limit_model.linear_network(len(arrays[0]), outputs, settings.dtype)
        network.model.set_weights(arrays)
        return TrainedModel(network, encoding, config, SolverBasis(settings, features["landmarks"]))
    begun = infinite_width.stand_in_of(config, features)
    kernel = (
        infinite_width.estimated_kernel(restore(*begun)) if begun else analytic_kernel(settings)
    )
    network = limit_model.linear_network(len(features["landmarks"]), outputs, settings.dtype)
    network.model.set_weights(arrays)
    return TrainedModel(network, encoding, config, Basis(kernel, features["landmarks"]))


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
        f"model={given})."
    )


def _final_arrays(
    folder: RunFolder,
    config: RunConfig,
    settings: TrainingSettings,
    client: int | str | None,
    task: Callable[[str], Task[Settings]],
) -> list[np.ndarray]:
    """Returns the shared model's weights, or those of one client's model."""
    arrays = list(files.read_arrays(folder.path / run_folder.FINAL_WEIGHTS).values())
    if client is None:
        if settings.method.isolates:
            raise UserError(
                f"Each client of {folder.path} has its own model. Give client= one of "
                f"{listed(config.client_names)}."
            )
        return arrays
    if not (settings.personalizes or settings.method.isolates):
        raise UserError(
            f"Under --algorithm={settings.algorithm} all clients share one model. Run the same "
            "command with --personalize to give each its own."
        )
    number = number_of(client, config.client_names, "client")
    if settings.method.isolates:
        return [array[number] for array in arrays]
    if message := folder.status().message:
        raise DivergedError(message)
    if (path := folder.path / run_folder.PERSONAL_WEIGHTS).exists():
        personal = {name: stacked[number] for name, stacked in files.read_arrays(path).items()}
        return [personal.get(f"arr_{i}", shared) for i, shared in enumerate(arrays)]
    if settings.solves:
        raise UserError(f"{path} is lost. Solve the run again in a new --output_dir.")
    again = task(run_folder.PERSONAL_WEIGHTS)
    if not again.data.sizes[number]:
        return arrays
    trainer = prepare.prepare(again, folder, config, config.threads_per_operation).finished(folder)
    then = files.read_arrays(folder.path / run_folder.TEST_OUTPUTS)["outputs"][:_ROWS_PER_BATCH]
    now = trainer.network.predict(
        trainer.state.weights, tf.constant(trainer.data.x_test[: len(then)])
    )
    if now.shape != then.shape or np.linalg.norm(now - then) > _MOST_ERROR * np.linalg.norm(then):
        raise UserError(f"This data is not that of {folder.path}: its test rows get other outputs.")
    ((_, weights),) = PersonalModels(trainer).of([number])
    return trainer.network.to_keras(weights)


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
