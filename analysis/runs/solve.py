"""A run under `--solver=newton`: from its task to the files of an ordinary run folder."""

import dataclasses
import logging
import math
import time
from typing import NamedTuple

import numpy as np

from analysis import sizing
from analysis.runs import prepare
from analysis.settings import Settings
from analysis.theory import limit
from tasks.task import Task
from tff_wide import machine, metrics
from tff_wide.data import FederatedData, rows_of
from tff_wide.settings import ModelSettings, TrainingSettings
from tff_wide.solver import fit
from tff_wide.solver.design import Design
from tff_wide.storage import files, run_folder
from tff_wide.storage.csv_files import Row
from tff_wide.storage.events import EventFile
from tff_wide.storage.run_folder import RunFolder, State, Status
from tff_wide.training.measurements import metrics_of
from tff_wide.training.results import Results, client_scores

_LOG = logging.getLogger(__name__)


class Fitted(NamedTuple):
    """W as [features, outputs], what each client adds to its first rows, and what that cost."""

    shared: np.ndarray
    own: np.ndarray
    rounds: int
    traffic: int
    flops: int
    own_penalties: list[float] | None = None

    def outputs(self, phi: np.ndarray, owners: np.ndarray | None = None) -> np.ndarray:
        """By the shared model; or, given the rows' clients, by each one's own."""
        outputs = phi @ self.shared
        if owners is not None:
            for own, rows in zip(self.own, rows_of(owners, len(self.own)), strict=True):
                outputs[rows] += phi[rows, : len(own)] @ own
        return outputs

    def of_clients(self) -> np.ndarray:
        """Each client's whole model, as [clients, features, outputs]."""
        whole = np.repeat(self.shared[np.newaxis], len(self.own), axis=0)
        whole[:, : self.own.shape[1]] += self.own
        return whole


def estimate(task: Task[Settings]) -> sizing.Estimate:
    """The cost of a run, with a dozen rounds on a laptop. It refuses one that is too large."""
    data, design = task.data, Design.of(task.settings, task.data)
    features, models = len(data.x_train) * design.features, data.clients * design.size
    memory = machine.PROCESS_BYTES + 8 * (4 * features + 3 * models + 20 * design.size**2)
    machine.require_memory(memory, "--solver=newton", "Give --solver=descent.")
    seconds = 3 + 12 * design.work(data, task.settings.method.isolates) / 5e9
    return sizing.Estimate(design.size, memory, seconds)


def solve_into(task: Task[Settings], folder: RunFolder, per_operation: int) -> None:
    """Solves, and only then replaces the folder's files. The caller holds its lock."""
    settings, data, started = task.settings, task.data, time.perf_counter()
    landmarks = limit.noise_landmarks(settings, data.x_train) if settings.infinite else None
    design = Design.of(settings, data, 0 if landmarks is None else len(landmarks))
    _LOG.info("Solving for %s shared weights.", f"{design.size:,}")
    basis = limit.SolverBasis(settings, landmarks)
    phi = {part: basis.features(held.x) for part, held in data.held_out.items()}
    phi["train"] = basis.features(data.x_train)
    fitted = fit_to(design, phi["train"], data, settings)
    start = Fitted(0 * fitted.shared, 0 * fitted.own, rounds=0, traffic=0, flops=0)
    rows = [_row(task, phi, start, 0), _row(task, phi, fitted, time.perf_counter() - started)]

    config = prepare.config_of(task, per_operation)
    values = {**config.settings, "rounds": fitted.rounds}
    config = dataclasses.replace(config, settings=values, own_penalties=fitted.own_penalties)
    if landmarks is None:
        config = dataclasses.replace(config, width=1, parameters=fitted.shared.size)
    else:
        kernel = f"the analytic limit kernel, on {len(landmarks)} landmarks of noise"
        config = dataclasses.replace(config, limit_kernel=kernel)
    folder.write_config(config)
    folder.rewind(None, lambda _: False)
    files.write_json(folder.path / run_folder.ENCODING, task.encoding.to_json())
    folder.append(run_folder.METRICS, rows)
    EventFile(folder.path, rows)
    results = _results(task, phi, fitted)
    split = {"client_train": data.client_train, "class_counts": task.class_counts}
    results.archives[run_folder.PARTITION] = split
    if landmarks is not None:
        results.archives[run_folder.FEATURES] = {"landmarks": landmarks}
    results.write(folder)
    folder.write_status(Status(State.FINISHED, fitted.rounds))
    (folder.path / run_folder.ERROR).unlink(missing_ok=True)


def fit_to(
    design: Design, phi: np.ndarray, data: FederatedData, settings: TrainingSettings
) -> Fitted:
    """Solves for the training rows, whose features are `phi`."""
    examples, holders = (phi, *data.examples[1:]), np.flatnonzero(data.sizes)

    def solve(clients: np.ndarray) -> fit.Solution:
        rows = np.concatenate([data.members[client] for client in clients])
        return fit.solve(
            design,
            [array[rows] for array in examples],
            data.sizes[clients],
            weight_decay=settings.weight_decay,
            variance=variance,
            exactly=settings.dtype == "float64",
        )

    variance, per_row = float(data.y_train.var(axis=0).mean()), 2 * design.size**2
    if settings.method.isolates:
        own = np.zeros((data.clients, design.features, design.outputs))
        rounds = np.zeros_like(data.sizes)
        for client in holders:
            own[client], _, rounds[client], _ = solve(np.array([client]))
        return Fitted(0 * own[0], own, int(rounds.max()), 0, per_row * int(rounds @ data.sizes))
    # A client with no rows adds nothing, and with it all folds share one trace.
    shared, own, count, penalties = solve(np.arange(data.clients))
    traffic = 8 * fit.numbers_sent(design) * len(holders) * settings.method.federates
    costs = count, count * traffic, count * per_row * len(phi)
    return Fitted(shared, own, *costs, penalties.tolist() if design.own else None)


def _row(task: Task[Settings], phi: dict[str, np.ndarray], fitted: Fitted, seconds: float) -> Row:
    """A row of metrics.csv. Where clients are alone, a row is scored by its own client's model."""
    data, loss, alone = task.data, task.settings.criterion, task.settings.method.isolates
    trained = fitted.outputs(phi["train"], data.client_train if alone else None)
    row: dict[str, float | None] = {"round": fitted.rounds, "train_seconds": seconds}
    row["train_loss"] = metrics.LOSS.score(trained, data.y_train, loss)
    for part, held in data.held_out.items():
        outputs = fitted.outputs(phi[part], held.owners if alone else None)
        scores = {m.column(part): m.score(outputs, held.y, loss) for m in metrics_of(data)}
        row |= {name: None if math.isnan(score) else score for name, score in scores.items()}
    row |= dict.fromkeys(metric.column("local_test") for metric in metrics.OF_LOCAL_MODELS)
    row |= {"model_divergence": None, "parameter_drift": float(np.linalg.norm(fitted.shared))}
    return row | {"bytes_communicated": fitted.traffic, "train_flops": fitted.flops}


def as_keras(weights: np.ndarray, settings: ModelSettings) -> list[np.ndarray]:
    """[..., features, outputs] as the arrays of a run's Keras model, whose bias comes last."""
    arrays = [weights] if settings.infinite else [weights[..., 1:, :], weights[..., 0, :]]
    return [array.astype(settings.dtype) for array in arrays]


def _results(task: Task[Settings], phi: dict[str, np.ndarray], fitted: Fitted) -> Results:
    settings, data, alone = task.settings, task.data, task.settings.method.isolates

    def named(weights: np.ndarray) -> dict[str, np.ndarray]:
        return {f"arr_{i}": array for i, array in enumerate(as_keras(weights, settings))}

    archives = {run_folder.INITIAL_WEIGHTS: named(0 * fitted.shared)}
    archives[run_folder.FINAL_WEIGHTS] = named(fitted.of_clients() if alone else fitted.shared)
    if settings.personalizes:
        archives[run_folder.PERSONAL_WEIGHTS] = named(fitted.of_clients())
    for part, held in data.held_out.items():
        outputs = {"outputs": fitted.outputs(phi[part], held.owners if alone else None)}
        if settings.personalizes:
            outputs["personal_outputs"] = fitted.outputs(phi[part], held.owners)
        outputs = {name: array.astype(settings.dtype) for name, array in outputs.items()}
        archives[run_folder.OUTPUTS[part]] = outputs | held.stored()
    test = archives[run_folder.TEST_OUTPUTS]
    return Results(archives, client_scores(data, settings.criterion, test, task.client_names))
