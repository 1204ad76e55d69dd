"""`load_model` rebuilds Keras's own plain layers from a folder, and runs nothing that it names."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import analysis
from analysis import Settings, UserError
from tests import user_models
from tests.helpers import random_data
from tests.tff_wide.models.common import network_of, settings_for
from tff_wide.backend import tf
from tff_wide.models import assembly, stored_layers
from tff_wide.storage import files
from tff_wide.storage.config import RunConfig

DATA = random_data((6, 2))
MARKING = """
import pathlib
from tests.user_models import plain as build
pathlib.Path("ran").touch()
"""


def sequential(keras, shape, outputs):
    layers, adapted = keras.layers, keras.layers.Normalization()
    adapted.adapt(3 + 2 * DATA.x_train)
    model = keras.Sequential(
        [
            keras.Input(shape),
            adapted,
            layers.Rescaling(0.5),
            layers.Conv1D(3, 2, activation="gelu", kernel_regularizer="l2"),
            layers.BatchNormalization(),
            layers.MaxPooling1D(),
            layers.Flatten(),
            layers.Dropout(0.1),
            layers.Dense(4, kernel_initializer="he_normal", trainable=False),
            layers.LeakyReLU(0.3),
            layers.Dense(outputs, "softmax"),
        ]
    )
    model.compile("adam", "mse")
    return model


def functional(keras, shape, outputs):
    layers, x = keras.layers, keras.Input(shape)
    h = layers.LayerNormalization()(layers.Add()([x, layers.MultiHeadAttention(2, 2)(x, x)]))
    shared, inner = layers.Dense(4, "tanh"), keras.Input((4,))
    h = shared(shared(layers.Bidirectional(layers.GRU(2))(h)))
    return keras.Model(x, keras.Model(inner, layers.Dense(outputs)(inner))(h))


@pytest.mark.parametrize("make", [sequential, functional])
def test_plain_layers_are_rebuilt_to_the_same_outputs(keras, make):
    first = assembly.assemble(settings_for(lambda k, *shapes: make(keras, *shapes)), DATA)
    description = json.loads(json.dumps(stored_layers.describe(first.network.model)))
    facts = {"model_hash": first.model_hash, "fingerprint": first.fingerprint}
    config = RunConfig(settings={}, width=1, parameters=1, data_hash="", **facts)
    settings, arrays = (
        settings_for(stored_layers.StoredLayers(description)),
        first.network.model.weights,
    )
    again = assembly.restore(settings, (6, 2), 3, config, [array.numpy() for array in arrays])
    outputs = [n.predict(n.initial_weights(), DATA.x_test) for n in (first.network, again)]
    assert np.array_equal(*outputs) and isinstance(again.model, keras.Model)


def test_a_model_that_takes_code_is_not_described(keras):
    def relu(z):
        return z

    class Dense(keras.layers.Dense):
        pass

    layers = keras.layers
    for make in (lambda: layers.Dense(3, relu), lambda: Dense(3), lambda: layers.Lambda(tf.tanh)):
        model = lambda k, shape, outputs: keras.Sequential([layers.Dense(3), make()])  # noqa: B023, E731
        assert stored_layers.describe(network_of(model).model) is None


@pytest.fixture(scope="module")
def trained(blobs, tmp_path_factory):
    settings = Settings(dataset=blobs, model=user_models.plain, partition="natural", rounds=1)
    analysis.train(settings.replace(personalize="all"), folder := tmp_path_factory.mktemp("run"))
    return folder


@pytest.fixture
def edited(trained, tmp_path, monkeypatch):
    """A copy of the run with some changes to its config, beside a module that marks its import."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("marking.py").write_text(MARKING)

    def edit(**changes):
        folder = shutil.copytree(trained, tmp_path / "run")
        files.write_json(folder / "config.json", files.read_json(folder / "config.json") | changes)
        return folder

    return edit


def test_the_model_that_a_folder_names_is_not_run(edited, blobs):
    folder, x = edited(model="marking.py:build"), np.load(blobs)["x_test"]
    found = analysis.load_model(folder).shared.predict_proba(x)
    assert not Path("ran").exists()
    built = analysis.load_model(folder, "marking.py:build")
    assert np.array_equal(found, built.shared.predict_proba(x))
    assert Path("ran").exists()


@pytest.mark.parametrize(
    "activation",
    [
        None,
        {"module": "marking", "class_name": "function", "config": "build"},
        {"module": "marking", "class_name": "Dense", "config": {}},
        {"module": "keras.layers", "class_name": "Lambda", "config": {}},
        {"class_name": "StringLookup", "config": {"vocabulary": "marking.py"}},
    ],
)
def test_a_description_that_is_not_plain_asks_for_the_model(edited, trained, activation):
    stored = files.read_json(trained / "config.json")["keras_model"]
    assert '"tanh"' in stored["json"]
    stored["json"] = stored["json"].replace('"tanh"', json.dumps(activation))
    folder = edited(model="marking.py:build", keras_model=stored if activation else None)
    with pytest.raises(UserError, match=r"model='marking.py:build'"):
        analysis.load_model(folder)
    assert not Path("ran").exists()


@pytest.mark.parametrize("flag", ["dataset", "test_dataset"])
def test_the_data_function_that_a_folder_names_is_not_called(edited, trained, blobs, flag):
    folder, x = edited(**{flag: "marking.py:build"}), np.load(blobs)["x_test"]
    (folder / "personal_weights.npz").unlink()  # as in an old run, which is fitted again
    with pytest.raises(UserError, match=r"marking.py:build.*dataset="):
        analysis.load_model(folder, client=3)
    given = analysis.load_model(folder, client=3, dataset=blobs).predict_proba(x)
    assert np.array_equal(given, analysis.load_model(trained, client=3).predict_proba(x))
    assert not Path("ran").exists()
