"""Arithmetic on the symbolic tensors of either Keras, which a saved model holds with no code."""

import types
from typing import Any

import numpy as np

from tff_wide.backend import tf

Tensor = Any
_OF_KERAS_2 = types.SimpleNamespace(  # under the names that `keras.ops` has in Keras 3
    **{name: getattr(tf, name) for name in ("cast", "expand_dims", "reshape", "transpose")},
    **{name: getattr(tf, name) for name in ("argmax", "equal", "where", "zeros_like")},
    **{name: getattr(tf.math, name) for name in ("floor", "log", "maximum", "minimum", "sin")},
    sqrt=tf.sqrt,
    isnan=tf.math.is_nan,
    concatenate=tf.concat,
    softmax=tf.nn.softmax,
    sum=tf.reduce_sum,
    take=tf.gather,
)


class Ops:
    """`keras.ops`, with what ONNX Runtime lacks in float64 made of what it has."""

    def __init__(self, keras: Any) -> None:
        self.keras = keras
        self.native = getattr(keras, "ops", _OF_KERAS_2)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.native, name)

    def double(self, x: Tensor) -> Tensor:
        return self.cast(x, "float64")

    def joined(self, parts: list[Tensor]) -> Tensor:
        return self.concatenate(parts, axis=1) if parts[1:] else parts[0]

    def where(self, mask: Tensor, x: Tensor, other: float) -> Tensor:
        return self.native.where(mask, x, self.zeros_like(x) + other)

    def affine(self, x: Tensor, matrix: np.ndarray) -> Tensor:
        layer = self.keras.layers.Dense(matrix.shape[1], use_bias=False, dtype="float64")
        result = layer(self.double(x))
        layer.set_weights([matrix])
        return result

    def cos(self, x: Tensor) -> Tensor:
        return self.sin(x + np.pi / 2)

    def arctan2(self, sine: Tensor, cosine: Tensor) -> Tensor:
        """For a `cosine` that is not negative. Each step cubes the error."""
        length = self.maximum(self.sqrt(sine * sine + cosine * cosine), 1e-30)
        sine, cosine = sine / length, cosine / length
        angle = sine
        for _ in range(3):
            angle = angle + sine * self.cos(angle) - cosine * self.sin(angle)
        return angle
