"""Reports on run folders that are written without training, so that every answer is known."""

import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import analysis
from analysis.inference import sweep_frames
from analysis.reporting.figures import curves, style
from analysis.results import group
from tests.analysis.stored import add_run
from tff_wide.storage import files

NASTY = "=<script>alert(1)</script>$\\frac{$"


def add(root, score, *, state="finished", extra=(), **values):
    """A run of 40 rounds. Only rounds 39 and 40 are in its last 5%; they average to `score`."""
    curve = {0: 0.1, 10: 0.3, 20: 0.4, 30: 0.5, 39: score - 0.01, 40: score + 0.01}
    rate = values.get("learning_rate", 0.1)

    def columns(round_):
        local = 2 * curve[round_] - 1
        losses = {"train_loss": np.exp(-rate * round_), "test_loss": curve[round_]}
        return losses | {"local_test_accuracy": local, "local_test_loss": local, **dict(extra)}

    values = {"eval_every": 10, "final_eval_every": 1, "loss": "mse"} | values
    names = {"class_names": [NASTY, "b"], "client_names": [NASTY, "北京"], "test_examples": None}
    add_run(root, curve.get, values, state=state, reason=NASTY, columns=columns, **names)


def write_sweep(root, gap, widths=(1, 2, 4), noise=0.001, **values):
    for k in widths:
        for seed in range(3):
            iid = 0.8 + 0.05 * seed  # seeds differ by far more than the gap, so pairing matters
            shared = {"width_factor": k, "seed": seed, **values}
            add(root, iid, **shared)
            add(root, iid - gap(k) - noise * (seed - 1), partition="dirichlet", **shared)


def section(root):
    (only,) = group.sections(root)[1]
    return only


def test_gaps_are_paired_and_leave_out_runs_that_did_not_finish(tmp_path):
    write_sweep(tmp_path, lambda k: 0.04 / k)
    add(tmp_path, 0.9, width_factor=1, seed=3)
    add(tmp_path, 0.1, width_factor=1, seed=3, partition="dirichlet", state="diverged")
    table = sweep_frames.gap_table(section(tmp_path)).set_index(["measure", "width_factor"])
    row = table.loc["aggregate", 1]
    assert (row["seeds"], row["iid"], row["gap"]) == pytest.approx((3, 0.85, 0.04))
    assert row["gap_high"] - row["gap"] == pytest.approx(4.3027 * 0.001 / 3**0.5, rel=1e-4)
    assert row["relative"] == pytest.approx(np.mean([0.039 / 0.8, 0.04 / 0.85, 0.041 / 0.9]))
    assert table.loc[("local", 4), "gap"] == pytest.approx(0.02)


def test_the_regression_gap_is_the_relative_rise_in_loss(tmp_path):
    add(tmp_path, 2.0, task="regression")
    add(tmp_path, 2.5, task="regression", partition="natural")
    assert sweep_frames.gap_table(section(tmp_path))["gap"][0] == pytest.approx(0.25)


@pytest.mark.parametrize(
    ("gap", "max_gap", "gap_of", "kind", "width_factor"),
    [
        (lambda k: 0.04 / k, 0.03, "aggregate", "measured", 2),
        (lambda k: 0.04 / k, 0.021, "aggregate", "measured", 4),  # at 2, only the mean is under
        (lambda k: 0.04 / k, 0.038, "local", "measured", 4),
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
        add(tmp_path, 0.7, width_factor=k, learning_rate=0.3)
        add(tmp_path, 0.9, width_factor=k, learning_rate=0.1)  # a higher training loss
    table = sweep_frames.cost_table(section(tmp_path))
    assert list(table["rate"]) == [0.3] * 3
    assert list(table["bytes_round"][:2]) == [40, 20]
    np.testing.assert_allclose(table["equal_bytes"], [0.7, 0.4, np.nan])
    np.testing.assert_allclose(table["equal_rounds"], 0.7)


def test_slopes_and_the_decay_rate(tmp_path):
    for k in (1, 4, 16):
        for seed in (0, 1):
            extra = {"ntk_drift": (1 + seed) * k**-0.75}
            add(tmp_path, 0.9, width_factor=k, seed=seed, extra=extra)
    table = sweep_frames.tables(section(tmp_path))["slopes"].set_index("quantity")
    assert table.loc["ntk_drift", "slope"] == pytest.approx(-0.75)
    assert table.loc["residual_decay", "widest"] == pytest.approx(0.05)


def test_two_widths_give_no_slope_but_their_distances_from_the_linear_model(tmp_path, undrawn):
    for k in (1, 4):
        add(tmp_path, 0.9, width_factor=k, extra={"linearization_gap": 0.2 / k})
    said = [text for text in analysis.report(tmp_path).findings if "linear model's" in text]
    assert len(said) == 2 and "width factor 4: The outputs stay within 0.05 (RMS)" in said[1]


def test_a_curve_is_evenly_spaced_and_fills_its_panel(tmp_path):
    rows = {"rounds": 400, "eval_every": 20, "final_eval_every": 1}
    add_run(tmp_path, lambda round_: 0.98 - 0.88 / (1 + round_), rows)
    (panel,) = curves.by_round(section(tmp_path), {"test_accuracy": ""}, log=False).axes
    assert list(panel.lines[-1].get_xdata()) == list(range(0, 401, 20))
    assert 0.95 < panel.get_ylim()[0] < 0.975 < panel.get_ylim()[1] < 0.98


def test_the_report_escapes_names_and_imports_no_tensorflow(tmp_path):
    write_sweep(tmp_path, lambda k: 0.04 / k, widths=(1, 3), dataset=NASTY)
    add(tmp_path, 0.5, dataset=NASTY + "2", state="diverged")
    add(tmp_path, 0.5, dataset=NASTY, seed=5, state="running")
    script = "import analysis, sys; analysis.report(sys.argv[1], max_gap=0.02)"
    script += "; assert 'tensorflow' not in sys.modules"
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
    page = (tmp_path / "report.html").read_text()
    assert "<script" not in page and "&lt;script&gt;" in page
    assert page.count("<img") == page.count('src="data:image/png') == 6
    assert (
        page.index("Width factor 3")
        < page.index("2 of 14 runs did not finish")
        < page.index("<img")
    )
    assert pd.read_csv(tmp_path / "results.csv")["dataset"].str.startswith("'=").all()
    assert (tmp_path / "gap.pdf").read_bytes().startswith(b"%PDF")


def test_each_sweep_of_a_folder_names_its_gap_table(tmp_path, undrawn):
    for name, score in (("cnn", 0.75), ("resnet", 0.5)):
        add(tmp_path / name, 0.8)
        add(tmp_path / name, score, partition="dirichlet")
    cnn, resnet = analysis.report(tmp_path).gaps.split("\n\n")
    assert cnn.startswith("cnn:\n") and "75.00" in cnn
    assert resnet.startswith("resnet:\n") and "50.00" in resnet


@pytest.mark.parametrize(
    "change", [{"algorithm": "ditto"}, {"loss": "huber"}, {"message": "x"}, {"rounds": "many"}]
)
def test_a_run_with_an_unknown_setting_is_listed_and_the_rest_reported(change, tmp_path, undrawn):
    write_sweep(tmp_path, lambda k: 0.1 / k)
    before = analysis.report(tmp_path).gaps
    strange = shutil.copytree(next(tmp_path.glob("*/config.json")).parent, tmp_path / "strange")
    files.write_json(strange / "config.json", files.read_json(strange / "config.json") | change)
    report = analysis.report(tmp_path, max_gap=0.1)
    assert f"not &#39;{next(iter(change.values()))}&#39;" in report.path.read_text("utf-8")
    assert analysis.report(tmp_path).gaps == before
    assert set(analysis.load_sweep(tmp_path).query("run == 'strange'").state) == {"damaged"}


def test_long_names_that_begin_and_end_alike_stay_apart_in_a_figure():
    names = {i: f"University Hospital of {city} (north)" for i, city in enumerate(("Hull", "York"))}
    assert style.drawable(names) == ["Hull", "York"]
    assert style.drawable({0: "site 1", 1: "site 2"}) == ["site 1", "site 2"]


def test_scores_are_still_told_beside_a_centralized_run(blobs, tmp_path, undrawn):
    for algorithm in ("fedavg", "centralized"):
        settings = analysis.Settings(dataset=blobs, algorithm=algorithm, rounds=2)
        analysis.train(settings, tmp_path / algorithm)
    report = analysis.report(tmp_path)
    assert "centralized" in report.tables
    assert sum("The final test accuracy is" in text for text in report.findings) == 2
