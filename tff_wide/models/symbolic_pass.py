"""Symbolic forward passes, with the layer that made each operation."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tff_wide.backend import tf
from tff_wide.models.adapters import Layer
from tff_wide.models.layer_hooks import observed

# isort: split
from tensorflow.python.framework import op_def_registry

CALLS = frozenset({"While", "StatelessWhile", "If", "StatelessIf", "Case", "StatelessCase"})
CALLS |= {"PartitionedCall", "StatefulPartitionedCall"}


class Trace(NamedTuple):
    """A traced function.

    Attributes:
        function: The concrete function.
        makers: For each operation that a layer made, the innermost such layer. An operation in
            a loop's body comes before the loop.
    """

    function: Any
    makers: dict[tf.Operation, Layer]


def trace(function: Callable[..., Any], layers: Sequence[Layer], *specs: Any) -> Trace:
    """Traces `function` on arguments of these tensor specs, and notes what `layers` do."""
    makers: dict[tf.Operation, Layer] = {}

    def note(layer: Layer, inputs: Any, call: Callable[[], Any]) -> Any:
        graph = tf.compat.v1.get_default_graph()
        before = len(graph.get_operations())
        result = call()
        for operation in graph.get_operations()[before:]:
            makers.setdefault(operation, layer)
        return result

    with observed(layers, note):
        return Trace(tf.function(function, autograph=False).get_concrete_function(*specs), makers)


def operation_types(operation: tf.Operation) -> set[str]:
    """The type of an operation, and of all that its branches, loops and functions run."""
    if operation.type not in CALLS:
        return {operation.type}
    library = {f.signature.name: f for f in operation.graph.as_graph_def().library.function}
    types, nodes = set(), [operation.node_def]
    while nodes:
        node = nodes.pop()
        if node.op not in library:
            types.add(node.op)
        called = [f.name for value in node.attr.values() for f in (value.func, *value.list.func)]
        for name in {node.op, *called} & library.keys():
            nodes.extend(library[name].node_def)
    return types


def is_stateful(operation_type: str) -> bool:
    return bool(op_def_registry.get(operation_type).is_stateful)
