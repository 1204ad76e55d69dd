"""Clients that are drawn at random, so that knowing the client cannot help."""

import numpy as np
import pytest

import analysis
from analysis import Settings
from benchmarks import alike_clients

FIXED = {"width_factor": [1], "algorithm": ["fedavg"], "local_steps": [5], "rounds": [20]}


@pytest.mark.slow
@pytest.mark.parametrize("classes", [0, 2, 4])
def test_a_study_finds_no_gain_in_a_model_for_each_client(classes, tmp_path, undrawn, one_worker):
    rng, sizes = np.random.default_rng(0), np.geomspace(10, 100, 60).astype(int)
    source = alike_clients.alike(classes, 134, seed=0)
    rows = slice(sizes.sum())
    clients = rng.permutation(np.repeat(range(len(sizes)), sizes))
    data = {"x_train": source.x_train[rows], "y_train": source.y_train[rows]}
    settings = Settings(
        dataset=data | {"client_train": clients},
        model="linear",
        learning_rate=0.3,
        personalize="bias",
        personalize_rate=0.3 if classes else 0.1,
        personalize_steps=5,
    )
    report = analysis.study(settings, tmp_path, grid=FIXED, max_gap=0.1, workers=1)
    (answer,) = report.answers
    own = [option for option in answer.options if option.method in ("personalized", "alone")]
    assert answer.complete and answer.folds == 5 and len(own) == 4
    assert all(option.gain < 0 for option in own if option.solver == "descent")
    assert not any(option.gain_low > 0 for option in own if option.method == "alone")
    assert answer.recommendation.method == "federated"


@pytest.mark.parametrize(("classes", "studies"), [(0, 8), (2, 3)])
def test_studies_of_small_clients_seldom_claim_a_gain(classes, studies):
    """The solver shrinks their parts to nearly nothing, so they neither gain nor lose."""
    found = np.array([alike_clients.judge(classes, 10, seed) for seed in range(studies)])
    assert found[:, 0].mean() < 0.002 and not found[:, 1:].any()
