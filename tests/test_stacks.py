"""The portable stack beside the reference one. `make test-portable` names the latter's Python."""

import os
import subprocess

import numpy as np
import pytest

import analysis
from analysis import Settings, UserError
from tests.helpers import flat
from tff_wide.backend import stack
from tff_wide.storage.run_folder import RunFolder

REFERENCE = os.environ.get("REFERENCE_PYTHON")
SHARED = {"partition": "dirichlet", "alpha": 0.5, "dtype": "float64", "batch_size": 4}
GRAPH = {"runtime": "graph"}
CASES = {
    "compiled": {"algorithm": "scaffold", "clients_per_round": 2, "local_epochs": 1},
    "own": {"model": "tests.user_models:noisy", "algorithm": "fedadam"},
    "infinite": {"width_factor": "inf", "eta0": 0.5},
    "native": {"runtime": "native"},
}
SCRIPT = """
import analysis
for folder, values in {}.items():
    analysis.train(analysis.Settings(**values), folder)
"""


def final(folder):
    return flat(np.load(folder / "final_weights.npz").values())


@pytest.fixture(scope="module")
def folders(blobs, tmp_path_factory):
    """For each case: the reference's run, its first rounds, and ours as it went on with them."""
    if not REFERENCE:
        pytest.skip("REFERENCE_PYTHON is not set")
    root, jobs = tmp_path_factory.mktemp("stacks"), {}
    for name, case in CASES.items():
        values = {"dataset": blobs} | SHARED | case
        jobs |= {str(root / name / kind): values | {"rounds": 6} for kind in ("whole", "ours")}
        jobs[str(root / name / "theirs")] = values | {"rounds": 3}
        if name != "native":
            analysis.train(Settings(**values, rounds=3), root / name / "ours")
    subprocess.run([REFERENCE, "-c", SCRIPT.format(jobs)], check=True)
    return root


def test_each_stack_goes_on_with_the_others_runs_to_the_same_weights(blobs, folders, caplog):
    for name, case in CASES.items():
        whole, ours, theirs = (folders / name / kind for kind in ("whole", "ours", "theirs"))
        assert "weights with --runtime=graph" not in caplog.text
        assert "tensorflow-federated" in RunFolder(theirs).config().versions
        analysis.train(Settings(dataset=blobs, rounds=4, **SHARED | case), theirs)
        analysis.train(Settings(dataset=blobs, rounds=6, **SHARED | case | GRAPH), theirs)
        for mixed in (ours, theirs):
            np.testing.assert_allclose(final(mixed), final(whole), rtol=0, atol=1e-11)
        assert "federated-language" in RunFolder(theirs).config().versions
    assert "weights with --runtime=graph" in caplog.text


def test_what_needs_tff_itself_is_refused_without_it(blobs, tmp_path, monkeypatch):
    monkeypatch.setattr(stack, "HAS_TFF", False)
    with pytest.raises(UserError, match="--runtime=native needs TensorFlow Federated itself"):
        analysis.train(Settings(dataset=blobs, runtime="native"), tmp_path / "run")
    with pytest.raises(UserError, match=r"Experiment.process\(\) needs TensorFlow Federated"):
        analysis.Experiment(Settings(dataset=blobs)).process()
    assert not (tmp_path / "run").exists()
