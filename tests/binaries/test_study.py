"""`tff-wide study` on real training."""

import json
import re
import shlex
import shutil

import numpy as np
import pandas as pd
import pytest

import analysis
from tests.helpers import run_binary, snapshot


@pytest.mark.slow
def test_a_study_gives_one_answer_however_it_is_cut_and_whoever_runs_it(
    tmp_path, here, one_worker, undrawn
):
    rng, site = np.random.default_rng(0), np.arange(900) % 3
    a = rng.normal(size=900)
    table = pd.DataFrame({"a": a, "label": (a > 0) ^ (site == 0), "client": site})
    table.replace({"client": {0: "<north>"}}).to_csv(tmp_path / "my data.csv", index=False)
    flags = ["--dataset=my data.csv", "--width_factor=1", "--rounds=20", "--algorithm=fedavg"]
    flags += ["--local_steps=5", "--learning_rate=0.3", "--personalize=head", "--folds=2"]
    flags += ["--personalize_steps=30", "--personalize_rate=1.0"]
    asked = [*flags, "--seeds=3", "--max_gap=0.2", "--output_dir=out"]
    result = here("study", *asked, "--workers=1")

    stored = (tmp_path / "out/answer.json").read_text("utf-8")
    (answer,) = json.loads(stored)["answers"]
    assert (answer["setting"], answer["complete"], answer["folds"]) == ("natural", True, 2)
    assert "client_harmed" in answer["cautions"]
    assert "At the client '<north>' it scores" in " ".join(result.stdout.split())
    assert result.stdout.lstrip().startswith("Use ") and "Trying personal models." in result.stderr
    scores = {option["method"]: option["score"] for option in answer["options"]}
    assert scores["federated"] < 0.7 and min(scores["alone"], scores["personalized"]) > 0.9
    model = analysis.load_model(
        tmp_path / "out" / answer["recommendation"]["run"], client="<north>"
    )
    assert list(model.predict(pd.DataFrame({"a": [-1, 1]}))) == [True, False]
    page = (tmp_path / "out/report.html").read_text("utf-8")
    assert "&lt;north&gt;" in page and "<north>" not in page and "for pooled training" in page
    assert shlex.quote(flags[0]).replace("'", "&#39;") in page
    assert set(json.loads((tmp_path / "out/study.json").read_text("utf-8"))["flags"]) == set(flags)

    # As if cut: the later runs are not there, and one was stopped before its first checkpoint.
    for i, run in enumerate(sorted((tmp_path / "out/trials").glob("*/"))):
        if i % 2 or "personalize" in run.name:
            shutil.rmtree(run)
    for name in ("checkpoint.npz", "status.json", "final_weights.npz"):
        min((tmp_path / "out/trials").glob(f"*/{name}")).unlink()
    run_binary("study", *asked, "--workers=2", "--minutes=20", cwd=tmp_path)
    assert (tmp_path / "out/answer.json").read_text("utf-8") == stored


def test_a_dry_run_writes_nothing_and_bounds_the_study(blobs, tmp_path, here, one_worker):
    printed = here("study", f"--dataset={blobs}", "--width_factor=1", "--dry_run").stdout
    assert printed.count("pending") == 2 and not snapshot(tmp_path)
    bounds = re.findall(r"(\d+) runs in (\d+) minute", printed)
    least, most = (tuple(map(int, pair)) for pair in bounds)
    assert 0 < least[0] < most[0] and 0 < least[1] <= most[1] and "wider widths" not in printed
