"""Runs share a trace only where their models are certainly the same."""

import collections

import numpy as np
import pytest

import analysis
from analysis import Settings
from tests.helpers import flat
from tests.tff_wide.models.common import network_of
from tff_wide.backend import tf
from tff_wide.models.architecture import architecture
from tff_wide.runtimes import traces
from tff_wide.storage.run_folder import RunFolder


def build(keras, *, swap=False, change=lambda layer: None, **options):
    def model(k, shape, outputs):
        x, layers = keras.Input(shape), keras.layers
        first, second = layers.Dense(4, **options), layers.Dense(4, "tanh")
        change(first)
        h = layers.Concatenate()([first(x), second(x)][:: -1 if swap else 1])
        inner = keras.Sequential([layers.Dropout(0.0), layers.Dense(outputs)])
        return keras.Model(x, inner(h))

    return model


def described(model):
    return architecture(network_of(model).model, traces.KNOWN_LAYERS)


def final(settings, folder):
    analysis.train(settings, folder)
    return flat(np.load(folder / "final_weights.npz").values())


def test_each_option_and_connection_counts_and_no_name_does(keras):
    models = [build(keras), build(keras, swap=True), build(keras, use_bias=False)]
    models += [build(keras, activation=f) for f in ("relu", "elu", tf.nn.relu6)]
    models += [build(keras, **{f"{name}_regularizer": "l2"}) for name in ("kernel", "bias")]
    found = list(map(described, models))
    assert all(found) and len(set(found)) == len(models)
    assert described(build(keras, name="mine")) == found[0]


def test_a_model_with_code_of_the_users_has_none(keras):
    def relu(z):
        return z

    def patch(layer):
        vars(layer)["call"] = lambda h, training=None: h[:, :4]

    assert described(build(keras, activation=relu)) is None
    assert described(build(keras, change=patch)) is None


@pytest.mark.parametrize("changed", ["closure", "policy"])
def test_a_second_run_in_one_process_trains_its_own_model(
    keras, changed, blobs, tmp_path, monkeypatch
):
    config = {"slope": 0.1, "dtype": "float32"}

    def model(k, shape, outputs):
        leaky = (lambda z: tf.maximum(z, config["slope"] * z)) if changed == "closure" else "relu"
        hidden = keras.layers.Dense(4, leaky, dtype=config["dtype"])
        return keras.Sequential([hidden, keras.layers.Dense(outputs)])

    settings = Settings(dataset=blobs, model=model, rounds=1, clients=2)
    first = final(settings, tmp_path / "first")
    config |= {"slope": 0.9} if changed == "closure" else {"dtype": "mixed_bfloat16"}
    second = final(settings, tmp_path / "second")
    monkeypatch.setattr(traces, "_TRACES", collections.OrderedDict())
    assert np.array_equal(second, final(settings, tmp_path / "alone"))
    assert not np.array_equal(second, first)


def test_a_folder_does_not_take_a_model_that_reads_another_value(blobs, tmp_path, one_worker):
    config = {"slope": 0.1}

    def model(k, shape, outputs):
        hidden = tf.keras.layers.Dense(4, lambda z: tf.maximum(z, config["slope"] * z))
        return tf.keras.Sequential([hidden, tf.keras.layers.Dense(outputs)])

    settings, run = Settings(dataset=blobs, model=model, rounds=1), tmp_path / "seed=0"
    assert analysis.sweep(settings, tmp_path) == {run.name: "finished"}
    analysis.load_model(run, model)
    config["slope"] = 0.2
    with pytest.raises(analysis.UserError, match="not the model that this run trained"):
        analysis.train(settings, run)
    with pytest.raises(analysis.UserError, match="not the model that this run trained"):
        analysis.load_model(run, model)
    with pytest.raises(analysis.UserError, match="has changed"):
        analysis.sweep(settings.replace(model=lambda *given: model(*given)), tmp_path)


def test_runs_at_infinite_width_share_no_other_models_features(blobs, tmp_path):
    config = {"slope": 0.1}
    model = build(tf.keras, activation=lambda z: tf.maximum(z, config["slope"] * z))
    settings = Settings(dataset=blobs, model=model, width_factor="inf", eta0=1, rounds=1)
    (tmp_path / ".features").mkdir()
    first = final(settings, tmp_path / "first")
    config["slope"] = 0.9
    assert not np.allclose(final(settings, tmp_path / "second"), first)


def test_an_activation_that_xla_lacks_trains_in_a_narrow_model(blobs, tmp_path):
    def model(k, shape, outputs):
        hidden = tf.keras.layers.Dense(4, tf.math.special.bessel_j0)
        return tf.keras.Sequential([hidden, tf.keras.layers.Dense(outputs)])

    analysis.train(Settings(dataset=blobs, model=model, rounds=5), tmp_path)
    first, last = (row["train_loss"] for row in RunFolder(tmp_path).rows())
    assert last < first
