"""Regularizers and `add_loss`, in both versions of Keras."""

import numpy as np
import pandas as pd
import pytest

import analysis
from analysis import Settings, UserError
from tests.helpers import flat, random_data, trained
from tests.tff_wide.models.common import all_differ, keras_step, network_of, settings_for
from tff_wide.backend import tf
from tff_wide.storage.run_folder import RunFolder

ONE_CLIENT = random_data(sizes=(12,))
STEP = settings_for("fnn", local_steps=1, batch_size=0, learning_rate=0.125)


def dense(keras, **options):
    return lambda k, shape, outputs: keras.Sequential(
        [keras.layers.Dense(4, "tanh", **options), keras.layers.Dense(outputs, **options)]
    )


def decayed(keras, strength):
    """Both versions keep only a float32's digits of some strengths."""

    def build(k, shape, outputs):
        l2 = keras.regularizers.L2(strength)
        return dense(keras, kernel_regularizer=l2, bias_regularizer=l2)(k, shape, outputs)

    return build


def final(settings, data, network):
    return flat(network.to_keras(trained(settings, data, network).state.weights))


def test_every_kind_of_penalty_gives_keras_own_step(keras):
    class Own(keras.layers.Layer):
        def build(self, shape):
            self.scale = self.add_weight(
                name="scale", shape=shape[1:], regularizer=lambda w: tf.reduce_sum(w**4)
            )

        def call(self, x, training=None):
            if training:
                self.add_loss(tf.reduce_mean(x**2) / 8)
            return x * self.scale

    def model(k, shape, outputs):
        layers, x = keras.layers, keras.Input(shape)
        shared = layers.Dense(5, "tanh", kernel_regularizer="l1", activity_regularizer="l2")
        h = layers.Dense(4, kernel_regularizer="l2", trainable=False)(Own()(shared(shared(x))))
        head = layers.Dense(outputs, "softmax", activity_regularizer="l2")
        model = keras.Model(x, head(layers.ActivityRegularization(l1=0.5)(h)))
        if keras is tf.keras:  # Keras 3 has dropped these two forms
            model.add_loss(tf.reduce_mean(h**2))
            model.add_loss(lambda: tf.reduce_sum(head.kernel**2))
        return model

    network = network_of(model, ONE_CLIENT)
    ours = final(STEP, ONE_CLIENT, network)
    np.testing.assert_allclose(ours, keras_step(network, ONE_CLIENT), rtol=0, atol=1e-13)


def test_l2_is_weight_decay_and_shares_no_other_strengths_trace(keras, blobs, tmp_path):
    settings = Settings(dataset=blobs, partition="natural", dtype="float64", rounds=2, batch_size=4)
    settings = settings.replace(class_weight="0:3", personalize="head", personalize_steps=2)

    def run(name, **changes):
        analysis.train(settings.replace(**changes), tmp_path / name)
        assert RunFolder(tmp_path / name).config().compiled
        losses = pd.read_csv(tmp_path / name / "metrics.csv")[["train_loss", "test_loss"]]
        personal = np.load(tmp_path / name / "test_outputs.npz")["personal_outputs"]
        return flat(np.load(tmp_path / name / "final_weights.npz").values(), [losses, personal])

    expected = run("decay", model=dense(keras), weight_decay=2**-3)
    np.testing.assert_allclose(run("l2", model=decayed(keras, 2**-4)), expected, rtol=0, atol=1e-13)
    near = [settings.replace(model=decayed(keras, 2**-4 + step)) for step in (0, 0, 2**-26)]
    first, same, other = (analysis.Experiment(one).architecture for one in near)
    assert first == same != other


def test_a_penalty_is_clipped_with_the_loss(keras):
    network = network_of(decayed(keras, 4.0), ONE_CLIENT)
    start = flat(network.model.get_weights())
    clipped = settings_for("fnn", local_steps=1, batch_size=0, learning_rate=1, clip_norm=0.5)
    ours, step = final(clipped, ONE_CLIENT, network), keras_step(network, ONE_CLIENT) - start
    np.testing.assert_allclose(ours - start, 0.5 * step / np.linalg.norm(step), rtol=0, atol=1e-13)


def test_shortcuts_and_the_theory_notice_a_penalty(keras, blobs, tmp_path):
    active = dense(keras, activity_regularizer="l2")
    settings = Settings(dataset=blobs, model=active, loss="mse", batch_size=0, eta0=1, rounds=1)
    analysis.train(settings, tmp_path / "run")
    assert not RunFolder(tmp_path / "run").config().compiled  # its batches would be filled up
    with pytest.raises(UserError, match="regularizer or add_loss"):
        analysis.Experiment(settings).dynamics()
    with pytest.raises(UserError, match=r"inf cannot be trained.*regularizer"):
        analysis.train(settings.replace(width_factor="inf"), tmp_path / "limit")


def test_the_hash_sees_a_regularizer(keras):
    models = dense(keras), decayed(keras, 0.1), decayed(keras, 0.2)
    assert all_differ(models)


def test_a_regularizer_must_be_pure_too(keras):
    noisy = dense(keras, kernel_regularizer=lambda w: tf.reduce_sum(tf.random.shuffle(w)[0]))
    with pytest.raises(UserError, match="RandomShuffle"):
        network_of(noisy)


def test_a_kernel_that_two_layers_share_is_penalized_once(keras):
    class Tied(keras.layers.Layer):
        def __init__(self, kernel):
            super().__init__()
            self.kernel = kernel

        def call(self, x):
            return tf.matmul(x, self.kernel, transpose_b=True)

    def model(k, shape, outputs):
        x, first = keras.Input(shape), keras.layers.Dense(4, "tanh", kernel_regularizer="l2")
        hidden = first(x)
        return keras.Model(x, keras.layers.Dense(outputs)(Tied(first.kernel)(hidden)))

    network = network_of(model, ONE_CLIENT)
    ours = final(STEP, ONE_CLIENT, network)
    np.testing.assert_allclose(ours, keras_step(network, ONE_CLIENT), rtol=0, atol=1e-13)
