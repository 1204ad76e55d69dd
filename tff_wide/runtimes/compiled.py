"""The same round under XLA, several rounds for each call.

A small model's round is thousands of tiny operations, and dispatching them costs far more than
their arithmetic. XLA needs fixed shapes, so plans and data are filled up to sizes that runs with
other seeds and splits share. The filling takes no step and gets no gradient.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tff_wide import backend, privacy
from tff_wide.algorithms import Aggregator
from tff_wide.backend import tf
from tff_wide.data import FederatedData, batch_sizes, step_counts
from tff_wide.federated.computation import Round
from tff_wide.federated.values import ClientData, ServerState
from tff_wide.models.layer_kinds import is_made_of
from tff_wide.models.network import Tensors, Weights
from tff_wide.plans import Plans
from tff_wide.runtimes import lowering, traces
from tff_wide.runtimes.graph import planned_client, resident_spec, stacked_spec
from tff_wide.runtimes.lowering import ClientStore
from tff_wide.runtimes.problem import Advance, Problem, Start, Tables
from tff_wide.settings import Schedule, TrainingSettings

_MOST_FLOPS = 4e6  # of a forward pass on a batch; past it, TensorFlow's own products are as fast
_MOST_NUMBERS = 2**22  # in a round's plan, and in the clients' memory
_SMALL_DATA = 2**18  # numbers, up to which a copy of the inputs costs nothing
_BLOCK = 10


def suits(problem: Problem, forward_flops: int) -> bool:
    """Whether compiling pays, and gives the results of the plain graph."""
    network, settings = problem.network, problem.settings
    batches, size = batch_shape(problem.data, settings)
    return (
        settings.runtime == "graph"
        and backend.device().startswith("CPU")
        and is_made_of(network.model, traces.DENSE_LAYERS)
        and not (settings.augment or settings.compresses)
        and isinstance(problem.parts.algorithm.aggregator, Aggregator)
        and forward_flops * size <= _MOST_FLOPS
        and problem.cohort * batches * size <= _MOST_NUMBERS
        and problem.data.clients * network.parameters <= _MOST_NUMBERS
    )


def batch_shape(data: FederatedData, settings: TrainingSettings) -> tuple[int, int]:
    """The number and the size to which every client's batches are filled up."""
    steps, size = int(step_counts(data, settings).max()), int(batch_sizes(data, settings).max())
    usual = Schedule.local_steps  # so that fewer steps share its trace
    count = rounded_up(steps) if settings.local_epochs else max(steps, usual)
    size = size if size == settings.batch_size else rounded_up(size)
    if settings.protects == "example" and settings.batch_size:
        size = privacy.room_for(size, rounded_up(int(data.sizes.max())))
    return count if settings.batch_size else 1, size


def filled_examples(data: FederatedData) -> list[np.ndarray]:
    """`data.examples`, filled up so that a table's folds and splits have one shape."""
    x = data.x_train
    small = 1 << (_SMALL_DATA // max(x[0].size, data.outputs)).bit_length()
    rows = small if len(x) <= small else rounded_up(len(x))
    return [filled(array, rows) for array in data.examples]


def filled(array: np.ndarray, rows: int) -> np.ndarray:
    """The array, with zeros after it up to so many rows."""
    return np.concatenate([array, np.zeros((rows - len(array), *array.shape[1:]), array.dtype)])


def rounded_up(count: int) -> int:
    """The next number with at most three significant bits."""
    unit = 1 << max(count.bit_length() - 3, 0)
    return -(-count // unit) * unit


class _Progress(NamedTuple):
    """`Advance`, with the clients' results stacked and their memory."""

    rounds: tf.Tensor
    state: ServerState
    divergence: tf.Tensor
    start: Weights
    clients: Tensors
    memory: Tensors


class CompiledRuntime:
    block = _BLOCK

    def __init__(self, problem: Problem, start: Start, resident: Tensors) -> None:
        self._cohort, self._shape = problem.cohort, batch_shape(problem.data, problem.settings)
        self._rows = _BLOCK * self._cohort * self._shape[0] * self._shape[1]
        self._resident, clients = resident, problem.data.clients
        self.round, self._run = problem.shared_round(
            lambda: self._trace(start.round, clients), start, "xla", self._shape, clients
        )

    def __call__(self, state: ServerState, plans: Plans, memory: Tables) -> Advance:
        count, table = np.int32(len(plans.table)), filled(plans.table, _BLOCK)
        arrays = count, table, filled(plans.rows, self._rows), tuple(memory)
        last = self._run(state, self._resident, *tf.nest.map_structure(tf.constant, arrays))
        for kept, tensor in zip(memory, last.memory, strict=True):
            kept[...] = tensor
        clients = ClientStore(self.round.result_spec, last.clients)
        return Advance(int(last.rounds), last.state, float(last.divergence), last.start, clients)

    def _trace(self, round_: Round, clients: int) -> tuple[Round, Callable[..., _Progress]]:
        cohort, kept = self._cohort, round_.data_spec.memory
        lowered = lowering.lower(round_.computation(cohort), clients=cohort)

        def stacked(value: lowering.AtClients, spec: object) -> Tensors:
            return tuple(tf.nest.flatten(ClientStore.collect(value, spec, cohort).stacked(cohort)))

        def one_round(
            resident: Tensors, table: tf.Tensor, rows: tf.Tensor, last: _Progress
        ) -> _Progress:
            def read(i: tf.Tensor) -> ClientData:
                entry = tf.gather(table, i)
                memory = tf.nest.pack_sequence_as(
                    kept, [tf.gather(m, entry[0]) for m in last.memory]
                )
                return planned_client(resident, entry, rows, memory, self._shape)

            output = lowered(last.state, lowering.AtClients(read))
            pairs = zip(last.memory, stacked(output.memory, kept), strict=True)
            memory = tuple(
                tf.tensor_scatter_nd_update(old, table[:, :1], new) for old, new in pairs
            )
            results, start = stacked(output.clients, round_.result_spec), last.state.weights
            return _Progress(
                last.rounds + 1, output.state, output.divergence, start, results, memory
            )

        def run(
            state: ServerState,
            resident: Tensors,
            count: tf.Tensor,
            table: tf.Tensor,
            rows: tf.Tensor,
            memory: Tensors,
        ) -> _Progress:
            none = tuple(
                tf.zeros(s.shape, s.dtype) for s in stacked_spec(round_.result_spec, cohort)
            )
            return tf.while_loop(
                lambda last: (last.rounds < count) & tf.math.is_finite(last.divergence),
                lambda last: [one_round(resident, tf.gather(table, last.rounds), rows, last)],
                [_Progress(0, state, tf.zeros([], resident[1].dtype), state.weights, none, memory)],
            )[0]

        plans = tf.TensorSpec([_BLOCK, cohort, 7], tf.int64), tf.TensorSpec([self._rows], tf.int32)
        given = round_.state_spec, resident_spec(round_.data_spec), round_.data_spec.steps, *plans
        return round_, traces.traced(run, *given, stacked_spec(kept, clients), xla=True)
