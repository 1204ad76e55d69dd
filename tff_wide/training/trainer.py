"""A run in memory: its state, its next rounds, and its checkpoint."""

import contextlib
import functools
import math
import time
from collections.abc import Iterator
from typing import Protocol

import numpy as np

from tff_wide.backend import tf
from tff_wide.data import FederatedData, plan_rounds
from tff_wide.federated import server, values
from tff_wide.federated.client import memory_like
from tff_wide.federated.values import ServerState
from tff_wide.models import run_costs
from tff_wide.models.network import Network, Weights
from tff_wide.runtimes import compiled as xla
from tff_wide.runtimes import traces
from tff_wide.runtimes.contract import Advance, Problem, Runtime
from tff_wide.runtimes.execution import open_runtime
from tff_wide.settings import TrainingSettings
from tff_wide.storage.checkpoints import Checkpoint


class TrainRounds(Protocol):
    def __call__(self, most: int = 1) -> bool:
        """Trains from one to `most` rounds, and says whether the last stayed finite."""


class Trainer:
    """Trains `network` from the weights that it holds.

    Args:
        network: The model.
        data: The clients' data.
        settings: How to train.
        compiled: Whether rounds run under XLA. By default the model's size decides.
        architecture: A name that only models with the same graph have, so that they trace once.

    Attributes:
        round: The rounds done.
        state: The server's state; `state.weights` is the aggregate.
        cohort: The clients of the last round.
        last: The outcome of the last round.
        spent: The seconds, bytes and FLOPs of training so far, by their columns' names.
    """

    def __init__(
        self,
        network: Network,
        data: FederatedData,
        settings: TrainingSettings,
        *,
        compiled: bool | None = None,
        architecture: str | None = None,
    ) -> None:
        self.network, self.data, self.settings = network, data, settings
        held = data.pooled() if settings.method.pools else data
        self.problem = Problem(network, held, settings, architecture)
        self.size = traces.shared(self.problem.untrained(), lambda: network.size, "size")
        self.compiled = (
            xla.suits(self.problem, self.size.forward_flops) if compiled is None else compiled
        )
        self.initial = network.initial_weights()
        self.round, self.cohort = 0, np.zeros(0, int)
        self.last: Advance | None = None
        self.state = server.initial_state(
            self.initial, network.width, settings, self.problem.message
        )
        self.spent = {"train_seconds": 0.0, "bytes_communicated": 0.0, "train_flops": 0.0}
        # Pages of zeros take no memory until a client takes part.
        self._memory = [
            np.zeros((held.clients, *tensor.shape), network.dtype)
            for tensor in memory_like(self.initial, settings)
        ]
        self._last_rounds = np.zeros(held.clients, int)  # in which each client took part, or 0
        self._arranged = True  # the last digits depend on it, so a checkpoint keeps it

    @property
    def divergence(self) -> float:
        """Eq. 17 at the last aggregation."""
        return self.last.divergence if self.last else 0.0

    @contextlib.contextmanager
    def running(self) -> Iterator[TrainRounds]:
        """Opens the runtime."""
        with open_runtime(self.problem, compiled=self.compiled, arranged=self._arranged) as runtime:
            yield functools.partial(self._advance, runtime)

    def _advance(self, runtime: Runtime, most: int = 1) -> bool:
        started, data = time.perf_counter(), self.problem.data
        self.last = None  # frees the last round's clients first
        rounds = range(self.round + 1, self.round + 1 + min(most, runtime.block))
        plans = plan_rounds(data, self.settings, rounds, noisy=not self.compiled)
        self.last = runtime(self.state, plans, self._memory)
        self.state, self.cohort = self.last.state, plans[self.last.rounds - 1].clients
        for clients, *_ in plans[: self.last.rounds]:
            cost = self.problem.message.cost(self.size, self.round - self._last_rounds[clients])
            steps = run_costs.round_flops(self.size, self.settings, data, clients)
            self.spent["bytes_communicated"] += cost.bytes
            self.spent["train_flops"] += steps + cost.flops
            self.round += 1
            self._last_rounds[clients] = self.round
        self.spent["train_seconds"] += time.perf_counter() - started
        statistics = self.state.weights.statistics
        return math.isfinite(self.divergence) and all(np.isfinite(s).all() for s in statistics)

    def local_weights(self) -> dict[int, Weights]:
        """The last round's clients, just before aggregation."""
        if self.last is None or self.settings.method.pools:
            return {}
        results, start = self.last.clients, self.last.start
        return {c: results[i].weights(start) for i, c in enumerate(self.cohort.tolist())}

    def weights_of(self, client: int) -> Weights:
        """The model that a client ends up with: the aggregate, or its own if it trains alone."""
        if not self.settings.method.isolates:
            return self.state.weights
        return tf.nest.pack_sequence_as(self.initial, list(map(tf.constant, self.alone(client))))

    def alone(self, clients: int | np.ndarray) -> list[np.ndarray]:
        """The flattened weights of a client that trains alone, or those of several, stacked."""
        pairs = zip(tf.nest.flatten(self.initial), self._memory, strict=True)
        return [start.numpy() + moved[clients] for start, moved in pairs]

    def wildest_client(self) -> int | None:
        """The last round's first client that is not finite, or else the one that moved farthest."""
        if self.last is None or self.settings.method.pools:
            return None
        results = (self.last.clients[i] for i in range(len(self.cohort)))
        lengths = [float(values.norm((*r.change, *r.statistics))) for r in results]
        return int(self.cohort[np.argmax(np.nan_to_num(lengths, nan=math.inf, posinf=math.inf))])

    def checkpoint(self) -> Checkpoint:
        tensors = tf.nest.flatten(self._vectors())
        arrays = {f"server/{i}": tensor.numpy() for i, tensor in enumerate(tensors)}
        for client in np.flatnonzero(self._last_rounds):
            arrays |= {f"client/{client}/{i}": kept[client] for i, kept in enumerate(self._memory)}
        progress = {"round": self.round, "rate": float(self.state.rate), "arranged": self._arranged}
        return Checkpoint(progress | self.spent, arrays | {"last_rounds": self._last_rounds.copy()})

    def restore(self, checkpoint: Checkpoint) -> None:
        progress, arrays = checkpoint
        self.round, self.spent = checkpoint.round, {name: progress[name] for name in self.spent}
        self._arranged = bool(progress.get("arranged"))  # from format 3 on
        count = len(tf.nest.flatten(vectors := self._vectors()))
        tensors = [tf.constant(arrays[f"server/{i}"]) for i in range(count)]
        rate = tf.constant(progress.get("rate", self.state.rate), tf.float64)  # format 1 has none
        state = tf.nest.pack_sequence_as(vectors, tensors)
        self.state = state._replace(rate=rate, pool=self.state.pool, pull=self.state.pull)
        took_part = [c for c in range(len(self._last_rounds)) if f"client/{c}/0" in arrays]
        self._last_rounds[took_part] = self.round  # before format 3, only whether they did
        self._last_rounds[:] = arrays.get("last_rounds", self._last_rounds)
        for client in took_part:
            for i, kept in enumerate(self._memory):
                kept[client] = arrays[f"client/{client}/{i}"]

    def _vectors(self) -> ServerState:
        """The state without its rate, which is stored apart, and without what never changes."""
        return self.state._replace(rate=(), pool=(), pull=())
