import dataclasses

import numpy as np
import pytest

from tests import user_models
from tests.helpers import flat, random_data, traced_operations, trained
from tests.tff_wide.models.common import SEED, before_head, layers, network_of, settings_for
from tff_wide.backend import tf
from tff_wide.errors import UserError

IMAGES = random_data((6, 6, 3))


def ids(high=9, **changes):
    data, rng = random_data(), np.random.default_rng(0)
    drawn = {
        x: rng.integers(high, size=getattr(data, x).shape) * 1.0 for x in ("x_train", "x_test")
    }
    return dataclasses.replace(data, **drawn | changes)


def noisy(x):
    return x + tf.random.normal(tf.shape(x), dtype=x.dtype)


class Scaled(layers.Layer):
    def __init__(self, **options):
        super().__init__(name="culprit")
        self.scale = self.add_weight("scale", (), initializer="ones", **options)

    def call(self, x):
        return x / 5**0.5 * self.scale


def culprit(function):
    return lambda: layers.Lambda(function, name="culprit")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (culprit(lambda x: tf.cond(x[0, 0] > 0, lambda: noisy(x), lambda: x)), "Random"),
        (culprit(lambda x: tf.function(lambda y: tf.function(noisy)(y))(x)), "Random"),
        (culprit(lambda x: tf.map_fn(noisy, x)), "Random"),
        (culprit(lambda x, training: x if training else noisy(x)), "Random"),
        (culprit(lambda x: x + np.random.normal()), "np.random"),
        (lambda: Scaled(constraint=tf.keras.constraints.NonNeg()), "constraint"),
    ],
)
def test_what_would_train_wrongly_is_refused(make, message):
    with pytest.raises(UserError, match=f"'culprit'.*{message}"):
        network_of(before_head(lambda k: [make()]))


@pytest.mark.parametrize(
    "make",
    [
        lambda: layers.Rescaling(1 / 255, name="culprit"),
        lambda: layers.Normalization(mean=120.0, variance=50.0, name="culprit"),
        lambda: layers.Embedding(9, 2, name="culprit"),
        lambda: layers.Masking(0.0, name="culprit"),
        lambda: layers.RandomBrightness(0.1, name="culprit"),
        culprit(lambda x: x[:, :2] / 255),
        culprit(tf.math.log1p),
        culprit(lambda x: tf.one_hot(tf.cast(x, tf.int32), 9, dtype=x.dtype)),
    ],
)
def test_a_model_that_expects_raw_inputs_is_not_given_scaled_ones(make):
    model = before_head(lambda k: [layers.Reshape((5, 1, 1)), make()])
    with pytest.raises(UserError, match=r"'culprit'.*--input_scaling=none"):
        network_of(model, ids(), input_scaling="standardize")


def test_scaling_suits_layers_that_assume_no_units():
    first = [layers.LayerNormalization, layers.BatchNormalization, Scaled, layers.ReLU]

    def model(k, shape, outputs):
        x = tf.keras.Input(shape)
        h = layers.Concatenate()([make()(layers.GaussianNoise(0.1)(x)) for make in first])
        return tf.keras.Model(x, layers.Dense(outputs)(layers.Dense(4)(h) / 2))

    assert network_of(model, input_scaling="standardize").width == 4


def test_token_ids_are_checked_against_the_embedding():
    assert network_of(user_models.pooled_tokens, ids(), width_factor=3).width == 24
    for bad, message in [(9, "0 to 8.* to 9"), (-1, "from -1"), (0.5, "whole numbers")]:
        data = ids()
        data.x_test[-1, -1] = bad
        with pytest.raises(UserError, match=f"Embedding.*{message}"):
            network_of(user_models.pooled_tokens, data)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_augmentation_layers_follow_their_seed(dtype):
    makers = [
        layers.RandomFlip,
        lambda: layers.RandomRotation(0.2),
        lambda: layers.RandomZoom(0.2),
        lambda: layers.RandomTranslation(0.2, 0.2),
        lambda: layers.RandomContrast(0.2),
        lambda: layers.RandomBrightness(0.2),
        lambda: layers.RandomCrop(3, 3),
        lambda: layers.RandomHeight(0.5),
        lambda: layers.RandomWidth(0.5),
    ]

    def model(k, shape, outputs):
        x = tf.keras.Input(shape)
        corners = [make()(x)[:, 1, 1, :1] for make in makers]
        head = layers.Dense(outputs, kernel_initializer="identity")
        return tf.keras.Model(x, head(layers.Concatenate()(corners)))

    data = random_data((8, 8, 3), outputs=len(makers))
    data = dataclasses.replace(data, y_train=data.y_train.astype(dtype))
    network = network_of(model, data, dtype=dtype)
    x, weights = tf.constant(abs(data.x_train), dtype), network.initial_weights()
    train = tf.function(network.train, autograph=False)
    first, again, *others = (train(weights, x, SEED + i)[0].numpy() for i in (0, 0, 1, 2, 3))
    assert np.array_equal(first, again)
    assert (np.array(others) != first).any(axis=(0, 1)).all()
    assert len(network.modal_layers) == len(makers)
    np.testing.assert_allclose(network.predict(weights, x), network.model(x, training=False))


def test_a_model_with_augmentation_trains():
    model = before_head(lambda k: [layers.RandomFlip(), layers.RandomCrop(4, 4)])
    network = network_of(model, IMAGES)
    theta = flat(trained(settings_for(model), IMAGES, network).state.weights.trainable)
    assert 0 < np.abs(theta - flat(network.model.get_weights())).max() < 10


def test_layer_normalization_avoids_the_kernel_that_is_not_thread_safe():
    model = before_head(lambda k: [layers.LayerNormalization()])
    data = dataclasses.replace(IMAGES, y_train=IMAGES.y_train.astype("float32"))
    network, x = network_of(model, data, dtype="float32"), data.x_test.astype("float32")
    assert not any("FusedBatchNorm" in kind for kind in traced_operations(network))
    outputs = network.predict(network.initial_weights(), x)
    np.testing.assert_allclose(outputs, network.model(x), atol=1e-5)


def test_a_built_model_is_refused_for_its_function():
    with pytest.raises(UserError, match="Give a function"):
        network_of(user_models.plain(1, (5,), 3))


@pytest.mark.parametrize("kind", ["cell", "distributed", "option"])
def test_dropout_in_a_loop_has_the_masks_that_keras_gives_it(keras, kind):
    class Cell(keras.layers.Layer):
        def __init__(self):
            super().__init__()
            self.state_size, self.dropout = 32, keras.layers.Dropout(0.5)

        def call(self, x, states, training=None):
            return self.dropout(x, training=training), states

    def model(k, shape, outputs):
        options = {"kernel_initializer": "identity", "recurrent_initializer": "zeros"}
        steps = {
            "cell": lambda: keras.layers.RNN(Cell(), return_sequences=True),
            "distributed": lambda: keras.layers.TimeDistributed(keras.layers.Dropout(0.5)),
            "option": lambda: keras.layers.SimpleRNN(
                32, dropout=0.5, return_sequences=True, **options
            ),
        }
        head = keras.layers.Dense(outputs, kernel_initializer="identity")
        return keras.Sequential([keras.Input(shape), steps[kind](), keras.layers.Flatten(), head])

    data = random_data((4, 32), outputs=128)
    network = network_of(model, data)
    train, ones = tf.function(network.train, autograph=False), tf.ones((1, 4, 32), tf.float64)
    first, again = (train(network.initial_weights(), ones, SEED)[0].numpy() for _ in range(2))
    assert np.array_equal(first, again) and 0.3 < (first == 0).mean() < 0.7
    in_fit = tf.function(lambda: network.model(ones, training=True), autograph=False)().numpy()
    ours, theirs = (len(np.unique(f.reshape(4, 32), axis=0)) for f in (first, in_fit))
    assert ours == theirs and (ours == 4 or kind == "option")
    assert network.modal_layers and trained(settings_for(model), data, network).round == 1
