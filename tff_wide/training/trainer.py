"""A run in memory: its state, its next rounds, and its checkpoint."""

import contextlib
import functools
import logging
import math
import time
from collections.abc import Callable, Iterator
from typing import Protocol

import numpy as np

from tff_wide import privacy
from tff_wide.backend import tf
from tff_wide.data import FederatedData, round_examples
from tff_wide.errors import UserError
from tff_wide.federated.parts import mixes_examples, require_free_of_origin
from tff_wide.federated.values import ServerState, norm, size_in_bytes
from tff_wide.models.network import Network, Tensors, Weights
from tff_wide.plans import Planner, Plans, PrivatePlanner
from tff_wide.runtimes import compiled as xla
from tff_wide.runtimes.graph import GraphRuntime
from tff_wide.runtimes.problem import Advance, Problem, Runtime, as_tensor, client_arrays
from tff_wide.settings import TrainingSettings
from tff_wide.storage.checkpoints import Checkpoint

_LOG = logging.getLogger(__name__)

Stacked = list[np.ndarray]  # the flattened weights of several models, each as [models, ...]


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
        secret: That of a private run which has begun. By default it gets a new one.

    Attributes:
        round: The rounds done.
        state: The server's state; `state.weights` is the aggregate.
        cohort: The clients of the last round.
        last: The outcome of the last round.
        measured: The aggregator's own measurements in the last round, by name.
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
        secret: bytes | None = None,
    ) -> None:
        self.network, self.data, self.settings = network, data, settings
        held = data.pooled() if settings.method.pools else data
        secret = secret or privacy.new_secret(settings)
        self.problem = problem = Problem(network, held, settings, architecture, secret)
        self.size = problem.shared(lambda: network.size, "size")
        self.compiled = (
            xla.suits(problem, self.size.forward_flops) if compiled is None else compiled
        )
        self._start = problem.start(self.compiled)
        self._plan: Callable[[range], Plans] = Planner(held, settings)
        if settings.epsilon:
            self._plan = PrivatePlanner(held, settings, secret)
        self.state, self.initial = self._start.state, self._start.state.weights
        self.round, self.cohort = 0, np.zeros(0, int)
        self.last: Advance | None = None
        self.measured: dict[str, float] = {}
        self.spent = {"train_seconds": 0.0, "bytes_communicated": 0.0, "train_flops": 0.0}
        self._first_memory = [row.numpy() for row in tf.nest.flatten(self._start.memory)]
        self._memory = [_table(row, held.clients) for row in self._first_memory]
        self._last_rounds = np.zeros(held.clients, int)  # in which each client took part, or 0
        self._step_flops = (
            3 * self.size.forward_flops * round_examples(held, settings).astype(float)
        )
        if problem.parts.sources:
            self._try_own_parts()

    @property
    def divergence(self) -> float:
        """Eq. 17 at the last aggregation."""
        return self.last.divergence if self.last else 0.0

    @functools.cached_property
    def resident(self) -> Tensors:
        """The one copy of the data's `examples`, and then of its `totals`, as tensors."""
        data = self.problem.data
        examples = xla.filled_examples(data) if self.compiled else data.examples
        return tuple(map(as_tensor, (*examples, *self.problem.totals)))

    @functools.cached_property
    def _lowered(self) -> Runtime:
        if self.compiled:
            return xla.CompiledRuntime(self.problem, self._start, self.resident)
        return GraphRuntime(self.problem, self._start, self.resident)

    def _try_own_parts(self) -> None:
        """Refuses a faulty part before anything is written, and leaves XLA if a part needs to."""
        if "loss" in self.problem.parts.sources:
            self._try_loss()
        if self.settings.runtime == "native":
            return
        runtime = self._lowered
        if self.compiled:
            try:  # only a trial round can tell
                runtime(self.state, self._plan(range(1, 2)), list(map(np.copy, self._memory)))
            except tf.errors.OpError:
                self._leave_xla("XLA cannot compile your parts")

    def _try_loss(self) -> None:
        data, (round_, state, memory) = self.problem.data, self._start
        arrays = client_arrays(data, self._plan(range(1, 2)).first())[0]
        first = tf.nest.map_structure(tf.constant, arrays)
        with self.problem.parts.blaming("algorithm"):
            sent = round_.send(state)
        kept, heard = round_.side.state.nested(memory.transform), round_.side.received
        client = first.view(sent, tf.ones_like(first.share), kept, heard.nested(sent.received))
        some = data.y_train[:: max(len(data.y_train) // 16, 1)]
        if mixes_examples(self.problem.parts.loss, some, client):
            if self.settings.protects == "example":
                text = "--epsilon needs a loss for each example alone, and yours looks across them."
                raise UserError(text, "voids_privacy")
            self._leave_xla("Your loss looks across its batch, which XLA would fill up")
        if getattr(self.settings, "standardize_targets", False):
            require_free_of_origin(self.problem.parts.loss, some, client)

    def _leave_xla(self, reason: str) -> None:
        if self.compiled:
            _LOG.info("%s, so the rounds run as a plain graph.", reason)
            self.compiled = False
            self._start = self._start._replace(round=self.problem.start().round)
            vars(self).pop("_lowered", None)

    @contextlib.contextmanager
    def running(self) -> Iterator[TrainRounds]:
        """Opens the runtime."""
        if self.settings.runtime != "native":
            yield functools.partial(self._advance, self._lowered)
            return
        from tff_wide.runtimes import native

        with native.worker_context() as context:
            runtime = native.NativeRuntime(self.problem, self._start, context)
            yield functools.partial(self._advance, runtime)

    def _advance(self, runtime: Runtime, most: int = 1) -> bool:
        started = time.perf_counter()
        self.last = None  # frees the last round's clients first
        plans = self._plan(range(self.round + 1, self.round + 1 + min(most, runtime.block)))
        self.last = last = runtime(self.state, plans, self._memory)
        cohorts = [table[table[:, 1] > 0, 0] for table in plans.table[: last.rounds]]
        self.state, self.cohort = last.state, cohorts[-1]
        self.measured = dict(
            zip(runtime.round.aggregation.measured, last.measurements, strict=True)
        )
        self._count_costs(runtime, cohorts)
        self.spent["train_seconds"] += time.perf_counter() - started
        statistics = self.state.weights.statistics
        return math.isfinite(self.divergence) and all(np.isfinite(s).all() for s in statistics)

    def _count_costs(self, runtime: Runtime, cohorts: list[np.ndarray]) -> None:
        """Moves on by these rounds, and adds their traffic and arithmetic (docs/messages.md)."""
        side, message = runtime.round.side, self.problem.message
        theta, statistics = map(size_in_bytes, self.network.spec)
        sent = size_in_bytes(runtime.round.aggregation.message.specs) if message else theta
        extra = size_in_bytes((*side.received.specs, *side.report.specs))
        traffic = len(turns := np.concatenate(cohorts)) * (2 * (sent + statistics) + extra)
        flops = self._step_flops[turns].sum()
        for clients in cohorts:
            if message:  # a client fetches the messages that it missed, or the smaller state
                missed = self.round - self._last_rounds[clients]
                state = theta + statistics + size_in_bytes(runtime.round.state_spec.optimizer)
                traffic += np.minimum(missed * (sent + statistics), state).sum()
                replays = missed[missed * (sent + statistics) <= state].sum()
                flops += message.flops(self.size.forward_flops, len(clients), int(replays))
            self.round += 1
            self._last_rounds[clients] = self.round
        self.spent["bytes_communicated"] += float(traffic) * self.settings.method.federates
        self.spent["train_flops"] += float(flops)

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
        arrays = [tf.constant(stacked[0]) for stacked in self.alone(np.array([client]))]
        return tf.nest.pack_sequence_as(self.initial, arrays)

    def alone(self, clients: np.ndarray) -> Stacked:
        """The models of clients that train alone."""
        models = [table[clients] for table in self._memory]
        for moved, start in zip(models, self.initial.trainable, strict=False):
            moved += start.numpy()
        return models

    def wildest_client(self) -> int | None:
        """The last round's first client that is not finite, or else the one that moved farthest."""
        if self.last is None or self.settings.method.pools or not len(self.cohort):
            return None
        results = (self.last.clients[i] for i in range(len(self.cohort)))
        lengths = [float(norm((*r.change, *r.statistics))) for r in results]
        return int(self.cohort[np.argmax(np.nan_to_num(lengths, nan=math.inf, posinf=math.inf))])

    def checkpoint(self) -> Checkpoint:
        """The run as it stands. A state is left out where it is still the first one.

        A user's part may draw its first states at random, so those are stored too.
        """
        keeps_first, weights = bool(self.problem.parts.sources), len(tf.nest.flatten(self.initial))
        pairs = zip(_stored(self.state), _stored(self._start.state), strict=True)
        arrays = {
            f"server/{i}": now.numpy()
            for i, (now, first) in enumerate(pairs)
            if i < weights or keeps_first or not np.array_equal(now, first)
        }
        # Who took part, and what they kept, is no longer needed and has no noise.
        forgets = self.settings.protects == "client" and self.round == self.settings.rounds
        last_rounds = self._last_rounds * (not forgets)
        for i, (table, first) in enumerate(zip(self._memory, self._first_memory, strict=True)):
            rows = ((c, table[c]) for c in np.flatnonzero(last_rounds))
            arrays |= {f"client/{c}/{i}": row for c, row in rows if not np.array_equal(row, first)}
            arrays |= {f"client/first/{i}": first} if keeps_first else {}
        progress = {"round": self.round, "rate": float(self.state.rate)}
        return Checkpoint(progress | self.spent, arrays | {"last_rounds": last_rounds})

    def restore(self, checkpoint: Checkpoint) -> None:
        (progress, arrays), first = checkpoint, self._start.state
        self.round, self.spent = checkpoint.round, {name: progress[name] for name in self.spent}
        tensors = [tf.constant(arrays.get(f"server/{i}", t)) for i, t in enumerate(_stored(first))]
        like = first.weights, first.optimizer, first.aggregator
        weights, optimizer, aggregator = tf.nest.pack_sequence_as(like, tensors)
        rate, seed = tf.constant(progress["rate"], tf.float64), tf.add(first.seed, [0, self.round])
        self.state = ServerState(
            weights, rate, first.round + self.round, seed, optimizer, aggregator
        )
        self._last_rounds[:] = arrays["last_rounds"]
        rows = enumerate(self._first_memory)
        self._first_memory = [arrays.get(f"client/first/{i}", row) for i, row in rows]
        self._memory = [_table(row, len(self._last_rounds)) for row in self._first_memory]
        for client in np.flatnonzero(self._last_rounds):
            for i, table in enumerate(self._memory):
                table[client] = arrays.get(f"client/{client}/{i}", table[client])


def _stored(state: ServerState) -> list[tf.Tensor]:
    return tf.nest.flatten((state.weights, state.optimizer, state.aggregator))


def _table(row: np.ndarray, clients: int) -> np.ndarray:
    """A row for each client. Pages of zeros take no memory until a client takes part."""
    return np.repeat([row], clients, 0) if row.any() else np.zeros((clients, *row.shape), row.dtype)
