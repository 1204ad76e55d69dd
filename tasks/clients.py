"""Gives each training, validation and test row its client."""

import logging
from typing import NamedTuple

import numpy as np

from tasks import partitions
from tasks.settings import TaskSettings
from tasks.source import Numbered, Source, number
from tff_wide import streams
from tff_wide.errors import UserError

_LOG = logging.getLogger(__name__)
NO_CLIENT = -1  # of a test row whose id no training row has


class Split(NamedTuple):
    """Rows as indices into the source, and the client of each training row."""

    train: np.ndarray
    validation: np.ndarray
    client_train: np.ndarray
    names: tuple[str, ...]


def split(rows: np.ndarray, groups: np.ndarray, source: Source, settings: TaskSettings) -> Split:
    """Splits rows among clients, holds validation rows out of each, and shuffles if asked.

    Args:
        rows: [examples], the indices of the rows that are not for testing.
        groups: [examples], their classes, or their bins under regression.
        source: The data, for its client ids.
        settings: Those of the split.
    """
    if settings.partition == "natural":
        clients, names = _natural(rows, source, settings)
    else:
        clients, names = _synthetic(groups, source, settings)
    held = _validation(clients, groups, settings)
    clients = clients[~held]
    if settings.shuffle_clients:
        clients = streams.generator(settings.seed, streams.Stream.SHUFFLE).permutation(clients)
    return Split(rows[~held], rows[held], clients, names)


def by_ids(test: np.ndarray, source: Source, settings: TaskSettings) -> np.ndarray | None:
    """The clients of the rows `test`, if the split is the data's own and they have its ids."""
    if settings.partition != "natural" or settings.shuffle_clients or source.clients is None:
        return None
    if source.x_test is None:
        return source.clients.numbers[test]
    if source.client_test is None:
        return None
    known = {name: client for client, name in enumerate(source.clients.names)}
    numbers, names = number(source.client_test[test - len(source.x_train)])
    return np.array([known.get(name, NO_CLIENT) for name in names])[numbers]


def by_shares(groups: np.ndarray, counts: np.ndarray, seed: int) -> np.ndarray:
    """Deals test rows so that a client has the share of each class that it has in training.

    Args:
        groups: [test examples], their classes or bins.
        counts: [clients, classes], the training examples.
        seed: The run's.
    """
    rng = streams.generator(seed, streams.Stream.TEST_CLIENTS)
    clients = np.empty(len(groups), np.int64)
    for group in np.unique(groups):
        members = rng.permutation(np.flatnonzero(groups == group))
        ends = np.cumsum(counts[:, group] if counts[:, group].any() else counts.sum(axis=1))
        # Even steps from a random start, so that each count is its share, rounded up or down.
        places = (np.arange(len(members)) * ends[-1] + rng.integers(ends[-1])) // len(members)
        clients[members] = np.searchsorted(ends, places, "right")
    return clients


def _natural(rows: np.ndarray, source: Source, settings: TaskSettings) -> Numbered:
    # Numbered before examples are held out, so that every seed has the same clients.
    if source.clients is None:
        raise UserError(
            f"--partition=natural needs client ids, and {settings.dataset} has none. Give a "
            "table and --client_column, or arrays with client_train."
        )
    if settings.clients not in (None, source.default_clients):
        raise UserError(
            f"--clients={settings.clients}, but --partition=natural finds "
            f"{source.default_clients} client ids."
        )
    return Numbered(source.clients.numbers[rows], source.clients.names)


def _synthetic(groups: np.ndarray, source: Source, settings: TaskSettings) -> Numbered:
    clients, each = settings.clients or source.default_clients, settings.classes_per_client
    if clients > len(groups):
        raise UserError(f"--clients={clients} is more than the {len(groups)} training examples.")
    if settings.partition == "shards" and clients * each > len(groups):
        raise UserError(
            f"--classes_per_client={each} and {clients} clients make more shards than the "
            f"{len(groups)} training examples."
        )
    if source.clients is not None:
        _LOG.info(
            "The split is %s. --partition=natural uses the data's own ids.", settings.partition
        )
    rng = streams.generator(settings.seed, streams.Stream.SPLIT)
    numbers = partitions.partition(settings.partition, groups, clients, settings.alpha, rng, each)
    return Numbered(numbers, tuple(map(str, range(clients))))


def _validation(clients: np.ndarray, groups: np.ndarray, settings: TaskSettings) -> np.ndarray:
    """A mask of each client's share of rows, spread evenly over its classes. One row stays."""
    held = np.zeros(len(clients), bool)
    if not settings.validation_fraction:
        return held
    rng = streams.generator(settings.seed, streams.Stream.VALIDATION)
    order = np.lexsort((rng.permutation(len(clients)), groups, clients))
    for members in np.split(order, np.cumsum(np.bincount(clients))[:-1]):
        size = len(members)
        if (count := min(int(settings.validation_fraction * size + 0.5), size - 1)) > 0:
            held[members[(np.arange(count) * size + rng.integers(size)) // count]] = True
    if not held.any():
        raise UserError(
            f"--validation_fraction={settings.validation_fraction} holds out no row, as the "
            f"largest client has {np.bincount(clients).max()}. Raise it, or lower --clients."
        )
    return held
