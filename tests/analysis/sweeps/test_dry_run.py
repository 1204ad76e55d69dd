import math
import re

import pandas as pd
import pytest

import analysis
from analysis import Settings, UserError
from analysis.sweeps.dry_run import Row, plan_runs
from analysis.sweeps.grid import expand
from binaries.common import sweeping
from tests.helpers import snapshot
from tff_wide import machine

RATES = {"learning_rate": [0.1, 1e9]}


@pytest.fixture(scope="module")
def settings(blobs):
    return Settings(dataset=blobs, loss="mse", rounds=2)


@pytest.fixture(scope="module")
def stored(settings, tmp_path_factory, borrowing):
    folder = tmp_path_factory.mktemp("stored")
    with borrowing():
        states = analysis.sweep(settings, folder, grid=RATES)
    assert list(states.values()) == ["finished", "diverged"]
    return folder


def table(cells, folder, **options):
    return pd.DataFrame(plan_runs(cells, folder, **options))


def plan(settings, folder):
    return table(expand(settings, RATES, 2), folder, as_sweep=True)


def test_a_plan_counts_only_the_rounds_that_are_left(settings, stored):
    before = snapshot(stored)
    same, longer = plan(settings, stored), plan(settings.replace(rounds=8), stored)
    assert list(same["state"]) == ["finished", "pending", "diverged", "pending"]
    assert list(same["seconds"].isna()) == [True, False, True, False]
    assert list(longer["state"]) == ["to extend", "pending", "diverged", "pending"]
    assert longer["seconds"][0] == pytest.approx(6 / 8 * longer["seconds"][1])
    assert snapshot(stored) == before


def test_a_plan_refuses_what_the_sweep_would(settings, stored):
    with pytest.raises(UserError, match="--local_steps is 2 here and 5 there"):
        plan(settings.replace(local_steps=2), stored)


@pytest.mark.parametrize(
    ("workers", "time", "advice"),
    [
        (1, "90 s", ""),
        (2, "50 s", ""),
        (4, "50 s", "need 13.0 GB at once, and the limit is 10.0 GB. Use --workers=2."),
    ],
)
def test_a_plan_says_how_many_workers_fit(workers, time, advice, monkeypatch, capsys):
    monkeypatch.setattr(machine, "memory_limit", lambda: 10e9)
    monkeypatch.setattr(machine, "cores", lambda: 8)
    cells = {
        "cell": "run",
        "state": "pending",
        "parameters": 1,
        "memory": [9e9, 3e9, 5e9, 5e9, 11e9],  # the first is done, and the last is refused
        "seconds": [math.nan, 10, 30, 50, 1000],
        "refusal": ["", "", "", "", "It needs too much."],
    }
    sweeping.print_plan([Row(*row) for row in pd.DataFrame(cells).values], workers)
    printed = capsys.readouterr().out
    assert f"4 of 5 to run, in roughly {time}" in printed and "1 would be refused" in printed
    assert advice in printed and ("--workers" in printed) == bool(advice)


def test_a_plan_counts_the_memory_of_the_probes(settings, tmp_path, monkeypatch):
    cells = {"plain": settings, "probed": settings.replace(probes="ntk")}
    plain, probed = table(cells, tmp_path)["memory"]
    assert probed - plain == 4 * 8 * (45 * 3) ** 2
    monkeypatch.setattr(machine, "memory_limit", lambda: plain)
    assert list(table(cells, tmp_path)["refusal"].str.contains("--probe_ex")) == [False, True]


@pytest.mark.parametrize(
    "changes",
    [
        {"model": "tests.user_models:two_heads"},
        {"model": "tests.user_models:absent"},
        {"model": "tests.user_models:dropout", "width_factor": "inf", "eta0": 1},
        {"probes": "ntk", "algorithm": "local"},
        {"clients": 46},
    ],
    ids=str,
)
def test_a_plan_gives_the_refusal_of_the_run(settings, changes, tmp_path):
    settings = settings.replace(**changes)
    with pytest.raises(UserError) as planned:
        sweeping.print_plan(plan_runs({"run": settings}, tmp_path), 1)
    with pytest.raises(UserError) as real:
        analysis.train(settings, tmp_path / "run")
    texts = {re.sub(r"_\d+'", "'", str(error.value)) for error in (planned, real)}
    assert len(texts) == 1  # but for the numbers that Keras adds to layers' names


def test_a_plan_refuses_a_folder_that_cannot_be_made(settings, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match="no folder that can be written"):
        plan(settings, tmp_path / "file" / "sweep")


@pytest.mark.parametrize("device", ["GPU:0", "CPU:0"])
def test_a_plan_budgets_a_gpu_only_if_tensorflow_can_use_it(
    device, settings, tmp_path, monkeypatch
):
    monkeypatch.setattr(machine, "_left_to_workers", [machine.Gpu("0", 10**9)])
    monkeypatch.setattr("tff_wide.backend.device", lambda: device)
    cells = {"narrow": settings, "wide": settings.replace(width_factor=1000)}
    refused = table(cells, tmp_path)["refusal"].str.contains("GPU memory")
    assert list(refused) == [False, device == "GPU:0"]
