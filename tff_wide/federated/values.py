"""The values that a round passes around, and how the parts of an algorithm see them."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from tff_wide.algorithms import Client, Server, State, Vector
from tff_wide.backend import stack, tf, tff
from tff_wide.models.network import Tensors, Weights


class ServerState(NamedTuple):
    """The global model, and the flat states of the server's two parts."""

    weights: Weights
    rate: tf.Tensor  # the clients' η in the next round, in float64
    round: tf.Tensor  # the next one, from 1
    seed: tf.Tensor  # two int64s
    optimizer: Tensors = ()
    aggregator: Tensors = ()

    def view(self, **known: Any) -> Server:
        dtype = self.weights.trainable[0].dtype
        theta, statistics = map(Vector, self.weights)
        rate, round_ = tf.cast(self.rate, dtype), tf.cast(self.round, dtype)
        return Server(theta, statistics, rate, round_, self.seed, **known)


class Broadcast(NamedTuple):
    """What the server sends to a part at the clients."""

    weights: Weights
    rate: tf.Tensor
    round: tf.Tensor
    received: Tensors = ()


class Memory(NamedTuple):
    """The flat states that a client keeps between rounds."""

    aggregator: Tensors = ()
    transform: Tensors = ()


class ClientData(NamedTuple):
    """What a client holds in one round. Step r uses batch r modulo the number of batches."""

    x: tf.Tensor  # [rows, ...]
    y: tf.Tensor  # [rows, outputs]
    factors: tf.Tensor  # [rows], on each one's loss
    share: tf.Tensor  # pᵢ = |Dᵢ| / |D|
    examples: tf.Tensor  # |Dᵢ|
    class_counts: tf.Tensor
    batches: tf.Tensor  # [batches, size] rows of x and y; NO_EXAMPLE fills up a short batch
    steps: tf.Tensor
    seed: tf.Tensor  # two int64s, for dropout, augmentation and a part's own noise
    memory: Memory = Memory()
    noise: Tensors = ()  # its noise multiplier, if it protects its examples

    def view(self, sent: Broadcast, steps: tf.Tensor, state: State, received: State) -> Client:
        """The client as a round begins. `steps` is aᵢ."""
        start, dtype = Vector(sent.weights.trainable), self.y.dtype
        return Client(
            weights=start,
            start=start,
            change=0 * start,
            statistics=Vector(sent.weights.statistics),
            state=state,
            received=received,
            rate=tf.cast(sent.rate, dtype),
            round=tf.cast(sent.round, dtype),
            steps=steps,
            share=self.share,
            examples=self.examples,
            class_counts=self.class_counts,
            seed=self.seed,
        )


class ClientResult(NamedTuple):
    """A client after its local steps.

    It sends θᵢ − θ, not θᵢ. A wide network's weights move so little that, in float32, the rounding
    of a mean of whole weights would hide the distance from centralized training (Eq. 42).
    """

    change: Tensors
    statistics: Tensors
    steps: tf.Tensor  # aᵢ
    loss: tf.Tensor  # the mean over its steps
    report: Tensors  # times pᵢ
    state: Tensors  # of its transform

    def weights(self, start: Weights) -> Weights:
        return Weights(each(tf.add, start.trainable, self.change), self.statistics)


class Layout:
    """The structure of one of a part's values, which TFF carries as a flat tuple of tensors.

    The first value fixes the structure, and every later one must have its shapes.

    Args:
        what: The value's name, for the message if one does not.
        dtype: That which Python's numbers are given.
    """

    def __init__(self, what: str, dtype: tf.DType) -> None:
        self._what, self._dtype = what, dtype
        self._lengths: Any = None  # the first value, with `_length` of each leaf
        self.specs: Tensors = ()

    @classmethod
    def like(cls, what: str, example: Vector, dtype: tf.DType) -> "Layout":
        """The layout of a vector of tensors, or of their specs."""
        layout = cls(what, dtype)
        layout._lengths, layout.specs = len(example.tensors), specs_of(example.tensors)
        return layout

    def flat(self, value: State) -> Tensors:
        items = [item for item in tf.nest.flatten(value) if item is not None]
        leaves = tf.nest.flatten([x.tensors if isinstance(x, Vector) else x for x in items])
        tensors = tuple(tf.convert_to_tensor(leaf, dtype_hint=self._dtype) for leaf in leaves)
        if self._lengths is None:
            self._lengths, self.specs = tf.nest.map_structure(_length, value), specs_of(tensors)
        if isinstance(self._lengths, Mapping) and set(self._lengths) != set(value or ()):
            raise ValueError(f"{self._what} must be a dict with the keys {list(self._lengths)}.")
        fits = all(map(tf.TensorSpec.is_compatible_with, self.specs, tensors))
        if len(tensors) != len(self.specs) or not fits:
            raise ValueError(f"{self._what} must be {_shown(self.specs)}, not {_shown(tensors)}.")
        return each(lambda tensor, spec: tf.ensure_shape(tensor, spec.shape), tensors, self.specs)

    def nested(self, tensors: Tensors) -> State:
        """The inverse of `flat`."""
        rest = iter(tensors)

        def take(length: int | str) -> State:
            if isinstance(length, int):
                return Vector(itertools.islice(rest, length))
            return next(rest) if length == "tensor" else None

        return tf.nest.map_structure(take, self._lengths)

    def checked(self, value: State) -> State:
        return self.nested(self.flat(value))


def _length(item: object) -> int | str:
    if isinstance(item, Vector):
        return len(item.tensors)
    return "none" if item is None else "tensor"


def _shown(tensors: Tensors) -> str:
    if not tensors:
        return "empty"
    types = " and ".join(sorted({tensor.dtype.name for tensor in tensors}))
    return f"{types} tensors of the shapes {', '.join(str(tensor.shape) for tensor in tensors)}"


def pair(value: Any, expected: str) -> tuple[Any, Any]:
    """A part's result, which must be two values."""
    if not (isinstance(value, tuple) and len(value) == 2):
        raise ValueError(f"{expected}, not one {type(value).__name__}.")
    return value


def size_in_bytes(specs: Tensors) -> int:
    return sum(spec.shape.num_elements() * spec.dtype.size for spec in specs)


def specs_of(tensors: Any) -> Any:
    return tf.nest.map_structure(lambda tensor: tf.TensorSpec(tensor.shape, tensor.dtype), tensors)


def block(function: Callable[..., Any], *specs: Any) -> tuple[tff.Computation, Any]:
    """A function of tensors as a TFF computation, and the specs of its result.

    It is traced by `tf.function`, whose loops both runtimes can import. In TFF's own graph, a
    model's `x == 0` would also compare objects, not values.
    """
    traced = tf.function(function, autograph=False).get_concrete_function(*specs)

    def call(given: Any) -> Any:
        # A part may read tensors from outside, which TFF's graph can only hold as constants.
        if any(tensor.dtype == tf.resource for tensor in traced.captured_inputs):
            raise ValueError("a tf.Variable cannot be part of the round. Keep it in a state.")
        traced.set_external_captures([tf.constant(t.numpy()) for t in traced.captured_inputs])
        return traced(*tf.nest.pack_sequence_as(specs, tf.nest.flatten(given)))

    given = stack.tensorflow_to_type(specs if len(specs) > 1 else specs[0])
    return stack.tensorflow_computation(call, given), specs_of(traced.structured_outputs)


def each(function: Callable[..., tf.Tensor], *parts: Tensors) -> Tensors:
    """Applies a function to parameter vectors, tensor by tensor."""
    return tuple(function(*tensors) for tensors in zip(*parts, strict=True))


def flattened(vector: Tensors | Vector) -> tf.Tensor:
    return tf.concat([tf.reshape(tensor, [-1]) for tensor in vector], axis=0)


def unflattened(flat: tf.Tensor, like: Tensors | Vector) -> Tensors:
    parts = tf.split(flat, [tensor.shape.num_elements() for tensor in like])
    return tuple(tf.reshape(part, x.shape) for part, x in zip(parts, like, strict=True))


def norm(vector: Tensors | Vector) -> tf.Tensor:
    return tf.sqrt(2 * tf.add_n([tf.nn.l2_loss(tensor) for tensor in vector]))


def distance(first: Tensors, second: Tensors) -> tf.Tensor:
    return norm(each(tf.subtract, first, second))
