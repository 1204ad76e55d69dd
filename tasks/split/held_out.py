"""Chooses the test and validation rows, and says what a score on them means."""

import logging
from typing import NamedTuple

import numpy as np

from tasks.settings import TaskSettings
from tasks.source import Source
from tasks.split import splitters
from tasks.wording import counted
from tff_wide import streams
from tff_wide.errors import UserError

_LOG = logging.getLogger(__name__)


class Chosen(NamedTuple):
    """Indices into the source's training and then test rows."""

    train: np.ndarray  # with those for validation
    test: np.ndarray
    folds: list[tuple[np.ndarray, np.ndarray]]  # both, for each fold or for this run alone

    @property
    def tested(self) -> np.ndarray:
        """The rows that some fold tests on."""
        return np.concatenate([test for _, test in self.folds])


class _Rows(NamedTuple):
    """What a splitter keeps apart or in balance."""

    strata: np.ndarray  # the classes or, under regression, the clients
    groups: np.ndarray | None
    times: np.ndarray | None  # the same for all rows of a group


def choose_examples(
    strata: np.ndarray, names: tuple[str, ...], source: Source, settings: TaskSettings
) -> Chosen:
    """Holds the test rows out, and keeps as many of each class as the settings say.

    Args:
        strata: For each training and then test row of the source, its class or, under regression,
            its bin. Rows below 0 are left out.
        names: Those of the classes; none for regression.
        source: The data.
        settings: Those of the split.
    """
    kept = np.flatnonzero(strata >= 0)
    parts = _parts(kept, strata[kept], source, settings)
    train, test = kept[parts != settings.fold], kept[parts == settings.fold]
    if not (len(train) and (len(test) or not has_test(source, settings))):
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


def has_test(source: Source, settings: TaskSettings) -> bool:
    """Whether any rows are for testing. The data's own test set always is."""
    return source.x_test is not None or settings.fold_count > 1 or settings.test_fraction > 0


def _parts(
    kept: np.ndarray, labels: np.ndarray, source: Source, settings: TaskSettings
) -> np.ndarray:
    """A part for each of the rows `kept`. Those of part `settings.fold` are the test rows."""
    if source.x_test is not None:
        if settings.fold_count > 1:
            raise UserError(
                f"--folds={settings.folds} cuts test rows from the data, but {settings.dataset} "
                "has a test set of its own. Leave --folds out, or give all rows as one set."
            )
        return np.where(kept >= len(source.x_train), 0, 1)
    if not has_test(source, settings):
        return np.ones_like(kept)
    if "test" in source.held_out:
        others = [part for part in range(max(settings.fold_count, 2)) if part != settings.fold]
        held = np.isin(source.row_numbers(kept), source.held_out["test"])
        return np.where(held, settings.fold, np.resize(others, len(kept)))
    clients = np.zeros_like(kept) if source.clients is None else source.clients.numbers[kept]
    rows = _rows(kept, labels, clients, source, settings)
    rng = streams.generator(settings.holdout_seed, streams.Stream.HOLDOUT)
    if settings.fold_count > 1:
        _require(rows, settings.fold_count, f"--folds={settings.folds}", settings)
        if rows.groups is None:
            return splitters.folds(rows.strata, settings.fold_count, rng)
        return splitters.folds_of_groups(rows.strata, rows.groups, settings.fold_count, rng)
    if rows.groups is None and rows.times is None:
        strata = labels if settings.task == "classification" else np.zeros_like(labels)
        order = rng.permutation(len(strata))
        held = splitters.share_of_classes(strata, settings.test_fraction, order)
        if source.clients is not None and source.needs_encoding:
            held[order] = splitters.reach_every_client(held[order], strata[order], clients[order])
    else:
        held = _whole(rows, settings.test_fraction, "Holding out test rows", settings, rng)
    _LOG.info(
        "The data has no test set: held out %d of its %d examples, %s.",
        *(held.sum(), len(kept)),
        f"chosen by the seed {settings.holdout_seed}" if rows.times is None else "the latest",
    )
    return np.where(held, 0, 1)


def validation(
    train: np.ndarray, y: np.ndarray, clients: np.ndarray, source: Source, settings: TaskSettings
) -> np.ndarray:
    """A mask of the validation rows among the rows `train`, which have these strata and clients."""
    if not (fraction := settings.validation_fraction):
        return np.zeros(len(train), bool)
    if "validation" in source.held_out:
        return np.isin(source.row_numbers(train), source.held_out["validation"])
    rows = _rows(train, y, clients, source, settings)
    flag = f"--validation_fraction={fraction}"
    rng = streams.generator(settings.seed, streams.Stream.VALIDATION)
    if rows.groups is not None or rows.times is not None:
        return _whole(rows, fraction, f"Beside the test rows, {flag}", settings, rng)
    for _ in range(splitters.DRAWS):  # until a rare label is on both sides, as its score needs
        held = splitters.share_of_clients(clients, fraction, rng)
        if all(len(np.unique(y[side])) > 1 for side in (held, ~held)):
            break
    if not held.any():
        raise UserError(
            f"{flag} holds out no row, as the largest client has {np.bincount(clients).max()}. "
            "Raise it, or lower --clients."
        )
    return held


def blocks(rows: np.ndarray, source: Source) -> np.ndarray | None:
    """For some held-out rows, their stretch of time or else their group, if they have one."""
    if source.times is not None and len(rows) and rows.max() < len(source.times):
        return splitters.stretches(source.times[rows])
    if source.groups is not None and rows.max(initial=0) < len(source.groups):
        return source.groups[rows]
    return None


def meaning(source: Source, settings: TaskSettings) -> str:
    """One sentence on what the test rows are, and so on what a score is for."""
    groups = f"whole groups of {_group_name(settings)!r}"
    if not has_test(source, settings):
        return "No rows are held out for testing, so there is no test score."
    if settings.new_clients is not None:
        return "Test rows are of clients that took no part, so a score is for new clients."
    if source.x_test is not None:
        return "Test rows are the data's own test set, so a score is for rows like those."
    if source.times is not None and source.groups is not None:
        return (
            f"Test rows are the {groups} that begin latest by {settings.time_column!r}, so a "
            "score is for new ones that come later."
        )
    if source.times is not None:
        return (
            f"Test rows are the latest by {settings.time_column!r}, so a score is for times after "
            "those of training."
        )
    if source.groups_are_clients:
        return (
            "Test rows are whole clients that no training row has, so a score is for new clients."
        )
    if source.group_train is not None:
        return f"Test rows are {groups} that no training row has, so a score is for new ones."
    return "Test rows are drawn at random, so a score is for new rows from the same sources."


def _rows(
    rows: np.ndarray, y: np.ndarray, clients: np.ndarray, source: Source, settings: TaskSettings
) -> _Rows:
    groups, times = (None if v is None else v[rows] for v in (source.groups, source.times))
    return _Rows(y if settings.task == "classification" else clients, groups, times)


def _whole(
    rows: _Rows, fraction: float, purpose: str, settings: TaskSettings, rng: np.random.Generator
) -> np.ndarray:
    """A mask of the latest rows, or else of whole groups."""
    _require(rows, 2, purpose, settings)
    if rows.times is not None:
        return splitters.latest(rows.times, fraction)
    assert rows.groups is not None
    return splitters.share_of_groups(rows.strata, rows.groups, fraction, rng)


def _require(rows: _Rows, needed: int, purpose: str, settings: TaskSettings) -> None:
    """Refuses rows that cannot be cut into that many parts."""
    if rows.times is not None:
        values, noun, flag = rows.times, "time", f"--time_column={settings.time_column}"
        if rows.groups is not None:
            flag += f", with each group of {_group_name(settings)!r} at its first time,"
    elif rows.groups is not None:
        flag = f"--group_column={settings.group_column}" if settings.group_column else "the data"
        values, noun = rows.groups, "group"
    else:
        values, noun, flag = np.arange(len(rows.strata)), "row", settings.dataset
    if (count := len(np.unique(values))) < needed:
        raise UserError(f"{purpose} needs {counted(needed, noun)} or more, but {flag} has {count}.")


def _group_name(settings: TaskSettings) -> str:
    return settings.group_column or "group_train"
