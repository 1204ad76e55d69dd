"""Verdicts on simulated sweeps whose truth is known."""

import math

import numpy as np
import pytest

from analysis.inference import intervals, test_noise
from analysis.inference.gaps import Gap
from analysis.inference.intervals import Noise
from analysis.inference.verdict import Kind, Verdict
from analysis.results.load import Outputs
from analysis.studies import looks
from analysis.studies.request import FEWEST_SEEDS, MOST_SEEDS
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

        self.truth, self._rows = truth, Noise(of_rows**2)
        self.noise = of_seeds * draw(MOST_SEEDS) + of_rows * draw(1)

    def judge(self, seeds, first_look=0):
        gaps = [
            Gap(k, dict(enumerate(self.truth(k) + self.noise[:n, FACTORS.index(k)])), self._rows)
            for k, n in sorted(seeds.items())
        ]
        return Verdict(gaps, BOUND, first_look)

    def study(self):
        """The last verdict of a study that goes on for as long as its rule allows."""
        seeds = dict.fromkeys((1, 4, 16), FEWEST_SEEDS)
        while True:
            verdict = self.judge(seeds, FEWEST_SEEDS)
            factor = looks.new_width(verdict, MOST_SEEDS)
            if factor and factor not in seeds and len(seeds) < 3 + looks.MOST_NEW_WIDTHS:
                seeds[factor] = FEWEST_SEEDS
            elif gaps := looks.open_gaps(verdict, MOST_SEEDS):
                seeds[gaps[0].width_factor] *= 2
            else:
                return verdict


def rates(verdicts, truth):
    """How often a width at or over the bound is measured, and how often an interval is right."""
    false, covered = [], []
    for verdict in verdicts:
        false.append(bool(verdict.measured) and truth(verdict.measured.width_factor) >= BOUND)
        for gap in verdict.gaps:
            interval = verdict.interval(gap)
            covered.append(interval.low < truth(gap.width_factor) < interval.high)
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


def over_the_bound(k):
    return BOUND * (1 + 2 / k)


@pytest.mark.parametrize(
    ("truth", "of_rows", "third_looks"),
    [
        (at_the_bound, 0, 0.5),
        (over_the_bound, 0, 0.5),
        (at_the_bound, 0.002, 0.2),
        (over_the_bound, 0.002, 0.1),  # here more seeds can seldom settle it, so few are spent
    ],
)
def test_that_holds_when_seeds_and_widths_are_added_until_the_answer_is_clear(
    truth, of_rows, third_looks
):
    rng = np.random.default_rng(1)
    verdicts = [World(rng, truth, 0.5, 0.004, of_rows).study() for _ in range(300)]
    false, covered = rates(verdicts, truth)
    assert false <= 0.05 and covered >= 0.95
    assert np.mean([len(verdict.gaps) > 3 for verdict in verdicts]) > 0.1
    assert (
        np.mean([max(gap.seeds for gap in verdict.gaps) > 6 for verdict in verdicts]) > third_looks
    )


def skewed(rng, family, spread):
    """A world whose gaps have the bound as their mean, and `spread` times that as deviation."""
    world, shape = World(rng, at_the_bound, 0, 0, 0), (MOST_SEEDS, len(FACTORS))
    sigma = math.sqrt(math.log(1 + spread**2))
    draws = rng.lognormal(-(sigma**2) / 2, sigma, shape)
    draws = rng.gamma(spread**-2, spread**2, shape) if family == "gamma" else draws
    world.noise = BOUND * (draws - 1)
    return world


@pytest.mark.parametrize("family", ["lognormal", "gamma"])
@pytest.mark.parametrize("spread", [0.4, 0.9])
def test_that_holds_for_skewed_seeds(family, spread):
    rng = np.random.default_rng(7)
    worlds = [skewed(rng, family, spread) for _ in range(500)]
    for seeds in (3, 12):
        sweeps = (world.judge(dict.fromkeys((1, 4, 16), seeds)) for world in worlds)
        assert rates(sweeps, at_the_bound)[0] <= 0.05
    assert rates((world.study() for world in worlds[:250]), at_the_bound)[0] <= 0.05


def test_a_study_finds_a_width_that_meets_the_bound_beyond_its_grid():
    rng = np.random.default_rng(2)
    verdicts = [World(rng, lambda k: 0.25 / k, 0.5, 0.004, 0.001).study() for _ in range(100)]
    assert np.mean([bool(v.measured) and v.measured.width_factor == 64 for v in verdicts]) > 0.9


def test_a_clear_case_is_measured_with_three_seeds():
    rng, counts = np.random.default_rng(3), dict.fromkeys((1, 4, 16), 3)
    worlds = [World(rng, lambda k: 0.001, 0.5, 0.001, 0.001) for _ in range(200)]
    assert np.mean([world.judge(counts).kind is Kind.MEASURED for world in worlds]) > 0.9
    # The allowance for skewed seeds costs a seed here.
    four = dict.fromkeys(counts, 4)
    assert np.mean([world.judge(four).kind is Kind.MEASURED for world in worlds]) > 0.97
    assert all(world.study().kind is Kind.MEASURED for world in worlds)


@pytest.mark.parametrize("seeds", [3, 10])
@pytest.mark.parametrize("of_rows", [0, 0.001])
def test_an_extrapolation_covers_the_truth_when_each_seed_has_its_own_exponent(seeds, of_rows):
    rng, factors, covered = np.random.default_rng(4), np.array([1, 2, 4, 8]), []
    # The mean of 0.08·k^−e, with e ~ N(0.6, 0.1²), is 0.08·exp(−0.6u + 0.005u²) at u = log k.
    truth = np.exp(np.roots([0.005, -0.6, np.log(0.08 / BOUND)]).min())
    for _ in range(400):
        values = 0.08 * rng.lognormal(-0.005, 0.1, (seeds, 1))
        values = values * factors ** -rng.normal(0.6, 0.1, (seeds, 1))
        values += 0.001 * rng.normal(size=values.shape) + of_rows * rng.normal(size=4)
        own = zip(factors, values.T, strict=True)
        gaps = [Gap(k, dict(enumerate(g)), Noise(of_rows**2)) for k, g in own]
        if crossing := Verdict(gaps, BOUND).crossing:
            covered.append(crossing.low < truth < crossing.high)
    assert len(covered) > 300 and np.mean(covered) >= 0.9


def two_classes(first):
    return np.stack([first, ~first], axis=1).astype(float)


def held(right, blocks=None, key=0):
    """The outputs of a model that is right on these rows."""
    clients = np.zeros(len(right), int)
    return Outputs(two_classes(right), two_classes(right | True), clients, blocks, MSE, key)


@pytest.mark.parametrize(
    ("rows", "lost", "won", "folds", "group"),
    [
        (184, 0.01, 0.0, 1, 1),
        (600, 0.05, 0.04, 1, 1),
        (184, 0.05, 0.04, 5, 1),
        (400, 0.08, 0.07, 1, 20),
        (120, 0.02, 0.01, 5, 20),
    ],
)
def test_rows_on_which_all_seeds_agree_are_still_noise(rows, lost, won, folds, group):
    """Some rows or groups are always lost to the split and some won; each run also errs alone."""
    rng, covered, truth = np.random.default_rng(5), [], 0.998 * (lost - won)
    blocks = np.arange(rows) // group if group > 1 else None
    for _ in range(60):
        kinds = rng.uniform(size=(folds, rows // group)).repeat(group, axis=1)
        sides = [
            (kinds[seed % folds] < 1 - won, kinds[seed % folds] > lost)
            for seed in range(max(folds, 3))
        ]
        runs = [[side & (rng.uniform(size=rows) > 0.002) for side in pair] for pair in sides]
        pairs = [[held(run, blocks, i % folds) for run in pair] for i, pair in enumerate(runs)]
        values = {seed: control.mean() - split.mean() for seed, (control, split) in enumerate(runs)}
        gap = Gap(1, values, test_noise.measured(pairs, ACCURACY, folds))
        interval = Verdict([gap], BOUND).interval(gap)
        covered.append(interval.low < truth < interval.high)
    assert np.mean(covered) >= 0.92


def test_no_disagreement_on_184_rows_leaves_wilsons_interval():
    same = held(np.arange(184) % 5 > 0)
    margin = test_noise.measured([(same, same)] * 50, ACCURACY).margin()
    assert margin == pytest.approx(1.96**2 / (184 + 1.96**2), rel=0.1)


def test_folds_divide_the_variance_and_copies_of_a_row_do_not():
    rng = np.random.default_rng(8)
    control, split = rng.uniform(size=(2, 40)) < 0.8
    one = test_noise.measured([(held(control), held(split))], ACCURACY).variance
    expected = np.var(control * 1.0 - split, ddof=1) / 40
    assert one == pytest.approx(expected + 4 / 40**2, rel=1e-12)
    pairs = [(held(control, key=fold), held(split, key=fold)) for fold in range(5)]
    five = test_noise.measured(pairs, ACCURACY, 5).variance
    assert five == pytest.approx(expected / 5 + 4 / 200**2, rel=1e-12)
    copies = [held(right.repeat(20), np.arange(800) // 20) for right in (control, split)]
    assert test_noise.measured([copies], ACCURACY).variance == pytest.approx(one, rel=0.1)


def test_a_rare_class_sets_the_resolution_of_balanced_accuracy():
    targets = two_classes(np.arange(1000) >= 10)
    perfect = Outputs(targets, targets, np.zeros(1000), None, MSE)
    steps = {name: test_noise.jackknife(perfect, METRICS[name]).step for name in METRICS}
    assert steps["balanced_accuracy"] == pytest.approx(1 / 20)
    assert steps["accuracy"] == pytest.approx(1 / 1000) == steps["auc"]


def test_the_jackknife_of_a_mean_is_its_usual_variance():
    errors = np.random.default_rng(6).normal(size=(intervals.BLOCKS, 1))
    outputs = Outputs(errors, np.zeros_like(errors), np.zeros(len(errors)), None, MSE)
    scores = test_noise.jackknife(outputs, METRICS["loss"]).scores
    expected = (errors**2 / 2).var(ddof=1) / len(errors)
    assert test_noise.shared_variance(scores[np.newaxis]) == pytest.approx(expected, rel=1e-12)


def test_an_extrapolation_that_could_be_any_width_is_no_answer():
    values = {1: [0.022, 0.0185, 0.015], 2: [0.012, 0.0085, 0.005], 4: [0.009, 0.007, 0.005]}
    gaps = [Gap(k, dict(enumerate(g)), Noise(0.0018**2)) for k, g in values.items()]
    table = np.array(list(values.values())).T
    found = intervals.crossing(list(values), table, 0.005, 0.0018**2 * np.ones(3))
    assert found.low < 4 < found.value < 128 < found.high
    assert Verdict(gaps, 0.005).reason == "too_noisy"
