"""The round as an `IterativeProcess`, for use from TensorFlow Federated."""

from typing import NamedTuple

import numpy as np

from tff_wide.backend import stack, tf, tff
from tff_wide.data import FederatedData
from tff_wide.federated import server
from tff_wide.federated.computation import build_round, round_specs
from tff_wide.federated.messages import message_of
from tff_wide.federated.values import ClientData, ServerState, each
from tff_wide.models.network import Network, Tensors, Weights
from tff_wide.settings import TrainingSettings


class ProcessState(NamedTuple):
    """A `ServerState`, and the clients' memory as tensors [clients, ...].

    TFF's clients keep nothing between rounds, so the server holds their memory for them.
    """

    weights: Weights
    moments: tuple[Tensors, ...]
    control: Tensors
    rate: tf.Tensor
    memory: Tensors


class MessageState(NamedTuple):
    """A `ProcessState` with what a compressed message adds. That one's fields are fixed."""

    weights: Weights
    moments: tuple[Tensors, ...]
    control: Tensors
    rate: tf.Tensor
    memory: Tensors
    kept: Tensors
    pool: Tensors


class ProcessData(NamedTuple):
    """A client's number, and its `ClientData` without the memory."""

    client: np.int32
    data: ClientData


def build_process(
    network: Network, settings: TrainingSettings, data: FederatedData
) -> "tff.templates.IterativeProcess":
    """`initialize()` gives a ProcessState, and `next(state, [ProcessData, ...])` the next one."""
    stack.require_tff("Experiment.process()")
    message, clients = message_of(network, settings, data), data.clients
    specs = round_specs(network, settings, message)
    run_round = build_round(network, settings, message=message)
    start = server.initial_state(network.initial_weights(), network.width, settings, message)
    start = tf.nest.map_structure(np.asarray, start)
    pool_shapes = tuple(array.shape for array in message.pool)
    data_spec = ProcessData(tf.TensorSpec([], tf.int32), specs.data._replace(memory=()))

    def joined(state: ServerState, memory: Tensors) -> ProcessState | MessageState:
        whole = MessageState(*state[:4], memory, state.kept, state.pool)
        return whole if settings.compresses else ProcessState(*whole[:5])

    @stack.tensorflow_computation
    def first_state() -> ProcessState | MessageState:
        memory = tuple(tf.zeros([clients, *spec.shape], spec.dtype) for spec in specs.data.memory)
        return joined(tf.nest.map_structure(tf.constant, start), memory)

    @stack.tensorflow_computation
    def recall(own: ProcessData, memory: Tensors) -> ClientData:
        return own.data._replace(memory=each(lambda kept: tf.gather(kept, own.client), memory))

    @stack.tensorflow_computation
    def memory_change(client: tf.Tensor, old: Tensors, new: Tensors) -> Tensors:
        def in_its_row(before: tf.Tensor, after: tf.Tensor) -> tf.Tensor:
            return tf.scatter_nd([[client]], [after - before], [clients, *before.shape])

        return each(in_its_row, old, new)

    @stack.tensorflow_computation
    def join(state: ServerState, memory: Tensors, change: Tensors) -> ProcessState | MessageState:
        state = state._replace(pool=each(tf.ensure_shape, state.pool, pool_shapes))
        return joined(state, each(tf.add, memory, change))

    @stack.tensorflow_computation
    def without_memory(state: ProcessState | MessageState) -> ServerState:
        held = ServerState._make(getattr(state, name, ()) for name in ServerState._fields)
        return held._replace(pull=each(tf.constant, start.pull))

    @tff.federated_computation
    def initialize() -> tff.Value:
        return tff.federated_eval(first_state, tff.SERVER)

    @tff.federated_computation(
        initialize.type_signature.result,
        tff.FederatedType(stack.tensorflow_to_type(data_spec), tff.CLIENTS),
    )
    def next_state(state: tff.Value, own: tff.Value) -> tff.Value:
        data = tff.federated_map(recall, (own, tff.federated_broadcast(state.memory)))
        output, change = run_round(tff.federated_map(without_memory, state), data), state.memory
        if specs.data.memory:
            changes = (own.client, data.memory, output.clients.memory)
            change = tff.federated_sum(tff.federated_map(memory_change, changes))
        return tff.federated_map(join, (output.state, state.memory, change))

    return tff.templates.IterativeProcess(initialize, next_state)
