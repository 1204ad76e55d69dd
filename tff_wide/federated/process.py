"""The round as a process of TensorFlow Federated's."""

import collections
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tff_wide.backend import stack, tf, tff
from tff_wide.federated.computation import Round
from tff_wide.federated.values import ClientData, Memory, ServerState, block, each, specs_of
from tff_wide.models.network import Network, Tensors, Weights


class ProcessState(NamedTuple):
    """The aggregate, the rest of the `ServerState`, and the clients' memory as [clients, ...].

    TFF's clients keep nothing between rounds, so the server holds their memory for them.
    """

    weights: Weights
    rest: tuple[Any, ...]
    memory: Tensors


class ProcessData(NamedTuple):
    """A client's number, and its `ClientData` without the memory."""

    client: np.int32
    data: ClientData


def build_steps(
    round_: Round, start: ServerState, first_memory: Memory, clients: int, cohort: int
) -> tuple[tff.Computation, tff.Computation]:
    """Returns `initialize()` → state, and `next(state, [ProcessData, ...])` → state and metrics.

    Args:
        round_: The round.
        start, first_memory: What its `initial` gave.
        clients, cohort: The number of all clients, and of those in a round.
    """
    run_round = round_.computation(cohort)
    arrays, rows = tf.nest.map_structure(np.asarray, (start, tuple(tf.nest.flatten(first_memory))))

    def first_state() -> ProcessState:
        weights, *rest = tf.nest.map_structure(tf.constant, arrays)
        tables = each(lambda row: tf.broadcast_to(row, [clients, *row.shape]), rows)
        return ProcessState(weights, tuple(rest), tables)

    def recall(given: ProcessData, memory: Tensors) -> ClientData:
        kept = [tf.gather(table, given.client) for table in memory]
        return given.data._replace(memory=tf.nest.pack_sequence_as(first_memory, kept))

    def memory_change(client: tf.Tensor, old: Memory, new: Memory) -> Tensors:
        def in_its_row(before: tf.Tensor, after: tf.Tensor) -> tf.Tensor:
            return tf.scatter_nd([[client]], [after - before], [clients, *before.shape])

        return each(in_its_row, *map(tf.nest.flatten, (old, new)))

    def join(state: ServerState, memory: Tensors, change: Tensors) -> ProcessState:
        return ProcessState(state.weights, state[1:], each(tf.add, memory, change))

    state_spec, kept = specs_of(first_state()), round_.data_spec.memory
    number, tables = tf.TensorSpec([], tf.int32), state_spec.memory
    data_spec = ProcessData(number, round_.data_spec._replace(memory=Memory()))
    recalling, _ = block(recall, data_spec, tables)
    splitting, _ = block(lambda state: ServerState(state.weights, *state.rest), state_spec)
    changing, _ = block(memory_change, number, kept, kept)
    joining, _ = block(join, round_.state_spec, tables, tables)

    @tff.federated_computation
    def initialize() -> tff.Value:
        return tff.federated_eval(stack.tensorflow_computation(first_state), tff.SERVER)

    @tff.federated_computation(
        initialize.type_signature.result,
        tff.FederatedType(stack.tensorflow_to_type(data_spec), tff.CLIENTS),
    )
    def next_state(state: tff.Value, given: tff.Value) -> Any:
        data = tff.federated_map(recalling, (given, tff.federated_broadcast(state.memory)))
        output = run_round(tff.federated_map(splitting, state), data)
        changes = tff.federated_map(changing, (given.client, data.memory, output.memory))
        metrics = collections.OrderedDict(
            zip(round_.aggregation.measured, output.measurements, strict=True),
            client_loss=tff.federated_mean(output.clients.loss, data.share),
            model_divergence=output.divergence,
        )
        return tff.learning.templates.LearningProcessOutput(
            tff.federated_map(joining, (output.state, state.memory, tff.federated_sum(changes))),
            tff.federated_zip(metrics),
        )

    return initialize, next_state


def without_metrics(next_state: tff.Computation) -> tff.Computation:
    return tff.federated_computation(
        lambda state, data: next_state(state, data).state, *next_state.type_signature.parameter
    )


def weight_accessors(network: Network, state: tff.Type) -> tuple[tff.Computation, tff.Computation]:
    """A `LearningProcess`'s `get_model_weights` and `set_model_weights`, in Keras's order."""
    others = network.model.non_trainable_weights
    frozen = {id(variable): variable.numpy() for variable in others}
    computation: Callable[..., Any] = stack.tensorflow_computation

    @computation(state)
    def get_weights(state: ProcessState) -> Any:
        theta, statistics = state.weights
        held = frozen | dict(zip(map(id, network.variables.statistics), statistics, strict=True))
        return tff.learning.models.ModelWeights(
            list(theta), [tf.convert_to_tensor(held[id(variable)]) for variable in others]
        )

    @computation(state, get_weights.type_signature.result)
    def set_weights(state: ProcessState, weights: Any) -> ProcessState:
        given = dict(zip(map(id, others), weights.non_trainable, strict=True))
        statistics = tuple(given[id(variable)] for variable in network.variables.statistics)
        return state._replace(weights=Weights(tuple(weights.trainable), statistics))

    return get_weights, set_weights
