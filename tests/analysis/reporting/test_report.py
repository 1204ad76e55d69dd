"""Reports on run folders that are written by hand, so that every answer is known."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import analysis
from analysis import Settings
from analysis.inference import sweep_frames
from analysis.results import group
from tff_wide.storage import files
from tff_wide.storage.config import RunConfig
from tff_wide.storage.run_folder import CLIENT_METRICS, METRICS, RunFolder
from tff_wide.storage.status import State, Status

NASTY = "=<script>alert(1)</script>$\\frac{$"


def write_run(root, score, *, state="finished", extra=(), **values):
    """A run of 40 rounds. Only rounds 39 and 40 are in its last 5%; they average to `score`."""
    settings = Settings(**{"rounds": 40, "task": "classification", "loss": "mse"} | values)
    folder, k = RunFolder(root / f"run{len(list(root.glob('run*')))}"), settings.width_factor
    folder.path.mkdir(parents=True)
    facts = {"width": 8 * k, "parameters": 100 * k, "data_hash": "0"}
    folder.write_config(
        RunConfig(
            settings=settings.resolved(), **facts, class_names=[NASTY, "b"], client_names=[NASTY]
        )
    )
    files.write_arrays(folder.path / "partition.npz", class_counts=np.array([[1, 2]]))
    for round_, value in (
        (0, 0.1),
        (10, 0.3),
        (20, 0.4),
        (38, 0.5),
        (39, score - 0.01),
        (40, score + 0.01),
    ):
        scores = {"test_loss": value, "test_accuracy": value}
        row = {"round": round_, "train_loss": np.exp(-settings.rate(1) * round_), **scores}
        row |= {f"local_{name}": 2 * value - 1 for name in scores}
        row |= dict.fromkeys(group.COSTS, round_ * k) | dict(extra)
        folder.append(METRICS, [row])
        folder.append(CLIENT_METRICS, [{"round": round_, "client": 0, **scores}])
    files.write_arrays(folder.path / "final_weights.npz", np.zeros(1))
    folder.write_status(Status(State(state), 40, NASTY))


def write_sweep(root, gap, widths=(1, 2, 4), noise=0.001, **values):
    for k in widths:
        for seed in range(3):
            iid = 0.8 + 0.05 * seed  # seeds differ by far more than the gap, so pairing matters
            shared = {"width_factor": k, "seed": seed, **values}
            write_run(root, iid, **shared)
            write_run(root, iid - gap(k) - noise * (seed - 1), partition="dirichlet", **shared)


def section(root):
    (only,) = group.sections(root)[1]
    return only


def test_gaps_are_paired_and_leave_out_runs_that_did_not_finish(tmp_path):
    write_sweep(tmp_path, lambda k: 0.04 / k)
    write_run(tmp_path, 0.9, width_factor=1, seed=3)
    write_run(tmp_path, 0.1, width_factor=1, seed=3, partition="dirichlet", state="diverged")
    table = sweep_frames.gap_table(section(tmp_path)).set_index(["measure", "width_factor"])
    row = table.loc["aggregate", 1]
    assert (row["seeds"], row["iid"], row["gap"]) == pytest.approx((3, 0.85, 0.04))
    assert row["gap_high"] - row["gap"] == pytest.approx(4.3027 * 0.001 / 3**0.5, rel=1e-4)
    assert row["relative"] == pytest.approx(np.mean([0.039 / 0.8, 0.04 / 0.85, 0.041 / 0.9]))
    assert table.loc[("local", 4), "gap"] == pytest.approx(0.02)


def test_the_regression_gap_is_the_relative_rise_in_loss(tmp_path):
    write_run(tmp_path, 2.0, task="regression")
    write_run(tmp_path, 2.5, task="regression", partition="natural")
    assert sweep_frames.gap_table(section(tmp_path))["gap"][0] == pytest.approx(0.25)


@pytest.mark.parametrize(
    ("gap", "max_gap", "gap_of", "kind", "width_factor"),
    [
        (lambda k: 0.04 / k, 0.03, "aggregate", "measured", 2),
        (lambda k: 0.04 / k, 0.021, "aggregate", "measured", 4),  # at 2, only the mean is under
        (lambda k: 0.04 / k, 0.03, "local", "measured", 4),
        (lambda k: 0.04 / k, 0.0026, "aggregate", "extrapolated", 16),
        (lambda k: 0.04 / k, 0.011, "aggregate", "unsupported", None),
        (lambda k: 0.04 / k, 1e-6, "aggregate", "unsupported", None),
        (lambda k: 0.04, 0.01, "aggregate", "unsupported", None),
    ],
)
def test_advice(tmp_path, gap, max_gap, gap_of, kind, width_factor):
    write_sweep(tmp_path, gap)
    (advice,) = analysis.recommend_width(tmp_path, max_gap, gap_of=gap_of)
    assert (advice.kind, advice.width_factor) == (kind, width_factor)
    if kind == "extrapolated":
        assert advice.interval[0] < 0.04 / max_gap < advice.interval[1]
        assert "not measured" in advice.text


def test_an_extrapolations_interval_ends_where_the_power_law_is_not_trusted(tmp_path):
    write_sweep(tmp_path, lambda k: 0.04 / k)
    (advice,) = analysis.recommend_width(tmp_path, 0.00041)
    assert advice.kind == "extrapolated" and advice.interval[1] > 128
    assert "to over 128)" in advice.text


def test_costs_compare_at_the_budget_that_all_reached_with_the_best_rate(tmp_path):
    for k in (1, 2, 8):
        write_run(tmp_path, 0.7, width_factor=k, learning_rate=0.3)
        write_run(tmp_path, 0.9, width_factor=k, learning_rate=0.1)  # a higher training loss
    table = sweep_frames.cost_table(section(tmp_path))
    assert list(table["rate"]) == [0.3] * 3
    assert list(table["bytes_round"][:2]) == [40, 20]
    np.testing.assert_allclose(table["equal_bytes"], [0.7, 0.4, np.nan])
    np.testing.assert_allclose(table["equal_rounds"], 0.7)


def test_slopes_and_the_decay_rate(tmp_path):
    for k in (1, 4, 16):
        for seed in (0, 1):
            extra = {"ntk_drift": (1 + seed) * k**-0.75}
            write_run(tmp_path, 0.9, width_factor=k, seed=seed, extra=extra)
    table = sweep_frames.slope_table(section(tmp_path)).set_index("quantity")
    assert table.loc["ntk_drift", "slope"] == pytest.approx(-0.75)
    assert table.loc["residual_decay", "widest"] == pytest.approx(0.05)


def test_the_report_escapes_names_and_imports_no_tensorflow(tmp_path):
    write_sweep(tmp_path, lambda k: 0.04 / k, widths=(1, 3), dataset=NASTY)
    write_run(tmp_path, 0.5, dataset=NASTY + "2", state="diverged")
    write_run(tmp_path, 0.5, dataset=NASTY, seed=5, state="running")
    script = "import analysis, sys; analysis.report(sys.argv[1], max_gap=0.02)"
    script += "; assert 'tensorflow' not in sys.modules"
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
    page = (tmp_path / "report.html").read_text()
    assert "<script" not in page and "&lt;script&gt;" in page
    assert page.count("<img") == page.count('src="data:image/png') == 4
    assert (
        page.index("Width factor 3")
        < page.index("2 of 14 runs did not finish")
        < page.index("<img")
    )
    assert pd.read_csv(tmp_path / "results.csv")["dataset"].str.startswith("'=").all()
    assert (tmp_path / "gap.pdf").read_bytes().startswith(b"%PDF")


def test_each_sweep_of_a_folder_names_its_gap_table(tmp_path):
    for name, score in (("cnn", 0.75), ("resnet", 0.5)):
        write_run(tmp_path / name, 0.8)
        write_run(tmp_path / name, score, partition="dirichlet")
    cnn, resnet = analysis.report(tmp_path).gaps.split("\n\n")
    assert cnn.startswith("cnn:\n") and "75.00" in cnn
    assert resnet.startswith("resnet:\n") and "50.00" in resnet
