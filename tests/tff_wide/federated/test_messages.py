"""Compressed messages, against dense Jacobians and NumPy, in float64."""

import dataclasses
from types import SimpleNamespace

import numpy as np
import pytest

from tests import helpers
from tests.helpers import NumpyFNN, flat, network_for, random_data, trained
from tff_wide.algorithms import Vector
from tff_wide.backend import tf, tff
from tff_wide.data import cohort
from tff_wide.errors import UserError
from tff_wide.federated import messages
from tff_wide.federated.values import flattened, unflattened
from tff_wide.models import run_costs
from tff_wide.models.network import Network
from tff_wide.runtimes.problem import Problem
from tff_wide.settings import TrainingSettings
from tff_wide.storage.checkpoints import Checkpoint
from tff_wide.training.trainer import Trainer

BASE = TrainingSettings(
    width_factor=1, dtype="float64", rounds=3, local_steps=2, batch_size=4, loss="cross_entropy"
)
OUTPUTS, TOP_K = (
    {"message": "outputs", "message_size": 13},
    {"message": "top_k", "message_size": 21},
)
DATA = random_data()
POOLED = dataclasses.replace(DATA, x_anchors=np.random.default_rng(1).normal(size=(4, 5)))


def changed(**changes):
    return dataclasses.replace(BASE, **changes)


def dense_jacobian(network, weights, x):
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(weights.trainable)
        outputs = tf.unstack(tf.reshape(network.predict(weights, x), [-1]))
    gradients = (tape.gradient(output, weights.trainable, None, "zero") for output in outputs)
    return np.array([flat(map(tf.convert_to_tensor, own)) for own in gradients])


def recurrent(width_factor, input_shape, outputs):
    layers = tf.keras.layers
    body = [layers.Embedding(4, 3), layers.LSTM(4), layers.Dense(outputs)]
    return tf.keras.Sequential([tf.keras.Input(input_shape), *body])


def tokens():
    rng = np.random.default_rng(0)
    ids = {name: rng.integers(4, size=(n, 5)) * 1.0 for name, n in (("train", 24), ("anchors", 9))}
    return dataclasses.replace(DATA, x_train=ids["train"], x_anchors=ids["anchors"])


@pytest.mark.parametrize(
    ("model", "data"),
    [
        ("fnn", DATA),
        ("cnn", random_data(shape=(6, 6, 1))),
        ("resnet", random_data(shape=(4, 4, 1))),
        (recurrent, tokens()),
    ],
    ids=["fnn", "cnn", "resnet", "recurrent"],
)
def test_the_message_is_jv_and_the_step_has_the_least_norm(model, data, monkeypatch):
    monkeypatch.setattr(messages, "ITERATIONS", 40)
    settings = changed(model=model, **OUTPUTS)
    network = network_for(settings, data)
    problem, weights = Problem(network, data, settings), network.initial_weights()
    aggregator, state = problem.message.aggregator, problem.start().state
    v = np.random.default_rng(0).normal(size=network.parameters)

    @tf.function(autograph=False)
    def exchange(state, v):
        pool = state.aggregator[0] if state.aggregator else None
        common = aggregator.send(pool, state.view())
        change = Vector(unflattened(v, state.weights.trainable))
        client = SimpleNamespace(
            start=state.view().weights, change=change, state=0, received=common
        )
        sent = aggregator.encode(client)
        return common[0], sent, flattened(aggregator.apply(sent, pool, state.view(sent=common))[0])

    anchors, sent, step = exchange(state, tf.constant(v))
    jacobian = dense_jacobian(network, weights, anchors)
    assert sent.shape == (4, 3)
    np.testing.assert_allclose(flat([sent]), jacobian @ v, rtol=0, atol=1e-11)
    np.testing.assert_allclose(step, np.linalg.pinv(jacobian) @ jacobian @ v, rtol=0, atol=1e-7)


def numpy_rounds(settings, data, network, exchange):
    """θ under error feedback. `exchange(θ, each client's v, shares)` gives the step and errors."""
    model = NumpyFNN(network.model.get_weights(), settings.loss)
    theta, velocity, errors = model.initial, 0, np.zeros((data.clients, network.parameters))
    for round_ in range(1, settings.rounds + 1):
        planned = helpers.planned_batches(data, settings, round_)
        clients = list(planned)
        local = [
            helpers.numpy_client(model, data, settings, theta, planned[c], 0.1, 0)[0]
            for c in clients
        ]
        shares = data.sizes[clients] / data.sizes[clients].sum()
        step, errors[clients] = exchange(theta, local - theta + errors[clients], shares)
        velocity = (settings.server_momentum or 0) * velocity + step
        theta = theta + velocity
    return theta


PROTOCOLS = [
    {},
    {"clients_per_round": 2, "algorithm": "fedprox", "prox_mu": 0.5, "loss": "mse"},
    {"local_steps": 5, "local_epochs": 1, "algorithm": "fedavgm", "server_momentum": 0.5},
    pytest.param({"clients_per_round": 2, "runtime": "native"}, marks=pytest.mark.tff),
]


@pytest.mark.parametrize("changes", PROTOCOLS, ids=str)
def test_rounds_of_outputs_match_numpy(changes, monkeypatch):
    """All four rows of the pool are anchors in every round, and their order does not matter."""
    monkeypatch.setattr(messages, "ITERATIONS", 40)
    settings = changed(**OUTPUTS, **changes)
    network = network_for(settings, POOLED)

    def exchange(theta, v, shares):
        shapes = [spec.shape for spec in network.spec.trainable]
        parts = np.split(theta, np.cumsum([shape.num_elements() for shape in shapes])[:-1])
        weights = network.from_keras(list(map(np.reshape, parts, shapes)))
        jacobian = dense_jacobian(network, weights, tf.constant(POOLED.x_anchors))
        arrived = v @ np.linalg.pinv(jacobian) @ jacobian
        return shares @ arrived, v - arrived

    ours = flat(*trained(settings, POOLED, network).state.weights)
    np.testing.assert_allclose(ours, numpy_rounds(settings, POOLED, network, exchange), atol=1e-9)


@pytest.mark.parametrize("changes", PROTOCOLS, ids=str)
def test_rounds_of_top_k_match_numpy(changes):
    settings, kept = changed(**TOP_K, **changes), [0]
    network = network_for(settings, DATA)

    def cut(v):
        return np.where(np.abs(v) >= np.sort(np.abs(v))[-10], v, 0)

    def exchange(theta, v, shares):
        sent = np.array(list(map(cut, v)))
        total = shares @ sent + kept[0]
        kept[0] = total - cut(total)
        return cut(total), v - sent

    ours = flat(*trained(settings, DATA, network).state.weights)
    np.testing.assert_allclose(ours, numpy_rounds(settings, DATA, network, exchange), atol=1e-13)


@pytest.mark.parametrize(
    ("model", "message", "dtype", "tolerance"),
    [
        ("linear", "outputs", "float64", 1e-9),
        ("linear", "outputs", "float32", 1e-4),
        ("fnn", "top_k", "float64", 1e-13),
    ],
)
def test_a_message_that_holds_everything_is_fedavg(model, message, dtype, tolerance):
    arrays = {k: getattr(DATA, k).astype(dtype) for k in ("x_train", "y_train", "x_test", "y_test")}
    data, plain = dataclasses.replace(DATA, **arrays), changed(model=model, dtype=dtype, rounds=20)
    whole = dataclasses.replace(plain, message=message, message_size=300)
    ours, theirs = (flat(*trained(settings, data).state.weights) for settings in (whole, plain))
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance)


@pytest.mark.parametrize("pool", [None, np.arange(250.0).reshape(50, 5)])
def test_anchors_are_fresh_in_each_round_and_follow_the_seed(pool):
    data = dataclasses.replace(DATA, x_anchors=pool)

    def anchors(seed, rounds):
        settings = changed(seed=seed, **OUTPUTS)
        trainer = Trainer(network_for(settings, data), data, settings)
        progress, arrays = trainer.checkpoint()
        trainer.restore(Checkpoint(progress | {"round": rounds - 1}, arrays))
        common = trainer.problem.message.aggregator.send(pool, trainer.state.view())
        return tuple(common[0][:, 0].numpy())

    drawn = [anchors(*key) for key in ((0, 1), (0, 2), (1, 1), (0, 1))]
    assert len(set(drawn)) == 3 and drawn[0] == drawn[3] and len(set(drawn[0])) == 4
    assert pool is None or set(drawn[1]) <= set(pool[:, 0])


@pytest.mark.parametrize(("changes", "numbers"), [(OUTPUTS, 12), (TOP_K, 21)])
def test_no_aggregation_takes_more_than_the_message(changes, numbers):
    settings = changed(**changes)
    network = network_for(settings, DATA)
    computation = Problem(network, DATA, settings).start().round.computation(3)

    def size(type_):
        if isinstance(type_, tff.StructType):
            return sum(map(size, type_))
        return size(type_.member) if isinstance(type_, tff.FederatedType) else np.prod(type_.shape)

    def sent_up(node):
        if getattr(getattr(node, "function", None), "uri", "").endswith(
            ("mean", "sum", "aggregate")
        ):
            given = node.argument.type_signature
            yield size(given if isinstance(given, tff.FederatedType) else given[0])
        for child in node.children():
            yield from sent_up(child)

    # With Eq. 17's one number, and the share. Top-k's also goes with its values and indices.
    assert sorted(sent_up(computation.to_building_block())) == [0, 0, 1, 1, numbers]


def test_bytes_count_indices_statistics_and_catching_up():
    model = tf.keras.Sequential(
        [
            tf.keras.Input([5]),
            tf.keras.layers.BatchNormalization(dtype="float32"),
            tf.keras.layers.Dense(3, dtype="float32"),
        ]
    )
    data = random_data(sizes=(4,) * 8)
    arrays = {k: getattr(data, k).astype("f") for k in ("x_train", "y_train", "x_test", "y_test")}
    data, network = dataclasses.replace(data, **arrays), Network(model, [5])
    settings = changed(
        dtype="float32", message="top_k", message_size=6, clients_per_round=2, rounds=9
    )
    each, whole, last, expected, kinds = 4 * (6 + 10), 4 * (28 + 10), [0] * 8, 0, set()
    for round_ in range(1, 10):
        for client in cohort(data, settings, round_):
            missed, last[client] = round_ - 1 - last[client], round_
            expected += 2 * each + min(missed * each, whole)
            kinds.add(min(missed, 3))
    assert kinds >= {0, 1, 3}
    assert trained(settings, data, network).spent["bytes_communicated"] == expected


def test_flops_and_memory_count_every_client():
    def of(clients, **changes):
        settings, data = changed(batch_size=2, **changes), random_data(sizes=(2,) * clients)
        trainer = Trainer(network_for(settings, data), data, settings)
        message = trainer.problem.message
        flops = message.flops(trainer.size.forward_flops, clients, 0) if message else 0
        return flops, run_costs.training_memory(trainer.size, settings, data), trainer.size

    (few, _, size), (many, memory, _) = of(2, **OUTPUTS), of(600, **OUTPUTS)
    assert many == 300 * few > 600 * 4 * 27 * size.forward_flops
    assert memory - of(600)[1] >= 600 * 8 * size.parameters


@pytest.mark.parametrize("changes", [OUTPUTS, TOP_K], ids=str)
def test_it_resumes_bit_for_bit(changes):
    settings = changed(clients_per_round=2, algorithm="fedadam", rounds=5, **changes)
    whole, first = trained(settings, DATA), trained(dataclasses.replace(settings, rounds=2), DATA)
    resumed = Trainer(whole.network, DATA, settings, architecture="of a test")
    resumed.restore(first.checkpoint())
    with resumed.running() as advance:
        assert all(advance() for _ in range(3))
    np.testing.assert_equal(resumed.checkpoint().arrays, whole.checkpoint().arrays)
    assert resumed.spent["bytes_communicated"] == whole.spent["bytes_communicated"]
    assert np.abs(flattened(whole.state.weights.trainable) - flat(whole.initial.trainable)).max()


@pytest.mark.parametrize(
    ("changes", "data", "cause"),
    [
        ({"algorithm": "scaffold"}, DATA, "sends more than a client's change"),
        ({"algorithm": "fednova"}, DATA, "--algorithm=fednova"),
        ({"width_factor": np.inf, "eta0": 1}, DATA, "no infinite-width limit with --message"),
        ({"message_size": 2}, DATA, "at least the model's 3 outputs"),
        ({"model": recurrent}, dataclasses.replace(tokens(), x_anchors=None), "token ids"),
    ],
)
def test_the_rest_is_refused_by_name(changes, data, cause):
    with pytest.raises(UserError, match=cause):
        trained(changed(**OUTPUTS | changes), data)
