"""Ways to watch a Keras layer, or to change it for a while, during a call."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tff_wide.backend import tf

Observer = Callable[[tf.keras.layers.Layer, Any, Callable[[], Any]], Any]


@contextlib.contextmanager
def observed(layers: Sequence[tf.keras.layers.Layer], observer: Observer) -> Iterator[None]:
    """Has `observer(layer, inputs, call)` answer each call of the layers; `call()` runs it."""

    def tap(layer: tf.keras.layers.Layer) -> Callable[..., Any]:
        call = layer.call

        @tf.autograph.experimental.do_not_convert
        def tapped(*args: Any, **kwargs: Any) -> Any:
            return observer(layer, args[0], lambda: call(*args, **kwargs))

        return tapped

    with contextlib.ExitStack() as stack:
        for layer in layers:
            stack.enter_context(swapped(layer, call=tap(layer)))
        yield


@contextlib.contextmanager
def swapped(layer: tf.keras.layers.Layer, **attributes: Any) -> Iterator[None]:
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
