"""`--anchors` and `--message` from the settings to a run folder and its report."""

import numpy as np
import pandas as pd
import pytest

import analysis
from tasks.task import load_task
from tests.helpers import results_of
from tff_wide.errors import UserError


@pytest.fixture
def table(tmp_path):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"a": rng.normal(size=90), "b": rng.choice(["u", "v"], 90)})
    rows.assign(y=rows["a"] * 2 + rng.normal(size=90)).to_csv(tmp_path / "table.csv", index=False)
    rows[["b", "a"]][:20].to_csv(tmp_path / "public.csv", index=False)
    own = {"dataset": tmp_path / "table.csv", "anchors": tmp_path / "public.csv", "clients": 3}
    return analysis.Settings(**own, message="outputs", message_size=8, width_factor=1, rounds=4)


def test_a_pool_is_encoded_like_the_training_rows(table):
    task = load_task(table)
    np.testing.assert_array_equal(task.data.x_anchors, task.encoding.inputs(table.dataset)[:20])
    data = load_task(table.replace(anchors="validation", validation_fraction=0.2)).data
    assert data.x_anchors is data.x_validation


def test_a_run_resumes_with_its_own_pool_only(table, tmp_path):
    analysis.train(table, tmp_path / "whole")
    analysis.train(table.replace(rounds=2, eval_every=10), tmp_path / "cut")
    analysis.train(table, tmp_path / "cut")
    assert results_of(tmp_path / "cut") == results_of(tmp_path / "whole")
    assert analysis.load_sweep(tmp_path / "cut")["bytes_communicated"].max() == 4 * 3 * 2 * 8 * 4
    pd.read_csv(table.anchors)[1:].to_csv(table.anchors, index=False)
    assert analysis.load_model(tmp_path / "cut").predict(table.anchors).shape == (19,)
    with pytest.raises(UserError, match=r"--anchors=.* has changed"):
        analysis.train(table.replace(rounds=6), tmp_path / "cut")
    with pytest.raises(UserError, match=r"--anchors=.* has changed"):
        analysis.sweep(table.replace(seed=1), tmp_path)


def test_a_pool_that_cannot_be_used_is_named(table, tmp_path):
    (tmp_path / "other.csv").write_text("a,c\n1,2\n")
    causes = {"validation": "--validation_fraction", "nosie": "not noise, validation or a path"}
    for anchors, cause in (causes | {tmp_path / "other.csv": "--anchors=.*'b'"}).items():
        with pytest.raises(UserError, match=cause):
            load_task(table.replace(anchors=anchors))
    with pytest.raises(UserError, match="not noise, validation or a path"):
        analysis.study(table.replace(message="weights", anchors="nosie"), tmp_path / "study")


def test_a_report_sets_the_messages_side_by_side(table, tmp_path):
    for message in ("weights", "top_k"):
        analysis.train(table.replace(message=message, anchors="noise"), tmp_path / "all" / message)
    assert not any("final test" in text for text in analysis.report(tmp_path / "all").findings)
    assert "The final test" in analysis.report(tmp_path / "all" / "top_k").findings[0]
    rows = pd.read_csv(tmp_path / "all" / "traffic.csv").set_index("variant")["bytes_communicated"]
    assert rows.to_dict() == {"message=top_k": 24 * 4 * 8, "message=weights": 24 * 4 * 113}
    assert (tmp_path / "all" / "traffic.png").exists()
