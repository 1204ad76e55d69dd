"""A new client's own model, from a finished run and that client's rows alone."""

import dataclasses
from typing import Any

import numpy as np

from analysis.handover.stored import Arrays, StoredRun
from analysis.runs import solve
from analysis.theory.limit import SolverBasis
from tasks.read import columns, numerals, roles
from tasks.read.dispatch import read_part
from tasks.read.reading import Examples, Reading
from tasks.read.rows_to_predict import Rows
from tasks.read.table import Table, distinct, require_sound
from tasks.source import Column, Numbered, number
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

_OF_THE_SERVER = ("algorithm", "aggregator", "message", *OPTION_NAMES)


def read_labelled(given: object, run: StoredRun, reading: Reading) -> tuple[Rows, np.ndarray]:
    """The rows, and their class numbers or their targets [rows, outputs]."""
    label: Any = run.config.settings.get("label_column")
    labelled = Reading(dataclasses.replace(reading.settings, label_column=label))
    part = read_part(given, labelled)
    if not isinstance(part, Table | Examples):
        raise UserError("adapt takes one set of labelled rows, and no training and test set.")
    rows, names = run.encoding.read(part, reading), run.config.class_names
    y = _of_table(part, rows, labelled, run) if isinstance(part, Table) else _of_arrays(part, run)
    if len(y.numbers if isinstance(y, Numbered) else y) != len(rows.x):
        raise UserError(f"{part.where} does not have one label for each row.")
    if not isinstance(y, Numbered):
        return rows, y
    classes = columns.positions(y.names, names)
    if unknown := [repr(name) for name, known in zip(y.names, classes, strict=True) if known < 0]:
        raise UserError(
            f"{part.where} has the labels {listed(unknown)}, but the model's classes are "
            f"{listed(names)}. Mend those rows, or leave them out."
        )
    return rows, classes[y.numbers]


def _of_table(table: Table, rows: Rows, reading: Reading, run: StoredRun) -> Numbered | np.ndarray:
    wanted = [table.label] if table.label else reading.labels
    names = list(dict.fromkeys(name for label in wanted for name in table.find(label)))
    if len(names) != (1 if run.encoding.classes else run.network.outputs):
        raise UserError(f"{table.where} needs its labels, under {' or '.join(map(repr, wanted))}.")
    if run.encoding.classes:
        codes, texts = distinct(table.cells(names[0]))
        return Numbered(codes, tuple(texts))
    decimal = rows.schema.decimal if rows.schema else None
    decimal = decimal or numerals.decimal_mark(table, names)
    given: Any = run.config.settings.get("missing_values") or ()
    markers = roles.markers(dataclasses.replace(table, problems=[]), given)
    labels = [Column(name, markers=markers[name]) for name in names]
    y = [columns.read_labels(table, label, decimal, "regression") for label in labels]
    require_sound(table)
    return np.column_stack(y)


def _of_arrays(examples: Examples, run: StoredRun) -> Numbered | np.ndarray:
    if (y := examples.arrays.get("y_train")) is None:
        raise UserError(f"{examples.where} has no y_train, and adapt needs labels.")
    y = y.reshape(len(y), -1)
    if run.encoding.classes:
        return number(y.argmax(axis=1) if y.shape[1] > 1 else y[:, 0])
    if y.dtype.kind == "U" or y.shape[1] != run.network.outputs or not np.isfinite(y).all():
        raise UserError(f"Each row of y_train needs {run.network.outputs} finite numbers.")
    return y.astype(float)


def train(run: StoredRun, rows: Rows, y: np.ndarray, loss: object) -> Arrays:
    """The weights that a client with these rows would have got, had it changed nothing else."""
    settings = _settings(run, loss)
    x, targets = run.encoding.encode(*rows[:2]), run.encoding.encode_targets(y, settings.criterion)
    weights = run.config.class_weights
    data = FederatedData(
        *(x, targets, x[:0], targets[:0], np.zeros(len(x), int), 1, bool(run.encoding.classes)),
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
    changes = {name: getattr(AlgorithmSettings, name) for name in _OF_THE_SERVER}
    changes |= {"algorithm": "local"} if run.settings.method.isolates else {}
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
