"""What a worker keeps between runs changes no result."""

import collections

import numpy as np
import pytest

import analysis
from tff_wide import reuse
from tff_wide.storage.files import read_arrays


@pytest.fixture(autouse=True)
def empty(monkeypatch):
    monkeypatch.setattr(reuse, "_KEPT", collections.OrderedDict())
    monkeypatch.setattr(reuse, "_room", 0)


def test_nothing_is_kept_unless_allowed_and_the_stalest_goes_first():
    def get(key):
        return reuse.kept(key, object, lambda _: 4)

    assert get("a") is not get("a")
    reuse.allow(8)
    a, b = get("a"), get("b")
    assert get("a") is a and get("c") and get("a") is a and get("b") is not b


def test_runs_end_alike_with_and_without_it(blobs, tmp_path):
    base = analysis.Settings(dataset=blobs, width_factor=1, rounds=3, batch_size=4)
    changes = [{}, {"seed": 1}, {"partition": "natural"}, {"batch_size": 5}, {"init": "uniform"}]
    changes += [{"clients_per_round": 2}, {"algorithm": "centralized"}, {"local_steps": 2}]

    def weights(name):
        for i, own in enumerate(changes):
            analysis.train(base.replace(**own), tmp_path / name / str(i))
            yield read_arrays(tmp_path / name / str(i) / "final_weights.npz")

    fresh = list(weights("fresh"))
    reuse.allow(2**27)
    np.testing.assert_equal(list(weights("kept")), fresh)
    assert reuse._KEPT
