"""The arrays of a federated problem, and which of them each client sees in a round."""

import dataclasses
import functools
import hashlib
import sys
from typing import NamedTuple

import numpy as np

from tff_wide import metrics, reuse, streams
from tff_wide.settings import TrainingSettings

NO_EXAMPLE = -1
_PLANNED_BY = ("seed", "batch_size", "local_steps", "local_epochs", "clients_per_round")


class HeldOut(NamedTuple):
    """The test or the validation examples. An owner of -1 is no client."""

    x: np.ndarray
    y: np.ndarray
    owners: np.ndarray
    rows: np.ndarray | None
    blocks: np.ndarray | None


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
    client_validation: np.ndarray | None = None
    # Each held-out example's number in the data as it was read.
    rows_test: np.ndarray | None = None
    rows_validation: np.ndarray | None = None
    # Held-out examples with one number here are not independent: a group, or a stretch of time.
    blocks_test: np.ndarray | None = None
    blocks_validation: np.ndarray | None = None
    class_weights: np.ndarray | None = None  # [classes]: the factor on a training example's loss
    x_anchors: np.ndarray | None = None  # inputs that all sides know; None stands for noise

    @functools.cached_property
    def test_owners(self) -> np.ndarray:
        """`client_test`. Where there is none, no client owns a test example."""
        return self.held_out["test"].owners

    @functools.cached_property
    def held_out(self) -> dict[str, HeldOut]:
        """The `test` examples, and the `validation` examples if there are any."""
        parts = {}
        for part in ("test", "validation"):
            fields = ("x", "y", "client", "rows", "blocks")
            x, y, owners, *others = (getattr(self, f"{field}_{part}") for field in fields)
            if x is not None:
                parts[part] = HeldOut(
                    x, y, np.full(len(x), -1) if owners is None else owners, *others
                )
        return parts

    @functools.cached_property
    def examples(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The training inputs, their targets, and the factor on each one's loss."""
        factors = np.ones(len(self.y_train))
        if self.class_weights is not None:
            factors = self.class_weights[metrics.class_of(self.y_train)]
        return self.x_train, self.y_train, factors.astype(self.y_train.dtype)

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

    @functools.cached_property
    def shares(self) -> np.ndarray:
        """pᵢ = |Dᵢ| / |D| for each client, in the training precision."""
        return (self.sizes / len(self.x_train)).astype(self.y_train.dtype)

    @functools.cached_property
    def split_digest(self) -> bytes:
        """Equal where the same clients hold the same examples."""
        return hashlib.sha256(np.append(self.client_train, self.clients).data).digest()

    def pooled(self) -> "FederatedData":
        """All examples at one client, which is centralized training."""
        return dataclasses.replace(self, client_train=np.zeros_like(self.client_train), clients=1)


class Plan(NamedTuple):
    """A round's clients and their batches. Each field has an entry for each client."""

    clients: np.ndarray
    seeds: np.ndarray  # [clients, 2], for dropout and augmentation
    steps: np.ndarray  # step r takes batch r modulo the number of batches
    batches: list[np.ndarray]  # [batches, size] indices; NO_EXAMPLE fills up a short batch


def plan_rounds(
    data: FederatedData, settings: TrainingSettings, rounds: range, noisy: bool
) -> list[Plan]:
    """`plan_round` for each. Runs that differ in model, algorithm or rate have the same plans."""
    return reuse.kept(
        (data.split_digest, rounds, noisy, *(getattr(settings, name) for name in _PLANNED_BY)),
        lambda: [plan_round(data, settings, r, noisy=noisy) for r in rounds],
        lambda plans: sum(sys.getsizeof(b) + b.nbytes for plan in plans for b in plan.batches),
    )


def plan_round(
    data: FederatedData,
    settings: TrainingSettings,
    round_: int,
    clients: np.ndarray | None = None,
    noisy: bool = True,
) -> Plan:
    """The plan of a round, counted from 1. It depends on the seed, the round and the split.

    Args:
        data: The clients' examples.
        settings: The seed, and the batches' size and number.
        round_: The round.
        clients: Who takes part, in place of the round's cohort. That changes no one's batches.
        noisy: Whether the seeds will be read. If not, a full batch needs no generator.
    """
    clients = cohort(data, settings, round_) if clients is None else clients
    seeds, batches = np.zeros((len(clients), 2), np.uint64), []
    for i, client in enumerate(clients.tolist()):
        members = data.members[client]
        draws = 0 < settings.batch_size < len(members)
        if draws or noisy:
            rng = streams.generator(settings.seed, streams.Stream.BATCHES, round_, client)
            seeds[i] = rng.bit_generator.random_raw(2)
        batches.append(_draw_batches(rng, members, settings) if draws else members[np.newaxis])
    below_2_to_62 = (seeds // 4).astype(np.int64)
    return Plan(clients, below_2_to_62, step_counts(data, settings)[clients], batches)


def cohort(data: FederatedData, settings: TrainingSettings, round_: int) -> np.ndarray:
    """The clients of a round: all that hold data, or a uniform sample of them."""
    active = np.flatnonzero(data.sizes)
    if cohort_size(data, settings) == len(active):
        return active
    rng = streams.generator(settings.seed, streams.Stream.COHORT, round_)
    return np.sort(rng.choice(active, settings.clients_per_round, replace=False))


def cohort_size(data: FederatedData, settings: TrainingSettings) -> int:
    return min(settings.clients_per_round or data.clients, np.count_nonzero(data.sizes))


def anchor_count(data: FederatedData, settings: TrainingSettings) -> int:
    """The anchors of a round under `--message=outputs`."""
    most = settings.message_size // data.outputs
    return most if data.x_anchors is None else min(most, len(data.x_anchors))


def batch_sizes(data: FederatedData, settings: TrainingSettings) -> np.ndarray:
    """The examples in a step of each client."""
    return np.minimum(data.sizes, settings.batch_size or data.sizes)


def step_counts(data: FederatedData, settings: TrainingSettings) -> np.ndarray:
    """The steps of each client in a round in which it takes part."""
    if not settings.local_epochs:
        return np.where(data.sizes > 0, settings.local_steps, 0)
    return settings.local_epochs * -(-data.sizes // np.maximum(batch_sizes(data, settings), 1))


def round_examples(data: FederatedData, settings: TrainingSettings) -> np.ndarray:
    """The examples that each client processes in a round in which it takes part."""
    if settings.local_epochs:
        return settings.local_epochs * data.sizes
    return settings.local_steps * batch_sizes(data, settings)


def _draw_batches(
    rng: np.random.Generator, members: np.ndarray, settings: TrainingSettings
) -> np.ndarray:
    """E shuffled passes; or τ batches, without replacement while they last."""
    size, steps = settings.batch_size, settings.local_steps
    if settings.local_epochs:
        filling = np.full(-len(members) % size, NO_EXAMPLE)
        passes = [[rng.permutation(members), filling] for _ in range(settings.local_epochs)]
        return np.concatenate([part for parts in passes for part in parts]).reshape(-1, size)
    per_pass = len(members) // size
    counts = [min(per_pass, steps - done) * size for done in range(0, steps, per_pass)]
    drawn = [rng.choice(len(members), count, replace=False) for count in counts]
    return members[np.concatenate(drawn)].reshape(steps, size)
