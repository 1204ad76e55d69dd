import dataclasses

import numpy as np
import pytest

import analysis
from tests import user_models
from tests.helpers import flat, random_data, results_of
from tests.tff_wide.models.common import before_head, layers, settings_for, stack
from tff_wide.errors import DamagedError, UserError
from tff_wide.models import growth, keras_models
from tff_wide.models.assembly import assemble, restore, stored_model
from tff_wide.storage.config import RunConfig

DATA = random_data()


def config(width, model_hash=None, parameters=None, **facts):
    facts |= {"width": width, "parameters": parameters, "model_hash": model_hash}
    return RunConfig(settings={}, data_hash="", **facts)


def config_of(run):
    facts = {"family_hash": run.family_hash, "fingerprint": run.fingerprint}
    return config(run.network.width, run.model_hash, **facts)


def outputs(network, x=DATA.x_test):
    return network.predict(network.initial_weights(), x).numpy()


def test_the_family_hash_holds_across_widths_and_seeds():
    def projected(k):
        projection = np.random.normal(size=(5, 5))
        return [layers.Lambda(lambda x: x @ projection), layers.Dense(4 * k)]

    model = before_head(projected)
    runs = [assemble(settings_for(model, width_factor=k, seed=k - 1), DATA) for k in (1, 2)]
    other = assemble(settings_for(user_models.plain), DATA)
    assert runs[0].family_hash == runs[1].family_hash != other.family_hash
    assert runs[1].model_hash != runs[0].model_hash
    halved = before_head(lambda k: [layers.Dense(8 // (k - 1))])
    assert assemble(settings_for(halved, width_factor=2), DATA).family_hash


def test_models_that_differ_only_in_their_initializer_are_two_families():
    models = [
        before_head(lambda k, name=name: [layers.Dense(4, kernel_initializer=name)])
        for name in ("he_normal", "glorot_normal")
    ]
    assert len({assemble(settings_for(model), DATA).family_hash for model in models}) == 2


def test_widths_are_compared_only_where_the_model_grows():
    def refusal(make, **changes):
        try:
            growth.require_growth(settings_for(before_head(make), **changes), 4, (5,), 3)
        except UserError as error:
            return error.notice.code

    def with_a_neck(k):
        return [layers.Dense(8 * k), layers.Dense(4)]

    assert refusal(lambda k: [layers.Dense(4)]) == "fixed_size"
    assert (refusal(with_a_neck), refusal(with_a_neck, eta0=1)) == (None, "fixed_width")


def test_init_says_which_layers_it_leaves(caplog):
    caplog.set_level("INFO", "tff_wide")
    assemble(settings_for(before_head(lambda k: [user_models.Gate(4)]), init="fan_in"), DATA)
    assert caplog.messages == ["--init leaves the weights of Gate as the model drew them."]


def test_a_stored_run_goes_on_in_silence_with_a_function_that_is_only_written_otherwise(caplog):
    new = assemble(settings_for(user_models.sigmoid_each), DATA)
    settings = settings_for(lambda *sizes: user_models.sigmoid_each(*sizes), seed=1)
    again = assemble(settings, DATA, config_of(new), new.network.model.get_weights())
    assert again[1:3] == new[1:3] != assemble(settings, DATA)[1:3]
    assert np.array_equal(outputs(again.network), outputs(new.network))
    assert stored_model(settings, (5,), 3, config_of(new)) and not caplog.messages


def test_an_edit_that_acts_only_in_training_is_refused():
    first, edited = (
        settings_for(before_head(lambda k, r=r: [layers.Dropout(r)])) for r in (0.1, 0.2)
    )
    stored = config_of(assemble(first, DATA))
    for go_on in (
        lambda: assemble(edited, DATA, stored),
        lambda: stored_model(edited, (5,), 3, stored),
    ):
        with pytest.raises(UserError) as refusal:
            go_on()
        assert refusal.value.notice.code == "model_changed"


def test_a_run_with_no_fingerprint_is_known_by_its_shapes(caplog):
    settings, stored = settings_for(user_models.sigmoid_each), config(4, "old", finds_logits=False)
    initial = [w + 1 for w in keras_models.build_model(settings, (5,), 3).get_weights()]
    network, model_hash, *_ = assemble(settings, DATA, stored, initial)
    assert model_hash == "old" and "nothing more by which to check" in caplog.text
    assert np.array_equal(flat(network.initial_weights().trainable), flat(initial))
    restored = restore(settings, (5,), 3, stored, initial)
    assert np.array_equal(outputs(restored), network.model(DATA.x_test))
    other = settings_for(user_models.plain)
    for facts in ((stored, initial), (config(4, "old", network.parameters), None)):
        with pytest.raises(UserError, match="has changed"):
            assemble(other, DATA, *facts)


def test_a_stored_run_keeps_its_width():
    model = before_head(lambda k: [layers.Dense(2, trainable=False), layers.Dense(8)])
    new = assemble(settings := settings_for(model, init="width"), DATA)
    kept = assemble(settings, DATA, dataclasses.replace(config_of(new), width=2)).network
    assert (new.network.width, kept.width) == (8, 2)
    assert np.array_equal(flat(kept.model.weights), flat(new.network.model.weights))


def test_a_run_at_infinite_width_keeps_it_too(blobs, tmp_path, monkeypatch):
    model = before_head(lambda k: [layers.Dense(2, trainable=False), layers.Dense(k)])
    settings = analysis.Settings(dataset=blobs, model=model, width_factor="inf", eta0=0.1, rounds=2)
    with monkeypatch.context() as then:
        then.setattr("tff_wide.models.network.hidden_width", lambda *_: 2)
        analysis.train(settings, tmp_path / "whole")
        analysis.train(settings.replace(rounds=1), tmp_path / "parts")
    analysis.train(settings, tmp_path / "parts")
    assert results_of(tmp_path / "parts")[0] == results_of(tmp_path / "whole")[0]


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
    begun = assemble(settings, data)
    stored, arrays = config_of(begun), [w + 1 for w in begun.network.model.get_weights()]
    network = restore(settings, (5,), 2, config(1, begun.model_hash), arrays)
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
