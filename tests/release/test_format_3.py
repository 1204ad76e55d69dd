"""Folders that the third release wrote. Never regenerate them.

Beside them, `reported` holds that release's reports, `round_8` the weights that it reached when it
extended a run from 4 rounds to 8, and cases.json the settings and what `load_model` predicted.
"""

import json
import shlex
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import analysis
from analysis import Settings, UserError
from analysis.reporting.text.sentences import MIRRORED
from tests.helpers import flat, snapshot
from tests.release.intervals import as_supported, within_range
from tff_wide.storage.config import RunConfig

ARCHIVE = Path(__file__).parents[1] / "fixtures" / "format_3.tar.xz"
REFUSED = "cannot go on.*client and label at once.*--output_dir"


@pytest.fixture
def cases(tmp_path, monkeypatch, undrawn, one_worker):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path / "format_3")
    return json.loads(Path("cases.json").read_text("utf-8"))


def answer_in(folder):
    (answer,) = json.loads(Path(folder, "answer.json").read_text("utf-8"))["answers"]
    return answer


def first_probabilities(folder, client, **given):
    model = analysis.load_model(folder, client=client, **given)
    rows = pd.read_csv("stays.csv").head(6).drop(columns="hospital")
    return (model.shared if client is None else model).predict_proba(rows)[:, 0]


def study(cases, folder):
    options = dict(cases["study"])
    return analysis.study(Settings(**options.pop("settings")), folder, **options, workers=1)


@pytest.mark.parametrize("name", ["personal", "message", "own_model", "study", "cut_study"])
def test_it_reports_the_same_numbers_and_says_what_they_rest_on(name, cases):
    page = analysis.report(name).path.read_text("utf-8")
    assert (MIRRORED in page) == (name in ("personal", "study", "cut_study"))
    tables = list(Path("reported", name).glob("*.csv"))
    assert len(tables) >= 3
    for path in tables:
        then, now = pd.read_csv(path), pd.read_csv(Path(name, path.name))
        pd.testing.assert_frame_equal(now[then.columns], as_supported(then), rtol=1e-12)


@pytest.mark.parametrize("name", ["study", "cut_study"])
def test_a_study_gives_the_same_answer(name, cases):
    analysis.report(name)
    then, now = answer_in(Path("reported", name)), answer_in(name)
    assert now.pop("cautions") == [*then.pop("cautions"), "mirrored_labels"]
    assert f"--output_dir={name}_2" in now.pop("text") and then.pop("text")
    assert now.pop("new_client") is None
    for option in (*now["options"], now["recommendation"]):
        assert option.pop("clip") is None
        assert option.pop("solver") == ("descent" if option["run"] else None)
    for field in ("widths", "options"):
        assert now.pop(field) == [
            pytest.approx(within_range(row), abs=1e-12) for row in then.pop(field)
        ]
    commands = [sorted(shlex.split(a["recommendation"].pop("command") or "")) for a in (now, then)]
    kept = ["--input_scaling=standardize", "--min_category_rows=1", "--standardize_targets=False"]
    assert commands[0] == sorted(commands[1] + kept * bool(commands[1]))
    assert now["recommendation"].pop("privacy_cost") is None
    added = {field: now["recommendation"].pop(field) for field in ("model", "calibration", "use")}
    assert added["model"] is None and f"--run={name}/trials/" in added["use"]
    assert now.pop("recommendation") == pytest.approx(
        within_range(then.pop("recommendation")), abs=1e-12
    )
    assert now == then


def test_its_models_predict_the_same(cases):
    assert len(cases["probabilities"]) > 10
    for folder, clients in cases["probabilities"].items():
        given = {"model": "nets:build"} if folder == "own_model" else {}
        for client, expected in clients:
            found = first_probabilities(folder, client, **given)
            np.testing.assert_allclose(found, expected, rtol=0, atol=1e-10)
    with pytest.raises(UserError, match="model='nets:build'"):
        analysis.load_model("own_model")


def test_personal_models_that_were_not_stored_are_made_from_the_rows_of_then(
    cases, released_batches
):
    Path("personal/personal_weights.npz").unlink()
    for client, expected in cases["probabilities"]["personal"]:
        found = first_probabilities("personal", client)
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-10)


def test_a_run_whose_rows_are_todays_goes_on(cases, released_batches):
    analysis.train(Settings(**cases["runs"]["message"] | {"rounds": 8}), "message")
    paths = (Path(folder, "message/final_weights.npz") for folder in (".", "round_8"))
    np.testing.assert_allclose(*(flat(np.load(p).values()) for p in paths), rtol=0, atol=1e-10)


def test_a_run_and_the_cells_that_join_it_keep_the_defaults_of_then(cases):
    Path("sweep").mkdir()
    Path("message").rename("sweep/seed=0")
    settings = Settings(**cases["runs"]["message"] | {"rounds": 5})
    assert set(analysis.sweep(settings, "sweep", seeds=2).values()) == {"finished"}
    analysis.train(settings.replace(rounds=6), "sweep/seed=0")
    table = analysis.load_sweep("sweep")
    assert (table.run.nunique(), set(table.input_scaling)) == (2, {"standardize"})


def test_a_run_under_folds_stays_as_it_is(cases):
    settings = Settings(**cases["runs"]["personal"])
    analysis.train(settings, "personal")
    before = snapshot(Path("personal"))
    for change in ({"rounds": 8}, {"personalize": "all"}):
        with pytest.raises(UserError, match=REFUSED):
            analysis.train(settings.replace(**change), "personal")
    assert snapshot(Path("personal")) == before


def test_a_finished_study_is_answered_again_and_an_unfinished_one_does_not_go_on(cases):
    decided, before = Path("study/study.json").read_bytes(), snapshot(Path("cut_study"))
    assert study(cases, "study").answers[0].complete
    assert Path("study/study.json").read_bytes() == decided
    with pytest.raises(UserError, match=REFUSED):
        study(cases, "cut_study")
    assert snapshot(Path("cut_study")) == before


def test_no_cell_joins_a_sweep_under_such_folds(cases):
    Path("sweep").mkdir()
    Path("personal").rename("sweep/seed=0")
    settings = Settings(**cases["runs"]["personal"])
    assert analysis.sweep(settings, "sweep") == {"seed=0": "finished"}
    with pytest.raises(UserError, match=REFUSED):
        analysis.sweep(settings, "sweep", seeds=2)


@pytest.mark.parametrize(
    ("changes", "mirrors", "other_rows"),
    [
        ({"partition": "iid"}, False, False),
        ({"partition": "iid", "personalize": "bias"}, True, False),
        ({"shuffle_clients": True, "algorithm": "local"}, True, False),
        ({"held_out": "Test rows are whole groups of 'group_train'"}, True, True),
        ({"held_out": "Test rows are the data's own", "group_column": "ward"}, False, False),
        ({"validation_fraction": 0.2, "time_column": "day"}, False, False),
    ],
)
def test_which_runs_mirror_their_labels(changes, mirrors, other_rows, cases):
    path = Path("message/config.json")
    config = RunConfig.from_json(path, json.loads(path.read_bytes()) | changes)
    assert (config.mirrors_labels, bool(config.obstacle)) == (mirrors, other_rows)


def test_a_run_that_probed_a_position_does_not_go_on_with_another_client(cases):
    probed, path = {"probes": ["ntk"], "probe_client": 1}, Path("message/config.json")
    path.write_text(json.dumps(json.loads(path.read_bytes()) | probed))
    with pytest.raises(UserError, match="--probe_client=1 was a position"):
        analysis.train(Settings(**cases["runs"]["message"] | probed | {"rounds": 8}), "message")
