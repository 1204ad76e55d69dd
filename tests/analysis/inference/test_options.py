"""Options and clients on simulated outputs whose truth is known."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from analysis import Settings, ways
from analysis.inference import options
from analysis.inference.clients import client_gains
from analysis.results import rate_choice
from analysis.results.arms import Arm
from analysis.results.load import Outputs, Run
from analysis.results.rate_choice import Merit
from tff_wide.losses import MSE
from tff_wide.metrics import ACCURACY, METRICS
from tff_wide.storage.config import RunConfig
from tff_wide.storage.run_folder import State

SETTINGS = Settings(partition="natural", validation_fraction=0.2, loss="mse").resolved()
COSTS = pd.DataFrame({"round": [1], "bytes_communicated": [1]})
R2 = METRICS["r2"]


def arm_of(outputs, targets, clients, rng, way=ways.OWN, seeds=5):
    """Five folds of one table. Validation rows are drawn from the other folds' test rows."""
    runs, folds = [], np.arange(len(targets)) % 5
    for seed in range(seeds):
        names = [str(client) for client in range(clients.max() + 1)]
        settings = SETTINGS | {"seed": seed, "fold": seed % 5}
        config = RunConfig(
            settings=settings,
            width=1,
            parameters=1,
            data_hash="",
            client_names=names,
            train_examples=len(targets),
        )
        run = Run("", Path(), State.FINISHED, "", config, COSTS)
        drawn = np.random.default_rng(seed).uniform(size=len(targets)) < 0.2
        own = outputs + 0.05 * rng.normal(size=len(targets))
        parts = {"test": folds == seed % 5, "validation": drawn & (folds != seed % 5)}
        for part, rows in parts.items():
            key = seed % 5 if part == "test" else seed
            run.memo[part, False] = Outputs(
                own[rows, None], targets[rows, None], clients[rows], None, MSE, key
            )
        vars(run)["class_counts"] = np.bincount(clients)[:, None]
        runs.append(run)
    return Arm(1, 0.1, runs, way=way)


def test_where_no_option_is_better_one_is_seldom_said_to_be():
    """Each option errs on rows of its own for every seed, which flatters the one chosen on them."""
    rng, claims = np.random.default_rng(0), []
    targets, clients = np.arange(60) // 5 % 2.0, np.zeros(60, int)
    for seeds in [5, 10] * 40:
        wrong = rng.uniform(size=(6, 60)) < 0.3
        arms = [arm_of(np.abs(targets - own), targets, clients, rng, seeds=seeds) for own in wrong]
        claims.append(
            any(option.gain.low > 0 for option in options.compare(arms, arms[0], ACCURACY))
        )
    assert np.mean(claims) <= 0.05


def test_a_real_gain_is_chosen_and_seen_and_one_seed_has_no_verdict():
    rng, clients = np.random.default_rng(1), np.zeros(2000, int)
    signal, noise = rng.normal(size=(2, 2000))
    base, better, once = (
        arm_of(share * signal, signal + noise, clients, rng, way, seeds)
        for share, way, seeds in ((0.5, ways.OWN, 5), (1, ways.ALONE, 5), (1, ways.LINEAR, 1))
    )
    _, gains, unknown = options.compare([base, better, once], base, R2)
    assert 0 < gains.gain.low < 0.25 / 2 < gains.gain.high and np.isnan(unknown.gain.low)
    behind = options.deficits([base, better, once], R2)
    assert options.choose(behind) is better and once not in behind


def test_of_many_clients_only_the_harmed_one_is_named_and_their_scores_add_up():
    rng, clients = np.random.default_rng(2), np.minimum(np.arange(6005) // 200, 30)
    signal, noise = rng.normal(size=(2, 6005))
    targets = np.where(clients == 3, -signal, signal) + clients / 30 + 0.5 * noise
    errors = 0.3 * rng.normal(size=(2, 6005))
    shared = arm_of(signal + clients / 30 + errors[0], targets, clients, rng, seeds=10)
    alone = arm_of(targets - 0.5 * noise + errors[1], targets, clients, rng, ways.ALONE, 10)
    found = client_gains(shared, alone, R2)
    assert [client.name for client in found if client.gain.high < 0] == ["3"]
    assert not any(client.gain.low > 0 for client in found)
    assert found[-1].test_rows == 5 and np.isnan(found[-1].gain.low)
    whole = np.mean(list(options.scores(shared, R2).values()))
    mean = np.average([c.score for c in found], weights=[c.test_rows for c in found])
    assert mean == pytest.approx(whole, abs=0.02)


def test_two_unsteady_seeds_do_not_make_a_far_worse_option_level():
    rng, clients = np.random.default_rng(3), np.zeros(500, int)
    signal = rng.normal(size=500)
    poor = [arm_of(share * signal, signal, clients, rng, seeds=2).runs for share in (0, 0.4)]
    shared = Arm(1, 0.1, [poor[0][0], poor[1][1]])
    alone = arm_of(signal, signal, clients, rng, ways.ALONE, seeds=2)
    assert options.choose(options.deficits([shared, alone], R2)) is alone


def test_the_clients_r2_adds_up_where_the_folds_spreads_differ():
    rng, clients = np.random.default_rng(4), np.arange(400) // 100
    targets = rng.normal(size=400) * np.where(np.arange(400) % 5, 3, 1)
    shared, alone = (arm_of(share * targets, targets, clients, rng) for share in (0.5, 0.2))
    mean = np.mean([client.score for client in client_gains(shared, alone, R2)])
    assert mean == pytest.approx(np.mean(list(options.scores(shared, R2).values())), abs=1e-12)


def test_a_tie_on_few_validation_rows_goes_to_the_lower_loss():
    def best(tie):
        merits = {0.03: Merit(0.575, 1.0, tie), 0.1: Merit(0.59, 1.4, tie), 0.3: None}
        return rate_choice.best(merits, ACCURACY)

    assert (best(3 / 150), best(3 / 2000)) == (0.03, 0.1)
