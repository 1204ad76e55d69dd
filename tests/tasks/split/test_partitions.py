import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tasks.split.partitions import partition

SCHEMES = ["iid", "dirichlet", "dirichlet_per_client", "shards", "class_exclusive"]
LABELS = np.arange(5000) % 10


def counts(scheme, clients, alpha=0.1, labels=LABELS, seed=0):
    """[client, class]"""
    assignment = partition(scheme, labels, clients, alpha, np.random.default_rng(seed))
    assert assignment.shape == labels.shape
    assert 0 <= assignment.min() <= assignment.max() < clients
    table = np.zeros((clients, labels.max() + 1), int)
    np.add.at(table, (assignment, labels), 1)
    return table


@given(
    scheme=st.sampled_from(SCHEMES),
    sizes=st.lists(st.integers(1, 40), min_size=1, max_size=6),
    clients=st.integers(1, 30),
    exponent=st.floats(-6, 6),
)
def test_every_example_goes_to_one_client(scheme, sizes, clients, exponent):
    labels = np.repeat(np.arange(len(sizes)), sizes)
    table = counts(scheme, clients, 10**exponent, labels)
    assert list(table.sum(axis=0)) == sizes
    if scheme in ("iid", "dirichlet_per_client"):
        assert np.ptp(table.sum(axis=1)) <= 1


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("alpha", [1e-6, 0.1, 1e6])
def test_a_thousand_clients(scheme, alpha):
    assert counts(scheme, 1000, alpha).sum() == 5000


def test_extremes_of_alpha():
    assert (counts("dirichlet", 10, 1e-6).max(axis=0) == 500).all()
    assert np.abs(counts("dirichlet", 10, 1e6) - 50).max() <= 1
    assert (counts("dirichlet_per_client", 10, 1e-6).max(axis=1) == 500).all()
    assert np.abs(counts("dirichlet_per_client", 10, 1e6) - 50).max() < 35


def test_shares_have_the_variance_of_a_dirichlet():
    shares = np.array([counts("dirichlet", 5, 0.3, seed=seed) / 500 for seed in range(100)])
    assert shares.var() == pytest.approx(0.2 * 0.8 / (5 * 0.3 + 1), rel=0.05)


def test_class_exclusive():
    assert (
        counts("class_exclusive", 10, labels=np.arange(100) % 2).tolist()
        == [[10, 0]] * 5 + [[0, 10]] * 5
    )
    assert ((counts("class_exclusive", 4) > 0).sum(axis=0) == 1).all()
