"""The round as one TensorFlow graph, called once for each round."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tff_wide.backend import parallelism, tf
from tff_wide.data import Plan, cohort_size
from tff_wide.federated import factored
from tff_wide.federated.computation import RoundOutput, build_round, round_specs
from tff_wide.federated.values import ClientData, ServerState
from tff_wide.models.network import Tensors
from tff_wide.runtimes import lowering, traces
from tff_wide.runtimes.contract import Advance, Memory, Problem, remember


class _Cohort(NamedTuple):
    """A plan as tensors. All but `examples` have a row for each client."""

    steps: tf.Tensor
    shares: tf.Tensor
    seeds: tf.Tensor
    shapes: tf.Tensor  # the number of batches, and their size
    starts: tf.Tensor  # where the client's part of `examples` begins
    examples: tf.Tensor  # every batch of every client, end to end
    memory: Tensors


class GraphRuntime:
    """Every client gathers its batches from the one resident copy of the data."""

    block = 1

    def __init__(self, problem: Problem) -> None:
        self._problem, message = problem, problem.message
        self._specs = round_specs(problem.network, problem.settings, message)
        self._clients = int(cohort_size(problem.data, problem.settings))
        kernels = tuple(factored.factored_layers(problem.network, problem.rows))
        details = self._clients, kernels, message.shape
        self._round = traces.shared(problem, self._trace, "graph", *details)

    def __call__(self, state: ServerState, plans: Sequence[Plan], memory: Memory) -> Advance:
        (plan,) = plans
        cohort = _Cohort(
            steps=plan.steps.astype(np.int32),
            shares=self._problem.data.shares[plan.clients],
            seeds=plan.seeds,
            shapes=np.array([batches.shape for batches in plan.batches], np.int32),
            starts=np.cumsum([0] + [batches.size for batches in plan.batches[:-1]], dtype=np.int32),
            examples=np.concatenate(plan.batches, axis=None).astype(np.int32),
            memory=tuple(kept[plan.clients] for kept in memory),
        )
        tensors = tf.nest.map_structure(tf.constant, cohort)
        output = self._round(state, self._problem.resident, tensors)
        clients = lowering.ClientStore(self._specs.result, output.clients)
        remember(memory, plan, clients)
        return Advance(1, output.state, float(output.divergence), state.weights, clients)

    def _trace(self) -> Callable[..., RoundOutput]:
        problem, specs, clients = self._problem, self._specs, self._clients
        computation = build_round(
            problem.network, problem.settings, problem.rows, message=problem.message
        )
        lowered = lowering.lower(computation, clients=clients, parallel=parallelism())

        def run(state: ServerState, resident: Tensors, cohort: _Cohort) -> RoundOutput:
            def read(i: tf.Tensor) -> ClientData:
                steps, share, seed, shape, start = (tf.gather(part, i) for part in cohort[:5])
                examples = tf.slice(cohort.examples, [start], [tf.reduce_prod(shape)])
                memory = tuple(tf.gather(kept, i) for kept in cohort.memory)
                batches = tf.reshape(examples, shape)
                return ClientData._make((*resident, batches, steps, share, seed, memory))

            output = lowered(state, lowering.AtClients(read))
            store = lowering.ClientStore.collect(output.clients, specs.result, clients)
            return output._replace(clients=store.tensors)

        def for_each(spec: tf.TensorSpec) -> tf.TensorSpec:
            return tf.TensorSpec([clients, *spec.shape], spec.dtype)

        data, pair = specs.data, tf.TensorSpec([2], tf.int32)
        cohort = _Cohort(
            steps=for_each(data.steps),
            shares=for_each(data.share),
            seeds=for_each(data.seed),
            shapes=for_each(pair),
            starts=for_each(data.steps),
            examples=tf.TensorSpec([None], tf.int32),
            memory=tuple(map(for_each, data.memory)),
        )
        return traces.traced(run, specs.state, data[:3], cohort)
