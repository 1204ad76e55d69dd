"""A report says only what its runs support, and nothing of one person or of the user's machine."""

import re

import pandas as pd
import pytest

import analysis
from analysis.inference.intervals import Interval
from analysis.reporting.text.phrases import Units
from tests.analysis.stored import SPLIT, add_run, add_sweep
from tff_wide import metrics
from tff_wide.storage.run_folder import State

pytestmark = pytest.mark.usefixtures("undrawn")


def page_of(folder, **options):
    return analysis.report(folder, **options).path.read_text("utf-8")


def test_no_interval_has_no_width_or_leaves_the_range(tmp_path):
    add_sweep(tmp_path, {1: 0.05}, seeds=2, noise=0)
    add_sweep(tmp_path, {4: 0.3}, seeds=2, noise=0.3)
    (answer,) = analysis.report(tmp_path, max_gap=0.01).answers
    gaps = pd.read_csv(tmp_path / "gaps.csv").query("measure == 'aggregate'")
    assert gaps.gap_low.isna().tolist() == [True, False]
    assert (gaps.gap_low.min(), gaps.gap_high.max(), answer.widths[1].gap_high) == (-1, 1, 1)
    assert answer.widths[0].gap_low < 0.05 < answer.widths[0].gap_high  # by the test rows' noise
    assert pd.read_csv(tmp_path / "costs.csv").filter(regex="^equal.*high").max().max() <= 1


def test_a_gap_is_said_to_widen_only_with_an_interval(tmp_path):
    add_sweep(tmp_path, {1: 0.02, 4: 0.08})
    said = " ".join(analysis.report(tmp_path, max_gap=0.01).findings)
    interval = r"6\.0 points \(5\.\d to 6\.\d\)"
    assert re.search(f"(?s)grows with width, by {interval}.*width adds {interval}", said)


def test_few_test_rows_are_blamed_only_where_they_are_the_cause(tmp_path):
    add_sweep(tmp_path / "seeds", {1: 0.009}, noise=0.02)
    add_sweep(tmp_path / "rows", {1: 0.005}, rows=100)
    texts = [
        analysis.recommend_width(tmp_path / cause, 0.01)[0].text for cause in ("seeds", "rows")
    ]
    assert ["test rows resolve" in text for text in texts] == [False, True]


def test_a_narrower_width_with_only_a_wider_interval_is_named(tmp_path):
    add_sweep(tmp_path, {1: 0.001}, noise=0.02)
    add_sweep(tmp_path, {4: 0.003})
    (answer,) = analysis.recommend_width(tmp_path, 0.01)
    assert answer.width_factor == 4
    assert "Width factor 1 may do too: its gap is smaller, at 0.1 points" in answer.text


def test_a_width_that_diverged_is_not_dropped_in_silence(tmp_path):
    add_sweep(tmp_path, {1: 0.001, 4: 0.001})
    add_run(tmp_path, 0.5, SPLIT | {"width_factor": 16}, state=State.DIVERGED)
    report = analysis.report(tmp_path, max_gap=0.01)
    assert "diverged" in report.answers[0].cautions
    assert any("collapsed for some seeds at width factor 16" in text for text in report.findings)


def test_equal_budgets_are_compared_only_with_intervals_and_a_rival(tmp_path):
    for k, split in ((1, {}), (4, {}), (16, SPLIT)):
        add_run(tmp_path, 0.9, {"width_factor": k} | split)
    assert "at equal" not in page_of(tmp_path)
    for k, split in ((1, {}), (4, {}), (16, SPLIT)):
        add_run(tmp_path, 0.89, {"width_factor": k, "seed": 1} | split)
    assert "at equal rounds" in page_of(tmp_path)
    assert set(pd.read_csv(tmp_path / "costs.csv").split) == {"IID"}


def test_a_gain_in_loss_is_its_fall():
    rise = metrics.LOSS.gap(1982, 6422)
    units = Units(metrics.LOSS, 1)
    assert units.interval(units.gain(Interval(rise, 1, 3))) == "69.1 percent (50.0 to 75.0)"


def test_the_page_names_files_without_their_folders(tmp_path):
    for name in ("north/it's.csv", "south.csv"):
        values = {"dataset": f"/home/ann/secret/{name}", "model": "/home/ann/secret/m.py:build"}
        add_sweep(tmp_path, {1: 0.05}, values=values, data_hash=name)
    report = analysis.report(tmp_path, max_gap=0.01)
    page = report.path.read_text("utf-8")
    assert "--dataset=south.csv" in page and "/home/ann/secret/south.csv" in report.answers[1].text
    assert "secret" not in page and str(tmp_path) not in page


def test_the_page_has_no_score_of_a_client_with_one_test_row(tmp_path):
    add_run(tmp_path, 1, {}, outputs=True, rows=2)
    table = page_of(tmp_path).partition("own test rows</summary>")[2].partition("</table>")[0]
    assert "north" in table and "100.00%" not in table
