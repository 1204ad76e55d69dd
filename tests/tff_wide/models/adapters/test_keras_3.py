"""What is particular to Keras 3. The tests beside this folder take both versions."""

import dataclasses
import functools
import os
import subprocess
import sys

import numpy as np
import pytest

import analysis
from analysis import Settings, UserError
from analysis.theory.linearization import Linearization
from analysis.theory.ntk import EmpiricalNTK
from tests.helpers import flat, random_data, results_of, trained
from tests.tff_wide.models.common import SEED, all_differ, keras_step, network_of, settings_for
from tff_wide.backend import tf
from tff_wide.models import keras_models
from tff_wide.storage.run_folder import RunFolder

keras = pytest.importorskip("keras", minversion="3")

from tests.tff_wide.models.adapters import examples  # noqa: E402

layers = keras.layers
ROWS, IMAGES = random_data(sizes=(12,)), random_data((6, 6, 2), sizes=(12,))
TOKENS = dataclasses.replace(
    ROWS, x_train=np.floor(abs(ROWS.x_train) * 4), x_test=np.floor(abs(ROWS.x_test) * 4)
)


def around(make):
    return lambda k, shape, outputs: keras.Sequential(
        [keras.Input(shape), *make(), layers.Flatten(), layers.Dense(outputs)]
    )


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("convnet", IMAGES),
        ("lstm", TOKENS),
        ("transformer", TOKENS),
        ("frozen_backbone", IMAGES),
        ("Subclassed", ROWS),
    ],
)
def test_an_example_takes_keras_own_step(name, data):
    model = functools.partial(getattr(examples, name), rate=0)
    network = network_of(model, data, width_factor=2)
    settings = settings_for(model, local_steps=1, batch_size=0, learning_rate=0.125)
    ours = network.to_keras(trained(settings, data, network).state.weights)
    np.testing.assert_allclose(flat(ours), keras_step(network, data), rtol=0, atol=1e-12)
    assert network.width == 8


def twin(keras, k, shape, outputs):
    layers, x = keras.layers, keras.Input(shape)
    h = layers.BatchNormalization(momentum=0.5)(layers.Conv2D(4, 3, activation="tanh")(x))
    h = layers.Dense(6, "relu")(layers.Flatten()(layers.MaxPool2D()(h)))
    return keras.Model(x, layers.Dense(outputs, "softmax")(h))


def test_both_versions_give_the_same_weights_kernels_and_expansion():
    data = random_data((6, 6, 2))
    old, new = (network_of(functools.partial(twin, version), data) for version in (tf.keras, keras))
    new.model.set_weights(old.model.get_weights())
    settings = settings_for("fnn", rounds=3, batch_size=4, weight_decay=0.01)

    def quantities(network):
        weights = trained(settings, data, network).state.weights
        kernel = EmpiricalNTK(network)(weights, data.x_test)
        linear = Linearization(network).linear_outputs(weights, data.x_test)
        return flat(network.to_keras(weights), [kernel, linear])

    np.testing.assert_allclose(quantities(new), quantities(old), rtol=1e-11, atol=1e-12)
    assert (len(new.plain_layers), new.size, new.head) == (3, old.size, old.head)


def test_wide_convolutions_take_fewer_products():
    data = random_data((12, 12, 16))
    network = network_of(around(lambda: [layers.Conv2D(32, 5, padding="same")]), data)
    outputs = network.predict(network.initial_weights(), data.x_test)
    assert network.fast_convolutions and not np.array_equal(outputs, network.model(data.x_test))
    np.testing.assert_allclose(outputs, network.model(data.x_test), rtol=0, atol=1e-12)


class Jitter(layers.Layer):
    def __init__(self, own):
        super().__init__()
        self.generator = keras.random.SeedGenerator(1) if own else None

    def call(self, x, training=False):
        noise = keras.random.normal(keras.ops.shape(x), seed=self.generator)
        return x + noise if training else x


def test_every_draw_has_its_own_seed_and_no_generator_moves():
    def model(k, shape, outputs):
        x = keras.Input(shape)
        makers = Jitter(True), Jitter(True), Jitter(False), layers.GaussianNoise(1, seed=1)
        head = layers.Dense(outputs, kernel_initializer="identity")
        return keras.Model(x, head(layers.Concatenate()([make(x)[:, :1] for make in makers])))

    data = random_data(outputs=4)
    network = network_of(model, data)
    weights, before = network.initial_weights(), flat(network.model.variables)
    first, again, other = (network.train(weights, data.x_test, SEED + i)[0] for i in (0, 0, 1))
    assert np.array_equal(first, again) and len(np.unique([first, other])) == 2 * 6 * 4
    assert len(network.modal_layers) == 4
    assert np.array_equal(flat(network.model.variables), before)


class Counter(layers.Layer):
    def build(self, shape):
        self.calls = self.add_weight(shape=(), initializer="zeros", trainable=False, name="calls")

    def call(self, x):
        self.calls.assign_add(1)
        return x


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Counter(name="culprit"), "assigns to its variable 'calls'"),
        (lambda: layers.Dense(2, kernel_constraint="non_neg", name="culprit"), "constraint"),
        (lambda: layers.Lambda(lambda x: tf.random.shuffle(x), name="culprit"), "RandomShuffle"),
        (lambda: layers.Rescaling(1 / 255, name="culprit"), "--input_scaling=none"),
        (lambda: layers.Normalization(mean=9, variance=4, name="culprit"), "--input_scaling=none"),
        (lambda: layers.RandomBrightness(0.1, name="culprit"), "--input_scaling=none"),
    ],
)
def test_what_would_train_wrongly_is_refused(make, message):
    with pytest.raises(UserError, match=f"'culprit'.*{message}"):
        network_of(around(lambda: [make()]), IMAGES, input_scaling="standardize")


class Lazy(layers.Layer):
    """Keras builds its inner layer only at the first real call."""

    def __init__(self):
        super().__init__()
        self.inner = layers.Dense(4)

    def build(self, shape):
        pass

    def compute_output_shape(self, shape):
        return (*shape[:-1], 4)

    def call(self, x):
        return self.inner(x)


def test_weights_that_are_made_late_or_adapted_are_found():
    def make():
        normalization = layers.Normalization()
        normalization.adapt(ROWS.x_train)
        return [normalization, Lazy()]

    network = network_of(around(make), ROWS, init="fan_in")
    assert (network.parameters, network.width) == (24 + 15, 4)
    settings = settings_for("fnn", local_steps=1, batch_size=0, learning_rate=0.125)
    ours = network.to_keras(trained(settings, ROWS, network).state.weights)
    np.testing.assert_allclose(flat(ours), keras_step(network, ROWS), rtol=0, atol=1e-12)


def test_a_layer_under_lora_trains_only_its_factors():
    data = dataclasses.replace(ROWS, y_train=ROWS.y_train.astype("float32"))  # as the factors are
    model = around(lambda: [layers.Dense(6, lora_rank=2)])
    network = network_of(model, data, dtype="float32", init="fan_in")
    assert (network.parameters, network.width) == ((10 + 12 + 6) + 21, 6)
    assert network.plain_layers == network.model.layers[-1:]


def holder(outer, inner):
    class Holder(outer.Model):
        def __init__(self, k, shape, outputs):
            super().__init__()
            self.parts = [inner.layers.Dense(outputs)]

        def call(self, x):
            return self.parts[0](x)

    return Holder


@pytest.mark.parametrize(("outer", "inner"), [(keras, tf.keras), (tf.keras, keras)])
def test_a_model_that_mixes_the_versions_is_refused(outer, inner):
    def functional(k, shape, outputs):
        x = outer.Input(shape)
        return outer.Model(x, inner.layers.Dense(outputs)(x))

    for model in (
        functional,
        holder(outer, inner),
        lambda *_: outer.Sequential([inner.layers.ReLU()]),
    ):
        with pytest.raises(UserError, match="all be of Keras 3"):
            network_of(model)


def test_a_fault_of_one_version_keeps_its_own_words():
    with pytest.raises(UserError, match=r"could not be built.*units"):
        network_of(around(lambda: [layers.Dense(-1)]))


def test_another_back_end_is_refused(monkeypatch):
    monkeypatch.setattr(keras.config, "backend", lambda: "jax")
    with pytest.raises(UserError, match=r"jax back end.*KERAS_BACKEND=tensorflow"):
        network_of(around(list))


def test_so_is_one_that_is_not_installed(tmp_path):
    (tmp_path / "nets.py").write_text("import sys\nsys.modules['jax'] = None\nimport keras\n")
    script = "from tff_wide.user_code import load_function as f; f('nets:build', 'model')"
    options = {"cwd": tmp_path, "env": os.environ | {"KERAS_BACKEND": "jax"}, "text": True}
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, **options)
    assert "another back end. Set KERAS_BACKEND=tensorflow" in result.stderr


def test_the_fingerprint_sees_options_code_and_operations():
    def wired(function):
        def model(k, shape, outputs):
            x = keras.Input(shape)
            return keras.Model(x, function(layers.Dense(outputs)(x)))

        return model

    models = [wired(lambda h: h / 2), wired(lambda h: h / 3), wired(lambda h: h * 2)]
    models += [wired(functools.partial(keras.ops.cumsum, axis=axis)) for axis in (0, 1)]
    models += [functools.partial(examples.Subclassed, rate=rate) for rate in (0.1, 0.2)]
    models += [examples.transformer, around(lambda: [layers.Dense(2, trainable=False)])]
    models += [around(lambda: [layers.Dense(2)]), around(lambda: [layers.Embedding(9, 4)])]
    assert all_differ(models)


def test_building_leaves_keras_settings_as_they_were():
    assert network_of(around(list)).dtype == "float64"
    assert keras.config.floatx() == layers.Dense(1).dtype == "float32"


def test_a_run_resumes_bit_for_bit_and_comes_back_as_a_model_that_saves(blobs, tmp_path):
    model = f"{examples.__name__}:Subclassed"
    settings = Settings(dataset=blobs, model=model, partition="natural", batch_size=4, eval_every=2)
    settings = settings.replace(personalize="bias", class_weight="balanced")
    analysis.train(settings.replace(rounds=4), tmp_path / "whole")
    for rounds in (2, 4):
        analysis.train(settings.replace(rounds=rounds), tmp_path / "parts")
    assert results_of(tmp_path / "parts") == results_of(tmp_path / "whole")
    loaded, data = analysis.load_model(tmp_path / "whole", model).shared, np.load(blobs)
    loaded.keras_model.save(tmp_path / "model.keras")
    again = keras.saving.load_model(tmp_path / "model.keras", {"Subclassed": examples.Subclassed})
    unweighted = np.asarray(again(loaded.inputs(data["x_test"]))) * np.bincount(data["y_train"])
    expected = unweighted / unweighted.sum(axis=1, keepdims=True)
    np.testing.assert_allclose(loaded.predict_proba(data["x_test"]), expected, atol=1e-6)
    own = analysis.load_model(tmp_path / "whole", model, client=0).keras_model
    pairs = zip(own.weights, loaded.keras_model.weights, strict=True)
    assert [a.path for a, b in pairs if not np.array_equal(a, b)] == [own.head.bias.path]


SCRIPT = """
import sys
import analysis

def build(width_factor, input_shape, outputs):
    import keras
    dense = keras.layers.Dense
    return keras.Sequential([dense(4 * width_factor, "relu"), dense(outputs)])

settings = analysis.Settings(dataset=sys.argv[1], model=build, rounds=2, dtype="float64")
analysis.sweep(settings, "sweep", seeds=2, workers=1)
"""


def test_a_scripts_function_that_imports_keras_late_trains_in_a_worker(blobs, tmp_path):
    subprocess.run([sys.executable, "-c", SCRIPT, blobs], cwd=tmp_path, check=True)

    def build(k, shape, outputs):
        return keras.Sequential([layers.Dense(4 * k, "relu"), layers.Dense(outputs)])

    for seed in (0, 1):
        run = tmp_path / f"sweep/seed={seed}"
        here = keras_models.build_model(settings_for(build, width_factor=4, seed=seed), (5,), 3)
        assert np.array_equal(
            flat(np.load(run / "initial_weights.npz").values()), flat(here.weights)
        )
        assert RunFolder(run).is_whole() and RunFolder(run).config().compiled
