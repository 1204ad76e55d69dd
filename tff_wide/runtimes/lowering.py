"""Lowers a TFF federated computation to TensorFlow operations in this process.

`lower(computation)` evaluates the computation's syntax tree while TensorFlow traces. Structs are
tuples, a value at the server is just its value, and a value at the clients is an `AtClients`.
Clients run in a `tf.while_loop`, so the graph does not grow with their number.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tff_wide.backend import stack, tf, tff
from tff_wide.errors import UserError
from tff_wide.runtimes import private

blocks = tff.framework


@dataclasses.dataclass(frozen=True)
class AtClients:
    """A value at the clients, as a function from a client's position to its tensors.

    `held` has a `ClientStore`'s tensors, where all clients' have been computed already.
    """

    read: Callable[[tf.Tensor], Any]
    held: Sequence[tf.Tensor] = dataclasses.field(default=(), compare=False)


def lower(
    computation: tff.Computation, *, clients: int, parallel: int = 1, streams: bool = False
) -> Callable[..., Any]:
    """A function to call inside a `tf.function`, with the computation's arguments in order.

    Args:
        computation: Built from broadcast, map, zip, sum, mean and aggregate. A secure sum is a sum.
        clients: How many clients there are.
        parallel: How many may run at once. Sums are in client order, so results do not change.
        streams: Whether a client's value is worked out where it is read, and never kept. That suits
            large values which are only summed.
    """

    def call(*arguments: Any) -> Any:
        evaluator = _Evaluator(clients, parallel, streams)
        function = evaluator.evaluate(computation.to_building_block(), {})
        result = function(arguments[0] if len(arguments) == 1 else arguments)
        return _in_containers(result, computation.type_signature.result)

    return call


class ClientStore:
    """One structure of tensors per client.

    `tensors` has an entry for each leaf of `spec`: a tensor list, which holds the clients' values
    without copying them, or those values stacked.
    """

    def __init__(self, spec: Any, tensors: Sequence[tf.Tensor]) -> None:
        self.spec, self.tensors = spec, tensors

    @classmethod
    def collect(cls, value: AtClients, spec: Any, clients: int, parallel: int = 1) -> "ClientStore":
        """Computes `value`, which has the tensor specs `spec`, for each client in a loop."""
        if value.held or not tf.nest.flatten(spec):
            return cls(spec, value.held)

        def body(client: tf.Tensor, lists: list[tf.Tensor]) -> tuple[tf.Tensor, list[tf.Tensor]]:
            items = tf.nest.flatten(value.read(client))
            return client + 1, [
                tf.raw_ops.TensorListSetItem(input_handle=handle, index=client, item=item)
                for handle, item in zip(lists, items, strict=True)
            ]

        empty = [
            tf.raw_ops.TensorListReserve(
                element_shape=-1, num_elements=clients, element_dtype=leaf.dtype
            )
            for leaf in tf.nest.flatten(spec)
        ]
        loop = tf.while_loop(
            lambda client, _: client < clients, body, (0, empty), parallel_iterations=parallel
        )
        return cls(spec, loop[1])

    def __getitem__(self, client: int | tf.Tensor) -> Any:
        def item(held: tf.Tensor, leaf: tf.TensorSpec) -> tf.Tensor:
            if held.dtype != tf.variant:
                return tf.gather(held, client)
            return tf.raw_ops.TensorListGetItem(
                input_handle=held, index=client, element_shape=-1, element_dtype=leaf.dtype
            )

        return self._each(lambda held, leaf: tf.ensure_shape(item(held, leaf), leaf.shape))

    def take(self, clients: Sequence[int]) -> Any:
        """One structure of tensors [clients, ...]."""

        def gather(held: tf.Tensor, leaf: tf.TensorSpec) -> tf.Tensor:
            if held.dtype != tf.variant:
                return tf.gather(held, clients)
            shape = tf.constant(leaf.shape.as_list(), tf.int32)
            return tf.raw_ops.TensorListGather(
                input_handle=held, indices=clients, element_shape=shape, element_dtype=leaf.dtype
            )

        return self._each(gather)

    def stacked(self, clients: int) -> Any:
        """One structure of tensors [clients, ...]."""

        def stack(held: tf.Tensor, leaf: tf.TensorSpec) -> tf.Tensor:
            if held.dtype != tf.variant:
                return held
            return tf.raw_ops.TensorListStack(
                input_handle=held,
                element_shape=tf.constant(leaf.shape.as_list(), tf.int32),
                element_dtype=leaf.dtype,
                num_elements=clients,
            )

        return self._each(stack)

    def _each(self, read: Callable[[tf.Tensor, tf.TensorSpec], tf.Tensor]) -> Any:
        pairs = zip(self.tensors, tf.nest.flatten(self.spec), strict=True)
        return tf.nest.pack_sequence_as(self.spec, [read(held, leaf) for held, leaf in pairs])


class _Evaluator:
    def __init__(self, clients: int, parallel: int, streams: bool) -> None:
        self._clients, self._parallel, self._streams = clients, parallel, streams
        self._totals: dict[AtClients, Any] = {}  # so that the means share their weights' sum

    def evaluate(self, node: Any, scope: Mapping[str, Any]) -> Any:
        match node:
            case blocks.Reference():
                return scope[node.name]
            case blocks.Selection():
                return self.evaluate(node.source, scope)[node.as_index()]
            case blocks.Struct():
                return tuple(self.evaluate(element, scope) for element in node)
            case blocks.Literal():
                return tf.constant(node.value, node.type_signature.dtype)
            case blocks.Lambda():
                name = node.parameter_name
                return lambda argument: self.evaluate(node.result, {**scope, name: argument})
            case blocks.Block():
                for name, value in node.locals:
                    scope = {**scope, name: self.evaluate(value, scope)}
                return self.evaluate(node.result, scope)
            case blocks.Call(function=blocks.Intrinsic()):
                return self._intrinsic(node, self.evaluate(node.argument, scope))
            case blocks.Call():
                argument = None if node.argument is None else self.evaluate(node.argument, scope)
                return self.evaluate(node.function, scope)(argument)
            case blocks.CompiledComputation():
                return functools.partial(_import_graph, node)
        raise NotImplementedError(f"The graph runtime cannot lower {type(node).__name__}.")

    def _intrinsic(self, call: Any, argument: Any) -> Any:
        uri = call.function.uri
        match uri:
            case "federated_zip_at_server" | "federated_value_at_server":
                return argument
            case "federated_eval_at_server":
                return argument(None)
            case "federated_apply":
                return argument[0](argument[1])
            case "federated_broadcast" | "federated_value_at_clients":
                if not self._clients:
                    raise UserError("No argument is at the clients, so their number is unknown.")
                return AtClients(lambda _: argument)
            case "federated_zip_at_clients":
                return AtClients(lambda i: tf.nest.map_structure(lambda v: v.read(i), argument))
            case "federated_eval_at_clients":
                return self._computed(AtClients(lambda _: argument(None)), call)
            case "federated_map" | "federated_map_all_equal":
                function, value = argument
                mapped = AtClients(lambda i: function(value.read(i)))
                return mapped if _only_selects(call.argument) else self._computed(mapped, call)
            case "federated_secure_sum" | "federated_secure_sum_bitwidth":
                return self._sum(argument[0].read, spec_of(call.type_signature.member))
            case "federated_secure_modular_sum":
                total = self._sum(argument[0].read, spec_of(call.type_signature.member))
                moduli = argument[1]
                if tf.is_tensor(moduli):
                    moduli = tf.nest.map_structure(lambda _: argument[1], total)
                return tf.nest.map_structure(lambda t, m: t % tf.cast(m, t.dtype), total, moduli)
            case "federated_sum":
                return self._total(argument, spec_of(call.type_signature.member))
            case "federated_aggregate":
                value, zero, add, _, report = argument
                return report(self._fold(lambda total, i: add((total, value.read(i))), zero))
            case "federated_mean":
                weight = tf.TensorSpec([], tf.float32)
                return self._mean(call, argument, AtClients(lambda _: tf.constant(1.0)), weight)
            case "federated_weighted_mean":
                weight = spec_of(call.argument.type_signature[1].member)
                return self._mean(call, argument[0], argument[1], weight)
        raise UserError(f"{uri} runs only on TFF's own executor, as under --runtime=native.")

    def _computed(self, value: AtClients, call: Any) -> AtClients:
        """The value, worked out once for each client however often it is read."""
        if self._streams:
            return value
        spec = spec_of(call.type_signature.member)
        store = ClientStore.collect(value, spec, self._clients, self._parallel)
        return AtClients(store.__getitem__, store.tensors)

    def _total(self, value: AtClients, spec: Any) -> Any:
        if value not in self._totals:
            self._totals[value] = self._sum(value.read, spec)
        return self._totals[value]

    def _mean(self, call: Any, value: AtClients, weight: AtClients, spec: tf.TensorSpec) -> Any:
        total = self._total(weight, spec)

        def term(client: tf.Tensor) -> Any:
            share = weight.read(client) / total
            return tf.nest.map_structure(lambda v: v * tf.cast(share, v.dtype), value.read(client))

        return self._sum(term, spec_of(call.type_signature.member))

    def _sum(self, term: Callable[[tf.Tensor], Any], spec: Any) -> Any:
        zero = tf.nest.map_structure(lambda leaf: tf.zeros(leaf.shape, leaf.dtype), spec)
        return self._fold(lambda total, i: tf.nest.map_structure(tf.add, total, term(i)), zero)

    def _fold(self, add: Callable[[Any, tf.Tensor], Any], zero: Any) -> Any:
        if not tf.nest.flatten(zero):
            return zero
        return tf.while_loop(
            lambda client, _: client < self._clients,
            lambda client, total: (client + 1, add(total, client)),
            (0, zero),
            parallel_iterations=self._parallel,
        )[1]


def _only_selects(argument: Any) -> bool:
    """Whether a map's function only rearranges its input, so that it needs no loop."""
    if not isinstance(argument, blocks.Struct) or not isinstance(argument[0], blocks.Lambda):
        return False
    node = argument[0].result
    while isinstance(node, blocks.Selection):
        node = node.source
    return isinstance(node, blocks.Reference)


def spec_of(type_: tff.Type) -> Any:
    if isinstance(type_, tff.StructType):
        return tuple(spec_of(element) for element in type_)
    if isinstance(type_, tff.SequenceType):
        return tf.TensorSpec([], tf.variant)
    return tf.TensorSpec(type_.shape, type_.dtype)


def _in_containers(value: Any, type_: tff.Type) -> Any:
    """Gives plain tuples back the named tuples and dicts that the computation returned."""
    if isinstance(type_, tff.FederatedType):
        if type_.placement is tff.SERVER:
            return _in_containers(value, type_.member)
        return AtClients(lambda i: _in_containers(value.read(i), type_.member), value.held)
    if not isinstance(type_, tff.StructType):
        return value
    elements = [_in_containers(v, t) for v, t in zip(value, type_, strict=True)]
    if issubclass(container := type_.python_container or tuple, dict):
        return container(zip(stack.field_names(type_), elements, strict=True))
    return container(elements) if container in (tuple, list) else container(*elements)


def _import_graph(node: Any, argument: Any) -> Any:
    outputs = private.inline_block(node, [] if argument is None else tf.nest.flatten(argument))
    spec = spec_of(node.type_signature.result)
    for output, leaf in zip(outputs, tf.nest.flatten(spec), strict=True):
        output.set_shape(leaf.shape)
    return tf.nest.pack_sequence_as(spec, outputs)
