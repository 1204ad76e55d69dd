"""A finished run's model, for predictions on raw rows."""

import dataclasses
from collections.abc import Callable
from pathlib import Path

import numpy as np

from analysis.runs import infinite_width, prepare
from analysis.runs.identity import require_unchanged
from analysis.settings import Settings
from analysis.theory.limit import Basis
from tasks.encoding import Encoding
from tasks.task import Task, load_task, read_source
from tff_wide import backend, limit_model, metrics
from tff_wide.backend import tf
from tff_wide.errors import DivergedError, UserError
from tff_wide.losses import LOSSES
from tff_wide.models import assembly
from tff_wide.models.adapters import Model
from tff_wide.models.network import Network
from tff_wide.settings import TrainingSettings
from tff_wide.storage import files, run_folder
from tff_wide.storage.config import RunConfig
from tff_wide.storage.run_folder import RunFolder
from tff_wide.storage.status import State
from tff_wide.training.personal import PersonalModels

_ROWS_PER_BATCH = 256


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
) -> TrainedModel:
    """The final model of a finished run.

    Args:
        run_dir: A run folder, or one cell of a sweep or a study.
        model: The model's function or its `module:function`, where the run's own no longer finds
            it or it was given as a function. It must build the same model.
        client: The name or the number of the client whose model to load: its personal model under
            `--personalize`, or its own under `--algorithm=local`.

    Returns:
        An object with `keras_model`, `predict(rows)`, `predict_proba(rows)`, `classes` and
        `inputs(rows)`.
    """
    backend.configure(None)
    folder = RunFolder(run_dir)
    config = _finished(folder)
    settings = _model_settings(folder, config, model)
    encoding, shape, outputs = _encoding(folder, config)
    arrays = _final_arrays(folder, config, settings, client)
    if not settings.infinite:
        return TrainedModel(
            assembly.restore(settings, shape, outputs, config, arrays), encoding, config
        )
    stored = files.read_arrays(folder.path / run_folder.FEATURES)
    if begun := infinite_width.stand_in_of(config, stored):
        stand_in = assembly.restore(settings.at_finite_width(), shape, outputs, *begun)
        kernel = infinite_width.estimated_kernel(stand_in)
    else:
        kernel = infinite_width.analytic_kernel(settings)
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
    elif values["model"].startswith("<"):
        raise UserError(
            f"{folder.path} was given its model as the function {values['model']}, and a run "
            "stores no code. Pass that function: load_model(run_dir, model=function)."
        )
    return TrainingSettings(**values)


def _encoding(folder: RunFolder, config: RunConfig) -> tuple[Encoding, tuple[int, ...], int]:
    """The encoding, an example's shape and the outputs. Format 1 needs the data for them."""
    if config.example_shape and config.outputs:
        encoding = Encoding.from_json(files.read_json(folder.path / run_folder.ENCODING))
        return encoding, tuple(config.example_shape), config.outputs
    task = _task(folder, config)
    return task.encoding, task.data.input_shape, task.data.outputs


def _task(folder: RunFolder, config: RunConfig, **changes: object) -> Task[Settings]:
    """The run's data, read again."""
    settings = Settings().replace(**{**config.settings, **changes})
    task = load_task(settings, read_source(settings, config.data_hash))
    require_unchanged(folder, config, settings, data_hash=task.data_hash)
    return task


def _final_arrays(
    folder: RunFolder, config: RunConfig, settings: TrainingSettings, client: int | str | None
) -> list[np.ndarray]:
    arrays = list(files.read_arrays(folder.path / run_folder.FINAL_WEIGHTS).values())
    if settings.method.isolates:
        number = _number_of(client, folder, config)
        return [array[number] for array in arrays]
    if client is None:
        return arrays
    if not settings.personalizes:
        raise UserError(
            f"Under --algorithm={settings.algorithm} all clients share one model. Run the same "
            "command with --personalize to give each its own."
        )
    number = _number_of(client, folder, config)
    if message := folder.status().message:
        raise DivergedError(message)
    if (path := folder.path / run_folder.PERSONAL_WEIGHTS).exists():
        own = files.read_arrays(path)
        return [own[f"arr_{i}"][number] if f"arr_{i}" in own else a for i, a in enumerate(arrays)]
    return _personalized_again(folder, config, settings, number) or arrays


def _personalized_again(
    folder: RunFolder, config: RunConfig, settings: TrainingSettings, client: int
) -> list[np.ndarray] | None:
    """A personal model that was too large to store, or None for a client with no examples."""
    try:
        task = _task(folder, config, model=settings.model)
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


def _number_of(client: int | str | None, folder: RunFolder, config: RunConfig) -> int:
    names = list(config.client_names)
    if client in names:
        return names.index(str(client))
    if client not in range(len(names)):
        raise UserError(
            f"Each client of {folder.path} has its own model. Give client= a number below "
            f"{len(names)} or a name such as {names[0]!r}, not {client!r}."
        )
    return int(client or 0)
