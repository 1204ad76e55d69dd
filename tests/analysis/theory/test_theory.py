import numpy as np
import pandas as pd
import pytest

import analysis
from analysis import Settings, UserError
from tests.analysis.theory.test_kernels import plain_jacobian
from tests.helpers import flat, results_of, trained
from tff_wide.backend import tf


@pytest.fixture(scope="module")
def settings(blobs):
    return Settings(
        dataset=blobs,
        partition="natural",
        input_scaling="unit_norm",
        width_factor=2,
        loss="mse",
        batch_size=0,
        eta0=0.5,
        local_steps=3,
        rounds=4,
        eval_every=2,
        dtype="float64",
        probe_client=1,
    )


@pytest.fixture(scope="module")
def experiment(settings):
    return analysis.Experiment(settings)


def rms(values):
    return np.sqrt(np.mean(values**2))


def linear_training(experiment, federated):
    """θ − θ⁰ after really training the linear model, and its Jacobian on the training inputs."""
    data, origin, s = experiment.data, experiment.initial_weights, experiment.settings
    jacobian = plain_jacobian(experiment.network, origin, data.x_train).reshape(45, 3, -1)
    residual = experiment.outputs(origin, data.x_train) - data.y_train
    step = np.zeros(jacobian.shape[-1])
    for _ in range(s.rounds):
        start, step = step, 0
        for rows in data.members if federated else [np.arange(45)]:
            local = start
            for _ in range(s.local_steps):
                g = residual[rows] + jacobian[rows] @ local
                local = local - 0.5 / 16 * np.einsum("ekp,ek->p", jacobian[rows], g) / len(rows)
            step = step + len(rows) / 45 * local
    return step, jacobian


def test_probes_follow_their_definitions_and_change_nothing(settings, experiment, tmp_path):
    analysis.train(settings, tmp_path / "plain")
    for rounds in (1, 4):  # with a resume
        analysis.train(
            settings.replace(probes="ntk,linearization", rounds=rounds), tmp_path / "probed"
        )
    assert results_of(tmp_path / "plain")[::2] == results_of(tmp_path / "probed")[::2]
    row = pd.read_csv(tmp_path / "probed/metrics.csv").iloc[-1]

    x, own, origin = experiment.data.x_train, experiment.data.members[1], experiment.initial_weights
    trainer = trained(experiment.settings, experiment.data, experiment.network)
    final, local = trainer.state.weights, trainer.local_weights()
    fedavg, j0 = linear_training(experiment, federated=True)
    pooled, _ = linear_training(experiment, federated=False)

    def f(weights):
        return experiment.network.predict(weights, x).numpy()

    def gap(weights):
        return f(origin) + j0 @ (flat(weights.trainable) - flat(origin.trainable)) - f(weights)

    def kernel(weights, columns):
        j = plain_jacobian(experiment.network, weights, x).reshape(j0.shape)
        return np.einsum("akp,blp->akbl", j, j[columns]) / 16

    expected = {
        "linearization_gap": rms(gap(final)),
        "local_linearization_gap": rms(gap(local[1])[own]),
        "width_error": rms(f(final) - f(origin) - j0 @ fedavg),
        "local_step_error": rms(j0 @ (fedavg - pooled)),
        "client_disagreement": np.dot(
            [rms(f(w) - f(final)) for w in local.values()], [3, 8, 12, 22]
        )
        / 45,
    }
    for name, weights, columns in (
        ("ntk_drift", final, slice(None)),
        ("local_ntk_drift", local[1], own),
    ):
        start = kernel(origin, columns)
        expected[f"{name}_absolute"] = np.linalg.norm(kernel(weights, columns) - start)
        expected[name] = expected[f"{name}_absolute"] / np.linalg.norm(start)
    assert row[list(expected)].to_dict() == pytest.approx(expected, rel=1e-9)


def test_columns_outside_the_theory_are_left_out_with_a_message(settings, tmp_path, caplog):
    changes = {
        "model": "tests.user_models:noisy",
        "probes": "ntk,linearization",
        "probe_examples": 5,
    }
    analysis.train(settings.replace(**changes), tmp_path)
    last = pd.read_csv(tmp_path / "metrics.csv").iloc[-1]
    assert (last[["ntk_drift", "local_ntk_drift", "linearization_gap"]] > 0).all()
    assert "width_error" not in last
    assert "left out" in caplog.text and "BatchNormalization" in caplog.text


def test_local_weights_after_any_step(settings, experiment):
    origin = experiment.initial_weights
    one_step = trained(experiment.settings.replace(rounds=1, local_steps=2), experiment.data)
    replayed = experiment.local_weights(origin, client=2, steps=2)
    np.testing.assert_allclose(flat(*replayed), flat(*one_step.local_weights()[2]), atol=1e-14)
    total = sum(experiment.local_ntk(origin, client) for client in range(4))
    np.testing.assert_allclose(total, experiment.ntk(origin, experiment.data.x_train), atol=1e-13)


def test_predictions_equal_training_the_linear_model(settings, experiment, tmp_path):
    last, data = analysis.predict(settings, tmp_path).iloc[-1], experiment.data
    origin = experiment.initial_weights
    for name, federated in (("fedavg", True), ("centralized", False)):
        step, _ = linear_training(experiment, federated)
        for part, x, y in (
            ("train", data.x_train, data.y_train),
            ("test", data.x_test, data.y_test),
        ):
            change = (plain_jacobian(experiment.network, origin, x) @ step).reshape(y.shape)
            loss = np.sum((experiment.outputs(origin, x) + change - y) ** 2) / 2 / len(x)
            assert last[f"{name}_{part}_loss"] == pytest.approx(loss, rel=1e-10)
    weights = experiment.linear_weights(experiment.dynamics().centralized(4))
    np.testing.assert_allclose(flat(*weights) - flat(*origin), step, atol=1e-12)
    limit = analysis.predict(settings, tmp_path, kernel="limit").iloc[-1]
    assert last["limit_local_step_error"] == limit["local_step_error"] != last["local_step_error"]


@pytest.mark.parametrize(
    ("changes", "kernel", "message"),
    [
        ({"batch_size": 4}, "empirical", "--batch_size=4"),
        ({"loss": "cross_entropy", "weight_decay": 0.1}, "empirical", "--loss=.*--weight_decay"),
        ({"clients_per_round": 2}, "empirical", "--clients_per_round"),
        ({"model": "tests.user_models:dropout"}, "empirical", "Dropout"),
        ({"model": "tests.user_models:plain"}, "limit", "--model=fnn"),
    ],
)
def test_predict_refuses_what_the_theory_does_not_cover(
    settings, tmp_path, changes, kernel, message
):
    with pytest.raises(UserError, match=message):
        analysis.predict(settings.replace(**changes), tmp_path, kernel=kernel)


def test_the_stable_rate_is_where_descent_starts_to_blow_up(settings, experiment, tmp_path):
    summary = analysis.kernel(settings, tmp_path)
    facts, stored = summary["kernels"]["empirical"], np.load(tmp_path / "kernel.npz")
    assert [stored[kind].shape for kind in ("empirical", "analytic", "limit")] == [(135, 135)] * 3
    assert summary["max_input_norm"] == pytest.approx(1)
    for rows, limit in ((45, facts["stable_eta0"]), (3, facts["client_stable_eta0"][0])):
        kernel = stored["empirical"][: 3 * rows, : 3 * rows]
        for factor in (0.99, 1.01):
            step = np.eye(len(kernel)) - factor * limit / rows * kernel
            assert (np.linalg.norm(np.linalg.matrix_power(step, 2000), 2) > 10) == (factor > 1)


@pytest.mark.parametrize(
    ("changes", "flag"),
    [
        ({"momentum": 0.5}, "--momentum"),
        ({"class_weight": "balanced"}, "--class_weight"),
        ({"client_optimizer": "adam"}, "--client_optimizer"),
        ({"learning_rate_decay": 0.9}, "--learning_rate_decay"),
        ({"algorithm": "fednova"}, "--algorithm"),
        ({"width_factor": "inf"}, "--width_factor=inf"),
    ],
    ids=str,
)
def test_predict_refuses_a_protocol_beyond_the_theory(settings, tmp_path, changes, flag):
    with pytest.raises(UserError, match=flag):
        analysis.predict(settings.replace(**changes), tmp_path)


def test_full_batch_epochs_are_predicted_as_that_many_steps(settings, tmp_path):
    epochs = analysis.predict(settings.replace(local_steps=5, local_epochs=3), tmp_path / "epochs")
    assert epochs.equals(analysis.predict(settings, tmp_path / "steps"))


def test_probes_refuse_clients_that_train_alone(settings, tmp_path):
    with pytest.raises(UserError, match=r"--algorithm=local.*--probes"):
        analysis.train(settings.replace(algorithm="local", probes="ntk"), tmp_path)


@pytest.mark.parametrize("kind", ["SimpleRNN", "GRU"])
def test_a_recurrent_model_is_linearized(settings, kind):
    def build(k, shape, outputs):
        layers = tf.keras.layers
        recurrent = getattr(layers, kind)(2 * k)
        return tf.keras.Sequential([layers.Reshape((5, 1)), recurrent, layers.Dense(outputs)])

    experiment = analysis.Experiment(settings.replace(model=build))
    origin, x = experiment.initial_weights, experiment.data.x_test

    def moved(by):
        return origin._replace(trainable=tuple(w + by for w in origin.trainable))

    slope = (experiment.outputs(moved(1e-6), x) - experiment.outputs(moved(-1e-6), x)) / 2e-6
    expected = experiment.outputs(origin, x) + slope
    np.testing.assert_allclose(experiment.linear_outputs(moved(1.0), x), expected, atol=1e-7)


def test_clients_are_named_by_their_ids(settings, experiment, blobs):
    arrays, weights = dict(np.load(blobs)), experiment.initial_weights
    for ids in (np.array([1, 2, 3, 4]), np.array(list("abcd"))):
        data = arrays | {"client_train": ids[arrays["client_train"]]}
        named = analysis.Experiment(settings.replace(dataset=data, probe_client=ids[2]))
        assert (named.clients, named.probed_client) == (tuple(map(str, ids)), 2)
        ours, theirs = (
            e.local_weights(weights, c, 1) for e, c in ((named, ids[2]), (experiment, 2))
        )
        assert np.array_equal(flat(*ours), flat(*theirs))
        with pytest.raises(analysis.UserError, match="client=0 is no client's id"):
            named.local_ntk(weights, 0)
    assert analysis.Experiment(settings.replace(dataset=data, probe_client=0)).probed_client == 0
