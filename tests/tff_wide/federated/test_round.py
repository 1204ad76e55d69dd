import dataclasses
import gc

import numpy as np
import pytest
import scipy.special

from tests.helpers import NumpyFNN, flat, network_for, numpy_training, random_data, trained
from tff_wide.backend import tf
from tff_wide.data import FederatedData
from tff_wide.federated.values import ClientData
from tff_wide.models.network import Network
from tff_wide.plans import plan_round
from tff_wide.runtimes import lowering
from tff_wide.runtimes.context import GraphContext
from tff_wide.runtimes.problem import Problem, client_arrays
from tff_wide.settings import TrainingSettings
from tff_wide.training.measurements import Meter
from tff_wide.training.trainer import Trainer

BASE = TrainingSettings(
    width_factor=1, dtype="float64", rounds=3, local_steps=3, batch_size=4, loss="cross_entropy"
)
DATA = random_data()


def changed(**changes):
    return dataclasses.replace(BASE, **changes)


def weights(trainer):
    return flat(*trainer.state.weights)


def assert_matches_numpy(settings, data, compiled=False):
    trainer = trained(settings, data, compiled=compiled)
    oracle = NumpyFNN(trainer.network.model.get_weights(), settings.loss)
    rate = settings.eta0 / (8 * settings.width_factor) if settings.eta0 else 0.1
    theta, divergence = numpy_training(oracle, data, settings, settings.learning_rate or rate)
    assert np.abs(theta - oracle.initial).max() > 1e-4
    ours = [flat(*trainer.weights_of(client)) for client in range(data.clients)]
    np.testing.assert_allclose(ours, theta, rtol=0, atol=1e-12)
    assert trainer.divergence == pytest.approx(divergence, abs=1e-12)


# The clients hold 3, 7 and 14 examples: one full batch, and two passes that end in a short one.
EPOCHS = {"local_steps": 5, "local_epochs": 2}
SAMPLED = {"clients_per_round": 2, "rounds": 5}
ALL_TERMS = {"weight_decay": 0.05, "clip_norm": 0.4, "learning_rate_decay": 0.8}
ADAM = {"client_optimizer": "adam", "learning_rate": 0.01}
PROTOCOLS = [
    EPOCHS | SAMPLED | ALL_TERMS | {"algorithm": "fedprox", "prox_mu": 0.7, "momentum": 0.6},
    EPOCHS | SAMPLED | ALL_TERMS | ADAM,
    EPOCHS | SAMPLED | {"algorithm": "scaffold", "learning_rate_decay": 0.8},
    EPOCHS | SAMPLED | {"algorithm": "fednova", "momentum": 0.6},
    EPOCHS | SAMPLED | {"algorithm": "local", "weight_decay": 0.05},
]


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"loss": "mse", "batch_size": 0, "eta0": 0.5},
        {"weight_decay": 0.05, "clip_norm": 0.4, "clients_per_round": 2},
        {"algorithm": "fedprox", "prox_mu": 0.7, "weight_decay": 0.05, "clients_per_round": 2},
        {"algorithm": "scaffold", "clip_norm": 0.4},
        {"algorithm": "scaffold", "server_learning_rate": 0.8, "clients_per_round": 2, "rounds": 5},
        {"algorithm": "fedavgm", "server_learning_rate": 0.8, "server_momentum": 0.6},
        {"algorithm": "fedadam", "server_learning_rate": 0.02, "server_momentum": 0.8},
        EPOCHS | {"algorithm": "fednova"},
        EPOCHS | {"algorithm": "scaffold", "momentum": 0.6},
        *PROTOCOLS,
    ],
    ids=str,
)
def test_matches_numpy_on_unequal_clients(changes):
    assert_matches_numpy(changed(**changes), DATA)


@pytest.mark.parametrize("changes", PROTOCOLS, ids=str)
@pytest.mark.tff
def test_the_native_runtime_matches_numpy(changes):
    assert_matches_numpy(changed(**changes, runtime="native"), DATA)


@pytest.mark.parametrize(
    "changes",
    [
        {"rounds": 13},  # more than one call takes
        {"loss": "mse", "batch_size": 0, "algorithm": "fedadam"}
        | {"server_learning_rate": 0.02, "server_momentum": 0.8},
        *PROTOCOLS,
    ],
    ids=str,
)
def test_compiled_rounds_match_numpy(changes):
    assert_matches_numpy(changed(**changes), DATA, compiled=True)


def test_small_clients_among_large_ones_match_numpy():
    settings = changed(width_factor=8, batch_size=8, algorithm="scaffold", **EPOCHS)
    assert_matches_numpy(settings, random_data(sizes=(2, 0, 3, 4, 5, 19, 1)), compiled=True)


@pytest.mark.parametrize(
    ("changes", "compiled", "outputs"),
    [
        ({}, False, 3),
        ({}, True, 3),
        ({"loss": "mse"}, True, 1),
        pytest.param({"runtime": "native"}, False, 3, marks=pytest.mark.tff),
    ],
    ids=str,
)
def test_class_weights_are_repeated_rows(changes, compiled, outputs):
    """Each client has the classes in equal shares, so that repeats leave its share as it is."""
    y, clients = np.tile([0, 1, 2][: max(outputs, 2)], 6), np.repeat([0, 1, 1], 2 * max(outputs, 2))
    targets, repeats = np.eye(3)[y] if outputs == 3 else 1.0 * y[:, None], np.array([1, 4, 2])
    x, rows = (
        np.random.default_rng(0).normal(size=(len(y), 5)),
        np.arange(len(y)).repeat(repeats[y]),
    )
    factors = repeats[: y.max() + 1] * len(y) / len(rows)
    weighted = FederatedData(x, targets, x, targets, clients, 2, True, class_weights=factors)
    repeated = FederatedData(x[rows], targets[rows], x, targets, clients[rows], 2, True)
    settings = changed(batch_size=0, **changes)
    trainer = trained(settings, weighted, compiled=compiled)
    oracle = NumpyFNN(trainer.network.model.get_weights(), settings.loss)
    expected = numpy_training(oracle, repeated, settings, 0.1)[0][0]
    np.testing.assert_allclose(weights(trainer), expected, rtol=0, atol=1e-12)
    row = Meter(trainer).rows()[0]
    assert row["train_loss"] == row["test_loss"]  # the same rows, and no weights


def test_the_linear_model_is_logistic_regression_at_any_width():
    trainer = trained(
        changed(model="linear", width_factor="inf", local_steps=1, batch_size=0), DATA
    )
    kernel, bias = trainer.network.model.get_weights()
    for _ in range(3):
        error = (scipy.special.softmax(DATA.x_train @ kernel + bias, axis=1) - DATA.y_train) / 24
        kernel, bias = kernel - 0.1 * DATA.x_train.T @ error, bias - 0.1 * error.sum(0)
    np.testing.assert_allclose(weights(trainer), flat([kernel, bias]), rtol=0, atol=1e-13)
    assert trainer.network.width == 1 and "width_factor" in trainer.settings.unused()


def test_averaging_adds_no_rounding_to_weights_that_stand_still():
    settings = changed(dtype="float32", learning_rate=1e-30)
    arrays = ("x_train", "y_train", "x_test", "y_test")
    data = dataclasses.replace(DATA, **{a: getattr(DATA, a).astype(np.float32) for a in arrays})
    network = network_for(settings, data)
    assert np.array_equal(weights(trained(settings, data, network)), flat(network.model.weights))


def test_one_full_batch_step_is_centralized_gd():
    federated = trained(changed(local_steps=1, batch_size=0, rounds=6), DATA)
    pooled = trained(changed(local_steps=3, batch_size=0, rounds=2, algorithm="centralized"), DATA)
    np.testing.assert_allclose(weights(federated), weights(pooled), rtol=0, atol=1e-13)


@pytest.mark.parametrize(
    "changes",
    [
        {"algorithm": "fedprox", "prox_mu": 0},
        {"algorithm": "fedavgm", "server_momentum": 0},
        {"algorithm": "scaffold", "rounds": 1},
        {"algorithm": "scaffold", "local_steps": 1, "batch_size": 0},
        {"clients_per_round": 3},
    ],
    ids=str,
)
def test_variants_reduce_to_fedavg(changes):
    shared = {
        key: changes[key] for key in ("rounds", "local_steps", "batch_size") if key in changes
    }
    variant, fedavg = trained(changed(**changes), DATA), trained(changed(**shared), DATA)
    np.testing.assert_allclose(weights(variant), weights(fedavg), rtol=0, atol=1e-13)


@pytest.mark.parametrize(
    ("changes", "shape"),
    [
        ({"algorithm": "scaffold", "clients_per_round": 2}, (5,)),
        ({"model": "cnn", "augment": True}, (16, 16, 1)),
        ({"model": "resnet"}, (6, 6, 2)),
        ({"model": "tests.user_models:noisy", "algorithm": "fedadam"}, (5,)),
    ],
    ids=["fnn", "cnn", "resnet", "own"],
)
@pytest.mark.tff
def test_graph_equals_native(changes, shape, caplog):
    settings, data = changed(rounds=2, local_steps=2, **changes), random_data(shape)
    graph = trained(settings, data)
    assert "all network interfaces" not in caplog.text
    native = trained(dataclasses.replace(settings, runtime="native"), data)
    assert "all network interfaces" in caplog.text
    np.testing.assert_allclose(weights(graph), weights(native), rtol=0, atol=1e-10)
    assert graph.divergence == pytest.approx(native.divergence, abs=1e-10)


def test_running_means_are_averaged_by_client_size():
    settings = TrainingSettings(loss="mse", local_steps=1)
    model = tf.keras.Sequential(
        [tf.keras.layers.BatchNormalization(momentum=0.0, input_shape=(1,))]
    )
    network = Network(model, (1,))
    round_, state, _ = Problem(network, DATA, settings).start()
    clients = [
        ClientData(
            *(np.full((size, 1), mean), np.zeros((size, 1)), np.ones(size)),
            *(size / 40, size, [0, 0], [range(size)], 1, [0, 0]),
        )
        for mean, size in ((0.0, 10), (4.0, 30))
    ]
    with GraphContext():
        output = round_.computation(2)(state, clients)
    assert [float(client.statistics[0][0]) for client in output.clients] == [0, 4]
    assert float(output.state.weights.statistics[0][0]) == 3


def test_loop_bodies_survive_garbage_collection():
    trainer = Trainer(network_for(BASE, DATA), DATA, BASE)
    with trainer.running() as advance:
        gc.collect()
        assert advance()


def test_the_graph_does_not_grow_with_clients_or_steps():
    def nodes(clients, steps):
        network = network_for(BASE, DATA)
        round_, state, _ = Problem(network, DATA, changed(local_steps=steps)).start()
        run = lowering.lower(round_.computation(clients), clients=clients)
        data = client_arrays(DATA, plan_round(DATA, changed(local_steps=steps), 1))[0]
        at_clients = lowering.AtClients(lambda _: tf.nest.map_structure(tf.constant, data))
        traced = tf.function(lambda: run(state, at_clients).state, autograph=False)
        graph = traced.get_concrete_function().graph.as_graph_def()
        return len(graph.node) + sum(len(f.node_def) for f in graph.library.function)

    assert nodes(3, 2) == nodes(300, 200)


def test_measurements_follow_their_definitions():
    settings = changed(loss="mse", rounds=2, weight_decay=0.1)
    trainer = trained(settings, DATA)
    oracle = NumpyFNN(trainer.network.model.get_weights(), "mse")
    row, clients = Meter(trainer).rows()

    def accuracy(theta):
        outputs = oracle.forward(flat(theta.trainable), DATA.x_test)[0]
        return np.mean(outputs.argmax(1) == DATA.y_test.argmax(1))

    residual = oracle.forward(weights(trainer), DATA.x_train)[0] - DATA.y_train
    local = [accuracy(theta) for theta in trainer.local_weights().values()]
    assert [client["client"] for client in clients] == [0, 2, 3]
    assert row["train_loss"] == pytest.approx(np.sum(residual**2) / 2 / 24, rel=1e-12)
    assert row["test_accuracy"] == accuracy(trainer.state.weights)
    assert row["local_test_accuracy"] == pytest.approx(np.dot(local, [3, 7, 14]) / 24)
    assert row["parameter_drift"] == pytest.approx(
        np.linalg.norm(weights(trainer) - oracle.initial)
    )
    assert row["bytes_communicated"] == 2 * 3 * 2 * 8 * len(oracle.initial)
    assert row["train_flops"] == 2 * 3 * (3 + 4 + 4) * 6 * (5 * 8 + 8 * 8 + 8 * 3)
