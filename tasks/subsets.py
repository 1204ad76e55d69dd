"""Chooses the classes, the held-out test set and the examples of each class."""

from typing import NamedTuple

import numpy as np

from tasks import held_out
from tasks.settings import TaskSettings
from tasks.source import Source
from tff_wide import streams
from tff_wide.errors import UserError

_DROPPED = -1


class Chosen(NamedTuple):
    """Indices into the source's training and then test rows."""

    train: np.ndarray  # with those for validation
    test: np.ndarray
    folds: list[tuple[np.ndarray, np.ndarray]]  # both, for each fold or for this run alone

    @property
    def tested(self) -> np.ndarray:
        """The rows that some fold tests on."""
        return np.concatenate([test for _, test in self.folds])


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
    strata: np.ndarray, names: tuple[str, ...], source: Source, settings: TaskSettings
) -> Chosen:
    """Holds the test rows out, and keeps as many of each class as the settings say.

    Args:
        strata: For each training and then test row of the source, its class or, under regression,
            its bin.
        names: Those of the classes; none for regression.
        source: The data.
        settings: Those of the split.
    """
    kept = np.flatnonzero(strata != _DROPPED)
    parts = held_out.parts(kept, strata[kept], source, settings)
    train, test = kept[parts != settings.fold], kept[parts == settings.fold]
    if not (len(test) and len(train)):
        raise UserError(f"{settings.dataset} has too few examples to leave any for testing.")

    def sample(indices: np.ndarray, flag: str, seed: int, position: int) -> np.ndarray:
        count = getattr(settings, flag)
        if count is None:
            return indices
        rng = streams.generator(seed, streams.Stream.SUBSET, position)
        chosen = []
        for label, name in enumerate(names):
            members = indices[strata[indices] == label]
            if len(members) < count:
                raise UserError(f"--{flag}={count}, but class {name!r} has only {len(members)}.")
            chosen.append((members if settings.protocol else rng.permutation(members))[:count])
        return np.sort(np.concatenate(chosen))

    train = sample(train, "train_per_class", settings.seed, 0)
    test = sample(test, "test_per_class", settings.holdout_seed, 1)
    if settings.fold_count == 1:
        return Chosen(train, test, [(train, test)])
    folds = [(kept[parts != fold], kept[parts == fold]) for fold in range(settings.fold_count)]
    return Chosen(train, test, folds)
