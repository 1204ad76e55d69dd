import functools

import numpy as np
import pytest

from tests import user_models
from tests.tff_wide.models.common import all_differ, before_head, layers, settings_for
from tff_wide.backend import tf
from tff_wide.models import keras_models
from tff_wide.models.fingerprint import agree, fingerprint


def wired(choose):
    def model(k, shape, outputs):
        x = tf.keras.Input(shape)
        first = layers.Dense(2)(x)
        return tf.keras.Model(x, layers.Dense(2)(first) + choose(x, first))

    return model


def custom(body, power=2):
    """A layer whose class has no source file, as in a notebook."""
    scope = {"tf": tf, "__name__": "__main__", "SCALE": power}
    exec(f"class Own(tf.keras.layers.Layer):\n def call(self, x):\n  {body}", scope)
    return scope["Own"]()


def leaky(alpha):
    return layers.Dense(2, functools.partial(tf.nn.leaky_relu, alpha=alpha))


def times(factor):
    return layers.Lambda(lambda x: x * factor)


LAYERS = [
    lambda: layers.Conv1D(2, 2, padding="same"),
    lambda: layers.Conv1D(2, 2, padding="same", dilation_rate=2),
    lambda: layers.MaxPool1D(2, strides=3),
    lambda: layers.MaxPool1D(2, strides=4),
    lambda: layers.Dense(2),
    lambda: layers.Dense(2, trainable=False),
    lambda: layers.Dense(2, kernel_regularizer=tf.keras.regularizers.L2(1e-6)),
    lambda: layers.Dense(2, kernel_regularizer=tf.keras.regularizers.L2(2e-6)),
    lambda: layers.Dropout(0.1),
    lambda: layers.Dropout(0.11),
    lambda: layers.BatchNormalization(momentum=0.99),
    lambda: layers.BatchNormalization(momentum=0.9),
    lambda: layers.ReLU(),
    lambda: layers.ReLU(6.0),
    lambda: layers.Lambda(tf.square),
    lambda: layers.GRU(2),
    lambda: layers.GRU(2, go_backwards=True),
    lambda: layers.GRU(2, dropout=0.1),
    lambda: leaky(0.1),
    lambda: leaky(0.2),
    lambda: times(2),
    lambda: times(np.array([2.0, 3])),
    lambda: times(np.array([3.0, 2])),
    lambda: custom("return x * 2 + 3"),
    lambda: custom("return x * 3 + 2"),
    lambda: custom("return x * 3 - 2"),
    lambda: custom("return tf.sin(x) * SCALE"),
    lambda: custom("return tf.cos(x) * SCALE"),
    lambda: custom("return tf.cos(x) * SCALE", power=3),
]


def test_options_code_and_wiring_all_count():
    models = [before_head(lambda k, make=make: [make()]) for make in LAYERS]
    models += [wired(lambda x, h: x), wired(lambda x, h: h)]
    models += [wired(lambda x, h: h / 2), wired(lambda x, h: h / 3)]
    assert all_differ(models, (6, 2))


def test_the_weights_and_rounding_do_not_count():
    models = [
        keras_models.construct(settings_for(user_models.assorted, **changes), (6, 2), 3)
        for changes in ({}, {"seed": 1})
    ]
    first, second = (fingerprint(model, (6, 2)) for model in models)
    assert first == second and agree(models[0], first, np.multiply(first, 1 + 1e-4))


def test_the_fingerprint_is_the_same_under_every_python_and_keras():
    settings = settings_for(user_models.assorted, dtype="float32")
    numbers = fingerprint(keras_models.construct(settings, (6, 2), 3), (6, 2))
    assert numbers[::4] == pytest.approx([-1.30659, 0.561958, -0.165354, 0.0, 0.018914], rel=1e-4)
