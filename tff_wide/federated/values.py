"""The values that a round passes around, and the server's update."""

from collections.abc import Callable
from typing import NamedTuple

from tff_wide.backend import tf
from tff_wide.models.network import Tensors, Weights
from tff_wide.settings import TrainingSettings

_ADAM_BETA2 = 0.99
_ADAM_EPSILON = 1e-3


class ServerState(NamedTuple):
    """The global model and the algorithm's memory. Parts that it does not use are empty."""

    weights: Weights
    momentum: Tensors = ()
    second_moment: Tensors = ()
    control: Tensors = ()  # SCAFFOLD's c = Σ pᵢ cᵢ


class ClientData(NamedTuple):
    """What a client holds in one round. Step r uses batch r modulo the number of batches."""

    x: tf.Tensor  # [batches, examples, ...]
    y: tf.Tensor  # [batches, examples, outputs]
    share: tf.Tensor  # pᵢ = |Dᵢ| / |D|
    seed: tf.Tensor  # two int64s, for dropout
    control: Tensors = ()  # SCAFFOLD's cᵢ


class ClientResult(NamedTuple):
    """A client after its local steps.

    It sends θᵢ − θ, not θᵢ. A wide network's weights move so little that, in float32, the rounding
    of a mean of whole weights would hide the distance from centralized training (Eq. 42).
    """

    change: Tensors
    statistics: Tensors
    control: Tensors

    def weights(self, start: Weights) -> Weights:
        return Weights(each(tf.add, start.trainable, self.change), self.statistics)


def initial_state(weights: Weights, settings: TrainingSettings) -> ServerState:
    def zeros_for(*algorithms: str) -> Tensors:
        return each(tf.zeros_like, weights.trainable) if settings.algorithm in algorithms else ()

    return ServerState(
        weights, zeros_for("fedavgm", "fedadam"), zeros_for("fedadam"), zeros_for("scaffold")
    )


def server_update(
    settings: TrainingSettings,
    state: ServerState,
    change: Tensors,
    statistics: Tensors,
    control_change: Tensors,
) -> ServerState:
    """The next global model. FedAvg and FedProx add the clients' mean change (Eq. 10)."""
    rate, beta = (
        settings.options.get("server_learning_rate", 0),
        settings.options.get("server_momentum", 0),
    )
    direction = change
    if settings.algorithm == "scaffold":
        state = state._replace(control=each(tf.add, state.control, control_change))
    elif settings.algorithm == "fedavgm":
        direction = each(lambda m, d: m * beta + d, state.momentum, change)
        state = state._replace(momentum=direction)
    elif settings.algorithm == "fedadam":
        first = each(lambda m, d: m * beta + d * (1 - beta), state.momentum, change)
        second = each(
            lambda v, d: v * _ADAM_BETA2 + d * d * (1 - _ADAM_BETA2), state.second_moment, change
        )
        direction = each(lambda m, v: m / (tf.sqrt(v) + _ADAM_EPSILON), first, second)
        state = state._replace(momentum=first, second_moment=second)
    if rate:
        direction = each(lambda d: d * rate, direction)
    theta = each(tf.add, state.weights.trainable, direction)
    return state._replace(weights=Weights(theta, statistics))


def each(function: Callable[..., tf.Tensor], *parts: Tensors) -> Tensors:
    """Applies a function to parameter vectors, tensor by tensor."""
    return tuple(function(*tensors) for tensors in zip(*parts, strict=True))


def norm(vector: Tensors) -> tf.Tensor:
    return tf.sqrt(2 * tf.add_n([tf.nn.l2_loss(tensor) for tensor in vector]))


def distance(first: Tensors, second: Tensors) -> tf.Tensor:
    return norm(each(tf.subtract, first, second))
