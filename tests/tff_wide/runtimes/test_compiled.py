import numpy as np
import pytest

import analysis
from analysis import Settings
from tests.helpers import flat, network_for, random_data, results_of
from tff_wide.federated.computation import Round
from tff_wide.runtimes import compiled
from tff_wide.settings import TrainingSettings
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
        patch.setattr(Round, "computation", None)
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
    with monkeypatch.context() as patch:
        patch.setattr(Round, "computation", None)  # so that tracing again would fail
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
def test_a_run_resumes_bit_for_bit(blobs, tmp_path, changes):
    protocol = {"local_epochs": 2, "learning_rate_decay": 0.9, "clients_per_round": 2}
    settings = Settings(
        dataset=blobs, partition="natural", batch_size=5, rounds=14, **protocol | changes
    )
    analysis.train(settings, tmp_path / "whole")
    analysis.train(settings.replace(rounds=3), tmp_path / "cut")
    analysis.train(settings, tmp_path / "cut")
    assert results_of(tmp_path / "cut") == results_of(tmp_path / "whole")


def test_a_tables_folds_have_one_shape():
    folds = (random_data(sizes=(rows,)) for rows in (510, 640, 900))
    assert len({len(compiled.filled_examples(data)[0]) for data in folds}) == 1
