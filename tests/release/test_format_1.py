"""Folders that the first release wrote. Never regenerate them.

`round_8` holds what that release made of each when it extended it from 4 rounds to 8.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import analysis
from analysis import Settings
from tff_wide.storage import files
from tff_wide.storage.run_folder import RunFolder

FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "format_1"
CASES = json.loads((FORMAT_1 / "cases.json").read_text("utf-8"))


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch, undrawn, one_worker):
    monkeypatch.chdir(shutil.copytree(FORMAT_1, tmp_path / "format_1"))


@pytest.mark.parametrize("name", CASES)
def test_it_opens_whole_and_is_reported_on(name):
    for run, rows in analysis.load_sweep(name).groupby("run"):
        stored = pd.read_csv(Path(name, run if name == "sweep" else "", "metrics.csv"))
        assert set(rows["state"]) == {"finished"}
        np.testing.assert_allclose(rows[stored.columns].astype(float), stored, rtol=1e-12)
    report = analysis.report(name)
    assert report.findings and "<img" in report.path.read_text("utf-8")


@pytest.mark.parametrize("name", CASES)
def test_it_extends_to_what_the_release_reached(name, released_batches):
    settings = Settings(**CASES[name]["settings"] | {"rounds": 8})
    if grid := CASES[name].get("grid"):
        for cell in Path(name).glob("*/config.json"):  # in this process, which has those batches
            values = {axis: json.loads(cell.read_bytes())[axis] for axis in grid}
            analysis.train(settings.replace(**values), cell.parent)
        assert set(analysis.sweep(settings, name, grid=grid).values()) == {"finished"}
    else:
        analysis.train(settings, name)
    released = [path.parent for path in Path("round_8", name).rglob("metrics.csv")]
    assert len(released) == (4 if grid else 1)
    for expected in released:
        folders = expected.relative_to("round_8"), expected
        for ours, theirs in zip(
            *(np.load(folder / "final_weights.npz").values() for folder in folders), strict=True
        ):
            np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-12)
        ours, theirs = (pd.read_csv(folder / "metrics.csv") for folder in folders)
        columns = theirs.columns.drop("train_seconds")
        np.testing.assert_allclose(ours[columns], theirs[columns], rtol=1e-8, atol=1e-13)


def test_a_resumed_run_keeps_its_times_and_equals_a_fresh_one(released_batches):
    stored = analysis.load_sweep("run")
    assert (list(stored["round"]), set(stored["state"])) == ([0, 2, 4], {"finished"})
    flags = json.loads(Path("settings.json").read_text()) | {"rounds": 8}
    analysis.train(Settings(**flags), "run")
    analysis.train(Settings(**flags), "fresh")
    resumed, fresh = (pd.read_csv(f"{name}/metrics.csv") for name in ("run", "fresh"))
    np.testing.assert_allclose(resumed["train_seconds"][:3], stored["train_seconds"], rtol=1e-12)
    columns = resumed.dropna(axis=1).columns.drop("train_seconds")
    np.testing.assert_allclose(resumed[columns], fresh[columns], rtol=1e-9)
    assert list(resumed.columns) == list(fresh.columns)
    np.testing.assert_allclose(resumed.iloc[3:, 2:], fresh.iloc[3:, 2:], rtol=1e-9)


def test_it_goes_on_with_todays_batches_and_says_so(caplog):
    before = pd.read_csv("scaffold/metrics.csv")
    analysis.train(Settings(**CASES["scaffold"]["settings"] | {"rounds": 8}), "scaffold")
    after = pd.read_csv("scaffold/metrics.csv")
    assert "trained with tff-wide 0.1.0 and goes on from its weights" in caplog.text
    pd.testing.assert_frame_equal(after.loc[:2, before.columns], before)
    assert list(after["round"]) == [0, 2, 4, 6, 8]


def test_the_constant_guess_of_a_regression_comes_from_its_deciles():
    targets, folder = np.random.default_rng(0).normal(150, 20, 5000), Path("run")
    names = [f"≥ {edge:.3g}" for edge in np.quantile(targets, np.arange(10) / 10)]
    config = files.read_json(folder / "config.json") | {"task": "regression", "class_names": names}
    files.write_json(folder / "config.json", config)
    files.write_arrays(folder / "partition.npz", class_counts=np.full((1, 10), 500))
    files.write_arrays(folder / "initial_weights.npz", np.zeros(1))
    (folder / "metrics.csv").write_text(f"round,test_loss\n0,{150**2 / 2}\n")
    constant = RunFolder(folder).config().constant_scores["loss"]
    assert constant == pytest.approx(targets.var() / 2, rel=0.1)
