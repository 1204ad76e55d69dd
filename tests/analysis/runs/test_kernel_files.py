"""`kernel` and `predict` replace only their own files."""

import json

import pytest

import analysis
from analysis import Settings, UserError
from analysis.runs.predict import has_prediction
from tests.helpers import snapshot
from tff_wide.storage.run_folder import RunFolder


@pytest.fixture
def settings(blobs, undrawn):
    return Settings(dataset=blobs, loss="mse", batch_size=0, eta0=0.1, rounds=2, width_factor=1)


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("kernel", "kernel.json"),
        ("kernel", "spectrum.png"),
        ("predict", "prediction.csv"),
        ("predict", "initial_weights.npz"),
        ("train", "initial_weights.npz"),
    ],
)
def test_a_users_file_is_not_replaced(settings, tmp_path, command, name):
    (tmp_path / name).write_text('{"mine": 1}')
    before = snapshot(tmp_path)
    with pytest.raises(UserError, match=name):
        getattr(analysis, command)(settings, tmp_path)
    assert snapshot(tmp_path) == before


def test_a_prediction_keeps_its_weights_until_it_is_made_anew(settings, tmp_path):
    analysis.predict(settings.replace(seed=1), tmp_path, kernel="limit")
    before = snapshot(tmp_path)
    for command in (analysis.kernel, analysis.train):
        with pytest.raises(UserError, match=r"initial_weights\.npz"):
            command(settings, tmp_path)
    assert snapshot(tmp_path) == before

    table = tmp_path / "prediction.csv"
    table.write_bytes(before[table] + b"my note")
    with pytest.raises(UserError, match=r"prediction\.csv"):
        analysis.predict(settings, tmp_path, kernel="limit")
    table.unlink()
    analysis.predict(settings, tmp_path, kernel="limit")
    analysis.kernel(settings, tmp_path)
    analysis.train(settings, tmp_path)
    for name in ("kernel.json", "prediction.json"):
        stored = json.loads((tmp_path / name).read_text("utf-8"))
        assert stored["data_hash"] == RunFolder(tmp_path).config().data_hash
        assert stored["model_hash"] is None
    assert has_prediction(tmp_path)
    analysis.train(settings.replace(rounds=3), tmp_path)
    assert not has_prediction(tmp_path)
    analysis.predict(settings.replace(rounds=3), tmp_path)
    assert has_prediction(tmp_path) and (tmp_path / "initial_weights.npz").exists()
