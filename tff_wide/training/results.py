"""What a run leaves after its last round: each held-out row's outputs, and each client's scores."""

import collections
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tff_wide.models.network import Weights
from tff_wide.storage import csv_files, files, run_folder
from tff_wide.storage.run_folder import RunFolder
from tff_wide.training.measurements import Meter
from tff_wide.training.personal import PersonalModels
from tff_wide.training.trainer import Trainer

_OUTPUTS = {"test": run_folder.TEST_OUTPUTS, "validation": run_folder.VALIDATION_OUTPUTS}
_MOST_PERSONAL_BYTES = 2**25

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


def final_results(
    trainer: Trainer, meter: Meter, client_names: Sequence[str], can_recompute: bool
) -> Results:
    """The results of the trainer's model, or of the clients' own where they train alone.

    Args:
        trainer: After its last round.
        meter: Of that trainer.
        client_names: For client_scores.csv.
        can_recompute: Whether the data can be read again, so that large personal models need
            not be stored.
    """
    data, settings = trainer.data, trainer.settings
    holders = np.flatnonzero(data.sizes).tolist()
    alone = holders if settings.method.isolates else []
    outputs = {"outputs": meter.outputs((c, trainer.weights_of(c)) for c in alone)}
    archives, message = {}, ""
    if settings.personalizes:
        personal, weights = _personal(trainer, meter, holders, can_recompute)
        outputs["personal_outputs"] = personal
        if weights is not None:
            archives[run_folder.PERSONAL_WEIGHTS] = weights
        if np.isnan(personal["test"]).any():
            message = (
                "The personal models diverged: a weight or an output is not finite. The shared "
                "model is kept. Run the same command with a lower --personalize_rate, or with "
                "--personalize=none."
            )
    for part, held in data.held_out.items():
        arrays = {name: by_part[part] for name, by_part in outputs.items()}
        arrays |= {"targets": held.y, "client_test": held.owners}
        known = {"rows": held.rows, "blocks": held.blocks}
        archives[_OUTPUTS[part]] = arrays | {k: v for k, v in known.items() if v is not None}
    scores = _client_scores(trainer, meter, archives[run_folder.TEST_OUTPUTS], client_names)
    return Results(archives, scores, message)


def _personal(
    trainer: Trainer, meter: Meter, clients: list[int], can_recompute: bool
) -> tuple[Arrays, Arrays | None]:
    """The personal outputs, all NaN if any model diverged; and personal_weights.npz, if kept."""
    network, models = trainer.network, PersonalModels(trainer)
    size = models.numbers * trainer.data.clients * np.dtype(network.dtype).itemsize
    keeps, finite = size <= _MOST_PERSONAL_BYTES or not can_recompute, True
    shared = network.to_keras(trainer.state.weights)
    changed: dict[int, dict[int, np.ndarray]] = collections.defaultdict(dict)

    def noted() -> Iterator[tuple[int, Weights]]:
        nonlocal finite
        for client, weights in models.of(clients):
            for i, array in enumerate(network.to_keras(weights)):
                if not np.array_equal(array, shared[i]):
                    finite &= bool(np.isfinite(array).all())
                    if keeps:
                        changed[i][client] = array
            yield client, weights

    outputs = meter.outputs(noted())
    if not (finite and all(np.isfinite(part).all() for part in outputs.values())):
        return {name: np.full_like(part, math.nan) for name, part in outputs.items()}, None
    stacked = {
        f"arr_{i}": np.stack([own.get(c, shared[i]) for c in range(trainer.data.clients)])
        for i, own in sorted(changed.items())
    }
    return outputs, stacked if keeps else None


def _client_scores(
    trainer: Trainer, meter: Meter, test: Arrays, names: Sequence[str]
) -> list[dict[str, object]]:
    data, loss, table = trainer.data, trainer.settings.criterion, []
    columns = {"test": test["outputs"]}
    if trainer.settings.personalizes:
        columns["personal"] = test["personal_outputs"]
    for client, name in enumerate(names):
        own = np.flatnonzero(data.test_owners == client)
        row = {"client": client, "name": name}
        row |= {"train_examples": data.sizes[client], "test_examples": len(own)}
        for part, outputs in columns.items():
            for metric in meter.metrics:
                score = metric.score(outputs[own], data.y_test[own], loss)
                row[metric.column(part)] = None if math.isnan(score) else score
        table.append(row)
    return table
