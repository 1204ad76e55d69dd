import functools

import cloudpickle
import numpy as np
import pytest

from tests import user_models
from tests.tff_wide.models.common import before_head, layers, settings_for
from tff_wide.backend import tf
from tff_wide.models import first_release, hashing, keras_models


def digest(function, shape=(6, 2), **changes):
    return hashing.digest(keras_models.sketch_model(settings_for(function, **changes), shape, 3))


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
    lambda: layers.Conv1D(2, 1, padding="same"),
    lambda: layers.Conv1D(2, 1, padding="same", dilation_rate=2),
    lambda: layers.MaxPool1D(2, strides=3),
    lambda: layers.MaxPool1D(2, strides=4),
    lambda: layers.Dense(2),
    lambda: layers.Dense(2, trainable=False),
    lambda: layers.Dense(2, kernel_initializer=tf.keras.initializers.RandomNormal(stddev=1.0)),
    lambda: layers.Dense(2, kernel_initializer=tf.keras.initializers.RandomNormal(stddev=2.0)),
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
    assert len(set(map(digest, models))) == len(models)


def test_names_comments_and_pickling_do_not_count():
    def with_layer(body):
        return before_head(lambda k: [custom(body)])

    first = with_layer("return tf.sin(x)")
    second = with_layer('"""Waves."""\n\n  y = tf.sin( x )  # renamed\n  return y')
    travelled = cloudpickle.loads(cloudpickle.dumps(first))
    assert digest(first) == digest(second, seed=1, dtype="float32") == digest(travelled)


def test_a_sketch_has_the_hash_of_its_model():
    settings = settings_for(before_head(lambda k: [layers.Embedding(2**18, 4)]))
    built = keras_models.build_model(settings, (5,), 3)
    assert hashing.digest(built) == digest(settings.model, (5,))


def test_the_hash_is_the_same_under_every_python_and_keras():
    assert (
        digest(user_models.assorted)
        == "f72e054eaf3ef9efff0b4080790a58ee7f0d794c7706d4fd5b910b1dc6a43595"
    )


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("noisy", "9cd08aa6842ab7d4a4c5afcbbb97aab653f6021f6d4efecc533deca4724da8e9"),
        ("unusual", "e49acb99525cf1621c9640ce5105c03957397af0e33c018c5fe841364f9cab7a"),
        ("tokens", "0a446d2c84f75b842f0fedabcbba364e98a6a040ab7d8b447559f3194cdd60dc"),
    ],
)
def test_the_first_releases_hashes(name, expected):
    settings = settings_for(f"tests.user_models:{name}", dtype="float32")
    assert first_release.digest(keras_models.sketch_model(settings, (5,), 3)) == expected
