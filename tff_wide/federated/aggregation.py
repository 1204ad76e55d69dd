"""Places an aggregator in the round: one of ours, or a factory of `tff.aggregators`."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from tff_wide.algorithms import MEAN, Aggregator, Client, Server, Vector
from tff_wide.backend import stack, tf, tff
from tff_wide.federated.values import (
    Broadcast,
    ClientData,
    ClientResult,
    Layout,
    ServerState,
    block,
    each,
    pair,
)
from tff_wide.models.network import Tensors


class Aggregated(NamedTuple):
    """The outcome. `memory` is at the clients, and the rest at the server."""

    change: tff.Value
    centre: tff.Value  # of Eq. 17: the clients' mean change, as far as the server can know it
    state: tff.Value
    memory: tff.Value
    measurements: tuple[tff.Value, ...] = ()


class Specs(NamedTuple):
    """The shapes and types of a round's values, and the number of its clients."""

    state: ServerState
    data: ClientData
    result: ClientResult
    clients: int


# (the server's state, the clients' results, their data, their shares)
Aggregate = Callable[[tff.Value, tff.Value, tff.Value, tff.Value], Aggregated]


class Aggregation:
    """An `Aggregator` as federated steps.

    Attributes:
        measured: The names of its measurements.
        message: The layout of what a client sends.
    """

    measured: tuple[str, ...] = ()

    def __init__(self, aggregator: Aggregator, theta: Tensors) -> None:
        self._aggregator, dtype = aggregator, theta[0].dtype
        self._change = Layout.like("the aggregated change", Vector(theta), dtype)
        self._state = Layout("the aggregator's next state, like its first,", dtype)
        self._memory = Layout("its next state at a client, like its first,", dtype)
        self._sent, self._combined = Layout("what it sends", dtype), Layout("its result", dtype)
        self.message = Layout("a client's message", dtype)

    def initial(self, server: Server) -> tuple[Tensors, Tensors]:
        """Its state at the server, and at each client."""
        state, memory = self._aggregator.init(server), self._aggregator.init_client(server)
        return self._state.flat(state), self._memory.flat(memory)

    def build(self, specs: Specs, checks_count: bool) -> Aggregate:
        """With `checks_count`, a `combine` fails on any other number of clients than `specs`'s."""
        if self._aggregator is MEAN:
            self.message = self._change
            return _mean
        send, sent = block(self._send, specs.state)
        encode, message = block(self._encode, sent, specs.result, specs.data)
        combine, combined = tff.federated_mean, message
        if self._aggregator.combine:
            combine, combined = self._stacking(message, specs, checks_count)
        elif all(spec.dtype.is_floating for spec in message):
            self._combined = self.message
        else:
            raise ValueError("the mean needs messages of floats. Cast them, or give a combine.")
        apply, (change, _) = block(self._apply, specs.state, sent, combined)
        if self._memory.specs:
            finish, _ = block(self._finish, sent, specs.result, specs.data, message, change)

        def aggregate(
            state: tff.Value, clients: tff.Value, data: tff.Value, shares: tff.Value
        ) -> Aggregated:
            sent = tff.federated_map(send, state)
            at_clients = tff.federated_broadcast(sent), clients, data
            messages = tff.federated_map(encode, at_clients)
            change, kept = tff.federated_map(apply, (state, sent, combine(messages, shares)))
            memory = data.memory.aggregator
            if self._memory.specs:
                heard = tff.federated_broadcast(change)
                memory = tff.federated_map(finish, (*at_clients, messages, heard))
            hidden = self._aggregator.hides_changes
            centre = change if hidden else tff.federated_mean(clients.change, shares)
            return Aggregated(change, centre, kept, memory)

        return aggregate

    def _send(self, state: ServerState) -> Broadcast:
        sent = self._aggregator.send(self._state.nested(state.aggregator), state.view())
        return Broadcast(state.weights, state.rate, state.round, self._sent.flat(sent))

    def _client(self, sent: Broadcast, result: ClientResult, data: ClientData) -> Client:
        state = self._memory.nested(data.memory.aggregator)
        client = data.view(sent, result.steps, state, self._sent.nested(sent.received))
        return client._replace(
            weights=client.start + Vector(result.change),
            change=Vector(result.change),
            statistics=Vector(result.statistics),
            seed=client.seed - 3,
            loss=result.loss,
        )

    def _encode(self, sent: Broadcast, result: ClientResult, data: ClientData) -> Tensors:
        return self.message.flat(self._aggregator.encode(self._client(sent, result, data)))

    def _apply(
        self, state: ServerState, sent: Broadcast, combined: Tensors
    ) -> tuple[Tensors, Tensors]:
        server = state.view(sent=self._sent.nested(sent.received))
        given = self._combined.nested(combined), self._state.nested(state.aggregator), server
        change, kept = pair(
            self._aggregator.apply(*given), "apply must return a change and a state"
        )
        return self._change.flat(change), self._state.flat(kept)

    def _finish(
        self, sent: Broadcast, result: ClientResult, data: ClientData, *exchanged: Tensors
    ) -> Tensors:
        client, (message, change) = self._client(sent, result, data), exchanged
        kept = self._aggregator.finish(client, self.message.nested(message), Vector(change))
        return self._memory.flat(kept)

    def _stacking(
        self, message: Tensors, specs: Specs, checks_count: bool
    ) -> tuple[Callable[[tff.Value, tff.Value], tff.Value], Tensors]:
        """In place of `federated_mean`: gathers the messages in rows, and calls `combine`."""
        row = *message, specs.data.share
        table = tuple(tf.TensorSpec([specs.clients, *spec.shape], spec.dtype) for spec in row)
        held = table, tf.TensorSpec([], tf.int32)  # and how many of its rows are filled

        def add(held: Any, client: tuple[Tensors, tf.Tensor]) -> Any:
            (table, count), (message, share) = held, client

            def with_row(rows: tf.Tensor, row: tf.Tensor) -> tf.Tensor:
                return tf.tensor_scatter_nd_update(rows, [[count]], row[tf.newaxis])

            return each(with_row, table, (*message, share)), count + 1

        def merge(first: Any, second: Any) -> Any:
            table = each(lambda a, b: a + tf.roll(b, first[1], 0), first[0], second[0])
            return table, first[1] + second[1]

        def report(held: Any) -> Tensors:
            (*messages, shares), count = held
            if checks_count:
                tf.debugging.assert_equal(count, specs.clients, "The number of clients differs.")
            combine: Any = self._aggregator.combine
            combined = combine(self.message.nested(tuple(messages)), shares / tf.reduce_sum(shares))
            return self._combined.flat(combined)

        zero = stack.tensorflow_computation(
            lambda: tf.nest.map_structure(lambda spec: tf.zeros(spec.shape, spec.dtype), held)
        )
        reporting, combined = block(report, held)
        steps = block(add, held, (message, row[-1]))[0], block(merge, held, held)[0], reporting

        def combine(messages: tff.Value, shares: tff.Value) -> tff.Value:
            return tff.federated_aggregate(tff.federated_zip((messages, shares)), zero(), *steps)

        return combine, combined


def _mean(state: tff.Value, clients: tff.Value, data: tff.Value, shares: tff.Value) -> Aggregated:
    change = tff.federated_mean(clients.change, shares)
    return Aggregated(change, change, state.aggregator, data.memory.aggregator)


class FactoryAggregation:
    """A factory of `tff.aggregators`, with the methods of `Aggregation`.

    A weighted one is given each client's number of examples.
    """

    def __init__(self, factory: Any, theta: Tensors) -> None:
        stack.require_tff("A factory of tff.aggregators")
        self.message = Layout.like("a client's message", Vector(theta), theta[0].dtype)
        types = [stack.tensorflow_to_type(theta)]
        if isinstance(factory, tff.aggregators.WeightedAggregationFactory):
            types.append(tff.TensorType(theta[0].dtype.as_numpy_dtype))
        self._process = factory.create(*types)
        result = self._process.next.type_signature.result
        self._state, measurements = result.state.member, result.measurements.member
        self._scalars = {
            "_".join(["aggregator", *names]): path
            for path, names, leaf in _leaves(measurements)
            if leaf.shape == () and tf.as_dtype(leaf.dtype) != tf.string
        }
        self.measured = tuple(self._scalars)

    def initial(self, server: Server) -> tuple[Tensors, Tensors]:
        """Runs in the TFF context that is installed."""
        flat = tff.federated_computation(lambda: self._flat(self._process.initialize()))
        return tuple(map(tf.constant, flat())), ()

    def build(self, specs: Specs, checks_count: bool) -> Aggregate:
        def aggregate(
            state: tff.Value, clients: tff.Value, data: tff.Value, shares: tff.Value
        ) -> Aggregated:
            given = [clients.change, data.examples][: 1 + self._process.is_weighted]
            output = self._process.next(_nested(self._state, iter(state.aggregator)), *given)
            measurements = tuple(_at(output.measurements, path) for path in self._scalars.values())
            change, kept = _zipped(output.result), self._flat(output.state)
            return Aggregated(change, change, kept, data.memory.aggregator, measurements)

        return aggregate

    def _flat(self, state: tff.Value) -> tff.Value:
        return _zipped(_at(state, path) for path, _, _ in _leaves(self._state))


def aggregation_of(aggregator: Any, theta: Tensors) -> Aggregation | FactoryAggregation:
    if isinstance(aggregator, Aggregator):
        return Aggregation(aggregator, theta)
    return FactoryAggregation(aggregator, theta)


def _leaves(type_: tff.Type) -> Iterator[tuple[tuple[int, ...], tuple[str, ...], tff.Type]]:
    """Each tensor of a type, after its indices and the names on the way to it."""
    if not isinstance(type_, tff.StructType):
        yield (), (), type_
        return
    for index, (name, element) in enumerate(tff.structure.iter_elements(type_)):
        for path, names, leaf in _leaves(element):
            yield (index, *path), (name or str(index), *names), leaf


def _at(value: tff.Value, path: tuple[int, ...]) -> tff.Value:
    return _at(value[path[0]], path[1:]) if path else value


def _zipped(values: Any) -> tff.Value:
    """Values at the server as one tuple there."""
    values = tuple(values)
    return tff.federated_zip(values) if values else tff.federated_value((), tff.SERVER)


def _nested(type_: tff.Type, leaves: Iterator[tff.Value]) -> tff.Value:
    if not isinstance(type_, tff.StructType):
        return next(leaves)
    return _zipped(_nested(element, leaves) for element in type_)
