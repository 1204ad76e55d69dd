"""Personal models: each client goes on from the final model, by the round's own client update."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from tff_wide.algorithms import Algorithm
from tff_wide.backend import tf
from tff_wide.errors import UserError
from tff_wide.federated.client import ClientSide
from tff_wide.federated.computation import data_spec, train_client
from tff_wide.federated.parts import Parts
from tff_wide.federated.values import Broadcast, Memory, each
from tff_wide.models.layer_kinds import own_weights
from tff_wide.models.network import Network, Tensors, Weights
from tff_wide.plans import Planner
from tff_wide.runtimes import compiled, traces
from tff_wide.runtimes.graph import planned_client, resident_spec
from tff_wide.settings import StepSettings
from tff_wide.training.evaluation import models_at_once
from tff_wide.training.trainer import Stacked, Trainer

_ROUND = range(1)  # in the stream of batches, where training counts from 1
_ROWS_PER_CALL = 2**22  # in the clients' batches
_FEWEST_BATCHES = 128  # under XLA, so that the step counts of a search share one shape


def trained_part(network: Network, name: str | None) -> tuple[int, ...] | None:
    """The indices in θ of the `head` or of its `bias`. None is the whole model.

    The head is the layer whose weights a forward pass reads last, in whatever order the model
    lists its layers.
    """
    if name in (None, "all"):
        return None
    predict = tf.function(network.predict, autograph=False)
    graph = predict.get_concrete_function(network.spec, network.input_spec).graph
    order, needed = {}, {output.op for output in graph.outputs}  # a penalty may read weights later
    for position, operation in reversed(list(enumerate(graph.get_operations()))):
        if operation in needed:
            order[operation] = position
            needed.update(tensor.op for tensor in operation.inputs)
    theta = network.variables.trainable
    reads = [max((order.get(op, -1) for op in t.consumers()), default=-1) for t in graph.inputs]
    last = theta[int(np.argmax(reads[: len(theta)]))]
    head = next(x for x in network.layers if any(w is last for w in own_weights(x)))
    weights = own_weights(head) if name == "head" else [getattr(head, "bias", None)]
    if part := tuple(i for i, v in enumerate(theta) if any(v is w for w in weights)):
        return part
    raise UserError(
        f"--personalize=bias: the model's last layer {head.name!r} ({type(head).__name__}) has no "
        "bias. Use --personalize=head."
    )


class PersonalModels:
    """The clients' models under `--personalize`, from the aggregate that `trainer` holds.

    Attributes:
        trained: Which of the flattened weights are a client's own.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, problem, part = trainer, trainer.problem, trainer.settings.personalize
        plain = dataclasses.replace(
            trainer.settings,
            client_optimizer="sgd",
            momentum=0,
            epsilon=None,
            local_epochs=None,
            local_steps=trainer.settings.personalize_steps,
        )
        self._plan, self._steps = Planner(trainer.data, plain), plain.part(StepSettings)
        self._part = problem.shared(lambda: trained_part(trainer.network, part), "part", part)
        self.trained = self._part or range(len(tf.nest.flatten(trainer.initial)))
        count, size = compiled.batch_shape(trainer.data, plain)
        count = max(compiled.rounded_up(count), _FEWEST_BATCHES) if plain.batch_size else 1
        self._rows_each, self._shape = count * size, (count, size) if trainer.compiled else None
        totals = map(tf.constant, trainer.data.totals)  # the problem's are one client's if it pools
        self._resident = *trainer.resident[:3], *totals
        details = self._steps, plain.criterion.name, self._part, self._shape
        is_own = "loss" in problem.parts.sources
        self._run = self._trace() if is_own else problem.shared(self._trace, "personal", *details)

    def train(self, clients: np.ndarray) -> Stacked:
        """Returns the `trained` weights of these clients, which must hold examples."""
        trainer, at_once, groups = self._trainer, max(_ROWS_PER_CALL // self._rows_each, 1), []
        rate = tf.constant(trainer.settings.personal_rate(trainer.network.width), tf.float64)
        for some in np.split(clients, range(at_once, len(clients), at_once)):
            (table,), rows = self._plan(_ROUND, some)
            rows = compiled.filled(rows, len(some) * self._rows_each) if self._shape else rows
            plan = tf.constant(table), tf.constant(rows)
            groups.append(self._run(trainer.state.weights, rate, self._resident, *plan))
        return [np.concatenate(tensors) for tensors in zip(*groups, strict=True)]

    def of(self, clients: Sequence[int]) -> Iterator[tuple[int, Weights]]:
        """Each of these clients with its whole model."""
        shared = self._trainer.state.weights
        for client, *arrays in zip(clients, *self.train(np.array(clients)), strict=True):
            trained = dict(zip(self.trained, map(tf.constant, arrays), strict=True))
            tensors = [trained.get(i, tensor) for i, tensor in enumerate(tf.nest.flatten(shared))]
            yield client, tf.nest.pack_sequence_as(shared, tensors)

    def _trace(self) -> Callable[..., Tensors]:
        network, shape = self._trainer.network, self._shape
        parts = Parts(Algorithm("plain descent"), self._trainer.problem.parts.loss)
        side = ClientSide(network, self._steps, parts, bool(shape), self._part)

        def train(
            start: Weights, rate: tf.Tensor, resident: Tensors, table: tf.Tensor, rows: tf.Tensor
        ) -> Tensors:
            def client(entry: tf.Tensor) -> Tensors:
                data = planned_client(resident, entry, rows, Memory(), shape)
                result = train_client(side, Broadcast(start, rate, 0), data)
                if self._part:
                    return each(
                        tf.add, tuple(start.trainable[i] for i in self._part), result.change
                    )
                return tuple(tf.nest.flatten(result.weights(start)))

            types, at_once = (network.dtype,) * len(self.trained), models_at_once(start)
            return tf.map_fn(client, table, fn_output_signature=types, parallel_iterations=at_once)

        plan = tf.TensorSpec([None, 7], tf.int64), tf.TensorSpec([None], tf.int32)
        given = (
            network.spec,
            tf.TensorSpec([], tf.float64),
            resident_spec(data_spec(network)),
            *plan,
        )
        return traces.traced(train, *given, xla=bool(shape))
