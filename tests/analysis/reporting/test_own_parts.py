"""Reports on runs with a user's own parts, none of whose files exist."""

import math
import shlex
from pathlib import Path

import pandas as pd
import pytest

import analysis
from analysis import UserError
from tests.analysis.stored import SPLIT, add_run, add_sweep, figures

GAPS = {1: 0.05, 4: 0.04}


def median(changes, shares):
    raise AssertionError("A report calls none of the user's code.")


@pytest.mark.parametrize(
    ("flag", "facts", "title"),
    [
        ("algorithm", {"algorithm_title": "Mine <b>"}, "Mine <b>"),
        ("aggregator", {}, "FedAvg with mine"),
        ("loss", {}, "FedAvg"),
    ],
)
def test_an_own_part_gets_its_gap_its_name_and_a_command(flag, facts, title, tmp_path, undrawn):
    add_sweep(tmp_path, GAPS, values={flag: "gone.py:mine"}, parts={flag: "a1"}, **facts)
    report = analysis.report(tmp_path, max_gap=0.02)
    (answer,) = report.answers
    assert [width.gap for width in answer.widths] == pytest.approx([0.05, 0.04])
    assert answer.options[0].name == f"{title} at width factor 1"
    assert f"--{flag}=gone.py:mine" in shlex.split(answer.text.partition(": tff-wide ")[2])
    page = report.path.read_text("utf-8")
    assert f"your own {flag}, mine" in page and "<b>" not in page


@pytest.mark.parametrize("values", [{"aggregator": median}, {"probes": ["ntk", median]}])
def test_an_object_in_memory_gets_no_command(values, tmp_path):
    add_sweep(tmp_path, GAPS, values=values, parts=dict.fromkeys(values, "a1"))
    (answer,) = analysis.recommend_width(tmp_path, 0.02)
    assert answer.reason == "gap_remains" and "tff-wide" not in answer.text


@pytest.mark.parametrize("flag", ["algorithm", "aggregator", "loss", "probes"])
def test_a_curve_has_one_version_of_a_part_however_it_is_spelt(flag, tmp_path):
    for k, reference, version in ((1, "m:f", "a1"), (2, "./m.py:f", "a1"), (4, "m:f", "b2")):
        add_sweep(tmp_path, {k: 0.05}, values={flag: reference}, parts={flag: version}, seeds=1)
    answers = analysis.recommend_width(tmp_path, 0.02)
    assert {a.setting: [width.width_factor for width in a.widths] for a in answers} == {
        f"{flag}=m:f (a1), dirichlet α=0.1": [1, 2],
        f"{flag}=m:f (b2), dirichlet α=0.1": [4],
    }


def test_an_own_partition_is_a_split_whose_control_is_of_its_own_version(tmp_path):
    values = {"partition": "dirichlet.py:skew"}
    add_run(tmp_path, 0.9, {})
    for version, score in (("a1", 0.8), ("b2", 0.7)):
        add_run(tmp_path, score, values, parts={"partition": version})
    add_run(tmp_path, 0.85, values | {"shuffle_clients": True}, parts={"partition": "a1"})
    assert {a.setting: a.widths[0].gap for a in analysis.recommend_width(tmp_path, 0.02)} == {
        "dirichlet.py:skew (a1)": pytest.approx(0.05),
        "dirichlet.py:skew (b2)": pytest.approx(0.2),
    }


def test_a_models_argument_is_named_as_itself(tmp_path):
    for arguments in (None, "depth:1", "depth:3"):
        values = {"model": "nets:build", "model_args": arguments}
        add_sweep(tmp_path, {1: 0.05}, values=values, family_hash=f"of {arguments}", seeds=1)
    assert figures(tmp_path)["gap"].axes[0].get_legend_handles_labels()[1] == [
        f"dirichlet α=0.1, model.depth={depth}" for depth in (1, 3, "default")
    ]


def test_models_that_only_their_networks_tell_apart_share_no_curve(tmp_path):
    for seed, network in enumerate("ab"):
        values = {"model": "nets:build", "seed": seed}
        add_sweep(tmp_path, {1: 0.05}, values=values, model_hash=network, seeds=1)
    assert len(analysis.recommend_width(tmp_path, 0.02)) == 2


def test_each_column_of_a_probe_is_drawn_against_rounds_and_width(tmp_path):
    names = ["$\\frac{$", "=cka", "alpha"]  # no mathematics, no formula and no setting
    for k in (1, 4):
        add_run(
            tmp_path,
            0.9,
            {"width_factor": k, "probes": "gone.py:look"},
            columns=lambda round_, k=k: dict.fromkeys(names, round_ / k if round_ else None),
            parts={"probes": "a1"},
        )
    drawn = figures(tmp_path)
    for name, x in (("probes", "round"), ("probes_by_width", "width factor")):
        labels = [(panel.get_xlabel(), panel.get_ylabel()) for panel in drawn[name].axes]
        assert labels == [(x, column.replace("$", "\\$")) for column in names]
    assert list(drawn["probes_by_width"].axes[1].lines[0].get_ydata()) == [40, 10]
    analysis.report(tmp_path)
    assert {"'=cka", "alpha", "alpha_probe"} <= set(pd.read_csv(tmp_path / "results.csv"))


def test_no_built_in_column_is_drawn_as_a_probe():
    probed = figures(Path(__file__).parents[2] / "fixtures" / "format_1" / "probed")
    assert "lazy_training" in probed and "probes" not in probed


def test_local_models_that_were_not_scored_have_no_gap(tmp_path, undrawn):
    unscored = {"local_test_accuracy": None, "local_test_loss": None}
    for values, score in (({}, 0.9), (SPLIT, 0.8)):
        add_run(tmp_path, score, values, columns=lambda _: unscored)
    assert math.isclose(analysis.report(tmp_path, max_gap=0.02).answers[0].widths[0].gap, 0.1)
    assert list(pd.read_csv(tmp_path / "gaps.csv")["measure"]) == ["aggregate"]
    for gap_of in ("local", "last_client"):
        with pytest.raises(UserError) as refusal:
            analysis.report(tmp_path, max_gap=0.02, gap_of=gap_of)
        assert refusal.value.notice.code == "local_models_not_scored"
