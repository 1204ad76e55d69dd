"""A run in memory: its state, one more round, and its measurements."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from tff_wide.backend import tf
from tff_wide.data import FederatedData, plan_round
from tff_wide.federated import values
from tff_wide.models import costs
from tff_wide.models.network import Network, Tensors, Weights
from tff_wide.runtimes import execution
from tff_wide.settings import TrainingSettings
from tff_wide.storage.checkpoints import Checkpoint
from tff_wide.storage.tables import Row
from tff_wide.training.evaluation import Evaluator

# (round, the aggregate, each of the round's clients just before aggregation) → columns
Probe = Callable[[int, Weights, dict[int, Weights]], Row]


class Trainer:
    """Trains `network` from the weights that it holds.

    Attributes:
        round: The rounds done.
        state: The server's state; `state.weights` is the aggregate.
        divergence: Eq. 17 at the last aggregation.
    """

    def __init__(self, network: Network, data: FederatedData, settings: TrainingSettings) -> None:
        self.network, self.settings = network, settings
        self._federated = not settings.method.pools
        self._data = data if self._federated else data.pooled()
        self._size = costs.model_size(network.model, network.input_shape)
        self._initial = network.initial_weights()
        self._train = tf.constant(data.x_train), tf.constant(data.y_train)
        self._test = tf.constant(data.x_test), tf.constant(data.y_test)
        self._evaluate = Evaluator(
            network, settings.loss or "cross_entropy", self._size.activations
        )
        self.round, self.divergence = 0, 0.0
        self.state = values.initial_state(self._initial, settings)
        self._spent = {"train_seconds": 0.0, "bytes_communicated": 0.0, "train_flops": 0.0}
        # As much comes back from a client as went to it.
        sent = tf.nest.flatten((self.state.weights, self.state.control)) if self._federated else []
        self._bytes_per_client = 2 * sum(t.shape.num_elements() * t.dtype.size for t in sent)
        self._zero_control = self.state.control
        self._controls: dict[int, Tensors] = {}
        self._cohort: list[int] = []
        self._start = self._initial  # of the last round
        self._results: Any = None

    @contextlib.contextmanager
    def running(self) -> Iterator[Callable[[], bool]]:
        """Opens the runtime. Each call of the result trains a round and says if it is finite."""
        with execution.open_runtime(
            self.network, self.settings, self._data, self._train, self.state
        ) as run:
            yield lambda: self._advance(run)

    def _advance(self, run: execution.RunRound) -> bool:
        started = time.perf_counter()
        self._start, self._results = self.state.weights, None  # frees the last round's first
        plan = plan_round(self._data, self.settings, self.round + 1)
        self._cohort = plan.clients.tolist()
        controls = [self._controls.get(client, self._zero_control) for client in self._cohort]
        self.state, divergence, self._results = run(self.state, plan, controls)
        if self.state.control:
            self._controls |= {c: self._results[i].control for i, c in enumerate(self._cohort)}
        self.round, self.divergence = self.round + 1, float(divergence)
        self._spent["bytes_communicated"] += self._bytes_per_client * len(controls)
        self._spent["train_flops"] += costs.round_flops(
            self._size, self.settings, self._data, plan.clients
        )
        self._spent["train_seconds"] += time.perf_counter() - started
        # A weight that is not finite at any client makes the divergence so.
        statistics = self.state.weights.statistics
        return math.isfinite(self.divergence) and all(np.isfinite(s).all() for s in statistics)

    def local_weights(self) -> dict[int, Weights]:
        """The last round's clients, just before aggregation."""
        cohort = self._cohort if self._federated else []
        return {client: self._results[i].weights(self._start) for i, client in enumerate(cohort)}

    def measure(self, probes: Sequence[Probe] = ()) -> tuple[Row, Sequence[Row]]:
        """This round's row of metrics.csv, and its rows of client_metrics.csv."""
        weights, local = self.state.weights, self.local_weights()
        clients = [self._client_row(client, theta) for client, theta in local.items()]

        def local_mean(column: str) -> float | None:
            if not clients or clients[0][column] is None:
                return None
            values, sizes = ([row[name] for row in clients] for name in (column, "examples"))
            return float(np.average(values, weights=sizes))

        row = {
            "round": self.round,
            "train_seconds": self._spent["train_seconds"],
            "train_loss": self._evaluate(weights, *self._train).loss,
            **self._test_scores(weights),
            "local_test_accuracy": local_mean("test_accuracy"),
            "local_test_loss": local_mean("test_loss"),
            "model_divergence": self.divergence if local else None,
            "parameter_drift": float(values.distance(weights.trainable, self._initial.trainable)),
            "bytes_communicated": int(self._spent["bytes_communicated"]),
            "train_flops": int(self._spent["train_flops"]),
        }
        for probe in probes:
            row |= probe(self.round, weights, local)
        return row, clients

    def _test_scores(self, weights: Weights) -> dict[str, Any]:
        loss, accuracy = self._evaluate(weights, *self._test)
        return {"test_loss": loss, "test_accuracy": accuracy if self._data.classification else None}

    def _client_row(self, client: int, weights: Weights) -> dict[str, Any]:
        return {
            "round": self.round,
            "client": client,
            "examples": int(self._data.sizes[client]),
            **self._test_scores(weights),
            "distance": float(values.distance(weights.trainable, self.state.weights.trainable)),
        }

    def checkpoint(self) -> Checkpoint:
        arrays = {f"server/{i}": t.numpy() for i, t in enumerate(tf.nest.flatten(self.state))}
        for client, control in self._controls.items():
            arrays |= {f"client/{client}/{i}": t.numpy() for i, t in enumerate(control)}
        return Checkpoint({"round": self.round, **self._spent}, arrays)

    def restore(self, checkpoint: Checkpoint) -> None:
        def read(prefix: str, like: Any) -> Any:
            count = len(tf.nest.flatten(like))
            tensors = [tf.constant(checkpoint.arrays[f"{prefix}/{i}"]) for i in range(count)]
            return tf.nest.pack_sequence_as(like, tensors)

        self.round = checkpoint.round
        self._spent = {name: checkpoint.progress[name] for name in self._spent}
        self.state = read("server", self.state)
        self._controls = {
            client: read(f"client/{client}", self._zero_control)
            for client in range(self._data.clients)
            if f"client/{client}/0" in checkpoint.arrays
        }
