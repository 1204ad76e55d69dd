"""Run folders that are written without training, so that every answer is known."""

import math

import numpy as np

from analysis import Settings
from analysis.inference import sweep_frames
from analysis.reporting.figures import gallery
from analysis.results import group
from tff_wide import metrics
from tff_wide.losses import MSE
from tff_wide.storage import csv_files, files
from tff_wide.storage.config import RunConfig
from tff_wide.storage.run_folder import RunFolder, State, Status

CLIENTS = ("north", "=<b>south")
DEFAULTS = {"partition": "iid", "loss": "cross_entropy"}
SPLIT = {"partition": "dirichlet"}


def write_run(
    path,
    settings,
    score,
    *,
    validation=None,
    state=State.FINISHED,
    reason="why",
    columns=lambda round_: {},
    rows=20_000,
    outputs=False,
    **facts,
):
    """A run of two classes. `score` and `validation` are numbers, or functions of the round,
    and `columns(round)` adds to its row.

    It has only the files of format 1, unless `outputs` asks for the final model's too.
    """

    def at(curve, round_):
        return (curve(round_) if callable(curve) else curve) if round_ else 0.5

    folder, k = RunFolder(path), settings.width_factor
    path.mkdir(parents=True, exist_ok=True)
    finite = math.isfinite(k)
    config = {"width": 8 * k if finite else None, "parameters": 100 * k if finite else None}
    config |= {"data_hash": "0", "test_examples": rows, "train_examples": 4 * rows}
    config |= {"class_names": ["a", "b"], "client_names": CLIENTS, "default_clients": 10}
    config |= {} if finite else {"limit_kernel": "an estimate from width factor 8"}
    config |= {"test_hash": "0", "constant_scores": {"accuracy": 0.5}} if outputs else {}
    config |= {"defaults": DEFAULTS}
    decided = settings.with_defaults(DEFAULTS).replace(
        task=settings.task.replace("auto", "classification"),
        clients=settings.clients or 10,
    )
    folder.write_config(RunConfig(settings=decided.resolved(), **config | facts))
    table = []
    for round_ in filter(settings.evaluates, range(settings.rounds + 1)):
        value, cost = at(score, round_), round_ * k if finite else None
        row = {"round": round_, "train_loss": 1 / (1 + round_), "parameter_drift": 1}
        for part in ("test", "local_test"):
            row |= {f"{part}_accuracy": value, f"{part}_loss": 1 - value}
        if validation is not None:
            held = at(validation, round_)
            row |= {"validation_accuracy": held, "validation_loss": 1 - held}
        table.append(
            row
            | {"bytes_communicated": cost, "train_flops": cost, "train_seconds": round_ / 1e3}
            | columns(round_)
        )
    csv_files.write_rows(path / "metrics.csv", table)
    (path / "client_metrics.csv").write_bytes(b"")
    files.write_arrays(path / "partition.npz", class_counts=np.array([[3, 1], [1, 3]]))
    files.write_arrays(path / "final_weights.npz", np.zeros(1))
    if not finite:
        files.write_arrays(path / "features.npz", np.zeros(1))
    if outputs:
        _write_outputs(path, "test", at(score, settings.rounds), rows)
        if validation is not None:
            _write_outputs(path, "validation", at(validation, settings.rounds), rows)
    folder.write_status(
        Status(State(state), settings.rounds, "" if state == State.FINISHED else reason)
    )


def _write_outputs(path, part, score, rows):
    """The model is right on the first rows, and the clients take turns."""
    targets, client = np.eye(2)[np.arange(rows) // 2 % 2], np.arange(rows) % 2
    outputs = np.where((np.arange(rows) < round(score * rows))[:, None], targets, 1 - targets)
    arrays = {"outputs": outputs, "personal_outputs": outputs, "targets": targets}
    files.write_arrays(path / f"{part}_outputs.npz", **arrays, client_test=client)
    if part != "test":
        return
    files.write_json(path / "encoding.json", {})
    scores = [
        metrics.ACCURACY.score(outputs[client == i], targets[client == i], MSE) for i in (0, 1)
    ]
    counts = {"train_examples": 2 * rows, "test_examples": rows // 2}
    csv_files.write_rows(
        path / "client_scores.csv",
        [{"client": i, "name": CLIENTS[i], **counts, "test_accuracy": scores[i]} for i in (0, 1)],
    )


def add_run(root, score, values, **options):
    """Writes a run of 40 rounds into a new folder of `root`, and returns that."""
    path = root / f"run{len(list(root.glob('run*'))):03}"
    write_run(path, Settings(**{"rounds": 40, "eval_every": 5} | values), score, **options)
    return path


def add_sweep(
    root, gaps, *, score=0.9, seeds=3, noise=0.0002, values=None, control=None, **options
):
    """Pairs of runs with `gaps[k]` at each width factor k. `score` is the control's."""
    for k, gap in gaps.items():
        for seed in range(seeds):
            shared, loss = (
                {"width_factor": k, "seed": seed, **(values or {})},
                gap + noise * (seed - 1),
            )

            def split(round_, loss=loss):
                return (score(round_) if callable(score) else score) - loss

            add_run(root, score, shared | (control or {}), **options)
            add_run(root, split, shared | SPLIT, **options)


def figures(root):
    """What a report draws of the runs in `root`, by name."""
    (section,) = group.sections(root)[1]
    return dict(gallery.draw(section, sweep_frames.tables(section)))
