"""A user's own algorithms, aggregators and losses."""

import dataclasses
import textwrap

import numpy as np
import pytest
import scipy.stats

import analysis
from analysis import Aggregator, Algorithm, ClientTransform, ServerOptimizer, Settings, UserError
from tests.helpers import (
    NumpyFNN,
    flat,
    network_for,
    numpy_client,
    planned_batches,
    random_data,
    results_of,
    snapshot,
    trained,
)
from tff_wide.algorithms import Vector
from tff_wide.backend import tf
from tff_wide.federated import robust
from tff_wide.settings import TrainingSettings
from tff_wide.storage.run_folder import RunFolder
from tff_wide.training.trainer import Trainer

BASE = TrainingSettings(width_factor=1, dtype="float64", rounds=2, local_steps=2, batch_size=4)
DATA = random_data()


def changed(**changes):
    return dataclasses.replace(BASE, **changes)


def test_a_vector_takes_tensors_and_numbers_on_either_side():
    vector = Vector([tf.constant([1.0, 2.0]), tf.constant([3.0, 4.0])])  # as if one matrix

    @tf.function(autograph=False)
    def traced(two):
        return list(1 - two * vector / np.float32(4) + 2 / vector**two - np.float32(1) * -vector)

    expected = [1 - x / 2 + 2 / x**2 + x for x in (1, 2, 3, 4)]
    np.testing.assert_allclose(flat(traced(tf.constant(2.0))), expected, rtol=1e-6)


@pytest.mark.parametrize("clients", [1, 2, 5, 10, 13, 40, 101])
def test_the_robust_aggregators_go_by_coordinate(clients):
    changes, shares = (
        np.random.default_rng(0).integers(9, size=(clients, 7, 3)) / 7,
        np.ones(clients),
    )
    oracles = {"median": np.median(changes, 0), "trimmed_mean": scipy.stats.trim_mean(changes, 0.2)}
    for name, expected in oracles.items():
        given = Vector([tf.constant(changes), tf.constant(changes[:, 0])]), tf.constant(shares)
        ours = robust.AGGREGATORS[name].combine(*given)
        np.testing.assert_allclose(flat(ours), flat([expected, expected[0]]), rtol=0, atol=1e-15)


@pytest.mark.parametrize(
    ("compiled", "runtime"),
    [(True, "graph"), (False, "graph"), pytest.param(False, "native", marks=pytest.mark.tff)],
)
def test_sharpness_aware_steps_with_the_servers_momentum_and_a_median(compiled, runtime):
    def apply(gradient, client):
        uphill = 0.05 * gradient / tf.linalg.global_norm(list(gradient))
        return client.gradient_at(client.weights + uphill) - client.received / client.round

    server = ServerOptimizer(
        init=lambda server: {"last": 0 * server.weights},
        apply=lambda change, state, server: (change, {"last": change}),
        send=lambda state, server: state["last"],
    )
    algorithm = Algorithm("mine", ClientTransform(apply=apply), server=server)
    settings = changed(algorithm=algorithm, aggregator="median", runtime=runtime)
    trainer = trained(settings, DATA, compiled=compiled)

    class Sharp(NumpyFNN):
        def gradient(self, theta, x, y):
            g = super().gradient(theta, x, y)
            return super().gradient(theta + 0.05 * g / np.linalg.norm(g), x, y)

    model = Sharp(trainer.network.model.get_weights(), "cross_entropy")
    theta, last = model.initial, 0
    for round_ in (1, 2):
        planned = planned_batches(DATA, settings, round_).values()
        local = [numpy_client(model, DATA, BASE, theta, b, 0.1, -last / round_)[0] for b in planned]
        last = np.median(local - theta, axis=0)
        theta = theta + last
    np.testing.assert_allclose(flat(*trainer.state.weights), theta, rtol=0, atol=1e-12)
    assert trainer.compiled is compiled
    assert trainer.spent["bytes_communicated"] == 2 * 3 * 3 * 8 * len(theta)


def test_a_part_that_xla_lacks_and_a_keras_loss_give_fedavg():
    def mean(changes, shares):
        return [tf.tensordot(shares * tf.math.special.bessel_j0(0 * shares), c, 1) for c in changes]

    loss = tf.keras.losses.CategoricalCrossentropy(from_logits=True)
    ours = trained(changed(aggregator=mean, loss=loss), DATA, compiled=True)
    assert not ours.compiled
    expected = flat(*trained(BASE, DATA).state.weights)
    np.testing.assert_allclose(flat(*ours.state.weights), expected, rtol=0, atol=1e-13)


def test_a_loss_sees_its_clients_change_and_tensors_from_outside():
    half_mu = tf.constant(0.35, tf.float64)

    def loss(targets, outputs, client):
        pull = half_mu * tf.add_n([tf.reduce_sum(tensor**2) for tensor in client.change])
        return tf.nn.softmax_cross_entropy_with_logits(targets, outputs) + pull

    ours = trained(changed(loss=loss), DATA, compiled=True)
    expected = trained(changed(algorithm="fedprox", prox_mu=0.7), DATA).state.weights
    np.testing.assert_allclose(flat(*ours.state.weights), flat(*expected), rtol=0, atol=1e-13)
    assert ours.compiled


def test_a_loss_that_looks_across_its_batch_is_given_no_filling():
    def loss(targets, outputs):
        prior = tf.math.log(tf.reduce_sum(targets, 0) + 1)
        return tf.nn.softmax_cross_entropy_with_logits(targets, outputs + prior)

    settings = changed(model="linear", loss=loss)
    assert not Trainer(network_for(settings, DATA), DATA, settings).compiled


def test_first_states_that_were_drawn_at_random_are_resumed():
    def drawn(server):
        return np.random.default_rng().uniform()

    client = ClientTransform(init=drawn, apply=lambda gradient, client: client.state * gradient)
    server = ServerOptimizer(init=drawn, apply=lambda change, state, _: (state * change, state))
    algorithm = Algorithm("mine", client, server=server)
    settings = changed(model="linear", algorithm=algorithm, clients_per_round=1, rounds=1)
    first = trained(settings, DATA)
    resumed = Trainer(first.network, DATA, settings, compiled=False)
    resumed.restore(first.checkpoint())
    for trainer in (first, resumed):
        with trainer.running() as advance:
            assert all(advance() for _ in range(6))
    assert np.array_equal(flat(*first.state.weights), flat(*resumed.state.weights))


def broken(*_):
    raise KeyError("oops")


def with_client(**functions):
    return {"algorithm": Algorithm("Mine", ClientTransform(**functions))}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"aggregator": lambda c, s: broken()}, "--aggregator=<lambda> failed: KeyError: 'oops'"),
        (
            {"aggregator": lambda c, s: c},
            r"aggregated change must be .*\(5, 3\).*not .*\(3, 5, 3\)",
        ),
        ({"aggregator": object()}, "--aggregator=<object> must be .*function"),
        ({"loss": lambda y, f: tf.reduce_mean(f)}, r"--loss=<lambda> .*\[batch\].*not \(\)"),
        ({"loss": tf.keras.losses.CategoricalCrossentropy()}, "from_logits=True"),
        ({"loss": tf.keras.losses.categorical_crossentropy}, "from_logits=True"),
        ({"loss": tf.keras.losses.SparseCategoricalCrossentropy(True)}, "one-hot"),
        ({"loss": lambda y, f: y[:, 0]}, "no gradient"),
        (with_client(apply=lambda g, c: g if c.round > 1 else -g), "tf.where.*line .* test_parts"),
        (with_client(init=lambda s: {"a": 0}, finish=lambda c: {"b": 0}), r"the keys \['a'\]"),
        (
            {"aggregator": Aggregator(encode=lambda client: tf.cast(client.round, tf.int32))},
            "messages of floats",
        ),
        ({"algorithm": lambda x: x}, "must be an analysis.Algorithm, not a function"),
        (with_client(apply=broken), "--algorithm=<Mine> failed: KeyError"),
        (with_client(apply=lambda g, c: None), "<Mine> .*gradient.* must be .*not empty"),
        (with_client(finish=lambda c: c.change), "<Mine> .*next state.* must be empty"),
        (
            {"algorithm": Algorithm("Mine", server=ServerOptimizer(apply=lambda v, *_: v))},
            "<Mine> .*must return a step and a state",
        ),
        (
            {"algorithm": Algorithm("Mine", aggregator=Aggregator(encode=broken))},
            "--algorithm=<Mine> failed: KeyError",
        ),
        ({"algorithm": "fednova", "aggregator": "median"}, "has an aggregator of its own"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_faulty_part_is_refused_by_name(changes, message):
    with pytest.raises(UserError, match=message):
        settings = changed(model="linear", **changes)
        Trainer(network_for(settings, DATA), DATA, settings, compiled=False)


MINE = """
    import tensorflow as tf

    import analysis

    def noisy(change, count, server):
        noise = change.map(lambda c: tf.random.stateless_normal(c.shape, server.seed))
        return change + 0.01 * noise / (1 + count), count + 1

    mine = analysis.Algorithm(
        "Mine",
        analysis.ClientTransform(
            init=lambda server: 0.5 * server.weights,
            apply=lambda gradient, client: gradient + 0.1 * (client.weights - client.state),
            finish=lambda client: client.weights,
        ),
        server=analysis.ServerOptimizer(init=lambda server: 0, apply=noisy),
    )

    def size(view):
        return {"clients": len(view.local_weights)}
"""


def test_a_run_resumes_with_its_parts_and_opens_without_them(blobs, tmp_path, undrawn, caplog):
    (source := tmp_path / "mine.py").write_text(code := textwrap.dedent(MINE))
    settings = Settings(
        **{"dataset": blobs, "model": "linear", "rounds": 4, "clients_per_round": 3},
        **{"algorithm": f"{source}:mine", "probes": f"{source}:size", "eval_every": 2},
    )
    whole, cut = tmp_path / "whole", tmp_path / "cut"
    analysis.train(settings, whole)
    source.write_text(code.replace("len(view.local_weights)", "view.local_weights"))
    with pytest.raises(UserError, match=r"--probes=.*size failed.*\{name: number\}"):
        analysis.train(settings.replace(rounds=2), cut)
    source.write_text(code)
    analysis.train(settings.replace(rounds=2), cut)
    assert "starts again" in caplog.text
    before = snapshot(cut)
    source.write_text(code.replace("0.01", "0.02"))
    with pytest.raises(UserError, match=r"--algorithm=.*mine has changed"):
        analysis.train(settings, cut)
    assert snapshot(cut) == before
    source.write_text(f"# A comment is no edit.\n{code}")
    analysis.train(settings, cut)
    assert results_of(cut) == results_of(whole)
    source.unlink()
    assert RunFolder(cut).config().title == "Mine" and analysis.report(cut).path.exists()
    assert list(analysis.load_sweep(cut)["round"]) == [0, 2, 4]
    assert analysis.load_model(cut).predict(np.zeros((2, 5))).shape == (2,)
