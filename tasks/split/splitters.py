"""Chooses the rows to hold out: at random, in folds, in whole groups, or the latest.

A splitter balances over one thing, its `strata`: the classes or the clients. Balanced over both, a
client's held-out labels would mirror its training labels, which flatters any model that knows the
client. Each array has a whole number for each row.
"""

import warnings
from fractions import Fraction

import numpy as np

DRAWS = 20  # the most, of a splitter that looks for a good one
_STRETCHES = 40
_TOLERANCE = 0.2  # by which whole groups may miss the wanted number of rows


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


def share_of_clients(clients: np.ndarray, fraction: float, rng: np.random.Generator) -> np.ndarray:
    """A mask of that share of each client's rows, drawn at random. One row stays."""
    sizes = np.bincount(clients)
    counts = np.minimum((fraction * sizes + 0.5).astype(int), sizes - 1)
    places = np.argsort(np.lexsort((rng.permutation(len(clients)), clients)))
    return places < (np.cumsum(sizes) - sizes + counts)[clients]


def share_of_groups(
    strata: np.ndarray, groups: np.ndarray, fraction: float, rng: np.random.Generator
) -> np.ndarray:
    """A mask of that share of two or more groups, spread evenly over the strata.

    Groups may differ in size, so the first draw that has about that share of the rows is taken.
    """
    groups = renumbered(groups)
    sizes, strata = np.bincount(groups), commonest(strata, groups)
    count = int(np.clip(round(fraction * len(sizes)), 1, len(sizes) - 1))

    def draw() -> np.ndarray:
        places = rng.permutation(strata.max() + 1)[strata]
        order = np.lexsort((rng.permutation(len(sizes)), places))
        return order[(np.arange(count) * len(sizes) + rng.integers(len(sizes))) // count]

    def miss(chosen: np.ndarray) -> float:
        return max(abs(sizes[chosen].sum() / (fraction * len(groups)) - 1), _TOLERANCE)

    return np.isin(groups, min((draw() for _ in range(DRAWS)), key=miss))


def latest(times: np.ndarray, fraction: float) -> np.ndarray:
    """A mask of the rows from one of two or more times on: the nearest to that share of them."""
    distinct, counts = np.unique(times, return_counts=True)
    later = len(times) - np.cumsum(counts)[:-1]
    return times > distinct[np.abs(later - fraction * len(times)).argmin()]


def folds(strata: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """The fold of each of `count` or more rows."""
    from sklearn import model_selection  # which takes a second

    can_stratify = np.bincount(strata).max() >= count
    kind = model_selection.StratifiedKFold if can_stratify else model_selection.KFold
    splitter = kind(count, shuffle=True, random_state=rng.integers(2**32))
    fold_of = np.empty(len(strata), np.int64)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # of small strata
        for fold, (_, rows) in enumerate(splitter.split(strata, strata)):
            fold_of[rows] = fold
    return fold_of


def folds_of_groups(
    strata: np.ndarray, groups: np.ndarray, count: int, rng: np.random.Generator
) -> np.ndarray:
    """The fold of each row. Large groups go first, each to the fold that has least of its strata.

    scikit-learn's `StratifiedGroupKFold` takes longer for a small table than its training does.
    """
    groups = renumbered(groups)
    # Each row counts twice: as a row, and in its stratum.
    kinds = np.concatenate([np.zeros_like(groups), 1 + renumbered(strata)])
    owners, contents, counts = _pairs(kinds, np.tile(groups, 2))
    totals, sizes = np.bincount(kinds), np.bincount(groups)
    starts = np.searchsorted(owners, np.arange(len(sizes) + 1))
    filled, fold_of = np.zeros((count, len(totals))), np.empty(len(sizes), np.int64)
    for group in np.argsort(-sizes * rng.uniform(1, 2, len(sizes)), kind="stable"):
        pairs = slice(*starts[group : group + 2])
        columns, amounts = contents[pairs], counts[pairs]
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
    owners, held, counts = _pairs(values, groups)
    order = np.lexsort((-counts, owners))
    return held[order[np.unique(owners[order], return_index=True)[1]]]


def _pairs(values: np.ndarray, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The group, the value and the count of each pair that occurs, in the order of the groups."""
    pairs, counts = np.unique(groups * (values.max() + 1) + values, return_counts=True)
    owners, held = np.divmod(pairs, values.max() + 1)
    return owners, held, counts
