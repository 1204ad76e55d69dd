"""The numbers and the legends of Figs. 1, 3 and 5."""

import numpy as np
import pytest
from matplotlib.colors import to_rgb

import analysis
from tests.analysis.stored import add_run, add_sweep, figures
from tests.helpers import flat


def add_learner(root, k, exponent, start=1.0):
    """Its loss falls k^½ times more slowly, and it drifts k^exponent for each unit of that fall."""

    def columns(round_):
        fall = round_ / (50 * k**0.5)
        drift = fall * k**exponent
        return {"train_loss": start - fall, "parameter_drift": drift, "ntk_drift": drift}

    add_run(root, 0.9, {"width_factor": k, "loss": "mse"}, columns=columns)


def drift_slopes(root):
    return analysis.report(root).tables["slopes"].set_index("quantity").loc["parameter_drift"]


@pytest.mark.parametrize("exponent", [0, -0.3])
def test_slower_learning_is_in_the_exponent_at_equal_rounds_alone(tmp_path, undrawn, exponent):
    for k in (1, 3, 10):  # so that the common loss lies between two measurements
        add_learner(tmp_path, k, exponent)
    slopes = drift_slopes(tmp_path)
    assert slopes["slope"] == pytest.approx(exponent - 0.5, abs=1e-12)
    assert slopes["equal_loss_slope"] == pytest.approx(exponent, abs=1e-12)


def test_both_exponents_are_in_the_figure_and_the_terminal(tmp_path):
    for k in (1, 3, 10):
        add_learner(tmp_path, k, -0.3)
    titles = {panel.get_title() for panel in figures(tmp_path)["lazy_training"].axes}
    assert {"exponent at equal rounds: −0.80", "exponent at equal loss: −0.30"} <= titles
    report = analysis.report(tmp_path)
    assert any("−0.80" in line and "−0.30" in line for line in report.gaps.splitlines())
    assert any("equal training loss" in note for note in report.notes)


def test_the_two_exponents_are_never_of_different_widths(tmp_path, undrawn):
    add_learner(tmp_path, 1, 0, start=0.81)  # under the lowest loss that the widest reaches
    for k in (4, 16, 64):
        add_learner(tmp_path, k, 0)
    slopes = drift_slopes(tmp_path)
    assert slopes["slope"] == pytest.approx(-0.5) and "equal_loss_slope" not in slopes


def test_a_legend_has_the_papers_names_from_light_to_dark(tmp_path):
    add_sweep(tmp_path, {16: 0.01, 1: 0.05, 4: 0.02}, seeds=1)
    lines, names = figures(tmp_path)["curves"].axes[0].get_legend_handles_labels()
    assert names == ["FNN1, n = 8", "FNN4, n = 32", "FNN16, n = 128", "IID", "dirichlet α=0.1"]
    brightness = [np.dot(to_rgb(line.get_color()), [0.3, 0.59, 0.11]) for line in lines[:3]]
    assert np.all(np.diff(brightness) < 0)


@pytest.mark.parametrize("steps", [1, 3])
def test_the_distances_from_centralized_gd(blobs, tmp_path, undrawn, steps):
    """One full-batch local step is centralized GD."""
    settings = analysis.Settings(
        dataset=blobs, partition="dirichlet", batch_size=0, local_steps=steps, dtype="float64"
    )
    weights, outputs = [], []
    for algorithm in ("fedavg", "centralized"):
        analysis.train(settings.replace(algorithm=algorithm, rounds=2), tmp_path / algorithm)
        weights.append(flat(np.load(tmp_path / algorithm / "final_weights.npz").values()))
        outputs.append(np.load(tmp_path / algorithm / "test_outputs.npz")["outputs"])
    (row,) = (report := analysis.report(tmp_path)).tables["centralized"].itertuples()
    assert f"{row.fedavg_train_loss:.5g}" in report.gaps
    assert f"{row.parameter_distance:.2g}" in report.gaps
    assert row.parameter_distance == pytest.approx(np.linalg.norm(np.subtract(*weights)), rel=1e-12)
    assert row.output_distance == pytest.approx(np.sqrt(np.mean(np.subtract(*outputs) ** 2)))
    assert (row.parameter_distance < 1e-12) == (steps == 1)
    named = figures(tmp_path)["fedavg_vs_centralized"].axes[0].get_legend_handles_labels()[1]
    assert named[1:] == ["FedAvg", "centralized GD"]  # and no prediction, as none is drawn


def test_widths_that_score_alike_look_alike_though_one_has_only_the_hard_fold(tmp_path, undrawn):
    add_sweep(tmp_path, {1: 0.01, 4: 0.01}, score=0.7, noise=0, values={"folds": 2, "fold": 0})
    add_sweep(tmp_path, {1: 0.01}, score=0.9, noise=0, values={"folds": 2, "fold": 1})
    for name in ("curves", "costs"):
        lines = [line.get_ydata() for axes in figures(tmp_path)[name].axes for line in axes.lines]
        assert {round(y[-1], 9) for y in lines if len(y)} == {0.69, 0.7}
    report = analysis.report(tmp_path, max_gap=0.05)
    assert set(report.tables["costs"]["equal_rounds"].round(9)) == {0.69, 0.7}
    gaps = report.tables["gaps"].query("measure == 'aggregate'")
    np.testing.assert_allclose(gaps[["iid", "gap"]], [[0.8, 0.01], [np.nan, 0.01]])
    assert [width.score for width in report.answers[0].widths] == [pytest.approx(0.79), None]
