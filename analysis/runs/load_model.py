"""A finished run's model, for predictions on raw rows."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path

import numpy as np

from analysis.results.load import OUTPUTS
from analysis.runs import infinite_width, prepare
from analysis.runs.identity import require_unchanged
from analysis.settings import Settings
from analysis.theory.limit import Basis, analytic_kernel
from tasks.encode.encoding import Encoding
from tasks.split.clients import number_of
from tasks.task import Task, load_task, read_source
from tasks.wording import listed
from tff_wide import backend, limit_model, metrics
from tff_wide.backend import tf
from tff_wide.errors import DivergedError, UserError
from tff_wide.losses import LOSSES
from tff_wide.models import assembly, stored_layers
from tff_wide.models.adapters import Model
from tff_wide.models.network import Network
from tff_wide.settings import FAMILIES, TrainingSettings
from tff_wide.storage import files, run_folder
from tff_wide.storage.config import RunConfig
from tff_wide.storage.run_folder import RunFolder
from tff_wide.storage.status import State
from tff_wide.training.personal import PersonalModels

_ROWS_PER_BATCH = 256

ReadTask = Callable[[], Task[Settings]]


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
        return LOSSES[str(self._config.settings["loss"])].probabilities(self._outputs(rows))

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
    task = functools.partial(_task, folder, config, settings, dataset)
    encoding, shape, outputs = _encoding(folder, config, task)
    arrays = _final_arrays(folder, config, settings, client, task)

    def restore(begun: RunConfig, weights: list[np.ndarray]) -> Network:
        try:
            return assembly.restore(settings.at_finite_width(), shape, outputs, begun, weights)
        except UserError as error:
            if model is None and config.model_hash:
                raise _asking_for_model(folder, config) from error
            raise

    if not settings.infinite:
        return TrainedModel(restore(config, arrays), encoding, config)
    stored = files.read_arrays(folder.path / run_folder.FEATURES)
    if begun := infinite_width.stand_in_of(config, stored):
        kernel = infinite_width.estimated_kernel(restore(*begun))
    else:
        kernel = analytic_kernel(settings)
    network = limit_model.linear_network(len(stored["landmarks"]), outputs, settings.dtype)
    network.model.set_weights(arrays)
    return TrainedModel(network, encoding, config, Basis(kernel, stored["landmarks"]))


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
    names = [field.name for field in dataclasses.fields(TrainingSettings)]
    values: dict = {name: config.settings[name] for name in names if name in config.settings}
    if model is not None:
        if not config.model_hash:
            raise UserError(f"{folder.path} trained the built-in {values['model']}. Give no model.")
        values["model"] = model
    elif values.get("model") not in FAMILIES:
        if not config.keras_model:
            raise _asking_for_model(folder, config)
        values["model"] = stored_layers.StoredLayers(config.keras_model)
    return TrainingSettings(**values)


def _asking_for_model(folder: RunFolder, config: RunConfig) -> UserError:
    name = str(config.settings.get("model"))
    given = "function" if name.startswith("<") else repr(name)
    return UserError(
        f"{folder.path} trained the model {name}, which cannot be rebuilt from what is stored, "
        f"and no code that a folder names is run. If you trust it, pass it: load_model(run_dir, "
        f"model={given})."
    )


def _encoding(
    folder: RunFolder, config: RunConfig, read: ReadTask
) -> tuple[Encoding, tuple[int, ...], int]:
    """The encoding, an example's shape and the outputs. Format 1 needs the data for them."""
    if config.example_shape and config.outputs:
        encoding = Encoding.from_json(files.read_json(folder.path / run_folder.ENCODING))
        return encoding, tuple(config.example_shape), config.outputs
    task = read()
    return task.encoding, task.data.input_shape, task.data.outputs


def _task(
    folder: RunFolder, config: RunConfig, training: TrainingSettings, dataset: object
) -> Task[Settings]:
    """The run's data, read again, with the rows that it held out."""
    settings = Settings().replace(**{**config.settings, "model": training.model})
    if dataset is not None:
        replaced = dict.fromkeys(settings.read_by_code) | {"dataset": dataset}
        settings = settings.replace(**replaced)
    elif settings.read_by_code:
        named = " and ".join(getattr(settings, name) for name in settings.read_by_code)
        raise UserError(
            f"{folder.path} needs its data, {named}, and no code that a folder names is run. "
            "Pass the data, with a test set as a (train, test) pair: "
            "load_model(run_dir, dataset=...)."
        )
    source = read_source(settings)
    require_unchanged(folder, config, settings, data_hash=source.digest())
    paths = {part: folder.path / name for part, name in OUTPUTS.items()}
    stored = {part: files.read_arrays(path) for part, path in paths.items() if path.exists()}
    held = {part: arrays["rows"] for part, arrays in stored.items() if "rows" in arrays}
    if settings.test_per_class:  # which keeps only some of the rows that were held out
        held.pop("test", None)
    task = load_task(settings, dataclasses.replace(source, held_out=held))
    if config.test_hash not in (None, task.test_hash):
        raise UserError(f"The rows that {folder.path} trained on cannot be found again.")
    return task


def _final_arrays(
    folder: RunFolder,
    config: RunConfig,
    settings: TrainingSettings,
    client: int | str | None,
    read: ReadTask,
) -> list[np.ndarray]:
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
        own = files.read_arrays(path)
        return [own[f"arr_{i}"][number] if f"arr_{i}" in own else a for i, a in enumerate(arrays)]
    return _personalized_again(folder, config, read, number) or arrays


def _personalized_again(
    folder: RunFolder, config: RunConfig, read: ReadTask, client: int
) -> list[np.ndarray] | None:
    """A personal model that was too large to store, or None for a client with no examples."""
    try:
        task = read()
    except UserError as error:
        raise UserError(
            f"{folder.path} has no {run_folder.PERSONAL_WEIGHTS}, so a personal model is made "
            f"from the run's data: {error}"
        ) from error
    if not task.data.sizes[client]:
        return None
    run = prepare.prepare(task, folder, config, config.threads_per_operation)
    require_unchanged(folder, config, task.settings, model_hash=run.config.model_hash)
    trainer = run.finished(folder)
    ((_, weights),) = PersonalModels(trainer).of([client])
    return trainer.network.to_keras(weights)
