"""A compiled round on several cores.

XLA gives a compiled function one core. So the clients train in lanes, which are compiled calls
that TensorFlow runs side by side, and the rest of the round is one more call. A client's
arithmetic and the order of the sums stay as they are.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from tff_wide.backend import tf
from tff_wide.runtimes.lowering import AtClients, ClientStore, Collect

_T = TypeVar("_T")


def in_lanes(one_round: Callable[[Collect], _T], lanes: int) -> _T:
    """Traces `one_round(first_map)` into a graph that is not itself compiled.

    What its clients read must be tensors of that graph, and none that it computes itself.
    """
    outside = tf.compat.v1.get_default_graph()

    def first_map(value: AtClients, spec: Any, clients: int) -> ClientStore:
        length = -(-clients // lanes)

        @_compiled
        def lane(first: tf.Tensor) -> list[tf.Tensor]:
            own = AtClients(lambda i: value.read(first + i))
            return tf.nest.flatten(ClientStore.collect(own, spec, length).stacked(length))

        def from_client(first: int) -> list[tf.Tensor]:
            """Lanes have one length, so the last may repeat clients of the one before."""
            repeated = max(first + length - clients, 0)
            with outside.as_default():
                tensors = lane(tf.constant(first - repeated))
            return [tensor[repeated:] for tensor in tensors]

        parts = zip(*map(from_client, range(0, clients, length)), strict=True)
        return ClientStore(spec, [tf.concat(part, axis=0) for part in parts])

    return _compiled(lambda: one_round(first_map))()


def _compiled(function: Callable[..., _T]) -> Callable[..., _T]:
    return tf.function(function, autograph=False, jit_compile=True)
