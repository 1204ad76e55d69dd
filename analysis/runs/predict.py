"""What the kernel at initialization says before any training: `kernel` and `predict`."""

import contextlib
import dataclasses
import io
import json
import logging
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd

from analysis import sizing
from analysis.experiment import KERNELS, Experiment, with_compiled_loss
from analysis.results.publish import publish, published
from analysis.runs import identity
from analysis.settings import Settings, effective
from analysis.theory import analytic
from analysis.theory.dynamics import apply_kernel, block_indices, rank_tolerance, rms
from tasks.task import load_task
from tff_wide import backend, fields
from tff_wide.errors import DamagedError, UserError
from tff_wide.storage import files
from tff_wide.storage.run_folder import INITIAL_WEIGHTS, RunFolder

_LOG = logging.getLogger(__name__)
_FILES = {  # of each command. The last is its record, which holds the settings and the hashes.
    "kernel": ("kernel.npz", "spectrum.png", "spectrum.pdf", "kernel.json"),
    "predict": ("prediction.csv", "prediction.png", "prediction.pdf", "prediction.json"),
}


def kernel(settings: Settings, output_dir: str | Path) -> files.Json:
    """Writes kernel.npz, the spectra and kernel.json, and returns the last.

    The result has `max_input_norm` (Assumption 3) and, under `kernels`, each kernel's
    `lambda_min` (Assumption 2), `lambda_max`, and the η₀ below which full-batch MSE descent is
    stable for the pooled data (`stable_eta0`) and for each client (`client_stable_eta0`).

    Args:
        settings: The model, the data and its split.
        output_dir: A new folder, an earlier one of `kernel`, or that of a run of these settings.
    """
    from analysis.reporting.figures import style

    experiment, folder = _begin("kernel", settings, output_dir)
    data, indices = experiment.data, experiment.probe_indices()
    x, rows = data.x_train[indices], len(indices) * data.outputs
    sizing.require_kernels_fit(rows, rows, 6, "Take a fixed subset with --probe_examples.")
    kernels, spectra, summaries = {}, {}, {}
    for kind in KERNELS:
        if kind != "empirical" and (reason := analytic.obstacle(settings, limit=kind == "limit")):
            _LOG.info("There is no %s kernel: %s.", kind, reason)
            continue
        matrix = experiment.initial_kernel(kind, x)
        repeats = rows // len(matrix)
        kernels[kind] = np.kron(matrix, np.eye(repeats))
        spectra[kind] = np.linalg.eigvalsh(matrix).repeat(repeats)
        summaries[kind] = _describe(matrix, spectra[kind], data.client_train[indices], data.clients)
    norms = np.linalg.norm(data.x_train.reshape(len(data.x_train), -1), axis=1)
    summary = {
        "width": experiment.width,
        "examples": len(indices),
        "eta0": experiment.eta0,
        "max_input_norm": float(norms.max()),
        "kernels": summaries,
    }
    eigenvalues = {f"{kind}_eigenvalues": values for kind, values in spectra.items()}
    archive = _npz(kernels | eigenvalues | {"examples": indices})
    _write("kernel", experiment, folder, archive, style.render(style.spectrum(spectra)), summary)
    return summary


def _describe(
    matrix: np.ndarray, eigenvalues: np.ndarray, client_of: np.ndarray, clients: int
) -> files.Json:
    def stable_eta0(examples: int, largest: float) -> float | None:
        """A step scales an eigendirection by 1 − η₀λ/|D|."""
        return float(2 * examples / largest) if largest > 0 else None

    def client_limit(members: np.ndarray) -> float | None:
        rows = block_indices(members, len(matrix) // len(client_of))
        block = matrix[np.ix_(rows, rows)]
        return stable_eta0(len(members), np.linalg.eigvalsh(block).max(initial=0))

    return {
        "lambda_min": float(eigenvalues[0]),
        "lambda_max": float(eigenvalues[-1]),
        "full_rank": bool(eigenvalues[0] > rank_tolerance(eigenvalues)),
        "stable_eta0": stable_eta0(len(client_of), eigenvalues[-1]),
        "client_stable_eta0": [
            client_limit(np.flatnonzero(client_of == i)) for i in range(clients)
        ],
    }


def predict(
    settings: Settings, output_dir: str | Path, *, kernel: str = "empirical"
) -> pd.DataFrame:
    """Writes and returns prediction.csv: losses of linearized FedAvg, GD and Eq. 39 by round.

    `local_step_error` is the RMS distance between FedAvg's and GD's training outputs under the
    chosen kernel, and `limit_local_step_error` under the limit kernel where there is one.

    Args:
        settings: A run of plain full-batch MSE FedAvg.
        output_dir: A new folder, an earlier one of `predict`, or that of this run.
        kernel: empirical, analytic or limit.
    """
    from analysis.reporting.figures import style

    experiment, folder = _begin("predict", settings, output_dir)
    table = predict_curves(experiment, kernel)
    if not analytic.obstacle(settings, limit=True):
        limit = table if kernel == "limit" else predict_curves(experiment, "limit")
        table["limit_local_step_error"] = limit["local_step_error"]
    if (
        not np.isfinite(table.to_numpy()).all()
        or table["centralized_train_loss"].diff().max() > 1e-9
    ):
        _LOG.warning(
            "η₀ = %g is past the stable rate; `tff-wide kernel` gives it.", experiment.eta0
        )
    csv, figure = table.to_csv(index=False).encode(), style.render(style.prediction(table))
    _write("predict", experiment, folder, csv, figure, {"kernel": kernel})
    return table


def predict_curves(experiment: Experiment, kind: str) -> pd.DataFrame:
    """One row for each round that a run with these settings would evaluate."""
    data, settings = experiment.data, experiment.settings
    if not experiment.obstacle_to_theory():  # that is the more basic refusal, and comes next
        per_example = data.outputs if kind == "empirical" else 1
        train, test = (len(x) * per_example for x in (data.x_train, data.x_test))
        sizing.require_kernels_fit(
            train + test // 5, train, 6, "Lower --train_per_class and --test_per_class."
        )
    dynamics = experiment.dynamics(kind)
    blocks = {
        "train": dynamics.kernel,
        "test": experiment.initial_kernel(kind, data.x_test, data.x_train),
    }
    initial = {
        "train": experiment.outputs(experiment.initial_weights, data.x_train) - data.y_train,
        "test": experiment.outputs(experiment.initial_weights, data.x_test) - data.y_test,
    }

    def row(round_: int) -> dict[str, float]:
        solutions = {
            "fedavg": dynamics.fedavg(round_),
            "centralized": dynamics.centralized(round_),
            "flow": dynamics.flow(round_),
        }
        losses = {
            f"{name}_{part}_loss": np.square(initial[part] + apply_kernel(block, a)).sum(1).mean()
            / 2
            for part, block in blocks.items()
            for name, a in solutions.items()
        }
        apart = apply_kernel(dynamics.kernel, solutions["fedavg"] - solutions["centralized"])
        return {"round": round_, **losses, "local_step_error": rms(apart)}

    with np.errstate(over="ignore", invalid="ignore"):  # an unstable rate is a valid question
        return pd.DataFrame(map(row, filter(settings.evaluates, range(settings.rounds + 1))))


def has_prediction(folder: Path) -> bool:
    """Whether a run's folder holds the prediction of that run, for all its rounds."""
    config = RunFolder(folder).config()
    with contextlib.suppress(FileNotFoundError, DamagedError):
        record = files.read_json(folder / "prediction.json")
        if config and "settings" in record and (folder / "prediction.csv").exists():
            facts = {"settings": record["settings"], "data_hash": record.get("data_hash")}
            return effective(dataclasses.replace(config, **facts)) == effective(config)
    return False


def _begin(command: str, settings: Settings, output_dir: str | Path) -> tuple[Experiment, Path]:
    """Returns the experiment and its checked folder. In a run's folder, θ⁰ is that run's."""
    read = {"probe_examples": None, "probe_client": 0} if command == "kernel" else {}
    for sentence in settings.replace(**read).idle_flags():
        _LOG.warning(sentence)
    folder = RunFolder(fields.folder(output_dir))
    stored = identity.check_same_run(settings, folder)
    if stored is None or settings.infinite or settings.solves:
        experiment = Experiment(settings)
    else:
        backend.configure(settings.threads)
        initial = None
        with contextlib.suppress(FileNotFoundError, DamagedError):
            initial = list(files.read_arrays(folder.path / INITIAL_WEIGHTS).values())
        task = with_compiled_loss(load_task(settings.beside([stored])))
        experiment = Experiment.of(task, stored, initial)
    _require_free(command, experiment, folder)
    return experiment, folder.path


def _require_free(command: str, experiment: Experiment, folder: RunFolder) -> None:
    """Refuses another run's folder, and to replace a file that is not this command's."""
    stored, path = identity.check_same_run(experiment.settings, folder), folder.path
    hashes = {"dataset": experiment.task.data_hash, **identity.part_hashes(experiment.settings)}
    identity.require_same_hashes(folder, stored, experiment.settings, hashes)
    if path.is_file():
        raise UserError(f"--output_dir={path} is a file.")
    ours = published(path, command)
    taken = [name for name in _FILES[command] if (path / name).exists() and name not in ours]
    if stored is None and (weights := path / INITIAL_WEIGHTS).exists():
        in_use = any((path / names[-1]).exists() for c, names in _FILES.items() if c != command)
        may_replace = published(path, "weights") and not in_use
        if not may_replace and weights.read_bytes() != _initial_weights(experiment):
            taken.append(INITIAL_WEIGHTS)
    if taken:
        raise UserError(
            f"{path / taken[0]} would be replaced, and it is not this command's to replace. "
            "Move it away, or choose another --output_dir."
        )


def _write(
    command: str,
    experiment: Experiment,
    folder: Path,
    numbers: bytes,
    figure: Mapping[str, bytes],
    record: files.Json,
) -> None:
    """Writes the command's `_FILES`, and θ⁰ unless a run has its own there."""
    record = record | {"settings": experiment.settings.resolved(), **experiment.hashes()}
    contents = numbers, figure["png"], figure["pdf"], json.dumps(record, indent=2).encode()
    with files.exclusive(folder):
        _require_free(command, experiment, RunFolder(folder))
        publish(folder, dict(zip(_FILES[command], contents, strict=True)), command)
        if RunFolder(folder).config() is None:
            publish(folder, {INITIAL_WEIGHTS: _initial_weights(experiment)}, "weights")


def _initial_weights(experiment: Experiment) -> bytes:
    arrays = experiment.network.to_keras(experiment.initial_weights)
    return _npz({f"arr_{i}": array for i, array in enumerate(arrays)})


def _npz(arrays: Mapping[str, np.ndarray]) -> bytes:
    files.zip_arrays(archive := io.BytesIO(), arrays)
    return archive.getvalue()
