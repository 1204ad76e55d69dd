"""What a model computes at fixed random weights and rows, by which a stored run knows it again."""

import math
from collections.abc import Sequence

import numpy as np

from tff_wide.backend import tf
from tff_wide.models.adapters import Model, Variable
from tff_wide.models.layer_kinds import all_layers, is_a
from tff_wide.models.stateless import StatelessModel, running_statistics

_ROWS, _SUMS = 16, 4
# Of each quantity, relative to its size. Rounding can move a ReLU's input across its kink, where
# the gradient jumps.
_TOLERANCES = {
    "outputs": 1e-3,
    "training": 1e-3,
    "statistics": 1e-3,
    "penalty": 1e-3,
    "slope": 0.05,
}


def fingerprint(model: Model, input_shape: tuple[int, ...]) -> list[float]:
    """Returns a few random sums of each quantity of `_TOLERANCES`, whatever the model's weights.

    They are the outputs in inference and, of a training step, the outputs, BatchNorm's statistics,
    the penalty and the gradient. There are none if the model asserts something of its values.
    """
    rng, dtype = np.random.RandomState(0), model.dtype  # NumPy never changes this stream

    def drawn(weight: Variable) -> tf.Tensor:
        values = rng.normal(0, math.prod(weight.shape[:-1]) ** -0.5, weight.shape)
        return tf.cast(abs(values) if "variance" in weight.name else values, weight.dtype)

    def sums(*tensors: tf.Tensor) -> np.ndarray:
        values = np.concatenate([[], *(np.ravel(tf.convert_to_tensor(t)) for t in tensors)])
        parts = np.array_split(np.nan_to_num(values, posinf=0, neginf=0), _SUMS)
        return np.array([part @ rng.normal(size=len(part)) for part in parts])

    statistics = running_statistics(model)
    others = [w for w in model.weights if not any(w is s for s in statistics)]
    others = [w for w in others if tf.as_dtype(w.dtype).is_floating]
    call = StatelessModel(model, others, statistics, {})
    values = {id(weight): drawn(weight) for weight in (*others, *statistics)}
    weights, theta = list(values.values()), [values[id(w)] for w in model.trainable_weights]
    # Zeros and ones suit any model. Rows of many sizes also show where it clips or bends.
    bits = varied = rng.randint(2, size=(_ROWS, *input_shape))
    if not any(is_a(x, "Embedding", "CategoryEncoding") for x in all_layers(model)):
        varied = np.stack([rng.normal(0, s, input_shape) for s in np.geomspace(0.1, 30, _ROWS)])
        varied[::2] = abs(varied[::2])
    try:
        outputs = call(weights, tf.constant(varied, dtype), None, False).outputs
        with tf.GradientTape() as tape:
            tape.watch(theta)
            step = call(weights, tf.constant(bits, dtype), tf.constant([0, 0], tf.int64), True)
            trained = tf.cast(tf.nest.flatten(step.outputs)[0], dtype)
            penalty = tf.zeros((), dtype) if step.penalty is None else step.penalty
            loss = tf.reduce_sum(trained * rng.normal(size=trained.shape)) + penalty
        gradients = tape.gradient(loss, theta, unconnected_gradients="zero")
    except tf.errors.InvalidArgumentError:
        return []
    damped = tf.asinh(tf.cast(tf.nest.flatten(outputs)[0], dtype))
    quantities = [damped], [trained], step.statistics, [penalty], gradients
    return np.concatenate([sums(*tensors) for tensors in quantities]).tolist()


def agree(model: Model, today: Sequence[float], stored: Sequence[float]) -> bool:
    """Whether two fingerprints are the same but for a machine's rounding."""
    if len(today) != len(stored):
        return False
    has_16_bits = any("16" in str(layer.compute_dtype) for layer in all_layers(model))
    tolerances = np.maximum(list(_TOLERANCES.values()), 0.3 if has_16_bits else 0)
    new, old = (np.reshape(numbers, (-1, _SUMS)) for numbers in (today, stored))
    return all(
        math.dist(a, b) <= t * math.hypot(*b) for a, b, t in zip(new, old, tolerances, strict=False)
    )
