import math

import pandas as pd
import pytest

import analysis
from analysis import Settings, UserError
from analysis.runs.plans import plan_sweep
from binaries.common import printing
from tests.helpers import snapshot

RATES = {"learning_rate": [0.1, 1e9]}


@pytest.fixture(scope="module")
def settings(blobs):
    return Settings(dataset=blobs, loss="mse", rounds=2)


@pytest.fixture(scope="module")
def stored(settings, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    assert list(analysis.sweep(settings, folder, grid=RATES).values()) == ["finished", "diverged"]
    return folder


def plan(settings, folder):
    return plan_sweep(settings, folder, grid=RATES, seeds=2, workers=1)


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
    monkeypatch.setattr(printing, "memory_limit", lambda: 10e9)
    monkeypatch.setattr(printing, "cores", lambda: 8)
    cells = {
        "parameters": 1,
        "memory": [9e9, 3e9, 5e9, 5e9, 11e9],  # the first is done, and the last is refused
        "seconds": [math.nan, 10, 30, 50, 1000],
        "refusal": ["", "", "", "", "It needs too much."],
    }
    printing.plan(pd.DataFrame(cells), workers)
    printed = capsys.readouterr().out
    assert f"4 of 5 to run, in roughly {time}" in printed and "1 would be refused" in printed
    assert advice in printed and ("--workers" in printed) == bool(advice)
