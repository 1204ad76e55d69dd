"""What a model computes at fixed weights, which shows the edits that its hash cannot see."""

import math
from collections.abc import Sequence

import numpy as np

from tff_wide.backend import tf
from tff_wide.models.adapters import Model, Variable
from tff_wide.models.layer_kinds import all_layers
from tff_wide.models.stateless import StatelessModel

_ROWS, _NUMBERS = 8, 16


def fingerprint(model: Model, input_shape: tuple[int, ...]) -> list[float]:
    """Some outputs in inference, for weights and rows that depend only on their shapes."""
    rng = np.random.RandomState(0)  # whose stream NumPy never changes
    x = tf.constant(rng.randint(2, size=(_ROWS, *input_shape)), model.dtype)  # suits token ids too

    def drawn(weight: Variable) -> tf.Tensor:
        values = rng.normal(0, math.prod(weight.shape[:-1]) ** -0.5, weight.shape)
        return tf.cast(abs(values) if "variance" in weight.name else values, weight.dtype)

    weights = [weight for weight in model.weights if tf.as_dtype(weight.dtype).is_floating]
    try:
        forward = StatelessModel(model, weights, (), {})(list(map(drawn, weights)), x, None, False)
    except tf.errors.InvalidArgumentError:  # it asserts something of its rows or its weights
        return []
    outputs = np.asarray(tf.cast(tf.nest.flatten(forward.outputs)[0], tf.float64))
    return np.nan_to_num(outputs.T.ravel()[:_NUMBERS], posinf=0, neginf=0).tolist()


def differs(model: Model, input_shape: tuple[int, ...], stored: Sequence[float] | None) -> bool:
    """Whether a stored fingerprint is another model's, beyond any machine's rounding."""
    if stored is None:
        return False
    coarse = any("16" in str(layer.compute_dtype) for layer in all_layers(model))
    own, tolerance = fingerprint(model, input_shape), 0.1 if coarse else 1e-3
    return len(own) != len(stored) or math.dist(own, stored) > tolerance * math.hypot(*stored)
