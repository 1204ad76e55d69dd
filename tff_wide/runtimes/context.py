"""A TFF execution context that runs in this process, and so opens no port."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, Self

from tff_wide.backend import stack, tf, tff
from tff_wide.runtimes import lowering

_MOST_GRAPHS = 16


class GraphContext(tff.framework.SyncContext):
    """Runs computations as TensorFlow graphs. Values at the clients go in and come out as lists.

    Install it as any context of TFF's, or use it in a `with` statement.
    """

    def __init__(self) -> None:
        self._graph = functools.lru_cache(_MOST_GRAPHS)(_graph)
        self._installed: list[contextlib.AbstractContextManager] = []

    def __enter__(self) -> Self:
        self._installed.append(tff.framework.get_context_stack().install(self))
        return self._installed[-1].__enter__()

    def __exit__(self, *error: Any) -> None:
        self._installed.pop().__exit__(*error)

    def invoke(self, comp: tff.Computation, arg: Any) -> Any:
        sizes: set[int] = set()
        tensors = _tensors(arg, comp.type_signature.parameter, sizes)
        (clients,) = sizes or {0}
        result = self._graph(comp, clients)(tensors)
        return tf.nest.map_structure(lambda tensor: tensor.numpy(), result)


def context() -> GraphContext:
    """A TFF execution context that opens no port, as in `with analysis.context(): ...`.

    It runs computations that are made of broadcast, map, zip, sum, mean and aggregate, on tensors
    and `tf.data` sets. A secure sum is simulated as a plain sum.
    """
    return GraphContext()


def without_port(computation: tff.Computation) -> tff.Computation:
    """The same computation. Where no context was chosen, it runs in a `GraphContext`.

    TFF's own default starts a worker that listens on all network interfaces.
    """
    return tff.framework.ConcreteComputation(
        computation_proto=computation.to_building_block().proto,
        context_stack=_PortlessStack(),
        annotated_type=computation.type_signature,
    )


class _PortlessStack(tff.framework.ContextStack):
    def __init__(self) -> None:
        self._own = GraphContext()

    @property
    def current(self) -> tff.framework.SyncContext:
        chosen = tff.framework.get_context_stack().current
        return self._own if chosen is stack.DEFAULT_CONTEXT else chosen

    def install(self, ctx: tff.framework.SyncContext) -> contextlib.AbstractContextManager:
        return tff.framework.get_context_stack().install(ctx)


def _tensors(value: Any, type_: tff.Type | None, sizes: set[int]) -> Any:
    """Structs as tuples, and a value at the clients as a list, whose length joins `sizes`."""
    if type_ is None:
        return ()
    if isinstance(type_, tff.StructType):
        if isinstance(value, Mapping):
            value = [value[name] for name in stack.field_names(type_)]
        elif hasattr(value, "__attrs_attrs__") or dataclasses.is_dataclass(value):
            value = [getattr(value, name) for name in stack.field_names(type_)]
        return tuple(_tensors(v, t, sizes) for v, t in zip(value, type_, strict=True))
    if isinstance(type_, tff.SequenceType):
        return tf.data.experimental.to_variant(value)
    if not isinstance(type_, tff.FederatedType):
        return tf.convert_to_tensor(value, type_.dtype)
    if type_.placement is tff.SERVER:
        return _tensors(value, type_.member, sizes)
    sizes.add(len(value))
    return [_tensors(member, type_.member, sizes) for member in value]


def _graph(computation: tff.Computation, clients: int) -> Callable[[Any], Any]:
    def placed(value: Any) -> Any:
        if isinstance(value, list):
            return lowering.AtClients(lambda i: tf.switch_case(i, [lambda m=m: m for m in value]))
        return tuple(map(placed, value)) if isinstance(value, tuple) else value

    def listed(value: Any) -> Any:
        if not isinstance(value, lowering.AtClients):
            return value
        return [value.read(tf.constant(client)) for client in range(clients)]

    def run(argument: Any) -> Any:
        lowered = lowering.lower(computation, clients=clients)
        return tf.nest.map_structure(listed, lowered(placed(argument)))

    signature = _specs(computation.type_signature.parameter, clients)
    return tf.function(run, autograph=False).get_concrete_function(signature)


def _specs(type_: tff.Type | None, clients: int) -> Any:
    if type_ is None:
        return ()
    if isinstance(type_, tff.StructType):
        return tuple(_specs(element, clients) for element in type_)
    if not isinstance(type_, tff.FederatedType):
        return lowering.spec_of(type_)
    member = _specs(type_.member, clients)
    return member if type_.placement is tff.SERVER else [member] * clients
