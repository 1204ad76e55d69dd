"""`kernel` and `predict` replace only their own files."""

import json

import pytest

import analysis
from analysis import Settings, UserError
from analysis.reporting.figures import style
from analysis.runs import kernel_files
from tests.helpers import snapshot
from tff_wide.storage.run_folder import RunFolder


@pytest.fixture
def settings(blobs, monkeypatch):
    monkeypatch.setattr(style, "save", lambda figure, path: None)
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

    record = tmp_path / "prediction.json"
    record.write_bytes(record.read_bytes()[:50])
    analysis.predict(settings, tmp_path, kernel="limit")
    analysis.kernel(settings, tmp_path)
    analysis.train(settings, tmp_path)
    for name in ("kernel.json", "prediction.json"):
        stored = json.loads((tmp_path / name).read_text("utf-8"))
        assert stored["data_hash"] == RunFolder(tmp_path).config().data_hash
        assert stored["model_hash"] is None
    assert kernel_files.has_prediction(tmp_path)
    analysis.train(settings.replace(rounds=3), tmp_path)
    assert not kernel_files.has_prediction(tmp_path)
