"""A user's aggregator that scales the mean, and a check of which version of it a run trained."""

import numpy as np

import analysis
from tests.helpers import flat

SOURCE = """import tensorflow as tf

def scaled(changes, shares):
    return [{} * tf.tensordot(tf.cast(shares, change.dtype), change, 1) for change in changes]
"""


def closure(scale):
    def scaled(changes, shares):
        import tensorflow as tf

        return [scale * tf.tensordot(tf.cast(shares, c.dtype), c, 1) for c in changes]

    return scaled


def one_round(blobs):
    return analysis.Settings(dataset=blobs, rounds=1, width_factor=1, dtype="float64", threads=1)


def step(folder):
    """How far the run's one round moved the weights."""
    start, end = (
        flat(np.load(folder / f"{at}_weights.npz").values()) for at in ("initial", "final")
    )
    return end - start


def assert_scaled(root, scales):
    """Each named run moved so many times as far as the run `mean`."""
    mean = step(root / "mean")
    assert np.linalg.norm(mean) > 0.01
    for name, scale in scales.items():
        np.testing.assert_allclose(step(root / name), scale * mean, rtol=0, atol=1e-7)
