"""The server's state, and its update from the clients' mean."""

from tff_wide.backend import tf
from tff_wide.federated.messages import Message
from tff_wide.federated.values import ServerState, each
from tff_wide.models.network import Tensors, Weights
from tff_wide.settings import TrainingSettings


def initial_state(
    weights: Weights, width: int, settings: TrainingSettings, message: Message | None = None
) -> ServerState:
    """The state before round 1, for θ⁰ of a network of width n."""

    def zeros() -> Tensors:
        return each(tf.zeros_like, weights.trainable)

    mu = settings.method.pull(settings.options)
    return ServerState(
        weights,
        moments=tuple(zeros() for _ in range(settings.method.moments)),
        control=zeros() if settings.method.controls else (),
        rate=tf.constant(settings.rate(width), tf.float64),
        kept=message.kept() if message else (),
        pool=each(tf.constant, message.pool) if message else (),
        pull=(tf.constant(mu, tf.float64),) if mu else (),
    )


def update(
    settings: TrainingSettings,
    state: ServerState,
    change: Tensors,
    statistics: Tensors,
    control_change: Tensors,
) -> ServerState:
    """The next state. FedAvg adds the clients' mean change to θ (Eq. 10)."""
    method, rate = settings.method, state.rate * settings.learning_rate_decay
    if method.isolates:
        return state._replace(rate=rate)
    steps, moments = [], []
    for mean, *own in zip(change, *state.moments, strict=True):
        step, next_moments = method.server_step(settings.options, mean, tuple(own))
        steps.append(step)
        moments.append(next_moments)
    return state._replace(
        weights=Weights(each(tf.add, state.weights.trainable, tuple(steps)), statistics),
        moments=tuple(zip(*moments, strict=True)),
        control=each(tf.add, state.control, control_change),
        rate=rate,
    )
