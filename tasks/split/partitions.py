"""Splits of examples among clients. None uses an example twice, and none redraws."""

import numpy as np

from tff_wide import authors

NO_CLIENT = -1


def partition(
    scheme: str,
    labels: np.ndarray,
    clients: int,
    alpha: float,
    rng: np.random.Generator,
    classes_per_client: int = 2,
) -> np.ndarray:
    """The client of each example. Clients may end up empty.

    Args:
        scheme: A value of `--partition` other than `natural`.
        labels: [examples], classes numbered from 0.
        clients: Their number.
        alpha: The concentration of the Dirichlet schemes.
        rng: The only source of randomness.
        classes_per_client: The shards of each client, under `shards`.
    """
    if scheme == "iid":
        return rng.permutation(np.arange(len(labels)) % clients)
    by_class = [rng.permutation(np.flatnonzero(labels == label)) for label in np.unique(labels)]
    if scheme == "shards":
        return _shards(np.concatenate(by_class), clients, classes_per_client, rng)
    sizes = np.array([len(members) for members in by_class])
    if scheme == "dirichlet":
        counts = _per_class(sizes, clients, alpha, rng)
    elif scheme == "dirichlet_per_client":
        counts = _per_client(sizes, clients, alpha, rng)
    else:
        counts = _exclusive(sizes, clients)
    assignment = np.empty(len(labels), np.int64)
    for members, row in zip(by_class, counts, strict=True):
        assignment[members] = np.repeat(np.arange(clients), row)
    return assignment


def authors_partition(scheme: str, labels: np.ndarray, clients: int, alpha: float) -> np.ndarray:
    """The authors' fixed `iid` or `dirichlet` split, in file order. Some examples get NO_CLIENT."""
    by_class = [np.flatnonzero(labels == label) for label in np.unique(labels)]
    sizes, order = np.array([len(members) for members in by_class]), np.arange(clients)
    if scheme == "iid":
        counts, order = np.full((len(sizes), clients), sizes.min() // clients), order[::-1]
    else:
        shares = np.random.RandomState(authors.SPLIT_SEED).dirichlet([alpha] * clients, len(sizes))
        counts = np.round(shares * np.maximum(sizes - authors.SPARE, 0)[:, np.newaxis]).astype(int)
    assignment = np.full(len(labels), NO_CLIENT)
    for members, row in zip(by_class, counts, strict=True):
        owners = np.repeat(order, row)[: len(members)]
        assignment[members[: len(owners)]] = owners
    return assignment


def _shards(order: np.ndarray, clients: int, each: int, rng: np.random.Generator) -> np.ndarray:
    """McMahan et al. (2017): equal shards of the examples in class order, dealt at random."""
    owners = rng.permutation(np.repeat(np.arange(clients), each))
    assignment = np.empty(len(order), np.int64)
    assignment[order] = np.repeat(owners, _even(len(order), len(owners)))
    return assignment


# Each of the other schemes gives counts[class, client].


def _per_class(
    sizes: np.ndarray, clients: int, alpha: float, rng: np.random.Generator
) -> np.ndarray:
    """Each class is shared out by one Dirichlet draw over the clients, so their sizes differ."""
    shares = _normalized(_log_gamma(np.full((len(sizes), clients), alpha), rng))
    ends = np.round(np.cumsum(shares, axis=1) * sizes[:, np.newaxis]).astype(np.int64)
    return np.diff(ends, prepend=0)


def _per_client(
    sizes: np.ndarray, clients: int, alpha: float, rng: np.random.Generator
) -> np.ndarray:
    """Hsu et al. (2019): equal clients, each with a class mix drawn from Dir(α · class shares).

    Their clients sample with replacement. Here every example is used once, so a client's mix is
    weighted by how much of each class is left.
    """
    counts = np.zeros((len(sizes), clients), np.int64)
    left = sizes.copy()
    for client, quota in enumerate(_even(sizes.sum(), clients)):
        log_mix = _log_gamma(alpha * sizes / sizes.sum(), rng)
        while quota:  # a pass fills the quota or uses up a class
            with np.errstate(divide="ignore"):
                mix = _normalized(log_mix + np.log(left / sizes))
            taken = np.minimum(rng.multinomial(quota, mix), left)
            counts[:, client] += taken
            left -= taken
            quota -= taken.sum()
    return counts


def _exclusive(sizes: np.ndarray, clients: int) -> np.ndarray:
    """A client holds one class; or, where there are fewer clients, whole classes."""
    counts = np.zeros((len(sizes), clients), np.int64)
    if clients < len(sizes):
        counts[np.arange(len(sizes)), np.arange(len(sizes)) * clients // len(sizes)] = sizes
    else:
        for label, owners in enumerate(np.array_split(np.arange(clients), len(sizes))):
            counts[label, owners] = _even(sizes[label], len(owners))
    return counts


def _even(total: int, parts: int) -> np.ndarray:
    return total // parts + (np.arange(parts) < total % parts)


def _log_gamma(shape: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Logs of Gamma draws, by G(a) = G(a + 1) U^(1/a). The draws underflow at small α."""
    shape = np.clip(shape, 1e-300, 1e300)
    return np.log(rng.gamma(shape + 1)) - rng.exponential(size=shape.shape) / shape


def _normalized(logs: np.ndarray) -> np.ndarray:
    weights = np.exp(logs - logs.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)
