"""A trained model as its user holds it: each row is scored by the model of its client."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from analysis.handover import adapt
from analysis.handover.stored import Predictor, StoredRun
from analysis.results.study_file import STUDY, delivered_run
from tasks.read import columns, rows_to_predict
from tasks.read.reading import Reading
from tasks.read.rows_to_predict import Rows
from tasks.source import CLIENT_NAMES, Numbered
from tasks.split.clients import number_of
from tasks.wording import counted, listed
from tff_wide import backend, calibration, metrics
from tff_wide.data import rows_of
from tff_wide.errors import UserError
from tff_wide.models.adapters import Model

_LOG = logging.getLogger(__name__)


class Predictions(NamedTuple):
    """Each row's label or targets; and for classes, [rows, classes] of probabilities."""

    values: np.ndarray
    probabilities: np.ndarray | None


@dataclasses.dataclass(frozen=True, eq=False)
class TrainedModel:
    """A run's final models, with the encoding of their inputs and labels."""

    _run: StoredRun
    _of_a_study: bool  # which may have chosen one model for all, whatever its user hoped for
    _chosen: Predictor | None  # for all rows; None where each row finds its client's
    _client: str | None = None  # whose that is

    @property
    def shared(self) -> "TrainedModel":
        """The one model for all rows, whatever their clients."""
        if not self._run.shared:
            raise self._asking("Each client trained alone, so there is no shared model.")
        return dataclasses.replace(self, _chosen=self._run.shared, _client=None)

    @functools.cached_property
    def keras_model(self) -> Model:
        """The client's model or the shared one, as its function built it. It takes `inputs`."""
        return self._one.run.build(self._one.arrays).model

    @property
    def privacy(self) -> str:
        """What it guarantees under `--epsilon`, in a paragraph; and otherwise no text."""
        return self._chosen.privacy if self._chosen else self._run.config.statement

    @property
    def classes(self) -> np.ndarray:
        """The labels, in the order of `predict_proba`'s columns."""
        self._require_classes()
        return self._run.encoding.labels(np.arange(len(self._run.encoding.classes)))

    @property
    def targets(self) -> list[str]:
        """The names of `predict`'s columns, where there are several targets."""
        return self._run.config.target_names

    def inputs(self, rows: object) -> np.ndarray:
        """The rows encoded and scaled as in training; at infinite width, their kernel features.

        Args:
            rows: As `predict` takes them.
        """
        run = one.run if (one := self._chosen or self._run.shared) else self._run
        return run.inputs(*run.encoding.read(rows, self.reading(rows))[:2])

    def predict(self, rows: object) -> np.ndarray:
        """For each row, its label as the data spells it, or its targets in the data's units.

        Args:
            rows: A DataFrame or a table's path with the run's input columns, or an array of
                examples, in the form that the run read.
        """
        return self.score(rows, self.reading(rows))[1].values

    def predict_proba(self, rows: object) -> np.ndarray:
        """[rows, classes], corrected for class weights and by any `--calibration`.

        Args:
            rows: As `predict` takes them.
        """
        self._require_classes()
        return np.asarray(self.score(rows, self.reading(rows))[1].probabilities)

    def adapt(
        self, rows: object, loss: Callable[..., object] | str | None = None
    ) -> "TrainedModel":
        """A new client's own model, made as the run made those of its clients.

        Args:
            rows: That client's labelled rows, in any form of `dataset`.
            loss: The run's loss, if that was your own.
        """
        self._require_own_or_a_study()
        reading = self.reading(rows)
        labelled, y = adapt.read_labelled(rows, self._run, reading)
        if not self._run.has_own:
            _LOG.warning("The study chose one model for all clients, so that is the new one's too.")
            return self
        ids = self._clients_of(labelled, reading)
        if len(named := [name for name in (ids.names if ids else ()) if name]) > 1:
            raise UserError(f"adapt takes one client's rows, and these are of {listed(named)}.")
        own = self._run.own(adapt.train(self._run, labelled, y, loss))
        return dataclasses.replace(self, _chosen=own, _client=next(iter(named), None))

    def export(self, path: str | Path) -> None:
        """Writes one model with its encoding, as a file that needs no tff-wide.

        Args:
            path: Ends in .onnx or .keras.
        """
        from analysis.handover import export

        if not self._chosen:
            raise self._asking("Each client has its own model, and a file holds one.")
        export.write(self._chosen, Path(path).expanduser(), self._client)

    def reading(self, rows: object, client_column: str | None = None, **flags: object) -> Reading:
        """How `score` is to read the rows.

        Args:
            rows: As `predict` takes them.
            client_column: That of their clients, if it has another name than in training.
            flags: Those of `ReadSettings` in which their file differs from the training data.
        """
        reading, settings = self._run.encoding.reading(rows, **flags), self._run.config.settings
        is_natural = settings["partition"] == "natural" and not settings.get("shuffle_clients")
        if not (self._run.has_own and (is_natural or client_column)):
            return reading
        name = client_column or settings.get("client_column")
        names, clients = (str(name),) if name else CLIENT_NAMES, self._run.config.client_names
        return dataclasses.replace(reading, clients=tuple(clients), client_columns=names)

    def score(self, rows: object, reading: Reading) -> tuple[Rows, Predictions]:
        """The rows as they were read, and all that is predicted for them.

        Args:
            rows: As `predict` takes them.
            reading: What `reading` gives for them.
        """
        encoding = self._run.encoding
        read = encoding.read(rows, reading)
        count, classes = len(read.x), len(encoding.classes)
        values = np.zeros(count, int) if classes else np.zeros((count, self._run.network.outputs))
        probabilities = np.zeros((count, classes))
        for predictor, some in self._routed(read, reading):
            outputs = predictor.outputs(read.x, read.schema, some)
            values[some] = metrics.class_of(outputs) if classes else outputs
            if classes:
                loss, correction = predictor.run.config.criterion, predictor.correction
                probabilities[some] = calibration.probabilities(outputs, loss, correction)
        if classes:
            return read, Predictions(encoding.labels(values), probabilities)
        return read, Predictions(encoding.targets(values), None)

    def _routed(self, rows: Rows, reading: Reading) -> Iterator[tuple[Predictor, np.ndarray]]:
        """Each model that is needed, with its rows."""
        ids, known = self._clients_of(rows, reading), self._run.config.client_names
        if self._chosen:
            if ids and self._client is not None:
                self._require_own_rows(ids)
            yield self._chosen, np.arange(len(rows.x))
            return
        if not ids:
            names = " or ".join(map(repr, reading.client_columns))
            lack = f", as they have no column {names}" if names else ""
            raise self._asking(f"Each client has its own model, and no row names its client{lack}.")
        owners = columns.positions(ids.names, known)[ids.numbers]
        for client, some in enumerate(rows_of(owners, len(known))):
            if len(some) and (own := self._run.of(client)):
                yield own, some
            else:
                owners[some] = -1
        if len(some := np.flatnonzero(owners < 0)):
            unseen = [repr(ids.names[number]) for number in np.unique(ids.numbers[some])]
            whose = f"{counted(len(some), 'row')} of {counted(len(unseen), 'client')}"
            whose += f" that the model has not seen ({listed(unseen)})"
            if not self._run.shared:
                raise UserError(
                    f"There are {whose}. Each client trained alone, so no model serves them. Leave "
                    "them out, or train a model for each with adapt.",
                    "unseen_client",
                )
            _LOG.warning("The shared model scored %s.", whose)
            yield self._run.shared, some

    def _clients_of(self, rows: Rows, reading: Reading) -> Numbered | None:
        classes = list(self._run.config.class_names)
        return rows_to_predict.clients_of(rows, reading, classes) if reading.clients else None

    def _require_own_rows(self, ids: Numbered) -> None:
        named = [name for name in ids.names if name]
        known = (*self._run.config.client_names, str(self._client))
        own, *theirs = columns.positions([known[-1], *named], known)
        if others := [repr(name) for name, at in zip(named, theirs, strict=True) if at != own]:
            raise UserError(
                f"This is the model of the client {self._client!r}, but there are rows of "
                f"{listed(others)}. Name no client, and each row gets its own client's model; or "
                "remove the column of clients, to score all rows with this one.",
                "other_client",
            )

    @property
    def _one(self) -> Predictor:
        return self._chosen or self.shared._one

    def _asking(self, cause: str) -> UserError:
        shared = " Or take the one for all: --shared, or model.shared." * bool(self._run.shared)
        ids = listed(self._run.config.client_names)
        return UserError(f"{cause} Give --client or client=, one of {ids}.{shared}", "which_client")

    def _require_own_or_a_study(self) -> None:
        if not (self._run.has_own or self._of_a_study):
            raise UserError(
                f"Under --algorithm={self._run.settings.algorithm} all clients share one model. "
                "Run the same command with --personalize to give each its own."
            )

    def _require_classes(self) -> None:
        if not self._run.encoding.classes:
            raise UserError("This run is a regression, so it has no classes and no probabilities.")


def load_model(
    run_dir: str | Path,
    model: Callable[..., Model] | str | None = None,
    *,
    client: int | str | None = None,
    dataset: object = None,
) -> TrainedModel:
    """The final model of a run, or the one that a study recommends. No stored code is run.

    Args:
        run_dir: A complete study, a finished run, or one cell of a sweep.
        model: The model's function or its `module:function`, where it is not made of Keras's
            own plain layers. It must build the same model.
        client: The id of the client whose model is to score all rows. By default each row gets
            that of its own client, and the shared one if the client is new.
        dataset: The run's data, in any form that `Settings` takes. It is asked for only where a
            model was not stored whole and the run's own files will not do.

    Returns:
        An object with `predict(rows)`, `predict_proba(rows)`, `classes`, `adapt(rows)`,
        `export(path)`, `shared`, `keras_model` and `inputs(rows)`.
    """
    backend.configure(None)
    folder = Path(run_dir).expanduser()
    is_study = (folder / STUDY).exists()
    run = StoredRun(delivered_run(folder) if is_study else folder, model, dataset)
    loaded = TrainedModel(run, is_study, None if run.has_own else run.shared)
    if client is None:
        return loaded
    loaded._require_own_or_a_study()
    number = number_of(client, run.config.client_names, "client")
    if not run.has_own:
        return loaded
    if own := run.of(number):
        return dataclasses.replace(loaded, _chosen=own, _client=run.config.client_names[number])
    _LOG.warning("The client %r had no training rows, so it gets the shared model.", client)
    return loaded.shared
