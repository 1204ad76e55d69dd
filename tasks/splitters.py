"""Chooses the rows to hold out: at random, in folds, in whole groups, or the latest.

A stored run rests on these draws, so they use the run's own streams. scikit-learn's splitters do
not balance over clients, and do not promise the same rows from one version to the next.
"""

import dataclasses
from fractions import Fraction

import numpy as np

_STRETCHES = 40
_DRAWS = 20
_TOLERANCE = 0.2  # by which whole groups may miss the wanted number of rows


@dataclasses.dataclass(frozen=True)
class Rows:
    """What a splitter keeps apart or in balance. Each array has a whole number for each row."""

    strata: np.ndarray  # classes, or bins of a regression's target
    clients: np.ndarray
    groups: np.ndarray | None = None
    times: np.ndarray | None = None  # the same for all rows of a group


def share_of_classes(strata: np.ndarray, fraction: float, order: np.ndarray) -> np.ndarray:
    """A mask of each class's first rows in `order`. Rounded down, so that each class stays."""
    held, share = np.zeros(len(strata), bool), Fraction(str(fraction))
    for stratum in np.unique(strata):
        members = order[strata[order] == stratum]
        held[members[: int(len(members) * share)]] = True
    return held


def reach_every_client(held: np.ndarray, strata: np.ndarray, clients: np.ndarray) -> np.ndarray:
    """Gives a client with no held row one, in exchange for another client's of the same class."""
    sizes = np.bincount(clients)
    tested = np.bincount(clients[held], minlength=len(sizes))
    offers = {
        stratum: iter(np.flatnonzero(held & (strata == stratum))) for stratum in np.unique(strata)
    }
    for row in np.flatnonzero((tested[clients] == 0) & (sizes[clients] > 1)):
        if tested[clients[row]]:
            continue
        spare = next((other for other in offers[strata[row]] if tested[clients[other]] > 1), None)
        if spare is not None:
            held[row], held[spare] = True, False
            tested[clients[row]] += 1
            tested[clients[spare]] -= 1
    return held


def share_of_clients(rows: Rows, fraction: float, rng: np.random.Generator) -> np.ndarray:
    """A mask of each client's share of rows, spread evenly over its classes. One row stays."""
    held = np.zeros(len(rows.clients), bool)
    order = np.lexsort((rng.permutation(len(held)), rows.strata, rows.clients))
    for members in np.split(order, np.cumsum(np.bincount(rows.clients))[:-1]):
        size = len(members)
        if (count := min(int(fraction * size + 0.5), size - 1)) > 0:
            held[members[_even_steps(count, size, rng)]] = True
    return held


def share_of_groups(rows: Rows, fraction: float, rng: np.random.Generator) -> np.ndarray:
    """A mask of that share of two or more groups, spread evenly over classes and clients.

    Groups may differ in size, so the first draw that has about that share of the rows is taken.
    """
    assert rows.groups is not None
    groups = renumbered(rows.groups)
    sizes = np.bincount(groups)
    strata, clients = commonest(rows.strata, groups), commonest(rows.clients, groups)
    count = int(np.clip(round(fraction * len(sizes)), 1, len(sizes) - 1))

    def draw() -> np.ndarray:
        places = rng.permutation(clients.max() + 1)[clients]
        order = np.lexsort((rng.permutation(len(sizes)), places, strata))
        return order[_even_steps(count, len(sizes), rng)]

    def miss(chosen: np.ndarray) -> float:
        return max(abs(sizes[chosen].sum() / (fraction * len(groups)) - 1), _TOLERANCE)

    return np.isin(groups, min((draw() for _ in range(_DRAWS)), key=miss))


def latest(times: np.ndarray, fraction: float) -> np.ndarray:
    """A mask of the rows from one of two or more times on: the nearest to that share of them."""
    distinct, counts = np.unique(times, return_counts=True)
    later = len(times) - np.cumsum(counts)[:-1]
    return times > distinct[np.abs(later - fraction * len(times)).argmin()]


def folds(rows: Rows, count: int, rng: np.random.Generator, by_class: bool) -> np.ndarray:
    """The fold of each row.

    Args:
        rows: With no groups, they are dealt in turn, and each client's rows of a class evenly.
        count: The number of folds, which is at most that of the rows or groups.
        rng: The only source of randomness.
        by_class: Whether each class, or else each client, differs by at most a row between folds.
    """
    if rows.groups is not None:
        return _folds_of_groups(rows, renumbered(rows.groups), count, rng)
    keys = (rows.clients, rows.strata) if by_class else (rows.strata, rows.clients)
    order = np.lexsort((rng.permutation(len(rows.strata)), *keys))
    return np.argsort(order) % count


def _folds_of_groups(
    rows: Rows, groups: np.ndarray, count: int, rng: np.random.Generator
) -> np.ndarray:
    """Large groups first, each to the fold that has least of its classes and its clients."""
    strata, clients = renumbered(rows.strata), renumbered(rows.clients)
    # Each row counts three times: as a row, in its class, and at its client.
    kinds = np.concatenate([np.zeros_like(groups), 1 + strata, 2 + strata.max() + clients])
    owners, contents, counts = _pairs(kinds, np.tile(groups, 3))
    totals, sizes = np.bincount(kinds), np.bincount(groups)
    starts = np.searchsorted(owners, np.arange(len(sizes) + 1))
    filled, fold_of = np.zeros((count, len(totals))), np.empty(len(sizes), np.int64)
    for group in np.argsort(-sizes * rng.uniform(1, 2, len(sizes)), kind="stable"):
        own = slice(*starts[group : group + 2])
        columns, amounts = contents[own], counts[own]
        fold_of[group] = (filled[:, columns] * amounts / totals[columns]).sum(1).round(9).argmin()
        filled[fold_of[group], columns] += amounts
    return rng.permutation(count)[fold_of][groups]


def stretches(times: np.ndarray) -> np.ndarray:
    """Up to 40 consecutive stretches of about equally many rows. Equal times share one."""
    earlier = np.searchsorted(np.sort(times), times)
    return renumbered(earlier * _STRETCHES // len(times))


def renumbered(values: np.ndarray) -> np.ndarray:
    """Each value's position among the different values, in rising order."""
    return np.unique(values, return_inverse=True)[1]


def commonest(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """For each of the groups 0, 1, ..., the value that most of its rows have; the least of ties."""
    owners, found, counts = _pairs(values, groups)
    order = np.lexsort((-counts, owners))
    return found[order[np.unique(owners[order], return_index=True)[1]]]


def _pairs(values: np.ndarray, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The group, the value and the count of each pair that occurs, in the order of the groups."""
    pairs, counts = np.unique(groups * (values.max() + 1) + values, return_counts=True)
    owners, found = np.divmod(pairs, values.max() + 1)
    return owners, found, counts


def _even_steps(count: int, size: int, rng: np.random.Generator) -> np.ndarray:
    """`count` of the positions below `size`, evenly apart from a random start."""
    return (np.arange(count) * size + rng.integers(size)) // count
