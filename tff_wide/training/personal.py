"""Personal models: each client goes on from the final model, by the round's own client update."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from tff_wide.backend import tf
from tff_wide.data import NO_EXAMPLE, batch_sizes, plan_round
from tff_wide.errors import UserError
from tff_wide.federated.client import ClientUpdate
from tff_wide.federated.computation import round_specs
from tff_wide.federated.values import ClientData
from tff_wide.models.layer_kinds import own_weights
from tff_wide.models.network import Network, Tensors, Weights
from tff_wide.runtimes import compiled, traces
from tff_wide.settings import TrainingSettings
from tff_wide.training.evaluation import models_at_once
from tff_wide.training.trainer import Trainer

_ROUND = 0  # in the stream of batches, where training counts from 1
_KEPT = ("dtype", "loss", "batch_size", "weight_decay", "clip_norm", "augment", "seed")
_NUMBERS_PER_CALL = 2**24  # in the clients' models, and in their batches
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
        numbers: How many of a client's weights are its own.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, network, settings = trainer, trainer.network, trainer.settings
        self._plain = TrainingSettings(**{name: getattr(settings, name) for name in _KEPT})
        # Under epochs, the client update expects the filling that makes uneven clients one array.
        in_graph = dataclasses.replace(self._plain, local_epochs=1)
        self._problem = dataclasses.replace(trainer.problem, data=trainer.data, settings=in_graph)
        self._part = traces.shared(
            self._problem,
            functools.partial(trained_part, network, settings.personalize),
            *("part", settings.personalize),
        )
        specs = tf.nest.flatten(network.spec)
        self._own = self._part or range(len(specs))
        self.numbers = sum(specs[i].shape.num_elements() for i in self._own)

    def of(self, clients: Sequence[int]) -> Iterator[tuple[int, Weights]]:
        """Each of these clients, which must hold examples, with its model."""
        trainer, problem, settings = self._trainer, self._problem, self._trainer.settings
        start, steps = trainer.state.weights, settings.personalize_steps
        count, size = steps, int(batch_sizes(problem.data, settings).max())
        if trainer.compiled:
            count = max(compiled.rounded_up(steps), _FEWEST_BATCHES)
            size = compiled.batch_size(problem)
        count = count if settings.batch_size else 1
        resident = compiled.resident(problem) if trainer.compiled else trainer.problem.resident
        train = traces.shared(problem, self._trace, "personal", self._part, trainer.compiled)
        rate = tf.constant(settings.personal_rate(trainer.network.width), tf.float64)
        planned = dataclasses.replace(self._plain, local_steps=steps)
        at_once = max(_NUMBERS_PER_CALL // max(self.numbers, count * size), 1)
        for some in np.split(np.asarray(clients), range(at_once, len(clients), at_once)):
            plan = plan_round(problem.data, planned, _ROUND, some, noisy=not trainer.compiled)
            batches = np.full((len(some), count, size), NO_EXAMPLE, np.int32)
            for filled, own in zip(batches, plan.batches, strict=True):
                filled[:steps, : own.shape[1]] = own  # a full batch goes to every step
            arrays = map(tf.constant, (np.int32(steps), batches, plan.seeds))
            stacked = [tensor.numpy() for tensor in train(start, rate, *resident, *arrays)]
            tensors = tf.nest.flatten(start)
            for client, *own_arrays in zip(some.tolist(), *stacked, strict=True):
                for i, array in zip(self._own, own_arrays, strict=True):
                    tensors[i] = tf.constant(array)
                yield client, tf.nest.pack_sequence_as(start, tensors)

    def _trace(self) -> Callable[..., Tensors]:
        network, settings, xla = (
            self._problem.network,
            self._problem.settings,
            self._trainer.compiled,
        )
        update = ClientUpdate(network, settings, fixed_shape=xla, part=self._part)
        specs = round_specs(network, settings)

        def train(start: Weights, rate: tf.Tensor, *arrays: tf.Tensor) -> Tensors:
            *examples, steps, batches, seeds = arrays

            def client(own: Tensors) -> Tensors:
                data = ClientData._make((*examples, own[0], steps, 1.0, own[1], ()))
                tensors = tf.nest.flatten(update(start, (), rate, data).weights(start))
                return tuple(tensors[i] for i in self._own)

            types = (network.dtype,) * len(self._own)
            return tf.map_fn(
                client,
                (batches, seeds),
                fn_output_signature=types,
                parallel_iterations=models_at_once(start),
            )

        plans = tf.TensorSpec([None] * 3, tf.int32), tf.TensorSpec([None, 2], tf.int64)
        given = network.spec, specs.state.rate, *specs.data[:3], specs.data.steps, *plans
        return traces.traced(train, *given, xla=xla)
