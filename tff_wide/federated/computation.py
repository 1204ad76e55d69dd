"""The round, as one TFF federated computation. Nothing else implements FedAvg on a network.

An algorithm enters only through its parts, so nothing here knows any of them by name.
"""

import functools
from typing import NamedTuple

from tff_wide.algorithms import Vector
from tff_wide.backend import stack, tf, tff
from tff_wide.federated import values
from tff_wide.federated.aggregation import Specs, aggregation_of
from tff_wide.federated.client import Carry, ClientSide, LocalTraining
from tff_wide.federated.parts import Parts
from tff_wide.federated.values import (
    Broadcast,
    ClientData,
    ClientResult,
    Layout,
    Memory,
    ServerState,
    block,
)
from tff_wide.models.network import Network, Tensors, Weights
from tff_wide.settings import StepSettings


class RoundOutput(NamedTuple):
    """At the server: the next state, Eq. 17 and the aggregator's measurements. At the clients:
    each one as it was before aggregation, and what it keeps."""

    state: tff.Value
    divergence: tff.Value
    measurements: tuple[tff.Value, ...]
    clients: tff.Value
    memory: tff.Value


def train_client(side: ClientSide, sent: Broadcast, data: ClientData) -> ClientResult:
    """A client's local steps."""
    local = LocalTraining(side, sent, data)

    def step(theta: Vector, carry: Carry) -> tuple[Vector, Carry]:
        gradient, carry = local.gradient(theta, carry)
        return theta - local.rate * gradient, carry  # Eq. 5: θ − η∇Φ

    return local.repeat(step)


def federated_round(round_: "Round", clients: int) -> tff.Computation:
    """Returns the round for so many clients."""
    send, train, aggregate, update_server = round_.blocks(clients)
    distance = stack.tensorflow_computation(values.distance)

    @tff.federated_computation(
        tff.FederatedType(stack.tensorflow_to_type(round_.state_spec), tff.SERVER),
        tff.FederatedType(stack.tensorflow_to_type(round_.data_spec), tff.CLIENTS),
    )
    def run_round(state: tff.Value, data: tff.Value) -> RoundOutput:
        shares = data.share  # pᵢ
        sent = tff.federated_broadcast(tff.federated_map(send, state))
        clients = tff.federated_map(train, (sent, data))  # Eq. 5
        merged = aggregate(state, clients, data, shares)  # Eq. 10: by default Σ pᵢ(θᵢ − θ)
        centre = tff.federated_broadcast(merged.centre)
        distances = tff.federated_map(distance, (clients.change, centre))
        divergence = tff.federated_mean(distances, shares)  # Eq. 17
        statistics = tff.federated_mean(clients.statistics, shares)
        sums = tff.federated_sum(shares), tff.federated_sum(clients.report)
        heard = merged.change, merged.state, statistics, *sums
        state = tff.federated_map(update_server, (state, *heard))
        memory = tff.federated_zip((merged.memory, clients.state))
        return RoundOutput(state, divergence, merged.measurements, clients, memory)

    return run_round


class Round:
    """The round of one model with one algorithm. Its arguments are all that its graph holds.

    Args:
        network: The model.
        settings: Those of the local steps.
        parts: The algorithm and the loss.
        decay: The factor on the rate after each round.
        fixed_shape: Whether all batches are filled up to one size, as XLA needs.
    """

    def __init__(
        self,
        network: Network,
        settings: StepSettings,
        parts: Parts,
        decay: float = 1.0,
        fixed_shape: bool = False,
    ) -> None:
        self._network, self._parts, self._decay = network, parts, decay
        self._optimizer, aggregator = parts.algorithm.server, parts.algorithm.aggregator
        self._optimizer_state = Layout("the server's next state, like its first,", network.dtype)
        self.side = ClientSide(network, settings, parts, fixed_shape)
        with parts.blaming("aggregator"):
            self.aggregation = aggregation_of(aggregator, network.spec.trainable)

    def initial(self, rate: float, seed: tuple[int, int] = (0, 0)) -> tuple[ServerState, Memory]:
        """Returns the server's state before round 1, and each client's. Call it first."""
        numbers = tf.constant(rate, tf.float64), tf.constant(1), tf.constant(seed, tf.int64)
        state = ServerState(self._network.initial_weights(), *numbers)
        with self._parts.blaming("algorithm"):
            optimizer = self._optimizer_state.flat(self._optimizer.init(state.view()))
            transform = self.side.state.flat(self._parts.algorithm.client.init(state.view()))
        with self._parts.blaming("aggregator"):
            aggregator, at_clients = self.aggregation.initial(state.view())
        state = state._replace(optimizer=optimizer, aggregator=aggregator)
        memory = Memory(at_clients, transform)
        self.state_spec = values.specs_of(state)
        self.data_spec = data_spec(self._network)._replace(memory=values.specs_of(memory))
        if self._parts.private_gradient:
            self.data_spec = self.data_spec._replace(noise=(self.data_spec.share,))
        return state, memory

    def computation(self, clients: int) -> tff.Computation:
        """(ServerState@SERVER, {ClientData}@CLIENTS) → RoundOutput, for so many clients."""
        return federated_round(self, clients)

    def blocks(self, clients: int) -> tuple[tff.Computation, ...]:
        """Traces the round's four steps."""
        state, data = self.state_spec, self.data_spec
        with self._parts.blaming("algorithm"):
            send, sent = block(self.send, state)
            train, result = block(functools.partial(train_client, self.side), sent, data)
            heard = result.change, state.aggregator, result.statistics, data.share, result.report
            update_server, _ = block(self._update_server, state, *heard)
        self.result_spec = result
        with self._parts.blaming("aggregator"):
            specs = Specs(state, data, result, clients)
            aggregate = self.aggregation.build(specs, checks_count=not self.side.fixed_shape)
        return send, train, aggregate, update_server

    def send(self, state: ServerState) -> Broadcast:
        sent = self._optimizer.send(self._optimizer_state.nested(state.optimizer), state.view())
        return Broadcast(state.weights, state.rate, state.round, self.side.received.flat(sent))

    def _update_server(
        self,
        state: ServerState,
        change: Tensors,
        aggregator: Tensors,
        statistics: Tensors,
        share: tf.Tensor,
        report: Tensors,
    ) -> ServerState:
        server = state.view(share=share, report=self.side.report.nested(report))
        kept = self._optimizer_state.nested(state.optimizer)
        result = self._optimizer.apply(Vector(change), kept, server)
        step, kept = values.pair(result, "the server's apply must return a step and a state")
        step = Layout.like("the server's step", server.weights, share.dtype).checked(step)
        return ServerState(
            Weights((server.weights + step).tensors, statistics),
            state.rate * self._decay,
            state.round + 1,
            tf.add(state.seed, [0, 1]),
            self._optimizer_state.flat(kept),
            aggregator,
        )


def data_spec(network: Network) -> ClientData:
    """The shapes and types of a client's data, without its memory."""
    number = tf.TensorSpec([], network.dtype)
    return ClientData(
        x=network.input_spec,
        y=tf.TensorSpec([None, network.outputs], network.dtype),
        factors=tf.TensorSpec([None], network.dtype),
        share=number,
        examples=number,
        class_counts=tf.TensorSpec([max(network.outputs, 2)], network.dtype),
        batches=tf.TensorSpec([None, None], tf.int32),
        steps=tf.TensorSpec([], tf.int32),
        seed=tf.TensorSpec([2], tf.int64),
    )
