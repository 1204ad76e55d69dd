"""Which clients take part in a round, and which of their examples each step takes.

Drawing a permutation for each client and pass takes longer than a small model's steps. So a
client has one fixed shuffle, and a pass's order is that shuffle applied twice, each time after a
step i → (place + stride · i) mod n with a stride coprime to n. Places and strides are a hash of
the seed, the round, the client and the pass. That is worked out for many rounds at once, and costs
nothing for the examples that a pass does not reach.
"""

from typing import NamedTuple

import numpy as np

from tff_wide import privacy, streams
from tff_wide.data import FederatedData, batch_sizes, cohort, cohort_size, step_counts
from tff_wide.settings import TrainingSettings

NO_EXAMPLE = -1


class Plan(NamedTuple):
    """A round's clients and their batches. Each field has an entry for each client."""

    clients: np.ndarray
    seeds: np.ndarray  # [clients, 2], for dropout and augmentation
    steps: np.ndarray  # step r takes batch r modulo the number of batches
    batches: list[np.ndarray]  # [batches, size] indices; NO_EXAMPLE fills up a short batch


class Plans(NamedTuple):
    """The plans of several rounds, as two arrays.

    Attributes:
        table: [rounds, clients, 7]: the client, its steps, the number of its batches, their size,
            where they start in `rows`, and its two seeds.
        rows: All batches, end to end.
    """

    table: np.ndarray
    rows: np.ndarray

    def first(self) -> Plan:
        clients, steps, counts, sizes, starts = self.table[0, :, :5].T
        shapes = zip(starts, counts, sizes, strict=True)
        batches = [
            self.rows[i : i + count * size].reshape(count, size) for i, count, size in shapes
        ]
        return Plan(clients, self.table[0, :, 5:], steps, batches)


class Planner:
    """Plans a run's rounds. They depend on the seed and the split, and not on the model."""

    def __init__(self, data: FederatedData, settings: TrainingSettings) -> None:
        self._data, self._settings = data, settings
        self._sizes, self._steps = batch_sizes(data, settings), step_counts(data, settings)
        self._draws = self._sizes < data.sizes  # any other client's one batch is all that it has
        rng = streams.generator(settings.seed, streams.Stream.BATCHES)
        self._key = rng.integers(2**63, size=1, dtype=np.uint64)
        keys = _hash(self._key, np.arange(len(data.client_train))) * self._draws[data.client_train]
        self._firsts = np.cumsum(data.sizes) - data.sizes
        self._members = np.argsort(data.client_train, kind="stable").astype(np.int32)
        owners = data.client_train[self._members]
        self._shuffle = np.lexsort((keys[self._members], owners)) - self._firsts[owners]

    def __call__(self, rounds: range, clients: np.ndarray | None = None) -> Plans:
        """`clients` take part in place of the rounds' own. That changes no one's batches."""
        data, settings = self._data, self._settings
        cohorts = np.array(
            [cohort(data, settings, r) if clients is None else clients for r in rounds]
        )
        keys = _hash(_hash(~self._key, np.array(rounds))[:, np.newaxis], cohorts).ravel()
        clients = cohorts.ravel()
        steps, sizes = self._steps[clients], self._sizes[clients]
        counts = np.where(self._draws[clients], steps, 1)
        owners, numbers = _repeated(counts)
        rows = self._batches(clients[owners], numbers, keys[owners])
        starts = np.cumsum(counts * sizes) - counts * sizes
        seeds = (_hash(~keys, np.array([[0], [1]])) >> np.uint64(2)).astype(np.int64)
        table = np.stack([clients, steps, counts, sizes, starts, *seeds], axis=1)
        return Plans(table.reshape(*cohorts.shape, -1), rows)

    def _batches(self, clients: np.ndarray, numbers: np.ndarray, keys: np.ndarray) -> np.ndarray:
        """The rows of batches, end to end. Each has a client, a number in its round, and a key."""
        examples, sizes = self._data.sizes[clients], self._sizes[clients]
        per_pass = -(-examples // sizes) if self._settings.local_epochs else examples // sizes
        passes, within = np.divmod(numbers, per_pass)
        counters = 4 * passes + np.arange(4)[:, np.newaxis]
        drawn = (_hash(keys, counters) >> np.uint64(1)).astype(np.int64) % examples
        draws = self._draws[clients]
        places, strides = np.where(draws, drawn[:2], 0), np.where(draws, drawn[2:], 1)
        while (shared := np.gcd(strides, examples) > 1).any():
            strides += shared
        each = np.repeat([examples, self._firsts[clients], *places, *strides], sizes, axis=1)
        (examples, firsts), places, strides = each[:2], each[2:4], each[4:]
        chosen = positions = _repeated(sizes)[1] + np.repeat(within * sizes, sizes)
        for place, stride in zip(places, strides, strict=True):
            chosen = self._shuffle[firsts + (place + stride * chosen) % examples]
        return np.where(positions < examples, self._members[firsts + chosen], np.int32(NO_EXAMPLE))


class PrivatePlanner:
    """Poisson samples of the examples or of the clients, and seeds for noise, from a secret."""

    def __init__(self, data: FederatedData, settings: TrainingSettings, secret: bytes) -> None:
        self._data, self._settings, self._secret = data, settings, secret
        self._sizes, self._steps = batch_sizes(data, settings), step_counts(data, settings)
        self._plain = Planner(data, settings) if settings.protects == "client" else None

    def __call__(self, rounds: range) -> Plans:
        plans = [plan for round_ in rounds for plan in self._plans(round_)]
        starts = np.cumsum([0, *(len(plan.rows) for plan in plans)])
        for plan, start in zip(plans, starts, strict=False):
            plan.table[..., 4] += start
        table = np.concatenate([plan.table[0] for plan in plans]).reshape(len(rounds), -1, 7)
        return Plans(table, np.concatenate([plan.rows for plan in plans]))

    def _plans(self, round_: int) -> list[Plans]:
        if not self._plain:
            clients = cohort(self._data, self._settings, round_).tolist()
            return [self._of_examples(round_, client) for client in clients]
        rng, holders = privacy.generator(self._secret, round_), np.flatnonzero(self._data.sizes)
        expected = cohort_size(self._data, self._settings)
        count = rng.binomial(len(holders), expected / len(holders))
        clients = rng.choice(holders, room := privacy.room_for(expected, len(holders)), False)
        assert count <= room
        plan = self._plain(range(round_, round_ + 1), clients)
        plan.table[0, count:, 1] = 0  # those who only fill the round up take no step
        return [plan]

    def _of_examples(self, round_: int, client: int) -> Plans:
        """Each row is in each batch with the chance expected size / rows, whatever else is."""
        rng, members = privacy.generator(self._secret, round_, client), self._data.members[client]
        steps, expected, batches = self._steps[client], self._sizes[client], members[np.newaxis]
        if expected < len(members):
            chances = steps * len(members)
            drawn = rng.choice(chances, rng.binomial(chances, expected / len(members)), False)
            step, row = np.divmod(np.sort(drawn), len(members))
            sizes = np.bincount(step, minlength=steps)
            assert sizes.max() <= privacy.room_for(expected, len(members))
            batches = np.full((steps, max(sizes.max(), 1)), NO_EXAMPLE)
            batches[_repeated(sizes)] = members[row]
        entry = [client, steps, *batches.shape, 0, *privacy.seeds(rng)]
        return Plans(np.array([[entry]], np.int64), batches.astype(np.int32).ravel())


def plan_round(
    data: FederatedData, settings: TrainingSettings, round_: int, clients: np.ndarray | None = None
) -> Plan:
    """The plan of one round, counted from 1."""
    return Planner(data, settings)(range(round_, round_ + 1), clients).first()


def _repeated(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For counts 2 and 3: whose each item is, 0 0 1 1 1, and its number there, 0 1 0 1 2."""
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) - np.repeat(np.cumsum(counts) - counts, counts)


def _hash(keys: np.ndarray, counters: np.ndarray) -> np.ndarray:
    """The outputs of SplitMix64 (Steele et al., 2014) from these states, at these positions."""
    z = keys + (counters.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        z = (z ^ (z >> np.uint64(shift))) * np.uint64(factor)
    return z ^ (z >> np.uint64(31))
