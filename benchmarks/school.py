"""Liu et al.'s (2022) School experiment under example-level privacy, with their MR-MTL.

Their `school.mat` has a matrix of 28 inputs in `X`, and the scores in `Y`, for each of 139 schools.
"""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import scipy.io
from absl import app, flags

import analysis
from benchmarks.timing import table_row
from tff_wide.backend import tf

_TABLE = flags.DEFINE_string("table", "school.mat", "The School data.")
_SEEDS, _PULL = range(5), 1.0

# Each client keeps a model of its own, and is pulled towards the clients' mean.
mr_mtl = analysis.Algorithm(
    "MR-MTL",
    client=analysis.ClientTransform(
        init=lambda server: server.weights,
        begin=lambda client: (client.state, client.statistics),
        apply=lambda gradient, client: gradient + _PULL * client.change,
        finish=lambda client: client.weights,
    ),
)


def own_error(view: Any) -> dict[str, float]:
    """A probe: the squared error with each test row by its own school's model."""
    data, errors = view.experiment.data, []
    for client, (kernel, bias) in (
        (c, w.trainable) for c, w in zip(view.clients, view.local_weights, strict=True)
    ):
        rows = data.client_test == view.experiment.clients.index(str(client))
        errors.append(data.x_test[rows] @ np.asarray(kernel) + np.asarray(bias) - data.y_test[rows])
    return {"own_error": float(np.square(np.concatenate(errors)).mean())}


def from_zero(width_factor: int, input_shape: tuple[int, ...], outputs: int) -> tf.keras.Model:
    layer = tf.keras.layers.Dense(outputs, kernel_initializer="zeros")
    return tf.keras.Sequential([tf.keras.Input(input_shape), layer])


def pupils(path: str) -> pd.DataFrame:
    stored = scipy.io.loadmat(path)
    schools = enumerate(zip(stored["X"][0], stored["Y"][0], strict=True), 1)
    tables = (pd.DataFrame(x, dtype=float).assign(score=y, school=i) for i, (x, y) in schools)
    return pd.concat(tables, ignore_index=True)


def arrays(table: pd.DataFrame, seed: int) -> dict[str, np.ndarray]:
    """A fifth of each school is for testing. Each standardizes by its own training rows."""
    school, y = table["school"], (table["score"] - 1) / 69
    x = table.drop(columns=["school", "score"])
    is_test = table.index.isin(table.groupby(school).sample(frac=0.2, random_state=seed).index)
    trained = x[~is_test].groupby(school)
    mean, spread = (s.loc[school].to_numpy() for s in (trained.mean(), trained.std(ddof=0)))
    columns = {"x": (x - mean) / np.where(spread > 0, spread, 1), "y": y, "client": school}
    parts = {"train": ~is_test, "test": is_test}
    return {
        f"{n}_{part}": c[rows].to_numpy()
        for n, c in columns.items()
        for part, rows in parts.items()
    }


def main(_: Sequence[str]) -> None:
    table, errors = pupils(_TABLE.value), {}
    common = analysis.Settings(
        model=from_zero,  # type: ignore[arg-type]
        task="regression",
        input_scaling="none",
        standardize_targets=False,
        keep_columns=("*",),
        batch_size=32,
        learning_rate=0.01,
        local_epochs=1,
        rounds=201,
        eval_every=201,
        epsilon=6,
        delta=1e-3,
    )
    for name, algorithm in {"FedAvg": "fedavg", "Each alone": "local", "MR-MTL": mr_mtl}.items():
        for seed in _SEEDS:
            settings = common.replace(dataset=arrays(table, seed), seed=seed, noise_seed=seed)
            probes = (own_error,) if algorithm is mr_mtl else ()
            with tempfile.TemporaryDirectory() as run:
                analysis.train(settings.replace(algorithm=algorithm, probes=probes), run)
                held = np.load(Path(run, "test_outputs.npz"))
                error = np.square(held["outputs"] - held["targets"]).mean()
                errors[name, seed] = (
                    analysis.load_sweep(run)["own_error"].iloc[-1] if probes else error
                )
        mine = [errors[name, seed] for seed in _SEEDS]
        table_row(name, f"{np.mean(mine):.5f}", f"{np.std(mine, ddof=1):.5f}")


if __name__ == "__main__":
    app.run(main)
