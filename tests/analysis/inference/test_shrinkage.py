"""The clients' pooled gains, on simulated estimates whose truth is known."""

import numpy as np
import pytest
from scipy import special

from analysis.inference import shrinkage

SIZES = np.geomspace(40, 600, 17).astype(int)
ERRORS, TAIL = np.sqrt(150 / SIZES), 0.02 / 17


def studies(truth, count):
    """[studies, clients] of the clients' own estimates, and of the pooled ones and their ends."""
    gains = truth + ERRORS * np.random.default_rng(0).normal(size=(count, len(SIZES)))
    widths = -np.outer(ERRORS, special.ndtri([TAIL, shrinkage.OWN_TAIL]))
    found = [shrinkage.pooled(np.column_stack([own, widths]), SIZES, SIZES, TAIL) for own in gains]
    return gains, *np.moveaxis(found, 2, 0)


def test_where_no_client_gains_or_loses_one_is_seldom_said_to():
    _, _, low, high = studies(0, 600)
    assert ((low > 0) | (high < 0)).any(axis=1).mean() <= 0.05


def test_gains_that_follow_the_size_get_closer_estimates_and_more_verdicts():
    own, value, low, _ = studies(truth := 1.5 * ERRORS, 60)
    assert np.square(value - truth).mean() < 0.4 * np.square(own - truth).mean()
    assert (low > 0).mean() > 3 * (own + special.ndtri(TAIL) * ERRORS > 0).mean()


@pytest.mark.parametrize(("client", "harm"), [(0, 1), (8, 0), (8, 2), (8, 5), (16, 3)])
def test_one_harmed_client_among_17_is_covered(client, harm):
    truth = 1.5 * ERRORS
    truth[client] = -harm * ERRORS[client]
    _, _, low, high = studies(truth, 200)
    covered = ((low < truth) & (truth < high)).mean(axis=0)
    assert covered[client] >= 0.92 and covered.mean() >= 0.95
    assert harm < 5 or (high[:, client] < 0).mean() > 0.9


def test_few_clients_keep_their_own_and_one_with_few_rows_gets_no_interval():
    own = [shrinkage.Evidence(gain, 3, 2) for gain in (1, 2, 3, 4, 5, 6)]
    few = shrinkage.pooled(own[:5], SIZES[:5], SIZES[:5], TAIL)
    assert few == [(gain, gain - 3, gain + 3) for gain in range(1, 6)]
    sizes = np.array([50] * 6 + [3])
    *_, small = shrinkage.pooled([*own, (40, np.nan, np.nan)], sizes, sizes, TAIL)
    assert 3.5 < small.value < 20 and np.isnan(small.low)
