"""What a run leaves after its last round: each held-out row's outputs, and each client's scores."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tff_wide.backend import tf
from tff_wide.data import FederatedData, rows_of
from tff_wide.losses import Loss
from tff_wide.storage import csv_files, files, run_folder
from tff_wide.storage.run_folder import RunFolder
from tff_wide.training.measurements import Meter, as_stack, metrics_of
from tff_wide.training.personal import PersonalModels
from tff_wide.training.trainer import Trainer

_DIVERGED = (
    "The personal models diverged: they are not finite, or give a constant. The shared model is "
    "kept. Run the same command with a lower --personalize_rate, or with --personalize=none."
)

Arrays = dict[str, np.ndarray]


class Results(NamedTuple):
    """`archives` are by file name. `message` says so if the personal models diverged."""

    archives: dict[str, Arrays]
    client_scores: list[dict[str, object]]
    message: str = ""

    def write(self, folder: RunFolder) -> None:
        (folder.path / run_folder.PERSONAL_WEIGHTS).unlink(missing_ok=True)
        for name, arrays in self.archives.items():
            files.write_arrays(folder.path / name, **arrays)
        csv_files.write_rows(folder.path / run_folder.CLIENT_SCORES, self.client_scores)


def final_results(trainer: Trainer, meter: Meter, client_names: Sequence[str]) -> Results:
    """The results of the trainer's model, or of the clients' own where they train alone."""
    data, archives, message = trainer.data, {}, ""
    groups = meter.in_groups(np.flatnonzero(data.sizes))
    if trainer.settings.method.isolates:
        alone = ((clients, trainer.alone(clients)) for clients in groups)
        outputs = {"outputs": meter.outputs(trainer.initial, alone)}
    else:
        outputs = {"outputs": meter.outputs(trainer.state.weights)}
    if trainer.settings.personalizes:
        personal, weights = _personal(trainer, meter, groups)
        if weights:
            archives[run_folder.PERSONAL_WEIGHTS] = weights
        else:
            personal = {part: np.full_like(array, math.nan) for part, array in personal.items()}
            message = _DIVERGED
        outputs["personal_outputs"] = personal
    for part, held in data.held_out.items():
        arrays = {name: by_part[part] for name, by_part in outputs.items()}
        archives[run_folder.OUTPUTS[part]] = arrays | held.stored()
    test, loss = archives[run_folder.TEST_OUTPUTS], trainer.settings.criterion
    scores = client_scores(data, loss, test, client_names)
    return Results(archives, scores, message)


def _personal(trainer: Trainer, meter: Meter, groups: list[np.ndarray]) -> tuple[Arrays, Arrays]:
    """Returns the personal models' outputs, and the content of personal_weights.npz.

    That is empty if they diverged.
    """
    personal, shared = PersonalModels(trainer), as_stack(trainer.state.weights)
    tables = {i: np.repeat(shared[i], trainer.data.clients, 0) for i in personal.trained}

    for clients in groups:
        for i, stacked in zip(tables, personal.train(clients), strict=True):
            tables[i][clients] = stacked

    def models_of(clients: np.ndarray) -> list[np.ndarray]:
        return [
            tables[i][clients] if i in tables else np.repeat(array, len(clients), 0)
            for i, array in enumerate(shared)
        ]

    outputs = meter.outputs(trainer.state.weights, ((some, models_of(some)) for some in groups))
    finite = all(np.isfinite(array).all() for array in (*outputs.values(), *tables.values()))
    if not finite or meter.has_collapsed((some, models_of(some)) for some in groups):
        return outputs, {}
    order = [id(variable) for variable in trainer.network.model.weights]
    places = [order.index(id(variable)) for variable in tf.nest.flatten(trainer.network.variables)]
    return outputs, {f"arr_{places[i]}": table for i, table in tables.items()}


def client_scores(
    data: FederatedData, loss: Loss, test: Arrays, names: Sequence[str]
) -> list[dict[str, object]]:
    """The rows of client_scores.csv, from the content of test_outputs.npz."""
    kinds, table = {"test": "outputs", "personal": "personal_outputs"}, []
    columns = {part: test[name] for part, name in kinds.items() if name in test}
    for client, rows in enumerate(rows_of(data.test_owners, data.clients)):
        row = {"client": client, "name": names[client]}
        row |= {"train_examples": data.sizes[client], "test_examples": len(rows)}
        for part, outputs in columns.items():
            for metric in metrics_of(data):
                score = metric.score(outputs[rows], data.y_test[rows], loss)
                row[metric.column(part)] = None if math.isnan(score) else score
        table.append(row)
    return table
