"""A report keeps the user's files, removes its own leftovers, and survives damaged cells."""

import json
import math
import shutil
from pathlib import Path

import pandas as pd
import pytest

import analysis
from analysis import Settings
from analysis.inference import sweep_frames
from analysis.reporting.text import sentences
from analysis.results import group, load, publish
from tests.analysis.stored import SPLIT, add_run, add_sweep
from tff_wide.storage import files

FORMAT_1 = Path(__file__).parents[2] / "fixtures" / "format_1"


def names(root):
    return {path.name for path in root.iterdir() if path.is_file() and path.name[0] != "."}


def test_a_users_file_is_kept_and_leftovers_go(tmp_path):
    (tmp_path / "results.csv").write_text("mine")
    first = {"results.csv": b"1", "gap.png": b"2", "costs.csv": b"3", "slopes.csv": b"4"}
    assert publish.publish(tmp_path, first)["results.csv"].name == "results.tff-wide-1.csv"
    (tmp_path / "costs.csv").write_text("edited")
    publish.publish(tmp_path, {"results.csv": b"5", "gap.png": b"6"})
    assert {name: (tmp_path / name).read_text() for name in names(tmp_path)} == {
        "results.csv": "mine",
        "results.tff-wide-1.csv": "5",
        "gap.png": "6",
        "costs.csv": "edited",
    }


def test_the_answer_is_stored_shown_and_removed_when_stale(tmp_path, undrawn):
    add_sweep(
        tmp_path,
        {1: 0.05, 4: 0.001},
        outputs=True,
        rows=2000,
        control=SPLIT | {"shuffle_clients": True},
    )
    add_sweep(tmp_path, {math.inf: 0.01}, seeds=1, values={"eta0": 3})
    for seed in range(3):
        for algorithm, score in (("local", 0.6), ("centralized", 0.93)):
            values = SPLIT | {"algorithm": algorithm, "seed": seed}
            add_run(tmp_path, score, values, outputs=True, rows=2000)
    result = analysis.report(tmp_path, max_gap=0.02)
    (answer,) = json.loads((tmp_path / "answer.json").read_text("utf-8"))["answers"]
    assert (answer["kind"], answer["width_factor"], answer["reason"]) == ("measured", 4, None)
    assert [width["width_factor"] for width in answer["widths"]] == [1, 4, "inf"]
    assert answer["widths"][2]["gap_high"] is None
    assert result.findings[0].endswith(answer["text"])
    page = result.path.read_text("utf-8")
    for text in (
        "93.00% for pooled training and 50.00% for a constant guess",
        "<td>Each client alone at width factor 4</td><td>60.00%</td><td>−29.9 (",
        "=&lt;b&gt;south&#39;) would clearly do better",
        "an estimate from width factor 8",
        "not a floor",
    ):
        assert text in page
    assert list(pd.read_csv(tmp_path / "clients.csv")["client"][:2]) == ["north", "'=<b>south"]
    assert set(pd.read_csv(tmp_path / "gaps.csv", dtype=str)["width_factor"]) == {"1", "4", "inf"}
    analysis.report(tmp_path)
    assert not {"answer.json", "answer.png"} & names(tmp_path)


@pytest.mark.parametrize("shuffled", [False, True])
def test_size_is_said_to_be_part_of_the_gap_unless_the_control_keeps_it(
    shuffled, tmp_path, undrawn
):
    control = SPLIT | {"shuffle_clients": True} if shuffled else {}
    add_sweep(tmp_path, {1: 0.05}, seeds=1, control=control)
    assert (sentences.SIZE_NOTE in analysis.report(tmp_path).findings) is not shuffled


def test_a_target_gives_the_first_round_or_says_never(tmp_path, undrawn):
    add_run(tmp_path, lambda round_: 0.5 + round_ / 100, {"width_factor": 2})
    add_run(tmp_path, 0.6, {"width_factor": 1})
    reached, never = analysis.report(tmp_path, target=0.72).gaps.splitlines()[1:]
    assert reached.split()[3:7] == ["72.00%", "25", "50", "Bytes"]
    assert never.split()[3:] == ["72.00%", "–", "–", "–", "60.00%"]
    assert pd.read_csv(tmp_path / "targets.csv")["round"].fillna(-1).tolist() == [25, -1]
    with pytest.raises(analysis.UserError, match=r"--target=0\.97"):
        analysis.report(tmp_path, target=97)


def test_a_budget_that_pays_for_no_row_leaves_that_cost_empty(tmp_path, undrawn):
    for k in (1, 2):
        for seed in (0, 1):
            path = add_run(
                tmp_path, 0.9 + seed / 20, {"width_factor": k, "seed": seed, "eval_every": 40}
            )
            table = pd.read_csv(path / "metrics.csv")
            table["train_flops"] *= 1 + seed  # as when a seed's split leaves a client empty
            table.to_csv(path / "metrics.csv", index=False)
    assert "<td>92.50% (60.73% to 100.00%)</td>" in analysis.report(tmp_path).path.read_text(
        "utf-8"
    )
    assert pd.read_csv(tmp_path / "costs.csv")["equal_compute"].isna().all()


@pytest.mark.parametrize("share", [0, 0.5])
def test_a_damaged_file_takes_its_run_out_of_every_average(share, tmp_path, undrawn):
    add_sweep(tmp_path, {1: 0.05}, seeds=2, noise=0, outputs=True, rows=100)
    damaged = ["metrics.csv", "config.json", "status.json", "partition.npz", "final_weights.npz"]
    damaged += ["test_outputs.npz", "client_scores.csv"]
    for seed, name in enumerate(damaged, 2):
        add_run(tmp_path, 0.9, {"width_factor": 1, "seed": seed}, outputs=True, rows=100)
        file = (
            add_run(
                tmp_path, 0.6, SPLIT | {"width_factor": 1, "seed": seed}, outputs=True, rows=100
            )
            / name
        )
        file.write_bytes(file.read_bytes()[: int(share * file.stat().st_size)])
    (width,) = analysis.report(tmp_path, max_gap=0.02).answers[0].widths
    assert (width.seeds, width.gap) == (2, pytest.approx(0.05))


def test_the_releases_sweep_gets_a_verdict(tmp_path):
    root = shutil.copytree(FORMAT_1 / "sweep", tmp_path / "sweep")
    (advice,) = analysis.recommend_width(root, 0.02)
    assert advice.kind == "unsupported" and [width.seeds for width in advice.widths] == [1, 1]
    assert sweep_frames.gap_table(group.sections(root)[1][0])["control"].eq("IID").all()


@pytest.mark.parametrize(
    ("facts", "changes", "initial", "attached"),
    [
        ({"data_hash": "0", "model_hash": None}, {"dataset": "elsewhere.npz"}, 0.5, True),
        ({"data_hash": "1", "model_hash": None}, {}, 0.5, False),
        ({"data_hash": "0", "model_hash": "1"}, {}, 0.5, False),
        ({"data_hash": "0", "model_hash": None}, {"local_steps": 2}, 0.5, False),
        ({}, {}, 0.5, True),
        ({}, {}, 0.51, False),
    ],
)
def test_a_prediction_is_attached_only_to_its_own_run(facts, changes, initial, attached, tmp_path):
    path = add_run(tmp_path, 0.9, {})
    (run,) = load.load_runs(tmp_path)
    settings = Settings().resolved() | dict(run.config.settings) | changes
    files.write_json(path / "prediction.json", {"settings": settings, **facts})
    header = "round,fedavg_train_loss,fedavg_test_loss,flow_train_loss,flow_test_loss"
    (path / "prediction.csv").write_text(f"{header}\n0,1,{initial},1,{initial}\n")
    assert (sweep_frames.prediction_of(run) is not None) is attached
