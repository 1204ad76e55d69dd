"""A user's own parts in sweeps and studies: as axes, from files and objects, and once edited."""

import json
from pathlib import Path

import numpy as np
import pytest

import analysis
from analysis import Settings, UserError
from analysis.sweeps import sweep as runner
from analysis.sweeps.grid import expand
from tests.helpers import results_of, snapshot
from tff_wide.storage.run_folder import RunFolder

PARTS = """
import numpy as np
from tff_wide.algorithms import Algorithm, ServerOptimizer
from tff_wide.backend import tf

algorithm = Algorithm("Damped", server=ServerOptimizer(apply=lambda v, s, _: (v * {0}, s)))
other = Algorithm("Other")

def aggregator(changes, shares):
    return [{0} * tf.reduce_mean(change, 0) for change in changes]

def loss(targets, outputs):
    return {0} * tf.nn.softmax_cross_entropy_with_logits(targets, outputs)

def partition(x, y, clients, rng):
    return np.where(rng.uniform(size=len(y)) < {0}, y, rng.integers(clients, size=len(y)))

def probes(view):
    return dict(scaled_round={0} * view.round)

def model(k, shape, outputs, depth=0, units=2):
    hidden = [tf.keras.layers.Dense(units * k, "tanh") for _ in range(depth)]
    return tf.keras.Sequential([*hidden, tf.keras.layers.Dense(outputs)])
"""
FLAGS = ("algorithm", "aggregator", "loss", "partition", "probes")
OWN = {flag: f"parts.py:{flag}" for flag in FLAGS}


@pytest.fixture
def base(blobs, tmp_path, monkeypatch, one_worker, undrawn):
    monkeypatch.chdir(tmp_path)
    Path("parts.py").write_text(PARTS.format(0.5))
    return Settings(dataset=blobs, rounds=2, width_factor=1, clients=3, threads=1)


def test_an_edit_of_any_part_is_refused_even_for_new_cells(base):
    settings = base.replace(**OWN)
    assert analysis.sweep(settings, "out") == {"seed=0": "finished"}
    Path("edited.py").write_text(PARTS.format(0.6))
    Path("moved.py").write_text(PARTS.format(0.5))
    before = snapshot(Path("out"))
    moved = {flag: f"moved:{flag}" for flag in FLAGS}
    assert analysis.sweep(base.replace(**moved), "out") == {"seed=0": "finished"}
    Path("edited.py").replace("parts.py")
    for flag in FLAGS:
        for seed in (0, 1):
            with pytest.raises(UserError, match=f"--{flag}=.* has changed") as refused:
                analysis.sweep(base.replace(**moved | {flag: f"./{OWN[flag]}"}, seed=seed), "out")
            assert refused.value.notice.code == "changed"
    assert snapshot(Path("out")) == before


def test_a_file_that_is_edited_while_the_sweep_runs_trains_no_more_cells(base, monkeypatch):
    def edited_first(*arguments, run=runner.run):
        Path("parts.py").write_text(PARTS.format(0.6))
        return run(*arguments)

    monkeypatch.setattr(runner, "run", edited_first)
    assert analysis.sweep(base.replace(loss=OWN["loss"]), "out") == {"seed=0": "crashed"}
    assert RunFolder("out/seed=0").outcome().code == "edited"


def test_another_own_algorithm_adds_cells(base):
    analysis.sweep(base.replace(algorithm=OWN["algorithm"]), "out")
    states = analysis.sweep(base.replace(algorithm="parts.py:other"), "out")
    assert states == {"algorithm=parts.py%3Aother,seed=0": "finished"}


def test_lambdas_keep_their_own_cells_in_any_order(base):
    def first(client):
        return lambda changes, shares: [change[client] for change in changes]

    def swept(*clients):
        states = analysis.sweep(base, "out", grid={"aggregator": list(map(first, clients))})
        assert set(states.values()) == {"finished"}
        return list(states)

    zero, one = swept(0, 1)
    assert (zero, one) == ("aggregator=lambda-1,seed=0", "aggregator=lambda-2,seed=0")
    assert results_of(Path("out", zero)) != results_of(Path("out", one))
    with pytest.raises(UserError, match="--aggregator=<lambda> has changed"):
        swept(2, 1)
    two, *stored = swept(2, 1, 0)
    assert stored == [one, zero] and two not in stored


def test_objects_get_safe_and_distinct_names():
    def median(*_):
        pass

    def strange(view):
        pass

    strange.__name__ = "../up"
    assert len(expand(Settings(), {"aggregator": ["median", median]}, 1)) == 2
    probes = [lambda view: {}, ["ntk", lambda view: {}], strange]
    assert [name.partition(",")[0] for name in expand(Settings(), {"probes": probes}, 1)] == [
        "probes=lambda-1",
        "probes=lambda-2+ntk",
        "probes=..%2Fup",
    ]


def test_a_models_argument_is_an_axis_of_only_that_model(base, here):
    flags = f"--dataset={base.dataset}", "--rounds=1", "--width_factor=1", "--output_dir=out"
    axes = "--grid=model=linear,parts.py:model", "--grid=model.depth=0,2", "--model_args=units:3"
    here("sweep", *flags, *axes)
    configs = {
        path.parent.name: RunFolder(path.parent).config()
        for path in Path("out").glob("*/config.json")
    }
    own = "model=parts.py%3Amodel"
    assert {name: config.parameters for name, config in configs.items()} == {
        "model=linear,seed=0": 18,
        f"{own},model.depth=0,seed=0": 18,
        f"{own},model.depth=2,seed=0": 18 + 12 + 12,
    }
    with pytest.raises(UserError, match="needs a model of your own"):
        expand(base, {"model.depth": [1]}, 1)


def test_a_study_takes_all_own_parts_at_once(base, here):
    flags = [f"--{flag}={value}" for flag, value in OWN.items()]
    flags += [f"--dataset={base.dataset}", "--model=parts.py:model", "--model_args=depth:1"]
    flags += ["--rounds=2", "--width_factor=1", "--clients=3", "--learning_rate=0.1", "--seeds=1"]
    flags += ["--local_steps=2", "--personalize=none", "--max_gap=0.5", "--workers=1"]
    here("study", *flags, "--output_dir=out")
    (answer,) = json.loads(Path("out/answer.json").read_text("utf-8"))["answers"]
    assert answer["complete"] and answer["setting"] == OWN["partition"]
    assert answer["options"][0]["name"].startswith("Damped")
    assert np.isfinite(answer["widths"][0]["control_score"])
    runs = [RunFolder(path).config() for path in Path("out/trials").glob("*/")]
    assert {(run.title, run.settings["model_args"], *sorted(run.parts)) for run in runs} == {
        ("Damped", "depth:1", *sorted(FLAGS)),
        ("Damped", None, "aggregator", "algorithm", "loss", "partition"),  # the linear model
        ("pooled training", "depth:1", "loss", "partition"),
        ("each client alone", "depth:1", "loss", "partition"),
    }
    Path("parts.py").write_text(PARTS.format(0.6))
    assert "has changed since" in here("study", *flags, "--output_dir=out", status=2).stderr
