import numpy as np
import pytest

from tests.helpers import flat, network_for, random_data, trained
from tff_wide.backend import tf
from tff_wide.errors import UserError
from tff_wide.models import keras_models, layer_kinds, size_counts
from tff_wide.models.checks import check_network
from tff_wide.models.network import Network
from tff_wide.settings import ModelSettings, TrainingSettings

MNIST, CIFAR = (28, 28, 1), (32, 32, 3)


def resnet_parameters(c):
    return 27 * c + 6 * 9 * c * c + 2 * c * c + 7 * 2 * c + 10 * c + 10


@pytest.mark.parametrize(
    ("model", "k", "shape", "parameters", "width"),
    [
        ("fnn", 1, MNIST, 6_442, 8),
        ("fnn", 16, MNIST, 118_282, 128),
        ("fnn", 10**6, MNIST, 785 * 8 * 10**6 + (8 * 10**6 + 1) * (8 * 10**6 + 10), 8 * 10**6),
        ("cnn", 1, CIFAR, 62_006, 6),
        ("cnn", 1, MNIST, 44_426, 6),
        ("cnn", 1, (8, 8, 1), 21_386, 6),
        ("resnet", 1, CIFAR, resnet_parameters(16), 16),
        ("resnet", 3, (9, 13, 3), resnet_parameters(48), 48),
    ],
)
def test_parameter_counts_and_widths(model, k, shape, parameters, width):
    sketch = keras_models.sketch_model(ModelSettings(model=model, width_factor=k), shape, 10)
    size = size_counts.model_size(sketch, shape)
    assert (size.parameters, layer_kinds.hidden_width(sketch, 10)) == (parameters, width)


def test_flops_of_the_cnn():
    size = size_counts.model_size(
        keras_models.sketch_model(ModelSettings(model="cnn", width_factor=1), CIFAR, 10), CIFAR
    )
    assert size.forward_flops == 2 * (
        28**2 * 75 * 6 + 10**2 * 150 * 16 + 400 * 120 + 120 * 84 + 840
    )


@pytest.mark.parametrize(
    ("init", "variances"),
    [
        ("fan_in", [4 / 100, 4 / 400, 4 / 400]),
        ("width", [4 / 400] * 3),
        ("fan_out", [4 / 400, 4 / 400, 4 / 50]),
        ("uniform", [1 / 300, 1 / 1200, 1 / 1200]),
    ],
)
def test_initializations(init, variances):
    settings = ModelSettings(width_factor=50, init=init, sigma_w=2, sigma_b=0.3)
    weights = keras_models.build_model(settings, (100,), 50).get_weights()
    np.testing.assert_allclose([np.mean(w**2) for w in weights[::2]], variances, rtol=0.04)
    assert np.mean(weights[1] ** 2) == pytest.approx(
        1 / 300 if init == "uniform" else 0.09, rel=0.25
    )


@pytest.mark.parametrize("model", ["fnn", "tests.user_models:plain"])
def test_initial_weights_depend_on_the_seed_alone(model):
    def theta(seed):
        return flat(
            keras_models.build_model(ModelSettings(model=model, seed=seed), (5,), 3).get_weights()
        )

    assert np.array_equal(theta(1), theta(1))
    assert not np.array_equal(theta(1), theta(2))


@pytest.mark.parametrize(
    "changes",
    [
        {"model": "fnn", "activation": "erf"},
        {"model": "cnn"},
        {"model": "resnet", "blocks": 2},
        {"model": "resnet", "dtype": "float32"},  # Keras fuses BatchNorm in float32 only
        {"model": "resnet", "normalization": "group"},
        {"model": "resnet", "normalization": "none"},
    ],
    ids=str,
)
def test_stateless_call_equals_keras(changes):
    settings, data = (
        ModelSettings(**{"width_factor": 1, "dtype": "float64"} | changes),
        random_data((16, 16, 2)),
    )
    network, x = network_for(settings, data), tf.constant(data.x_train, settings.dtype)
    rng, before = np.random.default_rng(0), flat(network.model.get_weights())
    arrays = [w + 0.05 * rng.uniform(size=w.shape) for w in network.model.get_weights()]
    weights = network.from_keras(arrays)
    inference = network.predict(weights, x)
    training, statistics, _ = network.train(weights, x, tf.constant([0, 0], tf.int64))
    assert np.array_equal(flat(network.model.get_weights()), before)

    network.model.set_weights(arrays)
    close = {"rtol": 1e-12 if settings.dtype == "float64" else 1e-5, "atol": 0}
    np.testing.assert_allclose(inference, network.model(x, training=False), **close)
    np.testing.assert_allclose(training, network.model(x, training=True), **close)
    after = network.to_keras(weights._replace(statistics=statistics))
    # Keras rounds 1 − momentum through float32.
    np.testing.assert_allclose(flat(after), flat(network.model.get_weights()), rtol=0, atol=1e-6)


def test_dropout_follows_its_seed():
    data = random_data()
    network = network_for(ModelSettings(model="tests.user_models:dropout", dtype="float64"), data)
    weights = network.initial_weights()
    first, again, other = (
        network.train(weights, tf.constant(data.x_train), tf.constant([seed, 0], tf.int64))[0]
        for seed in (1, 1, 2)
    )
    assert np.array_equal(first, again)
    assert not np.allclose(first, other)


@pytest.mark.parametrize(
    ("name", "width"), [("unusual", 3), ("Subclassed", 20), ("normalized", 16), ("recurrent", 8)]
)
def test_users_models_train_as_keras_would(name, width):
    settings = TrainingSettings(
        model=f"tests.user_models:{name}",
        dtype="float64",
        rounds=1,
        local_steps=1,
        batch_size=0,
        loss="mse",
    )
    data = random_data()
    network = network_for(settings, data)
    check_network(network, data)
    result = network.to_keras(trained(settings, data, network).state.weights)
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum((network.model(data.x_train) - data.y_train) ** 2) / 48
    variables = network.model.trainable_variables
    for variable, gradient in zip(variables, tape.gradient(loss, variables), strict=True):
        variable.assign_sub(0.1 * gradient)
    assert network.width == width
    np.testing.assert_allclose(flat(result), flat(network.model.get_weights()), rtol=0, atol=1e-13)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("tests.user_models:counting", "'culprit' .Counter."),
        ("tests.user_models:unseeded", "'culprit' .Lambda.*Random"),
        ("tests.user_models:closure", "'culprit'.*outside the model"),
        ("tests.user_models:embedding", "Embedding.*--input_scaling=none"),
        ("tests.user_models:two_heads", "one output"),
        ("tests.user_models:wrong_outputs", r"shape and type \(\(None, 3\)"),
        ("tests.user_models:absent", "--model.*absent"),
        ("no_such_module:f", "--model.*no_such_module"),
        ("cnn", "--model=cnn needs images"),
    ],
)
def test_models_that_cannot_work_are_refused(model, message):
    settings, data = ModelSettings(model=model, dtype="float64"), random_data()
    with pytest.raises(UserError, match=message):
        check_network(network_for(settings, data), data)


def test_recurrent_models_are_sized_and_their_dropout_is_seen():
    network = network_for(ModelSettings(model="tests.user_models:recurrent"), random_data())
    assert size_counts.model_size(network.model, (5,)).forward_flops == 2 * (5 * 9 * 32 + 8 * 3)
    assert not network.modal_layers
    network.model.layers[1].cell.dropout = 0.3
    assert Network(network.model, (5,)).modal_layers == [network.model.layers[1]]


def test_a_file_in_the_current_folder_shadows_nothing(tmp_path, monkeypatch):
    import tasks

    (tmp_path / "tasks.py").write_text("from tests.user_models import plain as build\n")
    monkeypatch.chdir(tmp_path)
    assert network_for(ModelSettings(model="tasks:build"), random_data()).width == 16
    assert __import__("tasks") is tasks
