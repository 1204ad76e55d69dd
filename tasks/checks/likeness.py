"""The one measurement behind the checks: how alike some pairs of rows are, beside any two rows."""

import functools
from typing import NamedTuple

import numpy as np

_CLEAR = 4  # standard errors


class Pairs(NamedTuple):
    """The first and the second row of each pair."""

    first: np.ndarray
    second: np.ndarray

    def where(self, mask: np.ndarray) -> "Pairs":
        return Pairs(self.first[mask], self.second[mask])


def neighbours(values: np.ndarray, clients: np.ndarray) -> tuple[Pairs, np.ndarray]:
    """Each row with its client's next one by `values`, and a mask of the pairs that tie."""
    chance = np.random.default_rng(0).permutation(len(values))
    order = np.lexsort((chance, values, clients))
    pairs = Pairs(order[:-1], order[1:])
    pairs = pairs.where(clients[pairs.first] == clients[pairs.second])
    return pairs, values[pairs.first] == values[pairs.second]


def ranks(values: np.ndarray) -> np.ndarray:
    """Each value's mean position among all. Missing ones tie, and come last."""
    _, codes, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(counts) - counts / 2)[codes]


class Likeness:
    """Compares rows in some columns: numbers by their ranks, and categories by being equal.

    Args:
        columns: [rows, columns].
        unordered: Which columns are categories.
        clients: Each row's. Pairs are held against two rows of one client, drawn at random.
    """

    def __init__(self, columns: np.ndarray, unordered: np.ndarray, clients: np.ndarray) -> None:
        self._columns, self._unordered, self._clients = columns, unordered, clients

    def of(self, pairs: Pairs) -> np.ndarray:
        """For each column: 1 if the pairs are equal in it, and 0 if they differ as any rows do."""
        with np.errstate(all="ignore"):  # NaN for a column that no client varies, or for no pairs
            mean = self._differences(pairs).sum(axis=0) / len(pairs.first)
            return 1 - mean / self._usual[0]

    def chance(self, pairs: Pairs) -> np.ndarray:
        """For each column, the likeness that so many pairs would hardly reach by chance."""
        mean, deviation = self._usual
        with np.errstate(all="ignore"):
            return _CLEAR * deviation / mean / np.sqrt(len(pairs.first))

    @functools.cached_property
    def _ranks(self) -> np.ndarray:
        return np.column_stack(list(map(ranks, self._columns.T)))

    @functools.cached_property
    def _usual(self) -> tuple[np.ndarray, np.ndarray]:
        differences = self._differences(neighbours(np.zeros(len(self._clients)), self._clients)[0])
        differences = differences if len(differences) else np.zeros_like(self._ranks)
        return differences.mean(axis=0), differences.std(axis=0)

    def _differences(self, pairs: Pairs) -> np.ndarray:
        apart = self._ranks[pairs.first] - self._ranks[pairs.second]
        return np.where(self._unordered, apart != 0, np.square(apart))


def mean(likeness: np.ndarray) -> float:
    """Over the columns that have one; or 0."""
    known = likeness[np.isfinite(likeness)]
    return float(known.mean()) if len(known) else 0.0
