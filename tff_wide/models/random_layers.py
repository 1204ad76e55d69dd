"""Seeds Keras's dropout, noise and augmentation layers."""

import contextlib
import inspect
import itertools
from collections.abc import Iterator
from typing import Any

from tff_wide.backend import tf
from tff_wide.errors import UserError

_AMOUNTS = ("rate", "stddev", "dropout", "recurrent_dropout", "_dropout")


def has_generator(layer: tf.keras.layers.Layer) -> bool:
    return "_random_generator" in vars(layer)


def is_noisy(layer: tf.keras.layers.Layer) -> bool:
    """Whether the layer draws random numbers in training."""
    amounts = [getattr(layer, name, None) for name in _AMOUNTS]
    amounts = [amount for amount in amounts if isinstance(amount, int | float)]
    return has_generator(layer) and (any(amounts) or not amounts)


@contextlib.contextmanager
def float32_draws() -> Iterator[None]:
    """Lets RandomRotation and its kin be built in float64. They take their draws to be float32."""
    backend: Any = inspect.getmodule(tf.keras.backend.dropout)
    draw = backend.RandomGenerator.random_uniform

    def random_uniform(
        self: Any,
        shape: Any,
        minval: Any = 0.0,
        maxval: Any = None,
        dtype: Any = None,
        nonce: Any = None,
    ) -> tf.Tensor:
        return draw(self, shape, minval, maxval, dtype or "float32", nonce)

    # An initializer names its dtype, so θ⁰ is not affected.
    backend.RandomGenerator.random_uniform = random_uniform
    try:
        yield
    finally:
        backend.RandomGenerator.random_uniform = draw


class StatelessNoise:
    """Stands in for a Keras layer's random generator; each draw gets its own seed."""

    def __init__(self, seed: Any) -> None:
        self._seeds = (tf.random.fold_in(seed, draw) for draw in itertools.count())

    def make_seed_for_stateless_op(self) -> tf.Tensor:
        return next(self._seeds)

    def dropout(self, inputs: tf.Tensor, rate: float, noise_shape: Any = None) -> tf.Tensor:
        seed = next(self._seeds)
        return tf.nn.experimental.stateless_dropout(inputs, rate, seed, "philox", noise_shape)

    def random_normal(
        self, shape: Any, mean: float = 0.0, stddev: float = 1.0, dtype: Any = "float32"
    ) -> tf.Tensor:
        return tf.random.stateless_normal(shape, next(self._seeds), mean, stddev, dtype)

    def random_uniform(
        self, shape: Any, minval: float = 0, maxval: float | None = None, dtype: Any = "float32"
    ) -> tf.Tensor:
        return tf.random.stateless_uniform(shape, next(self._seeds), minval, maxval, dtype)

    def __getattr__(self, name: str) -> Any:
        raise UserError(f"it draws random numbers through {name}, which cannot be seeded")
