"""A new client's own model, from a finished run and that client's rows alone."""

import dataclasses
from typing import Any

import numpy as np

from analysis.handover.stored import Arrays, StoredRun
from analysis.runs import solve
from analysis.theory.limit import SolverBasis
from tasks.read import columns, targets
from tasks.read.dispatch import read_part
from tasks.read.reading import Examples, Reading
from tasks.read.rows_to_predict import Rows
from tasks.read.table import Table
from tasks.wording import listed
from tff_wide import limit_model
from tff_wide.data import FederatedData
from tff_wide.errors import DivergedError, UserError
from tff_wide.methods import OPTION_NAMES
from tff_wide.settings import AlgorithmSettings, TrainingSettings
from tff_wide.solver import fit
from tff_wide.solver.design import Design
from tff_wide.storage import run_folder
from tff_wide.training.personal import PersonalModels
from tff_wide.training.trainer import Trainer

_OF_LABELS = ("label_column", "missing_values")
_OF_THE_SERVER = ("algorithm", "aggregator", "message", *OPTION_NAMES)


def read_labelled(given: object, run: StoredRun, reading: Reading) -> tuple[Rows, np.ndarray]:
    """The rows, and their class numbers or their targets [rows, outputs]."""
    stored: Any = {k: v for k, v in run.config.settings.items() if k in _OF_LABELS}
    settings = dataclasses.replace(reading.settings, **stored)
    if not isinstance(part := read_part(given, Reading(settings)), Table | Examples):
        raise UserError("adapt takes one set of labelled rows, and no training and test set.")
    rows, known = run.encoding.read(part, reading), run.config.class_names
    if run.encoding.classes:
        numbers, names = targets.classes(part, settings)
        y = (positions := columns.positions(names, known))[numbers]
        if unknown := [repr(names[i]) for i in np.flatnonzero(positions < 0)]:
            raise UserError(
                f"{part.where} has the labels {listed(unknown)}, but the model's classes are "
                f"{listed(known)}. Mend those rows, or leave them out."
            )
    else:
        decimal = rows.schema.decimal if rows.schema else None
        y = targets.numbers(part, settings, run.network.outputs, decimal)
    if len(y) != len(rows.x):
        raise UserError(f"{part.where} does not have one label for each row.")
    return rows, y


def train(run: StoredRun, rows: Rows, y: np.ndarray, loss: object) -> Arrays:
    """The weights that a client with these rows would have got, had it changed nothing else."""
    settings = _settings(run, loss)
    x, y = run.encoding.encode(*rows[:2]), run.encoding.encode_targets(y, settings.criterion)
    weights = run.config.class_weights
    data = FederatedData(
        *(x, y, x[:0], y[:0], np.zeros(len(x), int), 1, bool(run.encoding.classes)),
        class_weights=None if weights is None else np.array(weights, settings.dtype),
    )
    arrays = (_solved if settings.solves else _descended)(run, data, settings)
    if not all(np.isfinite(array).all() for array in arrays):
        raise DivergedError("The model diverged on these rows. Check their units and their labels.")
    return arrays


def _settings(run: StoredRun, loss: object) -> TrainingSettings:
    """Those of a lone client, which run none of the code that the folder names."""
    if (loss is None) == ("loss" in run.config.parts):
        raise UserError(
            "The run had a built-in loss. Give none."
            if loss
            else f"The run's loss {run.config.settings['loss']} is code, and no code that a folder "
            "names is run. If you trust it, pass it: adapt(rows, loss=...)."
        )
    changes: dict[str, Any] = {name: getattr(AlgorithmSettings, name) for name in _OF_THE_SERVER}
    if run.settings.method.isolates:
        changes["algorithm"] = "local"
    else:
        changes["epsilon"] = None
    changes |= {"loss": loss or run.settings.loss, "clients_per_round": None, "runtime": "graph"}
    return dataclasses.replace(run.settings, **changes)


def _solved(run: StoredRun, data: FederatedData, settings: TrainingSettings) -> Arrays:
    phi = (run.basis or SolverBasis(settings, None)).features(data.x_train)
    design = Design.of(settings, data, phi.shape[1] - 1 - data.x_train[0].size)
    if settings.method.isolates:
        return solve.as_keras(solve.fit_to(design, phi, data, settings).own[0], settings)
    if run.config.own_penalties is None:
        raise UserError(f"{run.folder.path} kept no penalties. Solve it again in a new folder.")
    weights = np.vstack(run.arrays(run_folder.FINAL_WEIGHTS)[::-1], dtype=float)  # the bias first
    examples = phi, *data.examples[1:]
    weights[: design.own] += fit.own_part(design, weights, run.config.own_penalties, examples)
    return solve.as_keras(weights, settings)


def _descended(run: StoredRun, data: FederatedData, settings: TrainingSettings) -> Arrays:
    if run.basis:
        x = run.basis.features(data.x_train).astype(settings.dtype)
        data = dataclasses.replace(data, x_train=x, x_test=x[:0])
        settings = limit_model.without_vanishing_terms(settings)
    alone = settings.method.isolates
    start = run.arrays(run_folder.INITIAL_WEIGHTS if alone else run_folder.FINAL_WEIGHTS)
    trainer = Trainer(run.build(start), data, settings)
    if not alone:
        return trainer.network.to_keras(next(PersonalModels(trainer).of([0]))[1])
    with trainer.running() as advance:
        while trainer.round < settings.rounds and advance(settings.rounds - trainer.round):
            pass
    return trainer.network.to_keras(trainer.weights_of(0))
