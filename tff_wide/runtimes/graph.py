"""The round as one TensorFlow graph, called once for each round."""

from collections.abc import Callable

import numpy as np

from tff_wide.backend import parallelism, tf
from tff_wide.federated.computation import Round, RoundOutput
from tff_wide.federated.values import ClientData, Memory, ServerState
from tff_wide.models.network import Tensors
from tff_wide.plans import NO_EXAMPLE, Plans
from tff_wide.runtimes import lowering, traces
from tff_wide.runtimes.lowering import ClientStore
from tff_wide.runtimes.problem import Advance, Problem, Start, Tables


class GraphRuntime:
    """Every client gathers its batches from the one resident copy of the data."""

    block = 1

    def __init__(self, problem: Problem, start: Start, resident: Tensors) -> None:
        self._problem, self._resident = problem, resident
        self.round, self._run = problem.shared_round(
            lambda: self._trace(start.round), start, "graph"
        )

    def __call__(self, state: ServerState, plans: Plans, memory: Tables) -> Advance:
        (table,) = plans.table
        clients = table[:, 0]
        arrays = table, plans.rows, tuple(kept[clients] for kept in memory)
        output = self._run(state, self._resident, *tf.nest.map_structure(tf.constant, arrays))
        if memory:
            store = ClientStore(tf.nest.flatten(self.round.data_spec.memory), output.memory)
            for position, client in enumerate(clients):
                for kept, tensor in zip(memory, store[position], strict=True):
                    kept[client] = tensor
        results = ClientStore(self.round.result_spec, output.clients)
        measurements = tuple(map(float, output.measurements))
        return Advance(
            1, output.state, float(output.divergence), state.weights, results, measurements
        )

    def _trace(self, round_: Round) -> tuple[Round, Callable[..., RoundOutput]]:
        count, kept = self._problem.cohort, round_.data_spec.memory
        lowered = lowering.lower(round_.computation(count), clients=count, parallel=parallelism())

        def run(
            state: ServerState,
            resident: Tensors,
            table: tf.Tensor,
            rows: tf.Tensor,
            memory: Tensors,
        ) -> RoundOutput:
            def read(i: tf.Tensor) -> ClientData:
                states = tf.nest.pack_sequence_as(kept, [tf.gather(held, i) for held in memory])
                return planned_client(resident, tf.gather(table, i), rows, states)

            output = lowered(state, lowering.AtClients(read))
            return output._replace(
                clients=ClientStore.collect(output.clients, round_.result_spec, count).tensors,
                memory=ClientStore.collect(output.memory, kept, count).tensors,
            )

        table, rows = tf.TensorSpec([count, 7], tf.int64), tf.TensorSpec([None], tf.int32)
        given = round_.state_spec, resident_spec(round_.data_spec), table, rows
        return round_, traces.traced(run, *given, stacked_spec(kept, count))


def planned_client(
    resident: Tensors,
    entry: tf.Tensor,
    rows: tf.Tensor,
    memory: Memory,
    shape: tuple[int, int] | None = None,
) -> ClientData:
    """A client's data from its entry of `Plans.table`. Its batches are filled up to `shape`."""
    client, steps, count, size, start = tf.unstack(tf.cast(entry[:5], tf.int32))
    if shape:
        columns = np.arange(shape[1], dtype=np.int32)
        places = start + tf.range(shape[0])[:, tf.newaxis] % count * size + columns
        batches = tf.where(size > columns, tf.gather(rows, places), NO_EXAMPLE)
    else:
        batches = tf.reshape(rows[start : start + count * size], [count, size])
    totals = [tf.gather(by_client, client) for by_client in resident[3:]]
    planned = batches, steps, entry[5:], memory, tuple(totals[3:])
    return ClientData._make((*resident[:3], *totals[:3], *planned))


def resident_spec(data: ClientData) -> Tensors:
    """The specs of `Trainer.resident`."""
    return *data[:3], *stacked_spec((data[3:6], data.noise), None)


def stacked_spec(specs: object, count: int | None) -> Tensors:
    return tuple(tf.TensorSpec([count, *spec.shape], spec.dtype) for spec in tf.nest.flatten(specs))
