import json
import shutil
import zipfile

import numpy as np
import pandas as pd
import pytest

import analysis
from analysis import Settings, UserError
from analysis.sweeps.dry_run import plan_runs
from analysis.sweeps.grid import expand
from tasks.task import load_task
from tests.helpers import flat, snapshot
from tff_wide.storage.run_folder import RunFolder


def table(rows, seed):
    rng = np.random.default_rng(seed)
    x, ward = rng.normal(50, 10, rows).round(2), rng.choice(["a", "b", "c"], rows)
    y = np.where(x + 10 * (ward == "a") + rng.normal(0, 6, rows) > 53, "ill", "well")
    return pd.DataFrame({"client": rng.choice(["p", "q"], rows), "x": x, "ward": ward, "y": y})


ROWS = table(600, 0)
PUBLIC = pd.DataFrame({"ward": ["d", "B", "a"], "X": [30, 50, 70]})
PRIVATE = Settings(dataset=ROWS, public_dataset=PUBLIC, epsilon=4, model="linear", rounds=20)


def weights(folder):
    return flat(np.load(folder / "final_weights.npz").values())


@pytest.fixture
def killed(tmp_path, monkeypatch):
    """A run that was stopped after round 10."""
    with monkeypatch.context() as patch:
        saved = RunFolder.save
        patch.setattr(RunFolder, "save", lambda *given: (saved(*given), 1 / 0))
        with pytest.raises(ZeroDivisionError):
            analysis.train(PRIVATE.replace(checkpoint_every=10), tmp_path / "run")
    return tmp_path / "run"


def test_a_killed_run_resumes_exactly_and_then_keeps_no_secret(killed, tmp_path, undrawn):
    secret = (killed / "secret.key").read_bytes()
    assert len(secret) == 32 and (killed / "secret.key").stat().st_mode & 0o077 == 0
    shutil.copytree(killed, twin := tmp_path / "twin")
    (twin / "checkpoint.npz").unlink()
    for folder in (killed, twin, tmp_path / "other"):
        analysis.train(PRIVATE, folder)
    assert list(weights(killed)) == list(weights(twin)) != list(weights(tmp_path / "other"))
    report, model = analysis.report(killed), analysis.load_model(killed)
    model.export(killed / "model.keras")
    for path in killed.iterdir():
        assert not any(form in path.read_bytes() for form in (secret, secret.hex().encode()))
    stored = json.loads((killed / "config.json").read_text("utf-8"))["privacy"]
    assert (stored["unit"], stored["epsilon"], stored["steps"]) == ("example", 4, [100, 100])
    assert "ε = 4 and δ = 1e-05" in stored["statement"] == model.privacy in report.findings
    assert zipfile.ZipFile(killed / "model.keras").read("privacy.txt").decode() == model.privacy
    assert (model.predict(later := table(200, 1)) == later["y"]).mean() > 0.7


def test_no_step_is_repeated_otherwise_and_none_is_added(killed):
    def refused(cause, **changes):
        before = snapshot(killed)
        with pytest.raises(UserError, match=cause):
            analysis.train(PRIVATE.replace(**changes), killed)
        assert snapshot(killed) == before

    config = (killed / "config.json").read_text("utf-8")
    refused("set for 20 rounds", rounds=15)
    (killed / "config.json").write_text(config.replace('"tff-wide": "', '"tff-wide": "9'), "utf-8")
    refused("only exactly, and it began with tff-wide 9")
    (killed / "config.json").write_text(config, "utf-8")
    (killed / "secret.key").rename(killed.parent / "key")
    refused("its secret is gone")
    (killed.parent / "key").rename(killed / "secret.key")
    analysis.train(PRIVATE, killed)
    refused("set for 20 rounds", rounds=30)
    final = weights(killed)
    (killed / "final_weights.npz").unlink()
    analysis.train(PRIVATE.replace(personalize="bias"), killed)
    assert list(weights(killed)) == list(final) and not (killed / "secret.key").exists()
    assert "differentially private" in analysis.load_model(killed).shared.privacy
    assert analysis.load_model(killed, client="p").privacy.endswith("no privacy guarantee.")
    (killed / "final_weights.npz").unlink(), (killed / "checkpoint.npz").unlink()
    refused("its secret is gone", personalize="bias")


def test_the_encoding_holds_nothing_of_the_protected_rows():
    def encoding(rows, **changes):
        return load_task(PRIVATE.replace(dataset=rows, **changes)).encoding.to_json()

    other = table(300, 1).replace({"ward": {"c": "D.", "b": "rare", "a": None}})
    other["x"] = (3 * other["x"]).mask(other.index < 30) + np.random.default_rng(0).normal(
        0, 30, 300
    )
    assert encoding(ROWS) == encoding(other) and encoding(ROWS)["scaling"]["shift"][0] == 50
    assert load_task(PRIVATE).data.x_train[:, 1].mean() == pytest.approx(1 / 3, abs=0.05)  # b is B
    numbers = {"public_dataset": None, "ignore_columns": "ward", "input_scaling": "none"}
    assert encoding(ROWS, **numbers) == encoding(other.dropna(), **numbers)
    amounts = {
        "public_dataset": PUBLIC.assign(y=[1, 2, 6.0]),
        "task": "regression",
        "keep_columns": "x",
    }
    rows = ROWS.assign(y=np.random.default_rng(0).normal(size=600))
    assert encoding(rows, **amounts)["target_scaling"]["shift"] == [3]
    assert load_task(Settings(epsilon=1)).data.x_train.max() == 1


@pytest.mark.parametrize(
    "changes, cause",
    [
        ({"public_dataset": None}, "(?s)categories, fill values and scaling.*--public_dataset"),
        ({"public_dataset": None, "input_scaling": "none"}, "must not come from the protected"),
        ({"public_dataset": None, "ignore_columns": "ward"}, "(?s)scaling.*--input_scaling=none"),
        ({"public_dataset": ROWS}, "is the protected data"),
        ({"public_dataset": PUBLIC[["X", "X"]]}, "'ward' are lacking"),
        (
            {"label_column": "x", "ignore_columns": "y", "public_dataset": PUBLIC[["ward"]]},
            "no labels",
        ),
        ({"public_dataset": ROWS.sample(20, random_state=0)}, "among those that --epsilon"),
        ({"public_dataset": pd.concat([ROWS[:15], table(15, 9)])}, "among those that --epsilon"),
        ({"public_dataset": PUBLIC.assign(ward=[0, 1, 2])}, "numbers here, and categories in"),
        ({"class_weight": "balanced"}, "counts the rows"),
        ({"calibration": "0.5"}, "fitted with no noise"),
    ],
)
def test_an_encoding_or_a_setting_that_reads_the_rows_stops_the_run(changes, cause, tmp_path):
    with pytest.raises(UserError, match=cause):
        analysis.train(PRIVATE.replace(**changes), tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("seed", range(1, 6))
@pytest.mark.parametrize("digits", [2, 0, -1])
def test_public_rows_may_equal_protected_ones_by_chance(seed, digits):
    rows, public = (one.round(digits) for one in (ROWS, table(100, seed)))
    assert load_task(PRIVATE.replace(dataset=rows, public_dataset=public)).data.clients == 2


def test_public_rows_need_not_all_have_labels():
    rows = ROWS.assign(y=(ROWS["y"] == "ill").astype(int))
    task = load_task(PRIVATE.replace(dataset=rows, public_dataset=PUBLIC.assign(y=np.nan)))
    assert task.class_names == ("0", "1")
    rows = ROWS.assign(y=np.random.default_rng(5).normal(size=600))
    for missing in (None, -999):
        public = PUBLIC.assign(y=[1, missing, 6])
        task = load_task(
            PRIVATE.replace(dataset=rows, public_dataset=public, missing_values="-999")
        )
        assert task.encoding.to_json()["target_scaling"]["shift"] == [3.5]


def test_a_guarantee_names_its_run_where_a_folder_has_several(tmp_path, undrawn):
    analysis.train(PRIVATE, tmp_path / "private")
    analysis.train(PRIVATE.replace(epsilon=None), tmp_path / "plain")
    (said,) = (text for text in analysis.report(tmp_path).findings if "ε = 4" in text)
    assert said.startswith("private: This model is differentially private")


def test_a_sweep_of_one_budget_names_it_and_can_be_planned_again(tmp_path, one_worker, undrawn):
    analysis.sweep(PRIVATE, tmp_path, grid=(grid := {"local_steps": [1, 2]}))
    variants = analysis.report(tmp_path).tables["privacy"]["variant"]
    assert list(variants) == ["local_steps=1, epsilon=4.0", "local_steps=2, epsilon=4.0"]
    rows = plan_runs(expand(PRIVATE, grid, 1), tmp_path, as_sweep=True)
    assert [row.state for row in rows] == ["finished"] * 2


def test_a_sweep_repeats_and_claims_nothing(tmp_path, one_worker, undrawn):
    grid = {"epsilon": [4, "none"], "shuffle_clients": [False, True]}
    analysis.sweep(PRIVATE, tmp_path / "sweep", grid=grid, seeds=2)
    analysis.train(PRIVATE.replace(seed=1, noise_seed=1), tmp_path / "again")
    cell = tmp_path / "sweep/epsilon=4.0,shuffle_clients=False,seed=1"
    np.testing.assert_allclose(weights(cell), weights(tmp_path / "again"), atol=1e-5)
    assert any(
        "no privacy guarantee" in text for text in analysis.report(tmp_path / "sweep").findings
    )
    rows = pd.read_csv(tmp_path / "sweep/privacy.csv")
    assert list(rows["variant"]) == ["no privacy", "epsilon=4.0"] and list(rows["seeds"]) == [2, 2]


def test_a_study_delivers_one_fit_with_a_secret_and_prices_it(tmp_path, one_worker, undrawn):
    grid = {"learning_rate": [0.3], "local_steps": [5], "algorithm": ["fedavg"], "folds": [1]}
    grid |= {"privacy_clip": [1]}
    (advice,) = analysis.study(PRIVATE, tmp_path, grid=grid, seeds=2, workers=1).answers
    chosen, runs = advice.recommendation, analysis.load_sweep(tmp_path).drop_duplicates("run")
    assert {(option.solver, option.method == "personalized") for option in advice.options} == {
        ("descent", False)
    }
    assert list(runs[runs["epsilon"].notna() & runs["noise_seed"].isna()]["run"]) == [chosen.model]
    assert not list(tmp_path.rglob("secret.key"))
    assert "is differentially private" in analysis.load_model(tmp_path).privacy in chosen.use
    cost, plain = chosen.privacy_cost, runs["run"][runs["epsilon"].isna()]
    held = [np.load(tmp_path / run / "test_outputs.npz") for run in plain]
    scores = [one["outputs"].argmax(axis=1) == one["targets"].argmax(axis=1) for one in held]
    assert cost.score == pytest.approx(np.mean(scores)) and "Privacy costs" in chosen.text
    assert cost.cost == pytest.approx(cost.score - chosen.score)
    shutil.rmtree(tmp_path / "final")  # which alone shows whose twins the plain runs are
    assert analysis.report(tmp_path).answers[0].recommendation.privacy_cost is None
