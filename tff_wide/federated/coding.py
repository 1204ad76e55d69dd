"""A compressed message's functions as TFF computations, for the round to place."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

from tff_wide.backend import stack, tf, tff
from tff_wide.federated.messages import Compressed
from tff_wide.federated.values import ClientResult, ServerState, flattened, unflattened
from tff_wide.models.network import Tensors, Weights

Known = tuple[Weights, Tensors]  # θ and `Compressed.common`


class Code(NamedTuple):
    """`mean` takes the clients' messages and shares. The others are to be mapped."""

    know: tff.Computation
    encode: tff.Computation
    mean: Callable[[tff.Value, tff.Value], tff.Value]
    decode: tff.Computation
    keep: tff.Computation

    @classmethod
    def of(cls, message: Compressed, state: ServerState, result: ClientResult) -> Self:
        """`state` and `result` hold specs."""

        def know(state: ServerState) -> Known:
            return state.weights, message.common(state)

        def encode(known: Known, change: Tensors, memory: Tensors) -> Tensors:
            return message.encode(*known, flattened(change) + memory[0])

        def decode(known: Known, mean: Tensors, state: ServerState) -> tuple[Tensors, ServerState]:
            step, kept = message.decode(*known, mean[0], state.kept)
            return unflattened(step, known[0].trainable), state._replace(kept=kept)

        def keep(
            known: Known, client: ClientResult, memory: Tensors, own: Tensors, step: Tensors
        ) -> ClientResult:
            v = flattened(client.change) + memory[0]
            return client._replace(memory=(v - message.arrived(*known, own, flattened(step)),))

        knowing, known = _computation(know, state)
        encoding, sent = _computation(encode, known, result.change, result.memory)
        decoding, _ = _computation(decode, known, result.memory if message.sparse else sent, state)
        trained = result._replace(memory=())
        keeping, _ = _computation(keep, known, trained, result.memory, sent, result.change)
        mean = _sparse_mean(sent, result.memory[0]) if message.sparse else tff.federated_mean
        return cls(knowing, encoding, mean, decoding, keeping)


def _computation(function: Callable[..., Any], *specs: Any) -> tuple[tff.Computation, Any]:
    """With the specs of its result. It is traced outside TFF's graph, as the client update is."""
    traced = tf.function(function, autograph=False).get_concrete_function(*specs)
    outputs = tf.nest.map_structure(
        lambda tensor: tf.TensorSpec(tensor.shape, tensor.dtype), traced.structured_outputs
    )

    def call(given: Any) -> Any:
        return traced(*tf.nest.pack_sequence_as(specs, tf.nest.flatten(given)))

    given = stack.tensorflow_to_type(specs if len(specs) > 1 else specs[0])
    return stack.tensorflow_computation(call, given), outputs


def _sparse_mean(sent: Tensors, whole: tf.TensorSpec) -> Callable[..., tff.Value]:
    """`federated_mean` for (values, indices), which reach the server as they are."""
    share = tf.TensorSpec([], whole.dtype)

    def add(total: Tensors, own: tuple[Tensors, tf.Tensor]) -> Tensors:
        (values, indices), weight = own
        return tf.tensor_scatter_nd_add(total[0], indices, values * weight), total[1] + weight

    total = whole, share
    zero = stack.tensorflow_computation(lambda: tuple(tf.zeros(s.shape, s.dtype) for s in total))
    steps = (
        _computation(add, total, (sent, share))[0],
        _computation(lambda a, b: (a[0] + b[0], a[1] + b[1]), total, total)[0],
        _computation(lambda a: (a[0] / a[1],), total)[0],
    )
    return lambda *own: tff.federated_aggregate(tff.federated_zip(own), zero(), *steps)
