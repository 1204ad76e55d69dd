"""The clients' optimizers that have state. It starts at zero in each round."""

from collections.abc import Callable
from typing import NamedTuple

from tff_wide.backend import tf
from tff_wide.models.network import Tensors
from tff_wide.settings import TrainingSettings

_BETA1, _BETA2, _EPSILON = 0.9, 0.999, 1e-8


class Optimizer(NamedTuple):
    """`direction(gradient, moments, step from 1)` gives d of θ ← θ − ηd, and the next moments."""

    moments: int
    direction: Callable[[tf.Tensor, Tensors, tf.Tensor], tuple[tf.Tensor, Tensors]]


def optimizer(settings: TrainingSettings) -> Optimizer | None:
    """None is plain SGD."""

    def momentum(gradient: tf.Tensor, moments: Tensors, _: tf.Tensor) -> tuple[tf.Tensor, Tensors]:
        velocity = moments[0] * settings.momentum + gradient
        return velocity, (velocity,)

    if settings.adam:
        return Optimizer(2, _adam)
    return Optimizer(1, momentum) if settings.momentum else None


def _adam(gradient: tf.Tensor, moments: Tensors, step: tf.Tensor) -> tuple[tf.Tensor, Tensors]:
    """Kingma and Ba (2015), Algorithm 1."""
    first = moments[0] * _BETA1 + gradient * (1 - _BETA1)
    second = moments[1] * _BETA2 + gradient * gradient * (1 - _BETA2)
    bias1, bias2 = (tf.cast(1 - _power(beta, step), gradient.dtype) for beta in (_BETA1, _BETA2))
    return first / bias1 / (tf.sqrt(second / bias2) + _EPSILON), (first, second)


def effective_steps(settings: TrainingSettings, steps: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """How many times ηg a client would move under a constant gradient g: aᵢ of Wang et al. (2020).

    Without momentum it is the number of steps.
    """
    beta, count = settings.momentum, tf.cast(steps, tf.float64)
    if beta:
        count = (count - beta * (1 - _power(beta, steps)) / (1 - beta)) / (1 - beta)
    return tf.cast(count, dtype)


def _power(base: float, exponent: tf.Tensor) -> tf.Tensor:
    return tf.pow(tf.constant(base, tf.float64), tf.cast(exponent, tf.float64))
