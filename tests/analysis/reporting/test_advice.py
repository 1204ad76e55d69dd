"""Each verdict, reason and caution, on folders whose answer is known."""

import math
import shlex
import shutil

import numpy as np
import pytest

import analysis
from analysis import Settings, UserError
from tests.analysis.stored import SPLIT, add_run, add_sweep, write_run
from tff_wide.notices import Notice
from tff_wide.storage import files, manifest
from tff_wide.storage.run_folder import RunFolder, State, Status

FALLING = {1: 0.05, 4: 0.005}
SHUFFLED = SPLIT | {"shuffle_clients": True}


def advise(root, max_gap=0.02, **options):
    (advice,) = analysis.recommend_width(root, max_gap, **options)
    return advice


def verdict(root, max_gap=0.02):
    advice = advise(root, max_gap)
    return advice.kind, advice.reason or advice.width_factor


@pytest.mark.parametrize(
    ("gaps", "options", "reason", "command"),
    [
        ({1: 0, 4: 0}, {"score": 0.5, "noise": 0}, "not_learned", "study"),
        ({1: 0, 4: 0}, {"score": 0.54, "noise": 0, "rows": 184}, "not_learned", "study"),
        ({1: 0.002, 4: 0.05}, {}, "gap_grows", "study"),
        ({1: 0.03, 4: 0.05}, {}, "gap_grows", "study"),
        ({1: 0.05, 2: 0.05, 4: 0.05}, {}, "gap_remains", "study"),
        ({1: 0.4, 4: 0.4}, {}, "gap_remains", "study"),  # only the control has learned
        ({1: 0.01, 4: 0.01}, {"noise": 0.02}, "too_noisy", "sweep"),
        ({1: 0, 4: 0}, {"rows": 184, "noise": 0, "seeds": 8}, "too_noisy", "report"),
        ({1: 0, 4: 0}, {"rows": 184, "noise": 0, "outputs": True}, "too_noisy", "report"),
        (FALLING, {"seeds": 1}, "too_few_runs", "sweep"),
    ],
)
def test_an_unsupported_answer_gives_its_reason_and_a_command(
    gaps, options, reason, command, tmp_path
):
    add_sweep(tmp_path, gaps, **options)
    advice = advise(tmp_path)
    assert (advice.kind, advice.reason, advice.width_factor) == ("unsupported", reason, None)
    assert f": tff-wide {command} --" in advice.text


def test_the_bound_that_a_noisy_answer_offers_is_met(tmp_path):
    add_sweep(tmp_path, {1: 0.01, 4: 0}, rows=184)
    flag = shlex.split(advise(tmp_path, 0.005).text.rpartition(": ")[2])[2]
    offered = float(flag.removeprefix("--max_gap="))
    assert verdict(tmp_path, offered) == ("measured", 4)
    assert verdict(tmp_path, 0.95 * offered) == ("unsupported", "too_noisy")


@pytest.mark.parametrize("outputs", [False, True])
def test_a_clear_case_is_measured(outputs, tmp_path):
    add_sweep(tmp_path, {1: 0.05, 4: 0.002, 16: 0.001}, rows=3000, noise=0.001, outputs=outputs)
    advice = advise(tmp_path)
    assert (advice.kind, advice.width_factor, advice.reason) == ("measured", 4, None)
    row = advice.widths[1]
    assert (row.width_factor, row.rate, row.seeds) == (4, 0.1, 3)
    assert (row.score, row.control_score, row.gap) == pytest.approx((0.898, 0.9, 0.002))
    assert row.gap_low < 0 and 0.005 < row.gap_high < 0.02


def test_divergence_counts_against_a_width(tmp_path):
    add_sweep(tmp_path, {1: 0.001})
    add_run(tmp_path, 0.9, SPLIT | {"width_factor": 1, "seed": 3}, state=State.DIVERGED)
    assert verdict(tmp_path) == ("unsupported", "diverged")
    assert "1 of 4 seeds" in advise(tmp_path).text
    add_sweep(tmp_path, {4: 0.001})
    assert verdict(tmp_path) == ("measured", 4)


def test_an_extension_that_diverged_counts(tmp_path):
    add_sweep(tmp_path, {1: 0.001}, values={"rounds": 80})
    cell = Settings(**SPLIT, width_factor=1, seed=3, rounds=40, eval_every=5)
    write_run(tmp_path / "short", cell, 0.9)
    extension = RunFolder(tmp_path / "short").extension
    extension.path.mkdir()
    extension.write_status(Status(State.DIVERGED, 60, "why"))
    manifest.update(tmp_path, {"short": cell.replace(rounds=80).resolved()})
    assert verdict(tmp_path) == ("unsupported", "diverged")


def test_a_copied_folder_is_no_second_seed(tmp_path):
    add_sweep(tmp_path, {1: 0.001}, seeds=1)
    for path in list(tmp_path.iterdir()):
        shutil.copytree(path, path.with_name(f"{path.name} copy"))
    assert verdict(tmp_path) == ("unsupported", "too_few_runs")


@pytest.mark.parametrize(
    ("options", "cautions"),
    [
        ({}, []),
        ({"score": lambda round_: 0.7 + round_ / 200}, ["still_improving"]),
        ({"score": lambda round_: 0.95 - round_ / 400}, ["overfitting"]),
        ({"rows": 184}, ["small_test_set"]),
        ({"warnings": [Notice("row_number", "An id is an input.")]}, ["data_warning"]),
    ],
)
def test_each_caution_comes_alone(options, cautions, tmp_path):
    for rate, validation in ((0.03, 0.7), (0.1, 0.8), (0.3, 0.7)):
        values = {"learning_rate": rate}
        add_sweep(tmp_path, {1: 0}, seeds=2, values=values, validation=validation, **options)
    assert list(advise(tmp_path).cautions) == cautions


def test_each_width_gets_the_rate_that_validation_prefers_whatever_the_test_says(tmp_path):
    for k, best in ((1, 0.1), (4, 0.3)):
        for rate in (0.03, 0.1, 0.3):
            gap, held = (0.01, 0.8) if rate == best else (0, 0.7)
            add_sweep(tmp_path, {k: gap}, seeds=2, values={"learning_rate": rate}, validation=held)
    advice = advise(tmp_path)
    assert [(width.rate, round(width.gap, 3)) for width in advice.widths] == [
        (0.1, 0.01),
        (0.3, 0.01),
    ]
    assert advice.cautions == ("rate_at_edge",)


def test_without_validation_each_rate_is_answered_alone(tmp_path):
    for rate, gap in ((0.03, 0.05), (0.3, 0)):
        add_sweep(tmp_path, {1: gap}, values={"learning_rate": rate})
    found = [(a.setting, a.kind, a.cautions) for a in analysis.recommend_width(tmp_path, 0.02)]
    assert found == [
        ("learning_rate=0.03, dirichlet α=0.1", "unsupported", ("rate_not_searched",)),
        ("learning_rate=0.3, dirichlet α=0.1", "measured", ("rate_not_searched",)),
    ]


def test_infinite_width_is_shown_and_has_no_say(tmp_path):
    add_sweep(tmp_path, {1: 0.04, 2: 0.02, 4: 0.01})
    without = advise(tmp_path, 0.004)
    add_sweep(tmp_path, {math.inf: 0}, values={"eta0": 30, "kernel_rank": 64})
    advice = advise(tmp_path, 0.004)
    assert (advice.kind, advice.interval) == ("extrapolated", without.interval)
    limit = advice.widths[-1]
    assert (limit.width_factor, limit.rate, limit.kernel) == (
        math.inf,
        30,
        "an estimate from width factor 8",
    )


def test_a_wide_gap_at_infinite_width_vetoes_nothing(tmp_path):
    add_sweep(tmp_path, FALLING)
    add_sweep(tmp_path, {math.inf: 0.2}, values={"eta0": 30})
    assert verdict(tmp_path) == ("measured", 4)


def test_a_shuffle_is_the_control_where_there_is_one(tmp_path):
    add_sweep(tmp_path, {1: 0.03})
    for seed in range(3):
        add_run(tmp_path, 0.872, SHUFFLED | {"width_factor": 1, "seed": seed})
    assert advise(tmp_path).widths[0].gap == pytest.approx(0.002)


def test_runs_are_grouped_by_their_hashes_and_not_by_spelling(tmp_path):
    own = {"dataset": "d.csv", "model": "mine:build"}
    add_sweep(tmp_path, {1: 0.05}, values=own, family_hash="a", model_hash="a1")
    spelt = {"dataset": "./d.csv", "model": "./mine.py:build"}
    add_sweep(tmp_path, {2: 0.05}, values=spelt, family_hash="a", model_hash="a2")
    assert [width.width_factor for width in advise(tmp_path).widths] == [1, 2]
    add_sweep(tmp_path, {4: 0}, values=own, family_hash="b", model_hash="b4")
    add_sweep(tmp_path, {8: 0}, values=own, family_hash="a", model_hash="a8", data_hash="1")
    found = [[w.width_factor for w in a.widths] for a in analysis.recommend_width(tmp_path, 0.02)]
    assert [1, 2] in found and [4] in found and [8] in found


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_gap": 2}, "--max_gap=0.02"),
        ({"max_gap": "0.01"}, "--max_gap must be"),
        ({"max_gap": 0.02, "metric": "r2"}, "--metric must be one of"),
        ({"max_gap": 0.02, "metric": "auc"}, "--metric=auc is not among"),
    ],
)
def test_a_question_without_meaning_is_refused(options, message, tmp_path):
    add_sweep(tmp_path, {1: 0}, seeds=1)
    with pytest.raises(UserError, match=message):
        analysis.recommend_width(tmp_path, **options)


def test_the_gap_of_a_loss_is_relative_and_may_exceed_one(tmp_path):
    add_sweep(tmp_path, {1: 0.05})
    advice = advise(tmp_path, 2, metric="loss")
    assert (advice.kind, advice.widths[0].gap) == ("measured", pytest.approx(0.5))
    assert "200 percent of loss" in advice.text


def test_noisy_seeds_call_for_seeds_and_not_for_rows(tmp_path):
    add_sweep(tmp_path, {1: 0.01}, noise=0.2, score=0.78, rows=184)
    text = advise(tmp_path).text
    assert "Add seeds: tff-wide sweep" in text and "more test rows" not in text


def test_a_seeds_gap_is_over_all_its_folds(tmp_path):
    for fold, gap in enumerate((0.01, 0.03)):
        add_sweep(tmp_path, {1: gap}, values={"folds": 2, "fold": fold}, rows=1000, noise=0.001)
    add_sweep(tmp_path, {1: 0.5}, seeds=1, values={"folds": 2, "seed": 3}, rows=1000)
    advice = advise(tmp_path, 0.001)
    assert (advice.folds, advice.widths[0].seeds) == (2, 3)
    assert advice.widths[0].gap == pytest.approx(0.02)


def skew_classes(root):
    for path in root.iterdir():
        files.write_arrays(path / "partition.npz", class_counts=np.array([[95, 1], [95, 9]]))


@pytest.mark.parametrize("score", [0.5, 0.9])
def test_accuracy_on_a_rare_label_names_the_better_metrics(score, tmp_path):
    add_sweep(tmp_path, {1: 0.001}, score=score)
    skew_classes(tmp_path)
    advice = advise(tmp_path)
    assert "rare_label" in advice.cautions and "Check the label" not in advice.text
    assert "average_precision" in advice.text and "tff-wide report" in advice.text
    assert "rare_label" not in advise(tmp_path, metric="loss").cautions


@pytest.mark.parametrize(("lost", "disagree"), [(0.1, True), (0.021, False)])
def test_another_score_that_is_clearly_over_the_bound_is_a_caution(lost, disagree, tmp_path):
    for seed in range(3):
        for values, score in (({}, 0.8), (SPLIT, 0.8 - lost)):
            other = {"test_balanced_accuracy": score}
            add_run(tmp_path, 0.9, values | {"seed": seed}, columns=lambda _, other=other: other)
    advice = advise(tmp_path)
    assert (advice.kind, "metrics_disagree" in advice.cautions) == ("measured", disagree)


def test_a_sweep_with_a_cell_left_is_not_complete(tmp_path):
    add_sweep(tmp_path, {1: 0.001})
    assert advise(tmp_path).complete
    add_run(tmp_path, 0.9, SPLIT | {"width_factor": 1, "seed": 3}, state=State.RUNNING)
    assert not advise(tmp_path).complete and "unfinished" in advise(tmp_path).cautions


def test_a_command_holds_the_flags_that_stored_warnings_advise_and_a_shell_can_read_it(tmp_path):
    fixes = "--ignore_columns=row no.", "--standardize_targets"
    warnings = [Notice("earlier_version", f"Give {fix}.", fix) for fix in fixes]
    values = {"dataset": "my $data.csv", "ignore_columns": "it's"}
    add_sweep(tmp_path, {1: 0.05, 4: 0.05}, values=values, warnings=warnings)
    words = shlex.split(advise(tmp_path).text.partition(": tff-wide ")[2])
    expected = {"--dataset=my $data.csv", "--ignore_columns=it's,row no.", "--standardize_targets"}
    assert expected < set(words)
