"""The arrays of a federated problem, and which of them each client sees in a round."""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np

from tff_wide import streams
from tff_wide.settings import TrainingSettings


@dataclasses.dataclass(frozen=True, eq=False)
class FederatedData:
    """Inputs and targets [examples, outputs] in the training precision, and their clients."""

    x_train: np.ndarray
    y_train: np.ndarray
    x_test: np.ndarray
    y_test: np.ndarray
    client_train: np.ndarray  # in range(clients), for each training example
    clients: int
    classification: bool
    client_test: np.ndarray | None = None  # the client of each test example
    x_validation: np.ndarray | None = None
    y_validation: np.ndarray | None = None

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.x_train.shape[1:]

    @property
    def outputs(self) -> int:
        return self.y_train.shape[1]

    @functools.cached_property
    def sizes(self) -> np.ndarray:
        """|Dᵢ| for each client."""
        return np.bincount(self.client_train, minlength=self.clients)

    @functools.cached_property
    def members(self) -> list[np.ndarray]:
        """The indices of each client's examples."""
        return np.split(np.argsort(self.client_train, kind="stable"), np.cumsum(self.sizes)[:-1])

    def pooled(self) -> "FederatedData":
        """All examples at one client, which is centralized training."""
        return dataclasses.replace(self, client_train=np.zeros_like(self.client_train), clients=1)


class Plan(NamedTuple):
    """A round's clients and their batches, as small arrays with a row per client."""

    clients: np.ndarray
    shares: np.ndarray  # pᵢ
    seeds: np.ndarray  # [clients, 2], for dropout and augmentation
    shapes: np.ndarray  # [clients, 2]: the number of batches, and their size
    starts: np.ndarray  # where each client's part of `examples` begins
    examples: np.ndarray  # every batch of every client, end to end


def plan_round(data: FederatedData, settings: TrainingSettings, round_: int) -> Plan:
    """The plan of a round, counted from 1. It depends on the seed, the round and the split."""
    clients = cohort(data, settings, round_)
    seeds, batches = [], []
    for client in clients:
        rng = streams.generator(settings.seed, streams.Stream.BATCHES, round_, client)
        seeds.append(rng.integers(2**62, size=2))
        batches.append(_draw_batches(rng, data.members[client], settings))
    return Plan(
        clients=clients,
        shares=(data.sizes[clients] / len(data.x_train)).astype(settings.dtype),
        seeds=np.array(seeds),
        shapes=np.array([batch.shape for batch in batches]),
        starts=np.cumsum([0] + [batch.size for batch in batches[:-1]]),
        examples=np.concatenate(batches, axis=None),
    )


def cohort(data: FederatedData, settings: TrainingSettings, round_: int) -> np.ndarray:
    """The clients of a round: all that hold data, or a uniform sample of them."""
    active = np.flatnonzero(data.sizes)
    if cohort_size(data, settings) == len(active):
        return active
    rng = streams.generator(settings.seed, streams.Stream.COHORT, round_)
    return np.sort(rng.choice(active, settings.clients_per_round, replace=False))


def cohort_size(data: FederatedData, settings: TrainingSettings) -> int:
    return min(settings.clients_per_round or data.clients, np.count_nonzero(data.sizes))


def batch_sizes(data: FederatedData, settings: TrainingSettings) -> np.ndarray:
    """The examples in a step of each client."""
    return np.minimum(data.sizes, settings.batch_size or data.sizes)


def _draw_batches(
    rng: np.random.Generator, members: np.ndarray, settings: TrainingSettings
) -> np.ndarray:
    """τ batches, without replacement while the examples last; or the one full batch."""
    size, steps = settings.batch_size, settings.local_steps
    if not 0 < size < len(members):
        return members[np.newaxis]
    per_pass = len(members) // size
    passes = [
        rng.choice(members, (min(per_pass, steps - done), size), replace=False)
        for done in range(0, steps, per_pass)
    ]
    return np.concatenate(passes)
