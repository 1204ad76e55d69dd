"""A real study of clients that differ in their level, and its opponents."""

import json

import numpy as np
import pandas as pd
import pytest

import analysis
from analysis import Settings, ways
from analysis.results.load import load_reference
from analysis.studies import boosted_trees
from tasks.task import read_source
from tff_wide.metrics import ACCURACY

FIXED = {"width_factor": [1], "algorithm": ["fedavg"], "local_steps": [5], "rounds": [10]}


def test_a_mixed_model_is_recommended_and_a_new_client_is_told_what_it_loses(
    tmp_path, undrawn, one_worker
):
    rng, site = np.random.default_rng(0), np.arange(1200) % 12
    x, noise = rng.normal(size=(2, 1200))
    level = np.linspace(-1.5, 1.5, 12)
    table = pd.DataFrame({"x": x, "client": site, "label": 50 + 10 * (x + level[site] + noise)})
    settings = Settings(dataset=table, learning_rate=0.03)
    (answer,) = analysis.study(settings, tmp_path, grid=FIXED, max_gap=0.2, workers=1).answers
    chosen, whole = answer.recommendation, 2 + level.var()
    assert chosen.solver == "newton" and chosen.method != "federated"
    assert chosen.score == pytest.approx(1 - 1 / whole, abs=0.04)
    errors, y = [], table["label"].to_numpy()
    for path in tmp_path.glob("trials/*new_clients*/test_outputs.npz"):
        new = np.isin(site, np.load(path)["client_test"])
        errors += list(y[new] - np.polyval(np.polyfit(x[~new], y[~new], 1), x[new]))
    expected = 1 - np.mean(np.square(errors)) / y.var()
    assert len(errors) == 1200 and answer.new_client.score == pytest.approx(expected, abs=0.015)
    assert answer.new_client.low < 0.1 and answer.new_client.high > 0.6

    rows = pd.DataFrame({"x": [0.0]})
    ends = [analysis.load_model(tmp_path / chosen.run, client=c).predict(rows)[0] for c in (0, 11)]
    assert ends == pytest.approx([35, 65], abs=3)
    (stored,) = json.loads((tmp_path / "answer.json").read_bytes())["answers"]
    solvers = {option["name"]: option["solver"] for option in stored["options"]}
    assert (solvers[ways.SOLVED.title], solvers["FedAvg at width factor 1"]) == (
        "newton",
        "descent",
    )
    assert stored["new_client"].keys() == {"score", "low", "high"}
    assert analysis.report(tmp_path).answers == [answer]


def test_the_trees_know_the_client_and_take_categories_as_such(tmp_path):
    rng = np.random.default_rng(0)
    site, kind = rng.integers(4, size=2000), rng.integers(40, size=2000)
    label = (rng.uniform(size=(4, 40)) < [[0.3], [0.4], [0.6], [0.7]])[site, kind]
    table = pd.DataFrame({"kind": [f"k{k}" for k in kind], "client": site, "label": label})
    table["x"] = np.where(rng.uniform(size=2000) < 0.1, np.nan, rng.normal(size=2000))
    settings = Settings(dataset=table, validation_fraction=0.2, keep_columns="*")
    boosted_trees.fit(read_source(settings), settings, tmp_path, "trees")
    assert load_reference(tmp_path / "trees").outputs().score(ACCURACY) > 0.9
