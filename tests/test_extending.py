"""The examples of docs/extending.md, each against an oracle and with its sweep."""

import copy
import functools
import itertools
import re

import numpy as np
import pandas as pd
import pytest
import scipy.signal
import scipy.special
import scipy.stats

import analysis
from tasks.task import load_task
from tests.helpers import NumpyFNN, flat, numpy_client, planned_batches
from tests.test_docs import ROOT, python_blocks

START, TRIMMED, ADJUSTED, SKEW, CKA, FEDDYN, TFF = python_blocks("extending.md")
SMALL = {"dtype": "float64", "rounds": 3, "clients": 4, "batch_size": 5, "width_factor": 1}


@pytest.fixture
def run(blobs, tmp_path, monkeypatch, one_worker, undrawn):
    """Runs an example on small data. Returns its names, and its narrow non-IID run of seed 0."""

    def example(code, most_lines, controls=False, **changes):
        assert len(code.splitlines()) <= most_lines
        monkeypatch.chdir(tmp_path)
        exec(START, names := {"__name__": "__main__"})
        names["settings"] = analysis.Settings(dataset=blobs, **SMALL | changes)
        if not controls:
            names["grid"]["partition"] = ["dirichlet"]
            code = code.replace(", seeds=2", "")
        exec(code, names)
        (root,) = tmp_path.glob("runs/*")
        table = analysis.load_sweep(root)
        assert (set(table["state"]), set(table["width_factor"])) == ({"finished"}, {1, 4})
        narrow = table.query("width_factor == 1 and partition != 'iid' and seed == 0")
        return names, root / narrow["run"].iloc[0]

    return example


def weights_in(folder, name="final_weights.npz"):
    return list(np.load(folder / name).values())


def assert_rounds(folder, settings, one_round, kind=NumpyFNN):
    """`one_round(model, data, θ, each client's batches)` gives the next θ."""
    settings = settings.replace(partition="dirichlet")
    data = load_task(settings).data
    model = kind(weights_in(folder, "initial_weights.npz"), "cross_entropy")
    theta = model.initial
    for round_ in range(1, settings.rounds + 1):
        theta = one_round(model, data, theta, planned_batches(data, settings, round_))
    np.testing.assert_allclose(flat(weights_in(folder)), theta, rtol=0, atol=1e-12)


def test_a_trimmed_mean(run):
    names, folder = run(TRIMMED, 5, alpha=1)

    def one_round(model, data, theta, planned):
        steps = functools.partial(numpy_client, model, data, names["settings"], theta)
        local = [steps(batches, 0.1, 0)[0] for batches in planned.values()]
        assert len(local) == 4
        return scipy.stats.trim_mean(local, 0.25)

    assert_rounds(folder, names["settings"], one_round)


def test_a_logit_adjusted_loss(run):
    names, folder = run(ADJUSTED, 10)

    class Adjusted(NumpyFNN):
        def forward(self, theta, x):
            outputs, *rest = super().forward(theta, x)
            return outputs + self.offset, *rest

    def one_round(model, data, theta, planned):
        local = []
        for client, batches in planned.items():
            model.offset = np.log(data.y_train[data.client_train == client].sum(axis=0) + 1)
            local.append(numpy_client(model, data, names["settings"], theta, batches, 0.1, 0)[0])
        return np.average(local, axis=0, weights=data.sizes[list(planned)])

    assert_rounds(folder, names["settings"], one_round, Adjusted)
    test = np.load(folder / "test_outputs.npz")
    plain = -(test["targets"] * scipy.special.log_softmax(test["outputs"], axis=1)).sum(1).mean()
    assert pd.read_csv(folder / "metrics.csv")["test_loss"].iloc[-1] == pytest.approx(plain)


def test_quantity_skew(run):
    names, folder = run(SKEW, 10, controls=True, rounds=1)
    calls = []

    def watched(x, y, clients, rng):
        calls.append(copy.deepcopy(rng).dirichlet([0.5] * clients))
        return names["quantity_skew"](x, y, clients, rng)

    splits = [load_task(names["settings"].replace(partition=watched, seed=s)).data for s in (0, 1)]
    for shares, data in zip(calls, splits, strict=True):
        low, high = scipy.stats.binom.interval(0.999, 45, shares)
        assert ((low <= data.sizes) & (data.sizes <= high)).all()
    assert np.array_equal(np.load(folder / "partition.npz")["client_train"], splits[0].client_train)
    assert list(splits[0].sizes) != list(splits[1].sizes)
    assert "quantity_skew" in analysis.report(folder.parent).gaps


def test_cka_between_the_clients_models(run):
    names, folder = run(CKA, 15, rounds=1)
    settings = names["settings"].replace(partition="dirichlet")
    data = load_task(settings).data
    model = NumpyFNN(weights_in(folder, "initial_weights.npz"), "cross_entropy")
    steps = functools.partial(numpy_client, model, data, settings, model.initial)
    local = [steps(batches, 0.1, 0)[0] for batches in planned_batches(data, settings, 1).values()]
    outputs = [scipy.signal.detrend(model.forward(w, data.x_test)[0], 0, "constant") for w in local]
    norm = np.linalg.norm
    expected = [
        norm(a.T @ b) ** 2 / norm(a.T @ a) / norm(b.T @ b)
        for a, b in itertools.combinations(outputs, 2)
    ]
    column = pd.read_csv(folder / "metrics.csv")["cka"]
    np.testing.assert_allclose(column, [np.nan, np.mean(expected)], rtol=1e-10)


def test_feddyn_gets_its_gap_against_width(run):
    names, folder = run(FEDDYN.replace(", seeds=2", ""), 25, controls=True, clients_per_round=2)
    settings, alpha, kept = names["settings"], names["alpha"], {}

    def one_round(model, data, theta, planned):
        local, pulled = {}, settings.replace(algorithm="fedprox", prox_mu=alpha)
        for client, batches in planned.items():
            h = kept.get(client, 0)
            local[client] = numpy_client(model, data, pulled, theta, batches, 0.1, -h)[0]
            kept[client] = h - alpha * (local[client] - theta)
        everyone = sum(data.sizes[client] / 45 * h for client, h in kept.items())
        mean = np.average(list(local.values()), axis=0, weights=data.sizes[list(local)])
        return mean - everyone / alpha

    assert_rounds(folder, settings, one_round)
    assert set(pd.read_csv(folder.parent / "gaps.csv")["width_factor"]) == {1, 4}
    assert "FedDyn" in (folder.parent / "report.html").read_text("utf-8")


@pytest.mark.tff
def test_tff_learning_evaluates_the_learning_process(blobs, tmp_path):
    exec(START, names := {})
    names["settings"] = analysis.Settings(dataset=blobs, **SMALL | {"dtype": "float32"})
    exec(TFF, names)
    analysis.train(names["experiment"].settings, tmp_path)
    last = pd.read_csv(tmp_path / "metrics.csv").iloc[-1]
    assert names["scores"]["loss"] == pytest.approx(last["test_loss"], rel=1e-5)
    metrics = dict(names["metrics"])
    assert 0 < metrics.pop("client_loss") < 2 and len(metrics) > 3
    assert metrics == pytest.approx(dict(last[list(metrics)]), rel=1e-5)


@pytest.mark.tff
def test_the_command_with_tffs_own_aggregator_runs(here, blobs, tmp_path):
    page = (ROOT / "docs/extending.md").read_text("utf-8")
    (flag,) = re.findall(r"tff-wide train (--aggregator=\S+)", page)
    here("train", flag, f"--dataset={blobs}", "--rounds=1", f"--output_dir={tmp_path / 'run'}")
    assert "aggregator_zeroed_count" in pd.read_csv(tmp_path / "run/metrics.csv")
