"""How unlike a split's clients are: in their labels, their inputs and their rule."""

import numpy as np
import threadpoolctl
from scipy import linalg

from tasks.task import Task
from tff_wide.data import FederatedData

_MOST_ROWS, _MOST_INPUTS, _MOST_CLIENTS = 4000, 256, 100
_SHRINKAGES = (3, 30, 300, 3000)  # in rows, of a client's own part of the linear model


def measure(task: Task) -> dict[str, list[float]]:
    """Returns each measure on the split, and with the same rows dealt to the clients at random.

    `labels` is `unlikeness`. `inputs` is the share of held-out rows whose client a forest tells
    from their inputs. `rule` is the share of a pooled linear model's squared error on them that a
    correction for each client removes. Those two need held-out rows of known clients.
    """
    data, rng = task.data, np.random.default_rng(0)
    counts = task.class_counts
    dealt = np.zeros_like(counts)
    classes = np.repeat(np.arange(counts.shape[1]), counts.sum(axis=0))
    np.add.at(dealt, (rng.permutation(data.client_train), classes), 1)
    measures = {"labels": [unlikeness(counts), unlikeness(dealt)]}
    x, y, clients, trains = _sample(data, rng)
    if trains.any() and not trains.all() and len(np.unique(clients)) > 1:
        sides = clients, rng.permutation(clients)
        with threadpoolctl.threadpool_limits(1):
            measures["inputs"] = [_told(x, side, trains) for side in sides]
            measures["rule"] = [_explained(x, y, side, trains) for side in sides]
    return measures


def unlikeness(class_counts: np.ndarray) -> float:
    """The share of rows whose class would have to change for all clients to have one mix.

    It is the total variation distance from the pooled shares, weighted by the clients' sizes.
    """
    total = class_counts.sum()
    alike = np.outer(class_counts.sum(axis=1), class_counts.sum(axis=0)) / total
    return float(np.abs(class_counts - alike).sum() / (2 * total))


def _sample(data: FederatedData, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
    """Inputs, targets and clients of some rows of the largest clients, and which of them train."""
    count = min(_MOST_CLIENTS, np.count_nonzero(data.sizes))
    largest = np.argsort(-data.sizes, kind="stable")[:count]
    parts = [
        (data.x_train, data.y_train, data.client_train),
        (data.x_validation, data.y_validation, data.client_validation),
        (data.x_test, data.y_test, data.test_owners),
    ]
    kept: list[tuple[np.ndarray, ...]] = []
    for x, y, clients in (map(np.asarray, part) for part in parts):
        rows = rng.permutation(np.flatnonzero(np.isin(clients, largest)))[:_MOST_ROWS]
        flat = x[rows].reshape(len(rows), x[0].size)
        kept.append((flat, y[rows], clients[rows], np.full(len(rows), not kept)))
    x, y, clients, trains = map(np.concatenate, zip(*kept, strict=True))
    if x.shape[1] > _MOST_INPUTS:
        x = x @ rng.normal(size=(x.shape[1], _MOST_INPUTS)).astype(x.dtype)
    x = x.astype(float) - x.mean(axis=0)
    spread = np.sqrt(np.square(x).mean())
    return x / spread if spread > 0 else x, y.astype(float), clients, trains


def _told(x: np.ndarray, clients: np.ndarray, trains: np.ndarray) -> float:
    from sklearn.ensemble import RandomForestClassifier

    forest = RandomForestClassifier(15, min_samples_leaf=3, max_depth=16, random_state=0)
    return float(forest.fit(x[trains], clients[trains]).score(x[~trains], clients[~trains]))


def _explained(x: np.ndarray, y: np.ndarray, clients: np.ndarray, trains: np.ndarray) -> float:
    def ridge(x: np.ndarray, y: np.ndarray, penalties: np.ndarray) -> np.ndarray:
        return linalg.solve(x.T @ x + np.diag(penalties), x.T @ y, assume_a="sym")

    x = np.column_stack([np.ones(len(x)), x])
    residual = y - x @ ridge(x[trains], y[trains], np.ones(x.shape[1]))
    errors = np.zeros(len(_SHRINKAGES))
    for client in np.unique(clients[~trains]):
        trained, held = (clients == client) & trains, (clients == client) & ~trains
        for i, rows in enumerate(_SHRINKAGES):
            penalties = np.array([_SHRINKAGES[0], *[rows] * (x.shape[1] - 1)])
            correction = x[held] @ ridge(x[trained], residual[trained], penalties)
            errors[i] += np.square(residual[held] - correction).sum()
    pooled = np.square(residual[~trains]).sum()
    return float(max(1 - errors.min() / pooled, 0)) if pooled > 0 else 0.0
