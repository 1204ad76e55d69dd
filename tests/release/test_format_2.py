"""Folders that the second release wrote. Never regenerate them.

Beside them, `reported` holds that release's reports, `round_8` what it made of each run when it
extended it from 4 rounds to 8, and cases.json the settings and what `load_model` predicted.
"""

import json
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import analysis
from analysis import Settings, UserError
from tests.helpers import snapshot
from tests.release.intervals import as_supported, within_range

ARCHIVE = Path(__file__).parents[1] / "fixtures" / "format_2.tar.xz"
RUNS = ("run", "infinite", "local", "categories", "sweep")


@pytest.fixture
def cases(tmp_path, monkeypatch, undrawn, one_worker):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path / "format_2")
    return json.loads(Path("cases.json").read_text("utf-8"))


def stored_answer(folder):
    (answer,) = json.loads(Path(folder, "answer.json").read_text("utf-8"))["answers"]
    return answer


def assert_same_widths(now, then):
    """An upper limit may have risen, as it now allows for skewed seeds, but not to twice as far."""
    for ours, theirs in zip(now["widths"], then["widths"], strict=True):
        theirs = within_range(theirs)
        limit, reach = theirs.pop("gap_high"), theirs["gap"] - theirs["gap_low"]
        assert limit - 1e-12 <= ours["gap_high"] <= limit + reach
        assert {name: ours[name] for name in theirs} == pytest.approx(theirs, abs=1e-12)


@pytest.mark.parametrize("name", [*RUNS, "study", "cut_study"])
def test_it_reports_the_same_numbers(name, cases):
    analysis.report(name, **({"max_gap": 0.2} if name == "sweep" else {}))
    tables = list(Path("reported", name).glob("*.csv"))
    assert tables
    for path in tables:
        then, now = pd.read_csv(path), pd.read_csv(Path(name, path.name))
        pd.testing.assert_frame_equal(now[then.columns], as_supported(then), rtol=1e-10)
    if name.endswith(("sweep", "study")):
        then, now = stored_answer(Path("reported", name)), stored_answer(name)
        assert_same_widths(now, then)
        for field in ("setting", "kind", "reason", "width_factor"):
            assert now[field] == then[field]
        assert set(then["cautions"]) <= set(now["cautions"])


def test_its_models_load_and_predict_the_same(cases):
    assert len(cases["probabilities"]) > 20
    for folder, expected in cases["probabilities"].items():
        config = json.loads(Path(folder, "config.json").read_text("utf-8"))
        model = analysis.load_model(
            folder, client="coast" if "algorithm=local" in folder or folder == "local" else None
        )
        rows = pd.read_csv(config["dataset"]).head(6)
        found = model.predict_proba(
            rows.drop(columns=config["client_column"] or "client", errors="ignore")
        )[:, 0]
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-10)


@pytest.mark.parametrize("name", RUNS[1:])
def test_it_extends_to_what_the_release_reached(name, cases, released_batches):
    case = cases["runs"][name]
    settings = Settings(**case["settings"] | {"rounds": 8})
    if grid := case.get("grid"):
        for cell in Path(name).glob("*/config.json"):  # in this process, which has those batches
            values = {axis: json.loads(cell.read_bytes())[axis] for axis in (*grid, "seed")}
            analysis.train(settings.replace(**values), cell.parent)
    else:
        analysis.train(settings, name)
    released = [path.parent for path in Path("round_8", name).rglob("metrics.csv")]
    assert len(released) == (8 if grid else 1)
    for expected in released:
        folders = expected.relative_to("round_8"), expected
        ours, theirs = (np.load(folder / "final_weights.npz").values() for folder in folders)
        for pair in zip(ours, theirs, strict=True):
            np.testing.assert_allclose(*pair, rtol=0, atol=1e-10)
        ours, theirs = (pd.read_csv(folder / "metrics.csv") for folder in folders)
        columns = theirs.columns.drop("train_seconds")
        np.testing.assert_allclose(ours[columns], theirs[columns], rtol=1e-8, atol=1e-12)


def test_what_has_validation_rows_does_not_go_on_with_others(cases):
    study, before = cases["study"], snapshot(Path())
    options = {name: study[name] for name in ("max_gap", "grid", "seeds")}
    with pytest.raises(UserError, match="other rows would be held out"):
        analysis.study(Settings(**study["settings"]), "cut_study", **options, workers=1)
    with pytest.raises(UserError, match="other rows would be held out"):
        analysis.train(Settings(**cases["runs"]["run"]["settings"] | {"rounds": 8}), "run")
    assert snapshot(Path()) == before | {Path("run/.lock"): b""}
