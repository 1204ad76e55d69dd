import dataclasses

import numpy as np
import pytest

import analysis
from tests import user_models
from tests.helpers import flat, random_data, results_of
from tests.tff_wide.models.common import before_head, layers, settings_for, stack
from tff_wide.errors import DamagedError, UserError
from tff_wide.models import first_release, keras_models
from tff_wide.models.assembly import assemble, model_hashes, restore
from tff_wide.storage.config import RunConfig

DATA = random_data()


def config(width, model_hash=None, **facts):
    return RunConfig(
        settings={}, width=width, parameters=0, data_hash="", model_hash=model_hash, **facts
    )


def released(settings, width):
    return config(width, first_release.digest(keras_models.sketch_model(settings, (5,), 3)))


def outputs(network, x=DATA.x_test):
    return network.predict(network.initial_weights(), x).numpy()


def test_the_family_hash_holds_across_widths_and_seeds():
    def projected(k):
        projection = np.random.normal(size=(5, 5))
        return [layers.Lambda(lambda x: x @ projection), layers.Dense(4 * k)]

    model = before_head(projected)
    runs = [assemble(settings_for(model, width_factor=k, seed=k - 1), DATA) for k in (1, 2)]
    other = assemble(settings_for(user_models.plain), DATA)
    assert runs[0].model_hash == runs[0].family_hash == runs[1].family_hash != other.family_hash
    assert runs[1].model_hash != runs[0].model_hash
    assert not runs[1].warnings
    halved = before_head(lambda k: [layers.Dense(8 // (k - 1))])
    assert assemble(settings_for(halved, width_factor=2), DATA).family_hash is None


@pytest.mark.parametrize(
    ("make", "changes", "sentence"),
    [
        (
            lambda k: [layers.Dense(4)],
            {},
            "does not grow with --width_factor: it has 39 parameters",
        ),
        (lambda k: [layers.Dense(8 * k), layers.Dense(4)], {}, "n stays 4"),
        (lambda k: [user_models.Gate(4 * k)], {"init": "fan_in"}, "weights of Gate"),
    ],
)
def test_warnings(make, changes, sentence, caplog):
    (warning,) = assemble(settings_for(before_head(make), width_factor=2, **changes), DATA).warnings
    assert sentence in warning
    assert caplog.messages == [warning]


def test_a_stored_run_goes_on_in_silence_and_an_edit_shows(caplog):
    settings = settings_for(user_models.sigmoid_each)
    new = assemble(settings, DATA)
    stored, initial = config(4, new.model_hash), new.network.model.get_weights()
    again = assemble(settings, DATA, stored, initial)
    assert again.model_hash == new.model_hash
    assert np.array_equal(outputs(again.network), outputs(new.network))
    assert not caplog.messages
    edited = assemble(settings_for(user_models.plain), DATA, stored, initial)
    assert edited.model_hash != new.model_hash
    assert model_hashes(settings, (5,), 3) == {new.model_hash, released(settings, 4).model_hash}


def test_the_first_releases_run_keeps_its_probabilities(caplog):
    settings = settings_for(user_models.sigmoid_each)
    stored = released(settings, 4)
    initial = [w + 1 for w in keras_models.build_model(settings, (5,), 3).get_weights()]
    network, model_hash, *_ = assemble(settings, DATA, stored, initial)
    assert model_hash == stored.model_hash
    assert np.array_equal(flat(network.initial_weights().trainable), flat(initial))
    assert np.array_equal(outputs(network), network.model(DATA.x_test))
    assert np.array_equal(outputs(restore(settings, (5,), 3, stored, initial)), outputs(network))
    assert "logits before" in caplog.text and "other weights" in caplog.text


def test_the_first_releases_run_keeps_its_width_and_lost_weights(caplog):
    settings = settings_for(user_models.upsampling, init="width", width_factor=2)
    network = assemble(settings, DATA, released(settings, 1), None).network
    assert network.width == 1
    assert flat(network.model.get_weights()).sum() == pytest.approx(6.5276931769598825, rel=1e-12)
    assert "n = 8 in place of 1" in caplog.text and "other weights" in caplog.text


def test_a_stored_run_keeps_the_width_of_a_frozen_layer(caplog):
    model = before_head(lambda k: [layers.Dense(2, trainable=False), layers.Dense(8)])
    settings = settings_for(model, init="width")
    new = assemble(settings, DATA)
    kept = assemble(settings, DATA, config(2, new.model_hash), None).network
    assert (new.network.width, kept.width) == (8, 2) and "n = 8 in place of 2" in caplog.text
    np.testing.assert_allclose(kept.model.weights[-2], 2 * new.network.model.weights[-2])


def test_a_run_at_infinite_width_keeps_it_too(blobs, tmp_path, monkeypatch):
    model = before_head(lambda k: [layers.Dense(2, trainable=False), layers.Dense(k)])
    settings = analysis.Settings(dataset=blobs, model=model, width_factor="inf", eta0=0.1, rounds=2)
    with monkeypatch.context() as then:
        then.setattr("tff_wide.models.network.hidden_width", lambda *_: 2)
        analysis.train(settings, tmp_path / "whole")
        analysis.train(settings.replace(rounds=1), tmp_path / "parts")
    analysis.train(settings, tmp_path / "parts")
    assert results_of(tmp_path / "parts")[0] == results_of(tmp_path / "whole")[0]


def test_a_model_that_is_now_refused_still_resumes(caplog):
    model = before_head(lambda k: [layers.Rescaling(0.5), layers.Dense(4)])
    settings = settings_for(model, input_scaling="standardize")
    assert assemble(settings, DATA, released(settings, 4)).network.width == 4
    assert "would be refused" in caplog.text and "--input_scaling" in caplog.text


@pytest.mark.parametrize("kept", [False, True])
def test_a_stored_run_keeps_its_convolutions(kept):
    settings, data = settings_for("resnet", width_factor=8), random_data((8, 8, 1))
    stored = config(128, fast_convolutions=kept)
    assert assemble(settings, data, stored).network.fast_convolutions == kept


def test_restore_gives_the_users_model_and_the_trained_logits():
    def make(k):
        normalization = layers.Normalization()
        normalization.adapt(DATA.x_train)
        return [normalization, layers.BatchNormalization(), layers.Dense(1, "sigmoid")]

    settings, data = settings_for(stack(make)), random_data(outputs=2)
    begun, model_hash, *_ = assemble(settings, data)
    stored, arrays = config(1, model_hash), [w + 1 for w in begun.model.get_weights()]
    network = restore(settings, (5,), 2, stored, arrays)
    assert np.array_equal(flat(network.model.get_weights()), flat(arrays))
    zero, logit = outputs(network).T
    np.testing.assert_allclose(1 / (1 + np.exp(zero - logit)), network.model(DATA.x_test)[:, 0])
    with pytest.raises(UserError, match="not the model that this run trained"):
        restore(dataclasses.replace(settings, model=user_models.plain), (5,), 2, stored, arrays)
    with pytest.raises(UserError, match="not the model that this run trained"):
        restore(settings_for("fnn"), (5,), 2, stored, arrays)
    with pytest.raises(DamagedError, match="shapes"):
        restore(settings, (5,), 2, stored, arrays[:-1])


@pytest.mark.parametrize(
    ("model", "init", "expected"),
    [
        ("fnn", None, 53.926015807775485),
        ("fnn", "uniform", 137.69291503479198),
        ("tests.user_models:unusual", "fan_out", 318.69540406564425),
        ("tests.user_models:plain", None, -213.84607358848947),
        ("tests.user_models:recurrent", None, 2.978892898731555),
    ],
)
def test_initial_weights_are_the_same_under_every_numpy_and_keras(model, init, expected):
    theta = flat(keras_models.build_model(settings_for(model, init=init), (5,), 3).get_weights())
    assert theta @ np.arange(len(theta)) == pytest.approx(expected, rel=1e-12)
