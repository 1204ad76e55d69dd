"""A study's decisions, on a table in memory."""

import collections
import dataclasses
import json
import math
import random

import numpy as np
import pytest

from analysis import ways
from analysis.inference import options
from analysis.inference.intervals import Interval
from analysis.results.arms import Arm
from benchmarks import alike_clients
from tests.analysis.studies.world import BEST, NARROW, Table, World
from tff_wide.storage.run_folder import State

DESCENT = {"solver": ["descent"]}


@pytest.fixture
def world():
    return World()


@pytest.fixture(scope="session")
def unsplit(tmp_path_factory):
    """Arrays with no test set."""
    rng, path = np.random.default_rng(0), tmp_path_factory.mktemp("data") / "unsplit.npz"
    x, y, clients = rng.normal(size=(200, 3)), np.arange(200) % 2, np.arange(200) // 50
    np.savez(path, x_train=x, y_train=y, client_train=clients)
    return str(path)


def names(advice):
    return [option.name for option in advice.options]


def test_a_study_needs_nothing_but_the_data(world, blobs):
    advice = (table := Table(world, blobs, max_gap=0.024)).finish()
    assert (advice.setting, advice.kind, advice.width_factor) == ("natural", "measured", 8)
    rates = {k: BEST[k] for k in (1, 4, 8, 16, math.inf)}
    assert {width.width_factor: width.rate for width in advice.widths} == rates
    assert advice.cautions == () and advice.complete
    assert (advice.metric, advice.rounds, advice.folds) == ("accuracy", 100, 1)
    assert [name.partition(" at ")[0] for name in names(advice)[4:]] == [
        *("FedAvg sending outputs", "FedAvg sending top-k"),
        *("Personal models from FedAvg", "Each client alone"),
        *(way.title for way in (*ways.SOLVED_LINEAR, ways.KERNEL)),
        *("Pooled training", "Pooled boosted trees"),
    ]
    trained = table.trained
    controls = [cell for cell in trained if cell.shuffle_clients]
    assert controls and all(cell.replace(shuffle_clients=False) in trained for cell in controls)
    searched = [cell.settings for cell in table.results if cell.sweep == "rate_search"]
    assert not {cell.seed for cell in searched if not cell.infinite} & {c.seed for c in controls}
    assert {cell.seed for cell in searched if cell.infinite} == {0}  # to share its features
    assert {cell.threads for cell in trained} == {1}


def test_the_answer_is_the_same_wherever_it_is_cut_and_however_cells_end(world, blobs):
    world.gap = lambda cell: 0.06 / cell.width_factor + 0.004 * (cell.seed % 3)
    world.lag = lambda round_: 0.3 * max(1 - round_ / 95, 0)
    world.diverges = lambda cell: cell.seed == 4 and (cell.learning_rate or 0) >= 0.1
    grid = {"width_factor": [1, 4], "local_steps": [5], "algorithm": ["fedavg"]}
    whole, cut, rng = Table(world, blobs, grid), Table(world, blobs, grid), random.Random(0)
    expected = whole.finish()
    assert expected.rounds == 200 and [width.rate for width in expected.widths] == [0.01, 0.03]
    while cells := cut.plan().cells:  # no state is kept, so each call is a new start
        assert set(cells) <= whole.results.keys()
        cell = rng.choice(cells)
        cut.results[cell] = whole.results[cell]
    assert cut.results.keys() == whole.results.keys() and cut.advice() == expected


def test_a_prefix_has_a_gap_at_each_width_and_the_baselines_before_any_longer_run(world, blobs):
    world.lag = lambda round_: 0.3 * max(1 - round_ / 190, 0)
    table = Table(world, blobs, DESCENT)
    while not any(cell.rounds > 100 for cell in table.plan().cells):
        assert table.advice().reason == "unfinished"
        table.end(table.plan().cells)
    advice = table.advice()
    assert (advice.kind, advice.reason, advice.complete) == ("unsupported", "unfinished", False)
    assert advice.cautions == ("unfinished",) and advice.recommendation is None
    assert [(width.width_factor, width.seeds) for width in advice.widths] == [
        (1, 1),
        (4, 1),
        (16, 1),
    ]
    assert {option.method for option in advice.options} == {"federated", "alone", "pooled"}
    assert advice.text.startswith("This study is unfinished") and "10.0 points at" in advice.text


def test_what_the_user_fixes_is_not_searched(world, blobs):
    table = Table(world, blobs, NARROW, seeds=2, learning_rate=0.1, max_gap=0.001)
    advice, runs = table.finish(), [cell for cell in table.trained if cell.learning_rate]
    assert {(cell.learning_rate, cell.local_steps, cell.rounds) for cell in runs} == {(0.1, 5, 40)}
    assert {cell.algorithm for cell in runs} == {"fedavg", "centralized", "local"}
    assert [(width.width_factor, width.seeds) for width in advice.widths] == [(1, 2), (4, 2)]
    assert "rate_not_searched" in advice.cautions


@pytest.mark.parametrize(("max_rounds", "rounds"), [(None, 400), (3200, 400), (150, 150), (30, 30)])
def test_rounds_double_until_the_curves_are_flat_or_capped(world, blobs, max_rounds, rounds):
    world.lag = lambda round_: 0.3 * max(1 - round_ / 190, 0)
    grid = {"width_factor": [4], "algorithm": ["fedavg"], "local_steps": [5]}
    advice = Table(world, blobs, grid, max_rounds=max_rounds).finish()
    assert advice.complete and advice.rounds == rounds
    assert ("still_improving" in advice.cautions) is (rounds < 400)


def test_a_width_beyond_the_grid_is_added_and_inf_is_skipped_with_a_note(world, blobs):
    world.gap = lambda cell: {1: 0.3, 4: 0.12, 16: 0.04}.get(cell.width_factor, 0.002)
    table = Table(world, blobs, {"algorithm": ["fedavg"], "local_steps": [5]}, clip_norm=60)
    advice = table.finish()
    assert [width.width_factor for width in advice.widths] == [1, 4, 16, 64]
    assert (advice.kind, advice.width_factor) == ("measured", 64)
    assert "clip_norm" in table.plan().decided.no_limit


def test_seeds_go_only_to_the_width_that_is_open(world, blobs):
    world.gap = lambda cell: 0.2 / cell.width_factor**3 + 0.006 * (cell.seed % 3)
    advice = Table(world, blobs, NARROW).finish()
    assert [(width.width_factor, width.seeds) for width in advice.widths] == [(1, 3), (4, 24)]
    assert (advice.kind, advice.width_factor) == ("measured", 4)


def test_seeds_stop_where_the_test_rows_leave_the_verdict_open(world, blobs):
    world.gap = lambda cell: 0.02 + 0.002 * (cell.seed % 3 - 1)
    advice = Table(world, blobs, NARROW | {"width_factor": [4]}).finish()
    assert (advice.reason, advice.widths[0].seeds) == ("too_noisy", 6)
    assert "more test rows" in advice.text


@pytest.mark.parametrize(
    ("gap", "bonus", "seeds"),
    [
        (lambda cell: 0, lambda cell: 0, [6, 1, 1, 1]),
        (lambda cell: 0, lambda cell: 0.05 * (cell.width_factor == 16), [6, 1, 6, 1]),
        (lambda cell: 0.1 * (cell.width_factor == 1), lambda cell: 0, [3, 6, 1, 3]),
    ],
)
def test_a_width_that_cannot_win_keeps_one_seed(world, blobs, gap, bonus, seeds):
    world.gap, world.bonus = gap, bonus
    advice = Table(world, blobs, {"algorithm": ["fedavg"], "local_steps": [5]}).finish()
    assert advice.kind == "measured" and [width.seeds for width in advice.widths] == seeds


def test_personal_models_follow_a_gentle_slope(world, blobs):
    gains = {1: 0.004, 3: 0.005, 10: 0.05}
    world.gap = lambda cell: 0
    world.bonus = lambda cell: (
        (
            gains.get(cell.personalize_rate, 0.003 * (cell.personalize_rate == 0.3))
            * (cell.personalize == "bias")
        )
        + 0.001 * (cell.personalize_rate == 0.1)
    )
    chosen = Table(world, blobs, NARROW | {"width_factor": [4]}).finish().recommendation
    assert (chosen.method, chosen.rate) == ("personalized", 10)


def test_no_width_under_the_named_one_is_passed_over(world, blobs):
    world.gap = lambda cell: 0.018 * (cell.width_factor == 1)
    world.bonus = lambda cell: 0.012 * (cell.width_factor == 16)
    advice = Table(world, blobs, {"algorithm": ["fedavg"], "local_steps": [5]}).finish()
    assert advice.kind == "measured" and advice.width_factor <= 4


def test_a_refused_message_is_noted_and_sampled_clients_get_a_smaller_one(world, blobs):
    world.gap, world.bonus = lambda cell: 0, lambda cell: -0.1 * (cell.width_factor == 1)
    table = Table(world, blobs, NARROW | DESCENT, clients_per_round=1)
    while cells := table.plan().cells:
        table.end(cells)
        for cell in (cell for cell in cells if cell.settings.sends_outputs):
            table.results[cell] = dataclasses.replace(
                table.results[cell], state=State.CRASHED, reason="Why."
            )
    assert table.plan().decided.notes == ["Sending outputs was not tried. Why."]
    # One of two clients takes part, so it also fetches one missed message.
    assert {cell.message_size for cell in table.trained if cell.compresses} == {2 * 100 // 3}


def test_one_seed_cannot_veto_a_narrower_width(world, blobs):
    world.gap = lambda cell: 0.03 * (cell.width_factor == 16 and cell.seed == 0)
    advice = Table(world, blobs, {"algorithm": ["fedavg"], "local_steps": [5]}).finish()
    assert (advice.kind, advice.width_factor, advice.widths[2].seeds) == ("measured", 1, 3)


def test_a_search_climbs_to_the_best_rate_and_lengthens_only_its_neighbours(world, blobs):
    world.lag = lambda round_: 0.3 * max(1 - round_ / 95, 0)
    table = Table(world, blobs, {"width_factor": [16], "algorithm": ["fedavg"]})
    advice = table.finish()
    assert advice.widths[0].rate == 1 and "rate_at_edge" not in advice.cautions
    lengths = collections.defaultdict(list)
    for cell in table.results:
        if cell.sweep == "rate_search" and cell.arm.way is ways.OWN and cell.settings.seed == 1000:
            lengths[cell.settings.learning_rate].append(cell.rounds)
    assert lengths == {0.03: [100], 0.1: [100], 0.3: [100, 200], 1: [100, 200], 3: [100, 200]}


def test_a_rate_that_is_behind_gets_no_more_replicates(world, unsplit):
    honest = world.scores
    world.scores = lambda cell: np.subtract(honest(cell), 0.1 * (cell.learning_rate != 0.1))
    table = Table(world, unsplit, NARROW | {"width_factor": [4]})
    table.finish()
    searched = [c.settings for c in table.results if c.sweep == "rate_search"]
    pooled = sorted(cell.learning_rate for cell in searched if cell.algorithm == "centralized")
    assert len(table.request.search_replicates) == 3 and pooled == [0.03, 0.1, 0.3]


def test_a_search_does_not_wander_on_a_plateau(world, blobs):
    world.scores = lambda cell: (0.8 - 1e-5 * math.log(cell.learning_rate or 1),) * 2
    table = Table(world, blobs, NARROW)
    assert [width.rate for width in table.finish().widths] == [0.1, 0.1]
    assert {cell.learning_rate for cell in table.trained} - {None} == {0.03, 0.1, 0.3}


@pytest.mark.parametrize(("narrow_loses", "top_k_loses"), [(0, 0), (0.1, 0.1)])
def test_a_wide_choice_is_tried_at_the_narrowest_traffic(world, blobs, narrow_loses, top_k_loses):
    world.gap = lambda cell: 0
    world.bonus = lambda cell: (
        -narrow_loses * (cell.width_factor == 1) - top_k_loses * (cell.message == "top_k")
    )
    table = Table(world, blobs, NARROW, anchors="validation")
    advice = table.finish()
    sent = {(c.message, c.message_size, c.width_factor) for c in table.trained if c.compresses}
    assert sent == ({("outputs", 100, 4), ("top_k", 100, 4)} if narrow_loses else set())
    if narrow_loses:
        assert advice.recommendation.name == "FedAvg sending outputs at width factor 4"
        flags = "--message=outputs", "--message_size=100", "--anchors=validation"
        assert all(flag in advice.recommendation.command for flag in flags)


def test_more_seeds_repeat_no_search(world, blobs):
    few, more = (Table(world, blobs, NARROW, seeds=seeds) for seeds in (2, 5))
    few.finish(), more.finish()
    assert few.results.keys() <= more.results.keys()
    assert {cell.sweep for cell in more.results.keys() - few.results.keys()} == {
        "trials",
        "references",
    }


def test_a_rate_at_which_one_seed_diverges_is_lowered(world, blobs):
    world.diverges = lambda cell: cell.seed == 2 and (cell.learning_rate or 0) >= 0.1
    advice = Table(world, blobs, NARROW).finish()
    assert [(width.rate, width.diverged) for width in advice.widths] == [(0.01, 0), (0.03, 0)]


def test_when_every_rate_diverges_the_answer_says_so(world, blobs):
    world.diverges = lambda cell: True
    advice = Table(world, blobs, NARROW | {"width_factor": [1]}).finish()
    assert (advice.reason, advice.complete, advice.recommendation) == ("diverged", True, None)


@pytest.mark.parametrize(
    ("values", "seeds", "replicates"),
    [
        ({}, None, [(seed, seed % 5) for seed in range(10)]),
        ({}, 2, [(seed, fold) for seed in range(2) for fold in range(5)]),
        ({"folds": 1}, 2, [(0, 0), (1, 0)]),
        ({"test_fraction": 0.3}, 2, [(0, 0), (1, 0)]),
    ],
)
def test_a_small_table_is_cross_validated(world, unsplit, values, seeds, replicates):
    table = Table(world, unsplit, NARROW | {"width_factor": [16]}, seeds, **values)
    advice = table.finish()
    controls = sorted((cell.seed, cell.fold) for cell in table.trained if cell.shuffle_clients)
    assert controls == replicates and {cell.test_seed for cell in table.trained} == {0}
    assert advice.folds == max(fold for _, fold in replicates) + 1
    assert advice.widths[0].seeds == len({seed for seed, _ in replicates})


def test_the_final_fit_takes_all_rows_any_correction_and_a_rate_that_holds(world, unsplit):
    world.diverges = lambda cell: not cell.test_fraction and cell.learning_rate > 0.3
    table = Table(world, unsplit, NARROW | {"width_factor": [16], "personalize": ["none"]})
    chosen = table.finish().recommendation
    diverged, kept = (cell for cell in table.results if cell.sweep == "final")
    assert (chosen.rate, diverged.settings.learning_rate, kept.settings.learning_rate) == (
        1,
        1,
        0.3,
    )
    assert chosen.model == f"final/{kept.name}" and chosen.calibration.corrected
    assert float(kept.settings.calibration[0]) > 2  # its outputs of 0 and 1 are far too modest
    assert "--test_fraction=0" in chosen.command and "--calibration=" in chosen.command
    assert "--folds" not in chosen.command and "--validation_fraction" not in chosen.command


def test_a_final_fit_that_sends_no_outputs_keeps_no_rows_as_anchors(world, unsplit):
    world.solved = solved_scores(shared=0.95, alone=0.5)
    (table := Table(world, unsplit, NARROW, anchors="validation", validation_fraction=0.2)).finish()
    (final,) = (cell.settings for cell in table.results if cell.sweep == "final")
    assert final.solves and final.validation_fraction == final.test_fraction == 0


def test_a_private_study_is_told_to_train_longer_by_a_flag_that_it_heeds(world, blobs):
    world.lag, world.gap = lambda round_: 0.3 * (1 - round_ / 190), lambda cell: 0.1
    private = {"epsilon": 4, "input_scaling": "none", "privacy_clip": 1}
    grid = {name: values for name, values in NARROW.items() if name != "rounds"}
    text = Table(world, blobs, grid, max_rounds=200, **private).finish().text
    assert "Train longer" in text and "--rounds=400" in text and "--max_rounds" not in text


def test_part_steps_and_mu_are_chosen_on_validation_rows(world, blobs):
    def bonus(cell):
        personal = 0.05 * (cell.personalize == "head") + 0.01 * (cell.personalize_steps == 30)
        return 0.02 * (cell.prox_mu == 10) + (personal if cell.personalize else 0)

    world.bonus = bonus
    advice = Table(world, blobs, {"width_factor": [1], "rounds": [40]}).finish()
    chosen = advice.recommendation
    assert chosen.name == "Personal models from FedProx (μ = 10) at width factor 1"
    assert (chosen.method, chosen.gain) == ("personalized", pytest.approx(0.08))
    assert 0 < chosen.gain_low < chosen.gain < chosen.gain_high
    assert "its last layer on its own rows for 30 steps" in chosen.text
    for flag in ("--personalize=head", "--personalize_steps=30", "--prox_mu=10", "--threads=1"):
        assert flag in chosen.command


@pytest.mark.parametrize(
    ("bonus", "name"),
    [
        (lambda cell: 0, "Linear model"),
        (lambda cell: -0.1 * (cell.model == "linear"), "FedAvg at width factor 1"),
        (
            lambda cell: (
                0.002 * (cell.seed % 2) * (1 - cell.seed % 4 / 2) * bool(cell.personalize)
                - 0.1 * (cell.model == "linear")
            ),
            "FedAvg at width factor 1",
        ),
        (lambda cell: 0.05 * (cell.algorithm == "local"), "Each client alone at width factor 1"),
        (lambda cell: 0.05 * (cell.algorithm == "centralized"), "Linear model"),
    ],
)
def test_a_shared_model_and_then_few_bytes_win_among_equals(world, blobs, bonus, name):
    world.gap, world.bonus = lambda cell: 0, bonus
    assert Table(world, blobs, NARROW | DESCENT).finish().recommendation.name == name


@pytest.mark.parametrize(("loses", "ending"), [(0, "not shown to help."), (0.1, "10.0 points (")])
def test_the_recommendation_says_whether_federating_helps(world, blobs, loses, ending):
    world.gap, world.bonus = lambda cell: 0, lambda cell: -loses * (cell.algorithm == "local")
    text = Table(world, blobs, NARROW).finish().recommendation.text
    assert ending in text.partition("Over each client alone")[2]


def test_the_recommendation_never_sees_a_test_score(world, blobs):
    honest = world.scores
    world.gap = lambda cell: 0
    world.scores = lambda cell: np.add(honest(cell), [0, 0.08 * (cell.algorithm == "local")])
    advice = Table(world, blobs, NARROW).finish()
    assert advice.recommendation.method == "federated" and "client_harmed" in advice.cautions


def test_a_small_gap_at_a_low_score_is_cautioned_and_not_recommended(world, blobs):
    world.gap, world.bonus = lambda cell: 0, lambda cell: -0.3 * (cell.width_factor == 1)
    advice = Table(world, blobs, NARROW).finish()
    assert (advice.kind, advice.width_factor) == ("measured", 1)
    assert "wider_scores_better" in advice.cautions
    assert (advice.recommendation.width_factor, advice.recommendation.gain) == (
        4,
        pytest.approx(0.3),
    )


def test_an_own_aggregator_stays_in_each_remedy_that_goes_with_it(world, blobs):
    world.gap = lambda cell: 0.1
    table = Table(world, blobs, {"rounds": [40]}, aggregator=lambda changes, shares: changes)
    assert table.finish().complete and "--aggregator" in table.plan().decided.no_limit
    assert {(cell.algorithm, cell.aggregator == "mean") for cell in table.trained} == {
        *((name, False) for name in ("fedavg", "fedprox", "fedavgm")),
        *((name, True) for name in ("centralized", "local")),
    }
    assert table.request.skipped == dict.fromkeys(("scaffold", "outputs", "top_k"), "aggregator")


def solved_scores(shared=0.9, personal=0.9, alone=0.9, kernel=0.0):
    def score(cell):
        own = personal if cell.personalizes else alone if cell.algorithm == "local" else shared
        return own + kernel * cell.infinite

    return score


def test_solved_models_give_a_recommendation_before_any_network_is_trained(world, blobs):
    world.solved, table = solved_scores(personal=0.95), Table(world, blobs)
    table.end(table.plan().cells)
    advice = table.advice()
    assert all(cell.solves and not cell.infinite for cell in table.trained)
    chosen = advice.recommendation
    assert (chosen.name, chosen.solver) == (ways.SOLVED_PERSONAL.title, "newton")
    assert 0 < chosen.gain_low < chosen.gain == pytest.approx(0.05) and not advice.complete
    assert chosen.text.startswith("So far") and "95.00% (94." in chosen.text
    assert "--solver=newton" in chosen.command and "--rounds" not in chosen.command
    while cells := table.plan().cells:  # and it stays, wherever the study is cut
        table.end(cells)
        assert table.advice().recommendation.name == chosen.name


@pytest.mark.parametrize(
    ("scores", "way"),
    [
        ({"personal": 0.904, "kernel": 0.0}, ways.SOLVED),
        ({"kernel": 0.004}, ways.SOLVED),
        ({"kernel": 0.03}, ways.KERNEL),
        ({"personal": 0.93, "alone": 0.927}, ways.SOLVED_ALONE),
        ({"personal": 0.93, "kernel": 0.03}, ways.KERNEL_PERSONAL),
    ],
)
def test_within_half_a_point_the_simpler_option_wins(world, blobs, scores, way):
    world.gap, world.solved = lambda cell: 0, solved_scores(**scores)
    advice = (table := Table(world, blobs)).finish()
    assert advice.recommendation.name == way.title
    assert not any(c.compresses or (c.personalize and not c.solves) for c in table.trained)
    assert json.loads(json.dumps(advice.to_json(), allow_nan=False))


def test_a_clear_lead_of_under_half_a_point_buys_nothing():
    plain, costly = (
        Arm(1, 0.1, [alike_clients.in_memory(0, 9, {})], way=way)
        for way in (ways.OWN, ways.PERSONAL)
    )
    for lead, expected in ((0.004, plain), (0.006, costly)):
        behind = {plain: Interval(lead, 0.003, 0.007), costly: Interval(0.0, 0.0, 0.0)}
        assert options.choose(behind) is expected


@pytest.mark.parametrize(
    ("gap", "solved", "tried"),
    [
        (0, 0.55, False),
        (0.1, 0.55, True),
        (0.019, 0.55, True),
        (0.019, 0.9, False),
        (0.1, 1, False),
    ],
)
def test_remedies_need_a_gap_whose_cure_could_win(world, blobs, gap, solved, tried):
    world.gap, world.solved = lambda cell: gap, lambda cell: solved
    advice = (table := Table(world, blobs, {"width_factor": [1]}, max_rounds=40)).finish()
    assert ("SCAFFOLD at width factor 1" in names(advice)) is tried
    assert {c.rounds for c in table.trained if c.local_steps == 1} == ({200} if tried else set())
    assert any("Remedies" in note for note in table.plan().decided.notes) is not tried


def test_no_wider_width_is_added_where_a_solved_model_beats_the_control(world, blobs):
    world.gap = lambda cell: {1: 0.3, 4: 0.12, 16: 0.04}.get(cell.width_factor, 0.002)
    world.solved, table = lambda cell: 0.95, Table(world, blobs)
    assert max(w.width_factor for w in table.finish().widths[:-1]) == 16
    assert "Width factor 64 was not tried" in table.plan().decided.notes[0]


@pytest.mark.parametrize(("alone", "gain"), [(0.7, "5.0"), (0.92, "3.0")])
def test_alone_is_the_better_of_solved_and_trained(world, blobs, alone, gain):
    world.gap, world.solved = lambda cell: 0, solved_scores(shared=0.95, alone=alone)
    text = Table(world, blobs, NARROW).finish().recommendation.text
    assert f"it gains {gain} points" in text


def test_what_is_too_large_to_solve_is_skipped_and_named(world):
    rng = np.random.default_rng(0)
    data = {"x_train": rng.normal(size=(60, 1600)), "y_train": np.arange(60) % 3}
    table = Table(world, data | {"client_train": np.arange(60) // 30}, NARROW, keep_columns="*")
    assert "Linear model" in names(table.finish()) and not any(c.solves for c in table.trained)
    assert table.plan().decided.notes[0].startswith("Not tried: solved models. There are too many")
