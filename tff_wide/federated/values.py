"""The values that a round passes around, and arithmetic on parameter vectors."""

from collections.abc import Callable
from typing import NamedTuple

from tff_wide.backend import tf
from tff_wide.models.network import Tensors, Weights


class ServerState(NamedTuple):
    """The global model and the algorithm's state. Parts that it does not use are empty."""

    weights: Weights
    moments: tuple[Tensors, ...]
    control: Tensors  # c = Σ pᵢ cᵢ
    rate: tf.Tensor  # the clients' η in the next round, in float64
    kept: Tensors = ()  # by the message, between rounds
    pool: Tensors = ()  # the public inputs from which anchors are drawn
    pull: Tensors = ()  # FedProx's μ, in float64, so that one graph serves every value


class ClientData(NamedTuple):
    """What a client holds in one round. Step r uses batch r modulo the number of batches."""

    x: tf.Tensor  # [examples, ...]
    y: tf.Tensor  # [examples, outputs]
    factors: tf.Tensor  # [examples], on each one's loss
    batches: tf.Tensor  # [batches, size] rows of x and y; NO_EXAMPLE fills up a short batch
    steps: tf.Tensor
    share: tf.Tensor  # pᵢ = |Dᵢ| / |D|
    seed: tf.Tensor  # two int64s, for dropout and augmentation
    memory: Tensors = ()  # what it kept from its last round; see `memory_like`


class ClientResult(NamedTuple):
    """A client after its local steps.

    It sends θᵢ − θ, not θᵢ. A wide network's weights move so little that, in float32, the rounding
    of a mean of whole weights would hide the distance from centralized training (Eq. 42).
    """

    change: Tensors
    statistics: Tensors
    memory: Tensors

    def weights(self, start: Weights) -> Weights:
        return Weights(each(tf.add, start.trainable, self.change), self.statistics)


def each(function: Callable[..., tf.Tensor], *parts: Tensors) -> Tensors:
    """Applies a function to parameter vectors, tensor by tensor."""
    return tuple(function(*tensors) for tensors in zip(*parts, strict=True))


def flattened(vector: Tensors) -> tf.Tensor:
    return tf.concat([tf.reshape(tensor, [-1]) for tensor in vector], axis=0)


def unflattened(flat: tf.Tensor, like: Tensors) -> Tensors:
    parts = tf.split(flat, [tensor.shape.num_elements() for tensor in like])
    return each(lambda part, tensor: tf.reshape(part, tensor.shape), tuple(parts), like)


def norm(vector: Tensors) -> tf.Tensor:
    return tf.sqrt(2 * tf.add_n([tf.nn.l2_loss(tensor) for tensor in vector]))


def distance(first: Tensors, second: Tensors) -> tf.Tensor:
    return norm(each(tf.subtract, first, second))
