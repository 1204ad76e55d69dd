"""Models as users write them, good and bad."""

import os
import signal
from functools import partial

from tff_wide.backend import tf

layers = tf.keras.layers


def _around(*middle, k, outputs, last=None):
    first = [layers.Flatten(), layers.Dense(4 * k, "tanh")]
    return tf.keras.Sequential([*first, *middle, layers.Dense(outputs, last, name="head")])


def plain(k, shape, outputs):
    return _around(layers.Dense(6 * k, "relu"), k=k, outputs=outputs)


def noisy(k, shape, outputs):
    middle = layers.BatchNormalization(), layers.Dropout(0.3), layers.GaussianNoise(0.1)
    return _around(*middle, k=k, outputs=outputs)


def dropout(k, shape, outputs):
    return _around(layers.Dropout(0.5), k=k, outputs=outputs)


def unusual(k, shape, outputs):
    """Shared, frozen, normalizing and position-wise layers, which have no layer-wise kernel."""
    x = inputs = tf.keras.Input(shape)
    x = layers.Dense(4, "tanh")(layers.Reshape((-1, 1))(x))
    x = layers.Flatten()(layers.Conv1D(3, 2)(x))
    x = layers.LayerNormalization()(layers.Dense(4, trainable=False)(x))
    shared = layers.Dense(4, "tanh")
    return tf.keras.Model(inputs, layers.Dense(outputs, use_bias=False)(shared(shared(x))))


class Subclassed(tf.keras.Model):
    def __init__(self, k, shape, outputs):
        super().__init__()
        self.head, self.hidden = layers.Dense(outputs), layers.Dense(5 * k, "relu")

    def call(self, x):
        return self.head(self.hidden(x))


class Polynomial(layers.Layer):
    def build(self, shape):
        self.terms = [self.add_weight(f"c{i}", (), initializer="ones") for i in range(2)]

    def call(self, x):
        return self.terms[0] + self.terms[1] * x


def normalized(k, shape, outputs):
    return _around(layers.Normalization(mean=0.5, variance=2.0), Polynomial(), k=k, outputs=outputs)


def recurrent(k, shape, outputs):
    return tf.keras.Sequential([layers.Reshape((5, 1)), layers.LSTM(2 * k), layers.Dense(outputs)])


def closure(k, shape, outputs):
    scale = tf.ones(4 * k, tf.float64)
    return _around(layers.Lambda(lambda x: x * scale, name="culprit"), k=k, outputs=outputs)


def embedding(k, shape, outputs):
    return tf.keras.Sequential(
        [layers.Embedding(9, k, input_length=5), layers.Flatten(), layers.Dense(outputs)]
    )


def two_heads(k, shape, outputs):
    x = tf.keras.Input(shape)
    return tf.keras.Model(x, [layers.Dense(outputs)(x), layers.Dense(outputs)(x)])


class Counter(layers.Layer):
    def build(self, shape):
        self.calls = self.add_weight("calls", (), initializer="zeros", trainable=False)

    def call(self, x):
        self.calls.assign_add(1.0)
        return x


def counting(k, shape, outputs):
    return _around(Counter(name="culprit"), k=k, outputs=outputs)


def unseeded(k, shape, outputs):
    noise = layers.Lambda(
        lambda x: x + tf.random.normal(tf.shape(x), dtype=x.dtype), name="culprit"
    )
    return _around(noise, k=k, outputs=outputs)


def softmax(k, shape, outputs):
    return _around(k=k, outputs=outputs, last="softmax")


def wrong_outputs(k, shape, outputs):
    return _around(k=k, outputs=outputs + 1)


def fragile(k, shape, outputs):
    """Raises at width factor 2, and takes its process down at 3."""
    if k == 3:
        os.kill(os.getpid(), signal.SIGKILL)
    if k == 2:
        raise ValueError("<b>no such width</b>")
    return plain(k, shape, outputs)


def _stack(shape, *stack):
    return tf.keras.Sequential([tf.keras.Input(shape), *stack])


def tokens(k, shape, outputs):
    embedding = layers.Embedding(9, 4, mask_zero=True, name="words")
    return _stack(shape, embedding, layers.LSTM(8 * k), layers.Dense(outputs))


def pooled_tokens(k, shape, outputs):
    pool = layers.GlobalAveragePooling1D()
    return _stack(shape, layers.Embedding(9, 8 * k), pool, layers.Dense(outputs))


def sigmoid_unit(k, shape, outputs):
    return _around(k=k, outputs=1, last="sigmoid")


def sigmoid_each(k, shape, outputs):
    return _around(k=k, outputs=outputs, last="sigmoid")


def upsampling(k, shape, outputs):
    grow = layers.Conv1DTranspose(4 * k, 2, use_bias=False)
    return _stack(shape, layers.Reshape((-1, 1)), grow, layers.Flatten(), layers.Dense(outputs))


class Gate(layers.Layer):
    """Code in the forms whose bytecode differs most between Python versions."""

    LEAK = 0.25

    def __init__(self, units, power=2, **options):
        super().__init__(**options)
        self.units, self._power = units, power

    def build(self, shape):
        super().build(shape)
        self.matrix = self.add_weight(name="matrix", shape=(shape[-1], self.units))

    def call(self, x, training=None):
        terms = [(x[:, 0:] @ self.matrix) ** p / (p + 1) for p in range(1, self._power + 1)]
        with tf.name_scope(f"gate{len(terms)}"):
            if training is not None and len(terms) > 3 or self.units in {1, 2}:  # noqa: RUF021
                return -terms[0]
        return tf.add_n(terms) * self.LEAK - tf.reduce_mean(x, axis=-1, keepdims=True)


def assorted(k, shape, outputs):
    """Many kinds of layer, option and wiring, for sequences of shape (6, 2)."""
    x = inputs = tf.keras.Input(shape)
    x = layers.Conv1D(4 * k, 2, strides=2, activation=partial(tf.nn.leaky_relu, alpha=0.1))(x)
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 2 * k)(x, x))
    x = layers.Bidirectional(layers.GRU(4 * k))(layers.Dropout(0.1)(x))
    x = layers.Lambda(lambda h: tf.tanh(h) * k)(layers.BatchNormalization()(x))
    return tf.keras.Model(inputs, layers.Dense(outputs, "softmax")(Gate(4 * k)(x[:, 1:] / 2)))
