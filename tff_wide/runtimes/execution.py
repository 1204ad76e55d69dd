"""The two ways to execute the round: lowered in this process, or on TFF's own executor."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tff_wide.backend import parallelism, tf, tff
from tff_wide.data import FederatedData, Plan, batch_sizes, plan_round
from tff_wide.federated import batches
from tff_wide.federated.computation import RoundOutput, build_round
from tff_wide.federated.values import ClientData, ClientResult, ServerState
from tff_wide.models.network import Network, Tensors
from tff_wide.runtimes import lowering, native
from tff_wide.settings import TrainingSettings

# (state, plan, each planned client's control) → output, whose clients are indexed by position.
RunRound = Callable[[ServerState, Plan, Sequence[Tensors]], RoundOutput]


@contextlib.contextmanager
def open_runtime(
    network: Network,
    settings: TrainingSettings,
    data: FederatedData,
    resident: tuple[tf.Tensor, tf.Tensor],
    state: ServerState,
) -> Iterator[RunRound]:
    """Traces the round for `settings.runtime`.

    `resident` is the training inputs and targets as tensors, and `state` an example input.
    """
    computation = build_round(network, settings, int(batch_sizes(data, settings).max()))

    def gather(plan: Plan, position: tf.Tensor) -> ClientData:
        return batches.client_data(*resident, plan, position, settings)

    if settings.runtime == "graph":
        yield _graph_round(computation, gather, state, plan_round(data, settings, 1))
        return

    with native.worker_context() as context:

        def run(state: ServerState, plan: Plan, controls: Sequence[Tensors]) -> RoundOutput:
            clients = [gather(plan, i)._replace(control=c) for i, c in enumerate(controls)]
            with tff.framework.get_context_stack().install(context):
                return tf.nest.map_structure(tf.convert_to_tensor, computation(state, clients))

        yield run


def _graph_round(
    computation: tff.Computation,
    gather: Callable[[Plan, tf.Tensor], ClientData],
    state: ServerState,
    plan: Plan,
) -> RunRound:
    clients = len(plan.clients)
    lowered = lowering.lower(computation, clients=clients, parallel=parallelism())
    state_spec = tf.nest.map_structure(tf.TensorSpec.from_tensor, state)
    trainable, statistics = state_spec.weights
    result_spec = ClientResult(trainable, statistics, state_spec.control)
    plan_spec = Plan(*(tf.TensorSpec(array.shape, array.dtype) for array in plan))
    plan_spec = plan_spec._replace(examples=tf.TensorSpec([None], plan.examples.dtype))
    controls_spec = tuple(tf.TensorSpec([clients, *c.shape], c.dtype) for c in state.control)

    @tf.function(autograph=False)
    def traced(state: ServerState, plan: Plan, controls: Tensors) -> Any:
        def read(i: tf.Tensor) -> ClientData:
            return gather(plan, i)._replace(control=tuple(tf.gather(c, i) for c in controls))

        output = lowered(state, lowering.AtClients(read))
        store = lowering.ClientStore.collect(output.clients, result_spec, clients)
        return output._replace(clients=store.lists)

    concrete = traced.get_concrete_function(state_spec, plan_spec, controls_spec)

    def run(state: ServerState, plan: Plan, controls: Sequence[Tensors]) -> RoundOutput:
        stacked = tuple(tf.stack(parts) for parts in zip(*controls, strict=True))
        output = concrete(state, Plan(*map(tf.constant, plan)), stacked)
        return output._replace(clients=lowering.ClientStore(result_spec, output.clients))

    return run
