"""`tff-wide study` on real training."""

import json
import shlex

import numpy as np
import pandas as pd

import analysis
from analysis.studies import study
from analysis.studies.request import Given
from tests.helpers import run_binary, snapshot


def test_a_study_answers_and_its_report_gives_the_same_answer(tmp_path):
    rng = np.random.default_rng(0)
    site = np.arange(3600) % 3
    ill = rng.uniform(size=3600) < np.array([0.1, 0.5, 0.9])[site]
    table = {"a": rng.normal(4 * ill), "b": rng.normal(size=3600), "label": ill, "client": site}
    pd.DataFrame(table).replace({"client": {0: "<north>"}}).to_csv(
        tmp_path / "my data.csv", index=False
    )
    flags = ["--dataset=my data.csv", "--width_factor=1", "--rounds=20", "--algorithm=fedavg"]
    flags += ["--local_steps=5", "--max_gap=0.1", "--workers=1", "--output_dir=out"]
    result = run_binary("study", *flags, cwd=tmp_path)

    stored = (tmp_path / "out/answer.json").read_text("utf-8")
    (answer,) = json.loads(stored)["answers"]
    assert (answer["setting"], answer["kind"], answer["width_factor"]) == ("natural", "measured", 1)
    assert result.stdout.lstrip().startswith("natural: Width factor 1 is the smallest")
    page = (tmp_path / "out/report.html").read_text("utf-8")
    assert "&lt;north&gt;" in page and "with all the data pooled" in page
    configs = [json.loads(p.read_text("utf-8")) for p in tmp_path.glob("out/*/*/config.json")]
    assert len({config["test_hash"] for config in configs}) == 1

    record = json.loads((tmp_path / "out/study.json").read_text("utf-8"))
    assert set(record["flags"]) == set(flags[:5])
    assert shlex.quote(flags[0]).replace("'", "&#39;") in page
    (again,) = analysis.report(tmp_path / "out").answers
    assert json.loads(json.dumps(again.to_json())) == answer


def test_a_dry_run_writes_nothing(blobs, tmp_path):
    cells = study.plan(Given(analysis.Settings(dataset=blobs), {}, None), tmp_path, workers=1)
    assert list(cells["state"]) == ["pending"] * 6 and cells["parameters"].nunique() == 3
    assert not snapshot(tmp_path)
