import dataclasses

import numpy as np
import pandas as pd
import pytest
import sklearn.metrics as sk
from scipy.special import softmax

import analysis
from analysis import DivergedError, Settings
from tasks.task import load_task
from tests.helpers import NumpyFNN, flat, random_data, trained
from tff_wide.settings import TrainingSettings
from tff_wide.training import evaluation, measurements
from tff_wide.training.measurements import Meter


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    """Three hospitals of unequal size. The last has no test row."""
    rng, path = np.random.default_rng(0), tmp_path_factory.mktemp("data") / "hospitals.npz"
    y, names = rng.integers(3, size=100), np.array(["=north", "south", "west"])
    x = np.eye(3, 4)[y] + 0.6 * rng.normal(size=(100, 4))
    clients = {"client_train": names.repeat([10, 20, 30]), "client_test": names.repeat([15, 25, 0])}
    np.savez(path, x_train=x[:60], y_train=y[:60], x_test=x[60:], y_test=y[60:], **clients)
    return Settings(dataset=path, partition="natural", dtype="float64", rounds=4, batch_size=8)


@pytest.fixture(scope="module")
def alone():
    settings = TrainingSettings(width_factor=1, dtype="float64", rounds=2, algorithm="local")
    return trained(settings, random_data(seed=1))


def predictions(arrays, x):
    return NumpyFNN(arrays, "cross_entropy").forward(flat(arrays), x)[0].argmax(1)


@pytest.mark.parametrize("algorithm", ["fedavg", "centralized", "local"])
def test_each_client_is_scored_on_its_own_test_rows(settings, tmp_path, algorithm):
    analysis.train(settings.replace(algorithm=algorithm), tmp_path)
    data, arrays = load_task(settings).data, list(np.load(tmp_path / "final_weights.npz").values())
    models = [[a[i] for a in arrays] if algorithm == "local" else arrays for i in range(3)]
    right = np.array([predictions(model, data.x_test) == data.y_test.argmax(1) for model in models])
    table = pd.read_csv(tmp_path / "client_scores.csv")
    assert list(table["name"]) == ["'=north", "south", "west"]
    assert table[["train_examples", "test_examples"]].values.tolist() == [
        [10, 15],
        [20, 25],
        [30, 0],
    ]
    expected = [right[0, :15].mean(), right[1, 15:].mean(), np.nan]
    np.testing.assert_allclose(table["test_accuracy"], expected, rtol=1e-14)
    last = pd.read_csv(tmp_path / "metrics.csv").iloc[-1]
    assert last["test_accuracy"] == pytest.approx(right.mean(1) @ [10, 20, 30] / 60, rel=1e-14)
    assert (last["bytes_communicated"] > 0) == (algorithm == "fedavg")


def test_validation_columns_score_the_held_out_rows(settings, tmp_path):
    settings = settings.replace(validation_fraction=0.3)
    analysis.train(settings, tmp_path)
    data, arrays = load_task(settings).data, list(np.load(tmp_path / "final_weights.npz").values())
    last = pd.read_csv(tmp_path / "metrics.csv").iloc[-1]
    for part, x, y in (
        ("validation", data.x_validation, data.y_validation),
        ("test", data.x_test, data.y_test),
    ):
        expected = sk.balanced_accuracy_score(y.argmax(1), predictions(arrays, x))
        assert last[f"{part}_balanced_accuracy"] == pytest.approx(expected, rel=1e-14)


def test_flops_under_epochs_count_every_example_once_an_epoch():
    settings = TrainingSettings(
        width_factor=1, dtype="float64", rounds=1, local_epochs=3, batch_size=4
    )
    spent = trained(settings, random_data()).spent
    assert spent["train_flops"] == 3 * 24 * 6 * (5 * 8 + 8 * 8 + 8 * 3)


def test_a_long_measurement_is_taken_in_parts_to_the_same_result(monkeypatch):
    settings = TrainingSettings(width_factor=1, dtype="float64", rounds=1)
    trainer = trained(settings, random_data(sizes=(200, 301)))
    at_once = Meter(trainer).rows()[0]
    monkeypatch.setattr(evaluation, "_NUMBERS_PER_BATCH", 1)
    monkeypatch.setattr(evaluation, "_FLOPS_PER_CALL", 1)
    assert Meter(trainer).rows()[0] == pytest.approx(at_once, rel=1e-13)


def test_many_clients_of_a_compiled_round_are_scored_by_their_definitions():
    data = random_data(sizes=range(1, 17))
    trainer = trained(TrainingSettings(dtype="float64", rounds=1), data, compiled=True)
    oracle = NumpyFNN(trainer.network.model.get_weights(), "cross_entropy")
    rows, aggregate = Meter(trainer).rows()[1], flat(*trainer.state.weights)
    for row, weights in zip(rows, trainer.local_weights().values(), strict=True):
        p = softmax(oracle.forward(flat(*weights), data.x_test)[0], 1)
        assert row["test_loss"] == pytest.approx(sk.log_loss(data.y_test, p), rel=1e-12)
        assert row["test_accuracy"] == np.mean(p.argmax(1) == data.y_test.argmax(1))
        assert row["distance"] == pytest.approx(np.linalg.norm(flat(*weights) - aggregate))


@pytest.mark.parametrize("numbers", [2**22, 300])
def test_clients_that_train_alone_are_scored_as_a_mean_by_size(alone, numbers, monkeypatch):
    monkeypatch.setattr(measurements, "_NUMBERS_PER_CALL", numbers)
    data, oracle = alone.data, NumpyFNN(alone.network.model.get_weights(), "cross_entropy")

    def scores(client):
        theta, own = flat(*alone.weights_of(client)), data.members[client]
        p, q = (softmax(oracle.forward(theta, x)[0], 1) for x in (data.x_train[own], data.x_test))
        return {
            "train_loss": sk.log_loss(data.y_train[own], p),
            "test_loss": sk.log_loss(data.y_test, q),
            "test_auc": sk.roc_auc_score(data.y_test, q),
            "parameter_drift": np.linalg.norm(theta - oracle.initial),
        }

    expected = dict(pd.DataFrame(map(scores, [0, 2, 3])).T @ [3, 7, 14] / 24)
    row = Meter(alone).rows()[0]
    assert {name: row[name] for name in expected} == pytest.approx(expected, rel=1e-12)


def test_a_diverged_run_names_the_client_at_which_it_began(settings, tmp_path):
    arrays = dict(np.load(settings.dataset))
    arrays["x_train"][10:30] *= 1e4
    np.savez(tmp_path / "d.npz", **arrays)
    wild = settings.replace(dataset=tmp_path / "d.npz", input_scaling="none", loss="mse")
    with pytest.raises(DivergedError, match=r"round 1: .*began at client 'south'"):
        analysis.train(wild.replace(dtype="float32"), tmp_path / "run")


@pytest.mark.parametrize("algorithm", ["fedavg", "local"])
def test_the_rows_that_are_scored_grow_with_the_job_and_no_faster(algorithm, monkeypatch):
    def measured(clients, **changes):
        data = random_data(sizes=(2,) * clients)
        data = dataclasses.replace(data, x_test=data.x_train, y_test=data.y_train, client_test=None)
        settings = TrainingSettings(width_factor=1, dtype="float64", algorithm=algorithm, **changes)
        trainer, scored = trained(dataclasses.replace(settings, rounds=1), data), []
        with monkeypatch.context() as patch:
            patch.setattr(
                evaluation.Evaluator,
                "__call__",
                lambda *given: scored.append(sum(map(len, given[-1]))) or evaluate(*given),
            )
            return Meter(trainer).rows(), sum(scored)

    evaluate = evaluation.Evaluator.__call__
    ((row, clients), few), (_, many) = measured(30), measured(60)
    (whole, all_clients), everything = measured(30, score_local_models=True)
    assert many == 2 * few < everything * 1.5
    assert row["local_test_loss"] is clients[0]["test_loss"] is None
    assert whole["local_test_loss"] == pytest.approx(np.mean([c["test_loss"] for c in all_clients]))
    assert [c["distance"] for c in clients] == [c["distance"] for c in all_clients]
    assert row["train_loss"] == whole["train_loss"]
    assert row["test_loss"] == pytest.approx(whole["test_loss"], rel=0.03)
