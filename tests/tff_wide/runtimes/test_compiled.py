import dataclasses

import numpy as np
import pytest

import analysis
from analysis import Settings
from tests.helpers import flat, network_for, random_data, results_of, trained
from tff_wide import backend
from tff_wide.runtimes import compiled, dense, graph
from tff_wide.runtimes.contract import Problem
from tff_wide.settings import TrainingSettings
from tff_wide.storage.checkpoints import Checkpoint
from tff_wide.storage.run_folder import RunFolder
from tff_wide.training.trainer import Trainer


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, True),
        ({"model": "tests.user_models:plain"}, True),
        ({"width_factor": 200}, False),
        ({"runtime": "native"}, False),
        ({"model": "tests.user_models:dropout"}, False),
        ({"model": "tests.user_models:Subclassed"}, False),
    ],
    ids=str,
)
def test_only_small_plain_models_are_compiled(changes, expected):
    settings, data = TrainingSettings(dtype="float64", **changes), random_data()
    assert Trainer(network_for(settings, data), data, settings).compiled is expected


def test_a_shared_trace_holds_no_weights_or_noise_of_its_first_run(blobs, tmp_path, monkeypatch):
    settings = Settings(dataset=blobs, model="tests.user_models:noisy", rounds=2, momentum=0.2)
    analysis.train(settings, tmp_path / "first")
    with monkeypatch.context() as patch:
        patch.setattr(graph, "build_round", None)
        analysis.train(settings.replace(seed=1), tmp_path / "shared")
    monkeypatch.setattr(analysis.Experiment, "architecture", None)
    analysis.train(settings.replace(seed=1), tmp_path / "own")
    assert results_of(tmp_path / "shared") == results_of(tmp_path / "own")


def test_runs_that_share_a_trace_get_their_own_results(blobs, tmp_path, monkeypatch):
    first = Settings(
        dataset=blobs, dtype="float64", clients=3, batch_size=4, rounds=13, momentum=0.3
    )
    second = first.replace(seed=1, learning_rate=0.03, partition="class_exclusive")
    analysis.train(first, tmp_path / "first")
    monkeypatch.setattr(compiled, "build_round", None)  # so that tracing again would fail
    analysis.train(second, tmp_path / "second")
    monkeypatch.setattr(compiled, "suits", lambda *_: False)
    analysis.train(second, tmp_path / "plain")
    folders = [tmp_path / name for name in ("second", "plain")]
    assert [RunFolder(folder).config().compiled for folder in folders] == [True, False]
    shared, plain = (flat(np.load(folder / "final_weights.npz").values()) for folder in folders)
    np.testing.assert_allclose(shared, plain, rtol=0, atol=1e-13)


@pytest.mark.parametrize(
    "changes",
    [
        {"algorithm": "scaffold", "momentum": 0.5, "learning_rate": 0.02},
        {"algorithm": "local", "client_optimizer": "adam"},
        {"algorithm": "fednova", "model": "tests.user_models:noisy"},
    ],
    ids=str,
)
def test_a_run_resumes_bit_for_bit_on_the_path_that_it_began_with(
    blobs, tmp_path, monkeypatch, changes
):
    protocol = {"local_epochs": 2, "learning_rate_decay": 0.9, "clients_per_round": 2}
    settings = Settings(
        dataset=blobs, partition="natural", batch_size=5, rounds=14, **protocol | changes
    )
    analysis.train(settings, tmp_path / "whole")
    analysis.train(settings.replace(rounds=3), tmp_path / "cut")
    monkeypatch.setattr(compiled, "suits", None)
    analysis.train(settings, tmp_path / "cut")
    assert results_of(tmp_path / "cut") == results_of(tmp_path / "whole")


@pytest.mark.parametrize(("stored", "arranged"), [({"arranged": True}, True), ({}, False)])
def test_a_run_resumes_with_the_arithmetic_that_it_began_with(stored, arranged, monkeypatch):
    settings, data, used = TrainingSettings(width_factor=4, dtype="float64"), random_data(), []
    monkeypatch.setattr(dense, "_affine", lambda h, w, b: used.append(h) or h @ w + b)
    trainer = Trainer(network_for(settings, data), data, settings)
    progress, arrays = trainer.checkpoint()
    del progress["arranged"]
    trainer.restore(Checkpoint(progress | stored, arrays))
    with trainer.running():
        assert bool(used) is trainer.checkpoint().progress["arranged"] is arranged


@pytest.mark.parametrize(
    "changes",
    [{"width_factor": 8}, {"algorithm": "scaffold", "clients_per_round": 5, "local_epochs": 1}],
    ids=str,
)
def test_cores_change_no_digit(changes, monkeypatch):
    settings = TrainingSettings(rounds=12, batch_size=8, **changes)
    data = random_data(sizes=(2, 0, 3, 4, 5, 19, 1, 30))
    arrays = ("x_train", "y_train", "x_test", "y_test")
    data = dataclasses.replace(data, **{a: getattr(data, a).astype("float32") for a in arrays})
    monkeypatch.setattr(compiled, "_LANE_WORK", 1)
    results = []
    for cores in (1, 3):  # neither cohort divides evenly
        monkeypatch.setattr(backend, "parallelism", lambda cores=cores: cores)
        trainer = trained(settings, data, compiled=True)
        assert (compiled._lane_count(trainer.problem) > 1) == (cores > 1)
        local = (part for weights in trainer.local_weights().values() for part in weights)
        results.append(flat(*trainer.state.weights, *local, [[trainer.divergence]]))
    assert np.array_equal(*results)


def test_a_tables_folds_have_one_shape():
    settings = TrainingSettings(dtype="float64")
    network = network_for(settings, random_data())
    folds = (Problem(network, random_data(sizes=(rows,)), settings) for rows in (510, 640, 900))
    assert len({len(compiled.resident(problem)[0]) for problem in folds}) == 1
