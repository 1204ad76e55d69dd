import dataclasses
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.special

import analysis
from analysis import DivergedError, Settings, UserError
from analysis.runs import prepare
from tasks.task import load_task
from tests.helpers import NumpyFNN, flat, network_for, random_data, results_of, snapshot, trained
from tests.release.test_format_2 import ARCHIVE
from tests.tff_wide.models.common import network_of
from tff_wide.backend import tf
from tff_wide.plans import plan_round
from tff_wide.settings import TrainingSettings
from tff_wide.storage import files
from tff_wide.storage.run_folder import RunFolder
from tff_wide.training import personal, results
from tff_wide.training.measurements import Meter
from tff_wide.training.trainer import Trainer

DATA = dataclasses.replace(random_data(), client_test=np.array([0, 1, 2, 3, 3, -1]))
# None of the optimizer, the algorithm, the epochs and the sampling may reach the personal steps.
RUN = TrainingSettings(
    **{
        "width_factor": 1,
        "dtype": "float64",
        "loss": "cross_entropy",
        "batch_size": 4,
        "rounds": 1,
    },
    **{"algorithm": "fedprox", "prox_mu": 0.5, "momentum": 0.5, "local_epochs": 1},
    **{"clients_per_round": 2, "weight_decay": 0.05, "personalize_steps": 7},
)


@pytest.mark.parametrize(
    ("part", "numbers", "compiled", "changes", "rate"),
    [
        ("all", 147, False, {}, 0.1),
        ("all", 147, True, {"eta0": 1, "personalize_rate": 2}, 0.25),
        ("head", 27, True, {"personalize_rate": 0.3}, 0.3),
        ("bias", 3, False, {"batch_size": 0}, 0.1),
    ],
    ids=str,
)
def test_personal_models_match_numpy(part, numbers, compiled, changes, rate, monkeypatch):
    monkeypatch.setattr(personal, "_ROWS_PER_CALL", 2**24 if compiled else 300)
    settings = dataclasses.replace(RUN, personalize=part, **changes)
    trainer = Trainer(network_for(settings, DATA), DATA, settings, compiled=compiled)
    oracle = NumpyFNN(trainer.network.model.get_weights(), "cross_entropy")
    plan = plan_round(DATA, TrainingSettings(batch_size=settings.batch_size, local_steps=7), 0)
    expected = np.tile(oracle.initial, (5, 1))  # the last is for the row of no client
    for client, batches in zip(plan.clients, plan.batches, strict=True):
        theta = expected[client]
        for batch in np.resize(batches, (7, batches.shape[1])):
            g = oracle.gradient(theta, DATA.x_train[batch], DATA.y_train[batch]) + 0.05 * theta
            theta[-numbers:] -= rate * g[-numbers:]
    archives = results.final_results(trainer, Meter(trainer), list("abcd")).archives
    stored = np.hstack([a.reshape(4, -1) for a in archives["personal_weights.npz"].values()])
    np.testing.assert_allclose(stored, expected[:4, -numbers:], rtol=0, atol=1e-13)
    pairs = zip(DATA.client_test, DATA.x_test, strict=True)
    outputs = [oracle.forward(expected[client], x)[0] for client, x in pairs]
    found = archives["test_outputs.npz"]["personal_outputs"]
    np.testing.assert_allclose(found, outputs, rtol=0, atol=1e-12)


def test_the_head_is_the_layer_that_runs_last_and_leaves_statistics_alone():
    def network(name):
        return network_for(TrainingSettings(model=f"tests.user_models:{name}"), DATA)

    listed_first = network("Subclassed")
    head = [listed_first.index(weight) for weight in listed_first.model.head.weights]
    assert personal.trained_part(listed_first, "head") == tuple(head) == (0, 1)
    with pytest.raises(UserError, match="has no bias"):
        personal.trained_part(network("unusual"), "bias")
    for part, changed in (("head", 2), ("all", 8)):
        settings = dataclasses.replace(RUN, model="tests.user_models:noisy", personalize=part)
        trainer = Trainer(network_for(settings, DATA), DATA, settings)
        ((_, own),) = personal.PersonalModels(trainer).of([3])
        pairs = zip(*map(trainer.network.to_keras, (own, trainer.initial)), strict=True)
        assert sum(not np.array_equal(*pair) for pair in pairs) == changed


def test_a_penalty_that_reads_an_earlier_layer_last_does_not_make_it_the_head():
    class Penalized(tf.keras.Model):
        def __init__(self, k, shape, outputs):
            super().__init__()
            self.body, self.head = tf.keras.layers.Dense(4 * k), tf.keras.layers.Dense(outputs)

        def call(self, x):
            outputs = self.head(self.body(x))
            self.add_loss(tf.reduce_sum(self.body.kernel**2))
            return outputs

    assert personal.trained_part(network_of(Penalized, DATA), "head") == (2, 3)


def test_under_local_a_row_of_no_client_gets_the_initial_model():
    settings = TrainingSettings(width_factor=1, dtype="float64", algorithm="local", rounds=1)
    held = {"x_validation": DATA.x_test, "y_validation": DATA.y_test}
    held |= {
        "client_validation": DATA.client_test,
        "rows_test": np.r_[:6],
        "blocks_test": np.r_[:6],
    }
    trainer = trained(settings, dataclasses.replace(DATA, **held))
    archives = results.final_results(trainer, Meter(trainer), list("abcd")).archives
    test, validation = archives.values()
    oracle = NumpyFNN(trainer.network.model.get_weights(), "cross_entropy")
    models = [flat(*trainer.weights_of(3)), oracle.initial]
    expected = [oracle.forward(*pair)[0] for pair in zip(models, DATA.x_test[4:], strict=True)]
    np.testing.assert_allclose(test["outputs"][4:], expected, rtol=0, atol=1e-13)
    assert np.array_equal(test["outputs"], validation["outputs"])
    assert test.keys() == {"outputs", "targets", "client_test", "rows", "blocks"}


@pytest.fixture(scope="module")
def settings(blobs):
    shared = {"partition": "natural", "dtype": "float64", "batch_size": 5, "rounds": 3}
    return Settings(dataset=blobs, loss="mse", validation_fraction=0.2, width_factor=1, **shared)


@pytest.fixture(scope="module")
def finished(settings, tmp_path_factory):
    analysis.train(settings, folder := tmp_path_factory.mktemp("finished"))
    return folder


@pytest.fixture
def copy(finished, tmp_path):
    return Path(shutil.copytree(finished, tmp_path / "copy"))


def outcome(folder):
    names = ("*_outputs.npz", "personal_weights.npz", "client_scores.csv", "config.json")
    return {path.name: path.read_bytes() for name in names for path in folder.glob(name)}


def assert_loads_its_personal_models(folder, settings):
    test, x = np.load(folder / "test_outputs.npz"), np.load(settings.dataset)["x_test"]
    assert not np.allclose(test["outputs"], test["personal_outputs"])
    for client in np.unique(test["client_test"])[-2:]:
        model, own = analysis.load_model(folder, client=client), test["client_test"] == client
        found = model.keras_model(model.inputs(x[own]))
        np.testing.assert_allclose(found, test["personal_outputs"][own], rtol=0, atol=1e-9)


def test_a_finished_run_is_personalized_as_a_new_one_and_not_trained_again(
    settings, finished, copy, tmp_path
):
    head, folder = settings.replace(personalize="head"), RunFolder(copy)
    analysis.train(head, tmp_path / "new")
    kept = [copy / name for name in ("final_weights.npz", "metrics.csv", "checkpoint.npz")]
    stamps = [path.stat().st_mtime_ns for path in kept]
    for asked in (head.replace(personalize="all"), head.replace(personalize_steps=3), head):
        assert not folder.is_done(asked)
        analysis.train(asked, copy)
        assert folder.is_done(asked) and not folder.is_done(asked.replace(rounds=4))
    assert outcome(copy) == outcome(tmp_path / "new")
    assert_loads_its_personal_models(copy, settings)
    test, table = np.load(copy / "test_outputs.npz"), pd.read_csv(copy / "client_scores.csv")
    right = test["personal_outputs"].argmax(1) == test["targets"].argmax(1)
    assert table["personal_accuracy"][3] == pytest.approx(right[test["client_test"] == 3].mean())
    assert np.load(copy / "validation_outputs.npz").files == test.files
    analysis.train(settings.replace(personalize="none"), copy)
    assert outcome(copy) == outcome(finished)
    assert [path.stat().st_mtime_ns for path in kept] == stamps


def test_leaving_the_flag_out_keeps_the_personal_models(settings, copy, tmp_path):
    head = settings.replace(personalize="head", personalize_steps=3)
    analysis.train(head, copy)
    before = snapshot(copy)
    analysis.train(settings, copy)
    assert snapshot(copy) == before
    assert not RunFolder(copy).is_done(settings.replace(personalize="none"))
    analysis.train(settings.replace(rounds=4), copy)
    analysis.train(head.replace(rounds=4), tmp_path / "new")
    assert outcome(copy) == outcome(tmp_path / "new")


def test_a_sweep_keeps_them_too_and_its_grid_may_name_none(settings, tmp_path, one_worker):
    def personalized():
        return [path.parent.name for path in tmp_path.rglob("personal_weights.npz")]

    analysis.sweep(settings.replace(personalize="bias"), tmp_path)
    analysis.sweep(settings, tmp_path)
    assert personalized() == ["seed=0"]
    for _ in range(2):
        cells = analysis.sweep(settings, tmp_path, grid={"personalize": ["none", "bias"]})
        assert (set(cells), personalized()) == ({"seed=0", "personalize=none,seed=0"}, ["seed=0"])
    analysis.sweep(settings.replace(personalize="none"), tmp_path)
    assert not personalized()


def test_personal_models_that_diverge_leave_the_shared_one(settings, finished, copy):
    wild = settings.replace(personalize="bias", personalize_rate=1e30)
    for _ in range(2):
        with pytest.raises(DivergedError, match=r"personal models diverged.*--personalize_rate"):
            analysis.train(wild, copy)
    assert RunFolder(copy).is_done(wild) and results_of(copy) == results_of(finished)
    assert np.isnan(np.load(copy / "validation_outputs.npz")["personal_outputs"]).all()
    assert pd.read_csv(copy / "client_scores.csv")["personal_accuracy"].isna().all()
    assert analysis.load_model(copy).classes.tolist() == [0, 1, 2]
    with pytest.raises(DivergedError):
        analysis.load_model(copy, client=0)
    analysis.train(wild.replace(personalize_rate=0.1), copy)
    analysis.train(settings.replace(rounds=4, personalize="none"), copy)
    assert not (copy / "personal_weights.npz").exists()


def test_cut_short_it_is_done_with_neither_flags_and_resumes(settings, copy, monkeypatch):
    asked = settings.replace(personalize="bias")
    with monkeypatch.context() as patch, pytest.raises(TypeError):
        patch.setattr(results.Results, "write", None)
        analysis.train(asked, copy)
    assert not RunFolder(copy).is_done(asked) and not RunFolder(copy).is_done(settings)
    analysis.train(asked, copy)
    assert_loads_its_personal_models(copy, settings)
    (copy / "validation_outputs.npz").unlink()
    assert not RunFolder(copy).is_whole()


def test_at_infinite_width_it_is_weighted_descent_in_kernel_space(settings, tmp_path):
    changes = {"loss": "cross_entropy", "batch_size": 0, "local_steps": 1, "validation_fraction": 0}
    settings = settings.replace(**changes, eta0=0.5, personalize="all", personalize_steps=4)
    experiment, factors = analysis.Experiment(settings), np.array([0.5, 1, 2])
    task, folder = load_task(settings.replace(width_factor="inf", threads=1)), RunFolder(tmp_path)
    data = dataclasses.replace(task.data, class_weights=factors)
    run = prepare.prepare(dataclasses.replace(task, data=data), folder, None, 1)
    run.train_into(folder, False, np.inf)
    kernel, across = (
        experiment.initial_kernel("limit", x, data.x_train) for x in (data.x_train, data.x_test)
    )

    def descend(a, rows, steps):
        a, y = a.copy(), data.y_train[rows]
        for _ in range(steps):
            error = scipy.special.softmax(kernel[rows] @ a, axis=1) - y
            a[rows] -= 0.5 * error * (y @ factors)[:, np.newaxis] / len(rows)
        return a

    shared = descend(np.zeros_like(data.y_train), np.arange(45), 3)
    own = np.array([across @ descend(shared, rows, 4) for rows in data.members])
    found = np.load(tmp_path / "test_outputs.npz")["personal_outputs"]
    np.testing.assert_allclose(found, own[data.client_test, np.arange(15)], rtol=0, atol=1e-10)
    assert_loads_its_personal_models(tmp_path, settings)


def test_a_run_of_format_2_is_personalized_where_it_stands(tmp_path, monkeypatch):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path / "format_2")
    run = Path("categories")
    settings, before = Settings(**RunFolder(run).config().settings), results_of(run)
    assert RunFolder(run).is_done(settings)
    analysis.train(settings.replace(personalize="bias", threads=None), run)
    assert "personal_outputs" in np.load(run / "test_outputs.npz")
    assert files.read_json(run / "config.json")["format_version"] == 4
    assert RunFolder(run).is_whole() and results_of(run) == before
