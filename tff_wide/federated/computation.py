"""The round, as one TFF federated computation. Nothing else implements FedAvg on a network."""

from collections.abc import Sequence
from typing import NamedTuple

from tff_wide.backend import stack, tf, tff
from tff_wide.federated import optimizers, server, values
from tff_wide.federated.batches import with_least_filling
from tff_wide.federated.client import ClientUpdate, memory_like
from tff_wide.federated.coding import Code
from tff_wide.federated.messages import Compressed, Message
from tff_wide.federated.values import ClientData, ClientResult, ServerState, each
from tff_wide.models.network import Network, Tensors, Weights
from tff_wide.settings import TrainingSettings


class RoundOutput(NamedTuple):
    """The next state and Eq. 17 at the server, and each client as it was before aggregation."""

    state: tff.Value
    divergence: tff.Value
    clients: tff.Value


class RoundSpecs(NamedTuple):
    """The shapes and types of a round's values."""

    state: ServerState
    data: ClientData
    result: ClientResult


def round_specs(
    network: Network, settings: TrainingSettings, message: Message | None = None
) -> RoundSpecs:
    weights, method = network.spec, settings.method
    memory = memory_like(weights, settings)
    state = ServerState(
        weights,
        moments=(weights.trainable,) * method.moments,
        control=weights.trainable if method.controls else (),
        rate=tf.TensorSpec([], tf.float64),
        kept=each(tf.TensorSpec.from_tensor, message.kept()) if message else (),
        pool=(network.input_spec,) * bool(message and message.pool),
        pull=(tf.TensorSpec([], tf.float64),) * bool(method.pull(settings.options)),
    )
    data = ClientData(
        x=network.input_spec,
        y=tf.TensorSpec([None, network.outputs], network.dtype),
        factors=tf.TensorSpec([None], network.dtype),
        batches=tf.TensorSpec([None, None], tf.int32),
        steps=tf.TensorSpec([], tf.int32),
        share=tf.TensorSpec([], network.dtype),
        seed=tf.TensorSpec([2], tf.int64),
        memory=memory,
    )
    return RoundSpecs(state, data, ClientResult(weights.trainable, weights.statistics, memory))


def build_round(
    network: Network,
    settings: TrainingSettings,
    rows: int | None = None,
    sizes: Sequence[int] = (),
    message: Message | None = None,
) -> tff.Computation:
    """(ServerState@SERVER, {ClientData}@CLIENTS) → RoundOutput.

    Args:
        network: The model.
        settings: The algorithm and the optimizer.
        rows: See `ClientUpdate`.
        sizes: Where shapes must be fixed, the rising sizes to which a batch may be filled up.
        message: What travels. Default: the weights.
    """
    client_update = ClientUpdate(network, settings, rows, fixed_shape=bool(sizes))
    method, specs = settings.method, round_specs(network, settings, message)
    # In a tf.function, loops are functional operations, which both runtimes can import. It is
    # traced out here, as in TFF's own graph a model's `x == 0` would compare objects, not values.
    given = specs.state.weights, specs.state.control, specs.state.rate, specs.data, specs.state.pull
    traced = tf.function(client_update.__call__, autograph=False).get_concrete_function(*given)
    if len(sizes) > 1:
        grouped = with_least_filling(traced, sizes)
        traced = tf.function(grouped, autograph=False).get_concrete_function(*given)

    @stack.tensorflow_computation
    def train(
        start: Weights, control: Tensors, rate: tf.Tensor, data: ClientData, pull: Tensors
    ) -> ClientResult:
        return traced(start, control, rate, data, pull)

    @stack.tensorflow_computation
    def per_step(change: Tensors, steps: tf.Tensor) -> tuple[Tensors, tf.Tensor]:
        steps = optimizers.effective_steps(settings, steps, network.dtype)
        return each(lambda d: d / steps, change), steps

    @stack.tensorflow_computation
    def times_steps(change: Tensors, steps: tf.Tensor) -> Tensors:
        return each(lambda d: d * steps, change)

    @stack.tensorflow_computation
    def control_change(new: Tensors, old: Tensors, share: tf.Tensor) -> Tensors:
        return each(lambda after, before: (after - before) * share, new, old)

    @stack.tensorflow_computation
    def update_server(
        state: ServerState, change: Tensors, statistics: Tensors, control_change: Tensors
    ) -> ServerState:
        return server.update(settings, state, change, statistics, control_change)

    distance = stack.tensorflow_computation(values.distance)
    code = Code.of(message, specs.state, specs.result) if isinstance(message, Compressed) else None

    @tff.federated_computation(
        tff.FederatedType(stack.tensorflow_to_type(specs.state), tff.SERVER),
        tff.FederatedType(stack.tensorflow_to_type(specs.data), tff.CLIENTS),
    )
    def run_round(state: tff.Value, data: tff.Value) -> RoundOutput:
        shares = data.share
        sent = state.weights, state.control, state.rate, state.pull
        start, control, rate, pull = map(tff.federated_broadcast, sent)
        clients = tff.federated_map(train, (start, control, rate, data, pull))  # Eq. 5
        if code is None:
            returned = tff.federated_zip((clients.change, clients.statistics))
            change, statistics = tff.federated_mean(returned, shares)
        else:  # Every side holds θ and decodes alike. The simulation has one copy, at the server.
            known = tff.federated_map(code.know, state)
            own = tff.federated_broadcast(known), clients.change, data.memory
            mean = code.mean(messages := tff.federated_map(code.encode, own), shares)
            statistics = tff.federated_mean(clients.statistics, shares)
            change, state = tff.federated_map(code.decode, (known, mean, state))
            step = tff.federated_broadcast(change)
            clients = tff.federated_map(code.keep, (own[0], clients, data.memory, messages, step))
        distances = tff.federated_map(distance, (clients.change, tff.federated_broadcast(change)))
        divergence = tff.federated_mean(distances, shares)  # Eq. 17
        if method.normalizes:
            normalized = tff.federated_map(per_step, (clients.change, data.steps))
            change = tff.federated_map(times_steps, tff.federated_mean(normalized, shares))
        controls = state.control
        if method.controls:
            changes = tff.federated_map(control_change, (clients.memory, data.memory, shares))
            controls = tff.federated_sum(changes)
        state = tff.federated_map(update_server, (state, change, statistics, controls))  # Eq. 10
        return RoundOutput(state, divergence, clients)

    return run_round
