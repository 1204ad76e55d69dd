"""Ways to watch a Keras layer, or to change it for a while, during a call."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from tff_wide.backend import tf

Observer = Callable[[Any, Any, Callable[[], Any]], Any]


class Trace(NamedTuple):
    """A concrete function and, for each operation that a layer made, the innermost such layer."""

    function: Any
    makers: dict[tf.Operation, Any]


def trace(function: Callable[..., Any], layers: Sequence[Any], *specs: Any) -> Trace:
    """Traces `function` on arguments of these tensor specs, and notes what `layers` do."""
    makers: dict[tf.Operation, Any] = {}

    def note(layer: Any, inputs: Any, call: Callable[[], Any]) -> Any:
        graph = tf.compat.v1.get_default_graph()
        before = len(graph.get_operations())
        result = call()
        for operation in graph.get_operations()[before:]:
            makers.setdefault(operation, layer)
        return result

    with observed(layers, note):
        return Trace(tf.function(function, autograph=False).get_concrete_function(*specs), makers)


@contextlib.contextmanager
def observed(layers: Sequence[Any], observer: Observer) -> Iterator[None]:
    """Has `observer(layer, inputs, call)` answer each call of the layers; `call()` runs it."""

    def tap(layer: Any) -> Callable[..., Any]:
        call = layer.call

        @tf.autograph.experimental.do_not_convert
        def tapped(*args: Any, **kwargs: Any) -> Any:
            inputs = next(iter((*args, *kwargs.values())))
            return observer(layer, inputs, lambda: call(*args, **kwargs))

        return tapped

    with contextlib.ExitStack() as stack:
        for layer in layers:
            stack.enter_context(swapped(layer, call=tap(layer)))
        yield


@contextlib.contextmanager
def swapped(layer: Any, **attributes: Any) -> Iterator[None]:
    """Replaces attributes for a while, out of sight of Keras's tracking."""
    namespace = vars(layer)
    before = {name: namespace[name] for name in attributes if name in namespace}
    namespace.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del namespace[name]
        namespace.update(before)
