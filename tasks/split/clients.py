"""Gives each training, validation and test row its client."""

import logging
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tasks.settings import CLIENT_GROUPS, PARTITIONS, TaskSettings
from tasks.source import MOST_CLIENTS, Numbered, Source, number
from tasks.split import held_out, partitions
from tasks.split.partitions import NO_CLIENT
from tasks.split.splitters import commonest, renumbered
from tasks.wording import listed
from tff_wide import machine, streams, user_code
from tff_wide.errors import UserError

_LOG = logging.getLogger(__name__)
_NUMERAL = re.compile(r"-?[0-9]{1,15}(\.[0-9]*)?")  # a float holds that many digits


class Split(NamedTuple):
    """Rows as indices into the source, and the client of each."""

    train: np.ndarray
    validation: np.ndarray
    test: np.ndarray
    client_train: np.ndarray
    client_validation: np.ndarray
    client_test: np.ndarray
    names: tuple[str, ...]
    counts: np.ndarray  # [clients, strata], of the training rows


def split(
    rows: np.ndarray,
    test: np.ndarray,
    y: np.ndarray,
    strata: np.ndarray,
    stratum_count: int,
    source: Source,
    settings: TaskSettings,
) -> Split:
    """Splits rows among clients, holds validation rows out, and shuffles if asked.

    Args:
        rows: The indices of the rows that are not for testing.
        test: Those of the test rows.
        y: For each row of the source, its class or its targets.
        strata: Likewise, its class or, under regression, its bin.
        stratum_count: How many of those there are.
        source: The data, for its ids.
        settings: Those of the split.
    """
    if (count := settings.clients or source.default_clients) > MOST_CLIENTS:
        raise UserError(f"There are {count:,} clients, and the limit is {MOST_CLIENTS:,}.", "limit")
    if settings.partition == "natural":
        clients, names = _natural(rows, source, settings)
    elif settings.partition not in PARTITIONS:
        clients, names = _by_function(source.x_train[rows], y[rows], source, settings)
    else:
        clients, names = _drawn(rows, strata, source, settings)
        rows, clients = rows[clients != NO_CLIENT], clients[clients != NO_CLIENT]
    held = held_out.validation(rows, strata[rows], clients, source, settings)
    train, validation, owners = rows[~held], rows[held], clients[~held]
    if settings.shuffle_clients:
        owners = streams.generator(settings.seed, streams.Stream.SHUFFLE).permutation(owners)
    what = f"Counting {stratum_count:,} classes at {len(names):,} clients"
    machine.require_memory(40 * len(names) * stratum_count, what, "Merge some of either.")
    counts = np.zeros((len(names), stratum_count), np.int64)
    np.add.at(counts, (owners, strata[train]), 1)
    mixes = counts.copy()  # as they were before chance took some rows for validation
    np.add.at(mixes, (clients[held], strata[validation]), counts.any(axis=1)[clients[held]])

    # Groups, times and folds may hold out all of a client's rows. Those then belong to nobody.
    by_chance_alone = source.groups is None and source.times is None and settings.fold_count == 1

    def clients_of(part: np.ndarray, known: np.ndarray | None, *position: int) -> np.ndarray:
        """A control deals single rows anew. Other splits deal the groups of no `known` client."""
        if not len(part):
            return part
        if settings.shuffle_clients:
            dealt = _dealt(strata[part], counts, settings, *position)
        elif known is None:
            groups = _groups(part, source)
            dealt = _dealt(commonest(strata[part], groups), mixes, settings)[groups]
        else:
            dealt = known
        if known is None or by_chance_alone:
            return dealt
        return np.where(counts.any(axis=1)[known] & (known != NO_CLIENT), dealt, NO_CLIENT)

    ids = _by_ids(test, source) if settings.partition == "natural" else None
    client_test, client_validation = clients_of(test, ids), clients_of(validation, clients[held], 1)
    whole = Split(train, validation, test, owners, client_validation, client_test, names, counts)
    return whole if settings.new_clients is None else _without(whole, settings.new_clients, source)


def ranks_of(sizes: np.ndarray) -> np.ndarray:
    """Each client's place by size, from 0 for the largest."""
    return np.argsort(np.argsort(-sizes, kind="stable"))


def groups_of(sizes: np.ndarray) -> np.ndarray:
    """Each client's group under `--new_clients`. They are dealt in turn, from the largest."""
    return ranks_of(sizes) % CLIENT_GROUPS


def _without(split: Split, group: int, source: Source) -> Split:
    """A group's rows are all for testing, but where test rows are the latest or a set apart."""
    is_new = groups_of(split.counts.sum(axis=1)) == group
    owners = split.client_test, split.client_train, split.client_validation
    test, train, validation = (is_new[known] & (known != NO_CLIENT) for known in owners)
    taken = 3 if source.times is None and source.x_test is None else 1
    masks, rows = (test, train, validation)[:taken], (split.test, split.train, split.validation)
    tested, clients = (
        np.concatenate([part[mask] for part, mask in zip(parts, masks, strict=False)])
        for parts in (rows, owners)
    )
    if not len(tested) or train.all():
        raise UserError(f"--new_clients={group} leaves no client to test on, or none to train.")
    return split._replace(
        train=split.train[~train],
        validation=split.validation[~validation],
        test=tested,
        client_train=split.client_train[~train],
        client_validation=split.client_validation[~validation],
        client_test=clients,
        counts=split.counts * ~is_new[:, np.newaxis],
    )


def _dealt(
    strata: np.ndarray, counts: np.ndarray, settings: TaskSettings, *position: int
) -> np.ndarray:
    """The clients of held-out rows that have none.

    What only chance put into a client's training labels must not return in its held-out ones, or
    a model that knows the client would seem to gain.
    """
    if settings.shuffle_clients or settings.partition == "iid":
        strata, counts = np.zeros_like(strata), counts.sum(axis=1, keepdims=True)
    elif settings.partition not in ("dirichlet", "shards", "class_exclusive"):
        # These three share each class out. Under the others, rows are samples of a client's mix.
        counts = np.round(1000 * without_chance(counts)).astype(np.int64)
    return by_shares(strata, counts, settings.seed, *position)


def without_chance(counts: np.ndarray) -> np.ndarray:
    """counts[client, class], drawn toward one mix for all as far as chance explains the rest.

    This is the posterior mean of a Dirichlet-multinomial model. Its correlation between two rows
    of a client is estimated from the excess of Pearson's χ² over its degrees of freedom.
    """
    sizes, totals = counts.sum(axis=1, keepdims=True), counts.sum(axis=0)
    alike, clients = sizes * totals / totals.sum(), np.count_nonzero(sizes)
    chi_squared = (np.square(counts - alike)[alike > 0] / alike[alike > 0]).sum()
    degrees = max((clients - 1) * (np.count_nonzero(totals) - 1), 1)
    beyond_chance = chi_squared > degrees + 2 * np.sqrt(2 * degrees)  # two standard deviations
    excess = chi_squared / degrees - 1 if beyond_chance else 0
    correlation = np.clip(excess / max(totals.sum() / clients - 1, 1), 0, 1)
    kept = sizes * correlation / (1 + np.maximum(sizes - 1, 0) * correlation)
    return alike + kept * (counts - alike)


def by_shares(strata: np.ndarray, counts: np.ndarray, seed: int, *position: int) -> np.ndarray:
    """Deals held-out rows so that a client has the share of each class that it has in `counts`.

    Args:
        strata: [examples], their classes or bins.
        counts: [clients, classes], whole numbers.
        seed: The run's.
        position: In the random stream; none for test rows.
    """
    rng = streams.generator(seed, streams.Stream.TEST_CLIENTS, *position)
    clients = np.empty(len(strata), np.int64)
    for stratum in np.unique(strata):
        members = rng.permutation(np.flatnonzero(strata == stratum))
        ends = np.cumsum(counts[:, stratum] if counts[:, stratum].any() else counts.sum(axis=1))
        # Even steps from a random start, so that each count is its share, rounded up or down.
        places = (np.arange(len(members)) * ends[-1] + rng.integers(ends[-1])) // len(members)
        clients[members] = np.searchsorted(ends, places, "right")
    return clients


def number_of(client: object, ids: Sequence[str], flag: str) -> int:
    """The position of a client's id. A number stands for an id that spells it, as 7 for 007."""
    if str(client) in ids:
        return ids.index(str(client))
    spelling = [
        i for i, text in enumerate(ids) if _NUMERAL.fullmatch(text) and float(text) == client
    ]
    if len(spelling) != 1:
        raise UserError(f"{flag}={client!r} is no client's id. The ids are {listed(ids)}.")
    return spelling[0]


def _by_ids(test: np.ndarray, source: Source) -> np.ndarray | None:
    assert source.clients is not None
    if source.x_test is None:
        return source.clients.numbers[test]
    if source.client_test is None:
        return None
    known = {name: client for client, name in enumerate(source.clients.names)}
    numbers, names = number(source.client_test[test - len(source.x_train)])
    return np.array([known.get(name, NO_CLIENT) for name in names])[numbers]


def _groups(rows: np.ndarray, source: Source) -> np.ndarray:
    """The rows' groups, numbered from 0. A row that has none is a group of its own."""
    if source.groups is None or (rows >= len(source.groups)).any():
        return np.arange(len(rows))
    return renumbered(source.groups[rows])


def _natural(rows: np.ndarray, source: Source, settings: TaskSettings) -> Numbered:
    # Numbered before examples are held out, so that every seed has the same clients.
    if source.clients is None:
        raise UserError(
            f"--partition=natural needs client ids, and {settings.dataset} has none. Give a "
            "table and --client_column, a folder with a file for each client, or arrays with "
            f"client_train. {' '.join(source.notes)}".strip()
        )
    if settings.clients not in (None, source.default_clients):
        raise UserError(
            f"--clients={settings.clients}, but --partition=natural finds "
            f"{source.default_clients} client ids."
        )
    return Numbered(source.clients.numbers[rows], source.clients.names)


def _by_function(x: np.ndarray, y: np.ndarray, source: Source, settings: TaskSettings) -> Numbered:
    """The clients that the user's own `--partition` gives the training rows."""
    assert settings.partition
    function = user_code.load_function(settings.partition, "partition")
    clients = settings.clients or source.default_clients
    rng = streams.generator(settings.seed, streams.Stream.SPLIT)
    with user_code.calling(settings.partition, "partition"):
        numbers = np.asarray(function(x, y[:, 0] if y.shape[1:] == (1,) else y, clients, rng))
    if numbers.shape != (len(x),) or numbers.dtype.kind not in "biu":
        fault = f"{numbers.dtype} of shape {list(numbers.shape)}"
    elif numbers.min() < 0 or numbers.max() >= clients:
        fault = f"numbers from {numbers.min()} to {numbers.max()}"
    else:
        return Numbered(numbers.astype(np.int64), tuple(map(str, range(clients))))
    raise UserError(
        f"--partition={settings.partition} must return each training row's client, as integers "
        f"from 0 to {clients - 1} of shape [{len(x)}]. It returned {fault}.",
        "own_part",
    )


def _drawn(
    rows: np.ndarray, strata: np.ndarray, source: Source, settings: TaskSettings
) -> Numbered:
    """Deals whole groups, each as the class that most of its rows have."""
    clients, each = settings.clients or source.default_clients, settings.classes_per_client
    groups = _groups(rows, source)
    labels = commonest(strata[rows], groups)
    dealt = f"{len(labels)} training {'examples' if source.groups is None else 'groups'}"
    if source.groups is not None and settings.clients is None and clients > len(labels):
        raise UserError(
            f"--partition={settings.partition} deals whole groups to {clients} clients, but there "
            f"are {dealt}. Give fewer --clients, or --partition=natural for the data's own."
        )
    if clients > len(labels):
        raise UserError(f"--clients={clients} is more than the {dealt}.")
    if settings.partition == "shards" and clients * each > len(labels):
        raise UserError(
            f"--classes_per_client={each} and {clients} clients make more shards than the {dealt}."
        )
    if source.clients is not None:
        _LOG.info(
            "The split is %s. --partition=natural uses the data's own ids.", settings.partition
        )
    scheme, rng = str(settings.partition), streams.generator(settings.seed, streams.Stream.SPLIT)
    if not settings.protocol:
        numbers = partitions.partition(scheme, labels, clients, settings.alpha, rng, each)
    elif max(numbers := partitions.authors_partition(scheme, labels, clients, settings.alpha)) < 0:
        raise UserError(f"--protocol=authors leaves no example of the {dealt} to any client.")
    return Numbered(numbers[groups], tuple(map(str, range(clients))))
