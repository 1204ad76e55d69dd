"""The round, as one TFF federated computation. Nothing else implements FedAvg on a network."""

from typing import Any, NamedTuple

from tff_wide.backend import tf, tff
from tff_wide.federated import values
from tff_wide.federated.client import ClientUpdate
from tff_wide.federated.values import ClientData, ClientResult, ServerState
from tff_wide.models.network import Network, Tensors
from tff_wide.settings import TrainingSettings


class RoundOutput(NamedTuple):
    """The next state and Eq. 17 at the server, and each client as it was before aggregation."""

    state: Any
    divergence: Any
    clients: Any


def build_round(
    network: Network, settings: TrainingSettings, largest_batch: int | None = None
) -> tff.Computation:
    """(ServerState@SERVER, {ClientData}@CLIENTS) → RoundOutput."""
    client_update = ClientUpdate(network, settings, largest_batch)
    state_spec = tf.nest.map_structure(
        tf.TensorSpec.from_tensor, values.initial_state(network.initial_weights(), settings)
    )
    data_spec = ClientData(
        x=tf.TensorSpec([None, None, *network.input_shape], network.dtype),
        y=tf.TensorSpec([None, None, network.outputs], network.dtype),
        share=tf.TensorSpec([], network.dtype),
        seed=tf.TensorSpec([2], tf.int64),
        control=state_spec.control,
    )

    @tff.tensorflow.computation
    def train(start: Any, control: Tensors, data: ClientData) -> ClientResult:
        # Inside a tf.function, loops are functional operations, which both runtimes can import.
        return tf.function(client_update.__call__, autograph=False)(start, control, data)

    @tff.tensorflow.computation
    def control_change(result: ClientResult, data: ClientData) -> Tensors:
        return values.each(lambda new, old: (new - old) * data.share, result.control, data.control)

    @tff.tensorflow.computation
    def update_server(
        state: ServerState, change: Tensors, statistics: Tensors, control_change: Tensors
    ) -> ServerState:
        return values.server_update(settings, state, change, statistics, control_change)

    distance = tff.tensorflow.computation(values.distance)

    @tff.federated_computation(
        tff.FederatedType(tff.types.tensorflow_to_type(state_spec), tff.SERVER),
        tff.FederatedType(tff.types.tensorflow_to_type(data_spec), tff.CLIENTS),
    )
    def run_round(state: Any, data: Any) -> RoundOutput:
        start, control = map(tff.federated_broadcast, (state.weights, state.control))
        clients = tff.federated_map(train, (start, control, data))  # Eq. 5
        sent = tff.federated_zip((clients.change, clients.statistics))
        change, statistics = tff.federated_mean(sent, data.share)
        distances = tff.federated_map(distance, (clients.change, tff.federated_broadcast(change)))
        divergence = tff.federated_mean(distances, data.share)  # Eq. 17
        controls = state.control
        if state_spec.control:
            controls = tff.federated_sum(tff.federated_map(control_change, (clients, data)))
        state = tff.federated_map(update_server, (state, change, statistics, controls))  # Eq. 10
        return RoundOutput(state, divergence, clients)

    return run_round
