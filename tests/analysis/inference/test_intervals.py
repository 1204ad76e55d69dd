import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

from analysis.inference import intervals
from analysis.reporting import tables

WIDTHS = np.array([1, 2, 4, 8])


def test_mean_interval_is_students():
    values = np.random.default_rng(0).normal(size=5)
    expected = scipy.stats.t.interval(0.95, 4, values.mean(), scipy.stats.sem(values))
    assert intervals.mean_interval(values)[1:] == pytest.approx(expected)
    assert intervals.mean_interval([1.0]).text() == "1.00"


@given(st.floats(-2, -0.1), st.floats(0.01, 10))
def test_an_exact_power_law_is_recovered(exponent, scale):
    values = np.tile(scale * WIDTHS**exponent, (2, 1))
    slope = intervals.log_log_slope(WIDTHS, values * WIDTHS ** np.array([[1e-8], [-1e-8]]))
    assert slope == pytest.approx([exponent] * 3, abs=1e-6)
    assert intervals.crossing(WIDTHS, values, scale * 40**exponent) == pytest.approx(
        [40] * 3, rel=1e-5
    )


def test_intervals_cover_the_truth_95_times_in_100():
    rng, slopes, widths = np.random.default_rng(0), [], []
    for _ in range(1000):
        values = WIDTHS**-0.5 * (1 + 0.1 * rng.normal(size=(4, 4)))
        slope, width = (
            intervals.log_log_slope(WIDTHS, values),
            intervals.crossing(WIDTHS, values, 0.2),
        )
        slopes.append(slope.low < -0.5 < slope.high)
        widths.append(width.low < 25 < width.high)
    assert np.mean(slopes) == pytest.approx(0.95, abs=0.02)
    assert np.mean(widths) == pytest.approx(0.95, abs=0.02)


@pytest.mark.parametrize("means", [[1, 2, 3, 4], [1, 1.1, 0.9, 0.99], [1, 0.5, 0.2, -0.1]])
def test_no_crossing_without_a_falling_power_law(means):
    assert intervals.crossing(WIDTHS, np.add(means, [[0.05], [-0.05]]), 0.01) is None


@pytest.mark.parametrize(
    ("low", "high", "verdict"),
    [
        (-0.9, -0.6, "faster"),
        (-0.6, -0.4, "consistent"),
        (-0.3, 0.1, "slower"),
        (0.5, 1.5, "growing"),
        (-2.0, 3.9, "uncertain"),
    ],
)
def test_an_exponent_is_judged_by_its_interval(low, high, verdict):
    assert verdict in tables.slope_verdict(intervals.Interval((low + high) / 2, low, high))


def test_the_spread_between_strata_is_no_noise():
    values, strata = np.array([1.0, 11, 3, 13]), [0, 1, 0, 1]
    half = 4.302652729911275 * np.sqrt(2 / 4)  # Student's factor for 2 degrees of freedom
    assert intervals.mean_interval(values, strata=strata) == pytest.approx((7, 7 - half, 7 + half))
