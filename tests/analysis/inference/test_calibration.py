"""Verdicts on simulated sweeps whose truth is known."""

import numpy as np
import pytest

from analysis.inference import intervals, test_noise
from analysis.inference.verdict import FIRST_SEEDS, Evidence, Judgement, Kind
from analysis.studies import moves
from tff_wide.losses import MSE
from tff_wide.metrics import ACCURACY, METRICS

BOUND = 0.01
FACTORS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024)


class World:
    """Gaps of `truth(k)`, plus a seed's noise and a test set's, both correlated across widths."""

    def __init__(self, rng, truth, correlation, of_seeds, of_rows):
        def draw(count):
            shared, own = rng.normal(size=(count, 1)), rng.normal(size=(count, len(FACTORS)))
            return correlation**0.5 * shared + (1 - correlation) ** 0.5 * own

        self.truth, self._variance = truth, of_rows**2
        self._noise = of_seeds * draw(moves.MOST_SEEDS) + of_rows * draw(1)

    def judge(self, seeds, adaptive=False):
        widths = [
            Evidence(
                k,
                dict(enumerate(self.truth(k) + self._noise[:count, FACTORS.index(k)])),
                self._variance,
            )
            for k, count in sorted(seeds.items())
        ]
        return Judgement(widths, BOUND, adaptive)

    def study(self):
        """The last judgement of a study that goes on for as long as its rule allows."""
        seeds = dict.fromkeys((1, 4, 16), FIRST_SEEDS)
        while True:
            judgement = self.judge(seeds, adaptive=True)
            factor = moves.new_width(judgement)
            if factor and factor not in seeds and len(seeds) < 3 + moves.MOST_NEW_WIDTHS:
                seeds[factor] = FIRST_SEEDS
            elif more := moves.more_seeds(judgement):
                seeds |= more
            else:
                return judgement


def rates(judgements, truth):
    """How often a width at or over the bound is measured, and how often an interval is right."""
    false, covered = [], []
    for judgement in judgements:
        verdict = judgement.verdict
        false.append(verdict.kind is Kind.MEASURED and truth(verdict.width.width_factor) >= BOUND)
        for width in judgement.widths:
            gap = judgement.interval(width)
            covered.append(gap.low < truth(width.width_factor) < gap.high)
    return np.mean(false), np.mean(covered)


def at_the_bound(k):
    return BOUND


@pytest.mark.parametrize("correlation", [0, 0.5, 0.9])
@pytest.mark.parametrize(("seeds", "of_rows"), [(3, 0), (8, 0), (3, 0.002), (8, 0.01)])
def test_a_gap_at_the_bound_is_seldom_measured(correlation, seeds, of_rows):
    rng, counts = np.random.default_rng(0), dict.fromkeys((1, 2, 4, 8), seeds)
    worlds = (World(rng, at_the_bound, correlation, 0.004, of_rows) for _ in range(600))
    false, covered = rates((world.judge(counts) for world in worlds), at_the_bound)
    assert false <= 0.05 and covered >= 0.95


@pytest.mark.parametrize("of_rows", [0, 0.002])
@pytest.mark.parametrize("truth", [at_the_bound, lambda k: BOUND * (1 + 2 / k)])
def test_that_holds_when_seeds_and_widths_are_added_until_the_answer_is_clear(truth, of_rows):
    rng = np.random.default_rng(1)
    judgements = [World(rng, truth, 0.5, 0.004, of_rows).study() for _ in range(300)]
    false, covered = rates(judgements, truth)
    assert false <= 0.05 and covered >= 0.95
    assert np.mean([len(judgement.widths) > 3 for judgement in judgements]) > 0.1
    assert np.mean([len(judgement.widths[2].gaps) > 6 for judgement in judgements]) > 0.5


def test_a_study_finds_a_width_that_meets_the_bound_beyond_its_grid():
    rng = np.random.default_rng(2)
    verdicts = [
        World(rng, lambda k: 0.25 / k, 0.5, 0.004, 0.001).study().verdict for _ in range(100)
    ]
    found = [v.kind is Kind.MEASURED and v.width.width_factor == 64 for v in verdicts]
    assert np.mean(found) > 0.9


def test_a_clear_case_is_measured_with_three_seeds():
    rng, counts = np.random.default_rng(3), dict.fromkeys((1, 4, 16), 3)
    worlds = [World(rng, lambda k: 0.001, 0.5, 0.001, 0.001) for _ in range(200)]
    assert np.mean([world.judge(counts).verdict.kind is Kind.MEASURED for world in worlds]) > 0.97


@pytest.mark.parametrize("seeds", [3, 10])
@pytest.mark.parametrize("of_rows", [0, 0.001])
def test_an_extrapolation_covers_the_truth_when_each_seed_has_its_own_exponent(seeds, of_rows):
    rng, factors, covered = np.random.default_rng(4), np.array([1, 2, 4, 8]), []
    # The mean of 0.08·k^−e, with e ~ N(0.6, 0.1²), is 0.08·exp(−0.6u + 0.005u²) at u = log k.
    truth = np.exp(np.roots([0.005, -0.6, np.log(0.08 / BOUND)]).min())
    for _ in range(400):
        gaps = 0.08 * rng.lognormal(-0.005, 0.1, (seeds, 1))
        gaps = gaps * factors ** -rng.normal(0.6, 0.1, (seeds, 1))
        gaps += 0.001 * rng.normal(size=gaps.shape) + of_rows * rng.normal(size=4)
        widths = [
            Evidence(k, dict(enumerate(g)), of_rows**2)
            for k, g in zip(factors, gaps.T, strict=True)
        ]
        if crossing := Judgement(widths, BOUND).verdict.crossing:
            covered.append(crossing.low < truth < crossing.high)
    assert len(covered) > 300 and np.mean(covered) >= 0.9


def outputs_of(right):
    return np.stack([right, ~right], axis=1).astype(float)


@pytest.mark.parametrize(("rows", "lost", "won"), [(184, 0.01, 0.0), (600, 0.05, 0.04)])
def test_rows_on_which_all_seeds_agree_are_still_noise(rows, lost, won):
    """Some rows are always lost to the split and some always won; each run also errs alone."""
    rng, targets, covered = np.random.default_rng(5), outputs_of(np.ones(rows, bool)), []
    for _ in range(100):
        kind = rng.uniform(size=rows)
        sides = (kind < 1 - won, kind > lost)
        runs = [[side & (rng.uniform(size=rows) > 0.002) for side in sides] for _ in range(3)]
        pairs = [
            [test_noise.jackknife(outputs_of(r), targets, ACCURACY, MSE) for r in p] for p in runs
        ]
        gaps = {seed: control.mean() - split.mean() for seed, (control, split) in enumerate(runs)}
        width = Evidence(1, gaps, test_noise.paired_variance(pairs, ACCURACY))
        gap = Judgement([width], BOUND).interval(width)
        covered.append(gap.low < 0.998 * (lost - won) < gap.high)
    assert np.mean(covered) >= 0.92


def test_no_disagreement_on_184_rows_leaves_wilsons_interval():
    right = np.arange(184) % 5 > 0
    same = test_noise.jackknife(outputs_of(right), outputs_of(right | True), ACCURACY, MSE)
    margin = intervals.margin_of_rows(test_noise.paired_variance([(same, same)] * 50, ACCURACY))
    assert margin == pytest.approx(1.96**2 / (184 + 1.96**2), rel=0.1)


def test_a_rare_class_sets_the_resolution_of_balanced_accuracy():
    targets = outputs_of(np.arange(1000) >= 10)
    steps = {
        name: test_noise.jackknife(targets, targets, METRICS[name], MSE).step for name in METRICS
    }
    assert steps["balanced_accuracy"] == pytest.approx(1 / 20)
    assert steps["accuracy"] == pytest.approx(1 / 1000) == steps["auc"]


def test_the_jackknife_of_a_mean_is_its_usual_variance():
    rng = np.random.default_rng(6)
    errors = rng.normal(size=(intervals.BLOCKS, 1))
    found = test_noise.jackknife(errors, np.zeros_like(errors), METRICS["loss"], MSE)
    expected = (errors**2 / 2).var(ddof=1) / len(errors)
    assert test_noise.shared_variance(found.scores[np.newaxis]) == pytest.approx(
        expected, rel=1e-12
    )


def test_an_extrapolation_that_could_be_any_width_is_no_answer():
    gaps = {1: [0.022, 0.0185, 0.015], 2: [0.012, 0.0085, 0.005], 4: [0.009, 0.007, 0.005]}
    widths = [Evidence(k, dict(enumerate(g)), 0.0018**2) for k, g in gaps.items()]
    found = intervals.crossing(
        list(gaps), np.array(list(gaps.values())).T, 0.005, 0.0018**2 * np.ones(3)
    )
    assert found.low < 4 < found.value < 128 < found.high
    assert Judgement(widths, 0.005).verdict.reason == "too_noisy"
