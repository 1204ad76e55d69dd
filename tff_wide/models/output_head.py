"""Gets the logits out of a model that ends in probabilities."""

import enum
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from tff_wide.backend import tf
from tff_wide.errors import UserError

_RELABELS = ("Identity", "Reshape", "Squeeze", "ExpandDims", "EnsureShape", "Cast")
_UNBOUNDED = ("BiasAdd", "MatMul", "LogSoftmax")
_SMALLEST_PROBABILITY = 1e-30
_PROBES = 4


class Head(enum.Enum):
    """How a model's outputs stand to its logits."""

    LOGITS = enum.auto()
    ACTIVATION = enum.auto()  # its last operation is a softmax or a sigmoid, which is skipped
    DISTRIBUTION = enum.auto()  # probabilities that sum to 1, made in some other way
    PROBABILITIES = enum.auto()  # one for each output, made in some other way


def find_head(function: Callable[..., tf.Tensor], theta: Sequence[tf.Tensor], x: tf.Tensor) -> Head:
    """Reads the head off the model's graph or, failing that, off its values at random weights.

    Args:
        function: The model, traced as (θ, inputs) → outputs.
        theta: Its trainable weights.
        x: A few inputs that it accepts.
    """
    outputs = function.structured_outputs  # type: ignore[attr-defined]
    if _last_operation(outputs).type in _UNBOUNDED:
        return Head.LOGITS
    if _last_operation(outputs).type == "Softmax" and outputs.shape[-1] == 1:
        raise UserError("--model ends in a softmax over one unit, which is always 1. Use sigmoid.")
    if _before_activation(outputs) is not None:
        return Head.ACTIVATION
    values = np.concatenate([function(moved, x) for moved in _perturbed(theta)])
    values = values[np.isfinite(values).all(axis=1)]
    if not values.size or values.min() < 0 or values.max() > 1 + 1e-6:
        return Head.LOGITS
    sums_to_one = values.shape[1] > 1 and np.allclose(values.sum(axis=1), 1, atol=1e-3)
    return Head.DISTRIBUTION if sums_to_one else Head.PROBABILITIES


def is_bounded(
    function: Callable[..., tf.Tensor], theta: Sequence[tf.Tensor], x: tf.Tensor
) -> bool:
    """Whether the outputs stay above −1 at weights far from θ. It takes `find_head`'s arguments."""
    if _last_operation(function.structured_outputs).type in _UNBOUNDED:  # type: ignore[attr-defined]
        return False
    far = (tuple(10 * w for w in moved) for moved in _perturbed(theta))
    return not any((function(moved, x).numpy() < -1 - 1e-6).any() for moved in far)


def logits(head: Head, outputs: tf.Tensor) -> tf.Tensor:
    """[examples, classes]. One unit z gives (0, z), whose softmax is (1 − σ(z), σ(z)).

    Under `Head.ACTIVATION`, `outputs` must belong to a graph.
    """
    if head is Head.ACTIVATION:
        before = _before_activation(outputs)
        if before is None:
            raise UserError("--model changes its probabilities after its last softmax or sigmoid.")
        outputs = tf.cast(tf.reshape(before, [-1, outputs.shape[-1]]), outputs.dtype)
    elif head is Head.DISTRIBUTION:
        outputs = _log(outputs)
    elif head is Head.PROBABILITIES:
        outputs = _log(outputs) - _log(1 - outputs)
    if outputs.shape[1:] == [1]:
        return tf.concat([tf.zeros_like(outputs), outputs], axis=1)
    return outputs


def _last_operation(outputs: tf.Tensor) -> tf.Operation:
    operation = outputs.op
    while operation.type in _RELABELS:
        operation = operation.inputs[0].op
    return operation


def _before_activation(outputs: tf.Tensor) -> tf.Tensor | None:
    last = _last_operation(outputs)
    over_classes = last.type == "Softmax" and last.inputs[0].shape[-1] == outputs.shape[1]
    return last.inputs[0] if over_classes or last.type == "Sigmoid" else None


def _perturbed(theta: Sequence[tf.Tensor]) -> Iterator[tuple[tf.Tensor, ...]]:
    """Weights far to both sides of θ, at which an unbounded output leaves [0, 1]."""
    rng = np.random.default_rng(0)
    for _ in range(_PROBES):
        steps = [3 * rng.normal(size=w.shape) / math.sqrt(math.prod(w.shape[:-1])) for w in theta]
        for sign in (1, -1):
            yield tuple(w + sign * step for w, step in zip(theta, steps, strict=True))


def _log(probabilities: tf.Tensor) -> tf.Tensor:
    return tf.math.log(tf.maximum(probabilities, _SMALLEST_PROBABILITY))
