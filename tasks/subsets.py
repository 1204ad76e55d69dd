"""Chooses the classes, the held-out test set and the examples of each class."""

import logging

import numpy as np

from tasks.settings import TaskSettings
from tasks.source import Source
from tff_wide import streams
from tff_wide.errors import UserError

_LOG = logging.getLogger(__name__)
_DROPPED = -1


def keep_classes(
    y: np.ndarray, names: tuple[str, ...], settings: TaskSettings
) -> tuple[np.ndarray, tuple[str, ...]]:
    """Renumbers labels in the order of --classes, and marks the other classes as dropped."""
    if not settings.classes:
        return y, names
    if unknown := [name for name in settings.classes if name not in names]:
        raise UserError(
            f"--classes names {unknown[0]!r}, but the classes are {', '.join(names[:30])}."
        )
    numbers = [settings.classes.index(n) if n in settings.classes else _DROPPED for n in names]
    return np.array(numbers)[y], settings.classes


def choose_examples(
    y: np.ndarray, names: tuple[str, ...], source: Source, settings: TaskSettings
) -> tuple[np.ndarray, np.ndarray]:
    """Training and test indices into `y`, which is the training and then the test labels."""
    kept = np.flatnonzero(y != _DROPPED) if names else np.arange(len(y))
    test_seed = settings.seed if settings.test_seed is None else settings.test_seed
    if source.x_test is None:
        strata = y[kept] if names else np.zeros(len(kept))
        train, test = _hold_out(kept, strata, source, test_seed)
    else:
        train, test = kept[kept < len(source.x_train)], kept[kept >= len(source.x_train)]
    if not len(test):
        raise UserError(f"{settings.dataset} has too few examples to leave any for testing.")

    def sample(indices: np.ndarray, flag: str, seed: int, position: int) -> np.ndarray:
        count = getattr(settings, flag)
        if count is None:
            return indices
        rng = streams.generator(seed, streams.Stream.SUBSET, position)
        chosen = []
        for label, name in enumerate(names):
            members = indices[y[indices] == label]
            if len(members) < count:
                raise UserError(f"--{flag}={count}, but class {name!r} has only {len(members)}.")
            chosen.append(rng.permutation(members)[:count])
        return np.sort(np.concatenate(chosen))

    return (
        sample(train, "train_per_class", settings.seed, 0),
        sample(test, "test_per_class", test_seed, 1),
    )


def _hold_out(
    indices: np.ndarray, strata: np.ndarray, source: Source, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """A fifth of each class, rounded down, so that every class stays in the training set."""
    order = streams.generator(seed, streams.Stream.HOLDOUT).permutation(len(indices))
    is_test = np.zeros(len(indices), bool)
    for stratum in np.unique(strata):
        members = order[strata[order] == stratum]
        is_test[members[: len(members) // 5]] = True
    # Stored runs on plain numbers rest on the draw as it is, so those keep it.
    if source.clients is not None and source.needs_encoding:
        clients = source.clients.numbers[indices]
        is_test[order] = _reach_every_client(is_test[order], strata[order], clients[order])
    _LOG.info(
        "The data has no test set: held out %d of its %d examples, chosen by the seed %d.",
        *(is_test.sum(), len(indices), seed),
    )
    return indices[~is_test], indices[is_test]


def _reach_every_client(is_test: np.ndarray, strata: np.ndarray, clients: np.ndarray) -> np.ndarray:
    """Gives a client with no test row one, in exchange for another client's of the same class."""
    sizes = np.bincount(clients)
    tested = np.bincount(clients[is_test], minlength=len(sizes))
    offers = {
        stratum: iter(np.flatnonzero(is_test & (strata == stratum)))
        for stratum in np.unique(strata)
    }
    for row in np.flatnonzero((tested[clients] == 0) & (sizes[clients] > 1)):
        if tested[clients[row]]:
            continue
        spare = next((other for other in offers[strata[row]] if tested[clients[other]] > 1), None)
        if spare is not None:
            is_test[row], is_test[spare] = True, False
            tested[clients[row]] += 1
            tested[clients[spare]] -= 1
    return is_test
