"""The arrays of a federated problem, and how much of them a round takes."""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np

from tff_wide import metrics, streams
from tff_wide.settings import TrainingSettings


class HeldOut(NamedTuple):
    """The test or the validation examples. An owner of -1 is no client."""

    x: np.ndarray
    y: np.ndarray
    owners: np.ndarray
    rows: np.ndarray | None
    blocks: np.ndarray | None

    def stored(self) -> dict[str, np.ndarray]:
        """What an outputs file holds of these rows, beside a model's outputs."""
        known = {"rows": self.rows, "blocks": self.blocks}
        arrays = {name: array for name, array in known.items() if array is not None}
        return {"targets": self.y, "client_test": self.owners, **arrays}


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
    target_spread: np.ndarray | None = None  # the factor from `y` to the targets' own units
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
        return rows_of(self.client_train, self.clients)

    @functools.cached_property
    def totals(self) -> tuple[np.ndarray, ...]:
        """For each client, in the training precision: pᵢ, |Dᵢ|, and its examples of each class."""
        counts = np.zeros((self.clients, max(self.outputs, 2)))
        if self.classification:
            np.add.at(counts, (self.client_train, metrics.class_of(self.y_train)), 1)
        arrays = self.sizes / len(self.x_train), self.sizes, counts
        return tuple(array.astype(self.y_train.dtype) for array in arrays)

    def pooled(self) -> "FederatedData":
        """All examples at one client, which is centralized training."""
        return dataclasses.replace(self, client_train=np.zeros_like(self.client_train), clients=1)


def rows_of(owners: np.ndarray, clients: int) -> list[np.ndarray]:
    """The indices of each client's rows, given each row's client or -1."""
    order = np.argsort(owners, kind="stable")
    return np.split(order, np.searchsorted(owners[order], np.arange(clients)))[1:]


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
