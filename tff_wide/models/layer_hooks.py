"""Ways to watch a Keras layer, or to change it for a while, during a call."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tff_wide.backend import tf

Observer = Callable[[Any, Any, Callable[[], Any]], Any]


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
