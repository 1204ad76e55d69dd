import dataclasses

import dp_accounting
import numpy as np
import pytest
import scipy.stats

from tests import user_models
from tests.helpers import NumpyFNN, flat, network_for, random_data, trained
from tff_wide import privacy
from tff_wide.algorithms import Algorithm, ClientTransform
from tff_wide.backend import tf, tff
from tff_wide.errors import UserError
from tff_wide.federated import private
from tff_wide.plans import PrivatePlanner
from tff_wide.settings import TrainingSettings
from tff_wide.training.trainer import Trainer

DATA = random_data(sizes=(3, 0, 9, 40))
PRIVATE = TrainingSettings(epsilon=2, noise_seed=0, privacy_clip=0.8, loss="cross_entropy")
PRIVATE = dataclasses.replace(PRIVATE, dtype="float64", width_factor=1, rounds=3, batch_size=4)
replace = dataclasses.replace


@pytest.fixture
def no_noise(monkeypatch):
    monkeypatch.setattr(privacy, "noise_multiplier", lambda *budget: 0.0)


def planner(data, settings):
    return PrivatePlanner(data, settings, privacy.new_secret(settings))


def clipped(vector, clip):
    return vector * min(1, clip / np.linalg.norm(vector))


def spent(multiplier, rate, steps, delta=1e-5):
    step = dp_accounting.PoissonSampledDpEvent(rate, dp_accounting.GaussianDpEvent(multiplier))
    return dp_accounting.rdp.RdpAccountant().compose(step, steps).get_epsilon(delta)


def test_the_noise_is_the_published_one():
    assert privacy.noise_multiplier(0.01, 1000, 1, 1e-5) == pytest.approx(1.513, abs=2e-3)
    assert privacy.noise_multiplier(0.01, 1000, 2.1014, 1e-5) == pytest.approx(1, abs=5e-3)


@pytest.mark.parametrize("epsilon", [0.1, 1, 30])
@pytest.mark.parametrize("changes", [{"clients_per_round": 2}, {"local_epochs": 2}], ids=str)
def test_each_client_spends_its_budget_on_the_steps_that_it_takes(epsilon, changes):
    settings = replace(PRIVATE, epsilon=epsilon, rounds=9, **changes)
    clients, steps = planner(DATA, settings)(range(1, 10)).table.reshape(-1, 7).T[:2]
    account = privacy.account(DATA, settings)
    assert account.steps == list(np.bincount(clients, steps))
    assert account.sampling_rates == [1, 0, 4 / 9, 0.1]
    for entry in (entry for entry in zip(*account, strict=True) if entry[2]):
        assert 0.97 * epsilon < spent(*entry) <= epsilon


def test_batches_are_poisson_samples():
    plans = planner(DATA, replace(PRIVATE, local_steps=4000))(range(1, 2))
    batches = plans.first().batches[-1]
    chosen = (batches[:, :, np.newaxis] == DATA.members[3]).sum(axis=1)
    assert chosen.max() == 1 and chosen.sum() == np.count_nonzero(batches >= 0)
    np.testing.assert_allclose(np.cov(chosen.T), 0.09 * np.eye(40), atol=0.015)
    assert chosen.sum(axis=1).var() == pytest.approx(3.6, rel=0.06) and not chosen.sum(axis=1).all()


@pytest.mark.parametrize("way", ["by layer", "compiled", "one by one"])
def test_each_example_is_clipped_as_in_numpy(way, no_noise, monkeypatch):
    data = replace(DATA, class_weights=np.array([1, 3, 0.5]))
    monkeypatch.setattr(
        private, "_BY_EXAMPLE", set() if way == "one by one" else private._BY_EXAMPLE
    )
    network = network_for(PRIVATE, data)
    model, norms = NumpyFNN(network.model.get_weights(), "cross_entropy"), []
    theta, (x, y, factors) = model.initial, data.examples
    for round_ in range(1, 4):
        plan, local = planner(data, PRIVATE)(range(round_, round_ + 1)).first(), []
        for client, batches in zip(plan.clients, plan.batches, strict=True):
            own = theta
            for batch in np.resize(batches, (5, batches.shape[1])):
                each = [factors[i] * model.gradient(own, x[[i]], y[[i]]) for i in batch[batch >= 0]]
                own = own - 0.1 * sum(clipped(g, 0.8) for g in each) / min(data.sizes[client], 4)
                norms += map(np.linalg.norm, each)
            local.append(own)
        theta = np.average(local, axis=0, weights=data.sizes[plan.clients])
    found = trained(PRIVATE, data, network, compiled=way == "compiled").state.weights.trainable
    np.testing.assert_allclose(flat(found), theta, rtol=0, atol=1e-13)
    assert min(norms) < 0.8 < max(norms)


def test_one_row_moves_any_model_by_the_clip_at_most(no_noise):
    settings = replace(PRIVATE, model=user_models.unusual, rounds=1, local_steps=1, batch_size=0)
    wild = DATA.x_train.copy()
    wild[0] *= -1000
    both = [trained(settings, replace(DATA, x_train=x)) for x in (DATA.x_train, wild)]
    moved = np.linalg.norm(np.subtract(*(flat(one.state.weights.trainable) for one in both)))
    assert 0 < moved <= 2 * 0.1 * 0.8 / 52


@pytest.mark.parametrize("compiled", [False, True])
def test_noise_has_its_spread_and_is_new_for_each_client_step_and_run(compiled):
    """Under a loss with no slope, a client's change is its noise alone."""
    settings = replace(PRIVATE, width_factor=12, rounds=2, local_steps=4, noise_seed=None)
    settings = replace(settings, loss=lambda targets, outputs: 0 * outputs[:, 0], eval_every=1)
    draws, network = [], network_for(settings, DATA)
    for _ in range(2):
        trainer = Trainer(network, DATA, settings, compiled=compiled)
        with trainer.running() as advance:
            for _ in range(2):
                advance()
                for i, client in enumerate(trainer.cohort):
                    multiplier = trainer.problem.account.noise_multipliers[client]
                    spread = 0.1 * np.sqrt(4) * multiplier * 0.8 / min(DATA.sizes[client], 4)
                    draws.append(flat(trainer.last.clients[i].change) / spread)
    np.testing.assert_allclose(np.cov(draws), np.eye(12), atol=0.085)  # 6 standard errors
    assert scipy.stats.kstest(np.ravel(draws), "norm").pvalue > 1e-9


MANY = random_data(sizes=(1, 30, *[2] * 58))
OF_CLIENTS = replace(PRIVATE, privacy_unit="client", privacy_clip=0.4, batch_size=0, rounds=8)
OF_CLIENTS = replace(OF_CLIENTS, clients_per_round=2, local_steps=2)


def cohorts(settings, rounds):
    tables = planner(MANY, settings)(range(1, rounds + 1)).table
    return [table[table[:, 1] > 0, 0] for table in tables]


def test_cohorts_are_poisson_samples():
    chosen = np.array([np.bincount(cohort, minlength=60) for cohort in cohorts(OF_CLIENTS, 1500)])
    assert chosen.max() == 1 and chosen.mean() == pytest.approx(1 / 30, rel=0.06)
    assert chosen.sum(axis=1).var() == pytest.approx(2 * 29 / 30, rel=0.12)


@pytest.mark.parametrize("compiled", [False, True])
def test_clients_are_clipped_and_count_alike_as_in_numpy(compiled, no_noise):
    counting = ClientTransform(
        init=lambda server: 1.0,
        apply=lambda gradient, client: gradient * client.state,
        finish=lambda client: client.state + 1,
    )
    settings = replace(OF_CLIENTS, rounds=30, algorithm=Algorithm("counting", client=counting))
    network, turns = network_for(settings, MANY), np.zeros(60)
    model = NumpyFNN(network.model.get_weights(), "cross_entropy")
    theta, sampled = model.initial, cohorts(settings, 30)
    for cohort in sampled:
        changes, turns[cohort] = [], turns[cohort] + 1
        for client in cohort:
            own, rows = theta, MANY.members[client]
            for _ in range(2):
                own = own - 0.1 * turns[client] * model.gradient(
                    own, MANY.x_train[rows], MANY.y_train[rows]
                )
            changes.append(clipped(own - theta, 0.4))
        theta = theta + sum(changes) / 2
    trainer = trained(settings, MANY, network, compiled=compiled)
    np.testing.assert_allclose(flat(trainer.state.weights.trainable), theta, rtol=0, atol=1e-12)
    assert min(map(len, sampled)) == 0 and not trainer.checkpoint().arrays["last_rounds"].any()


@pytest.mark.tff
def test_the_server_agrees_with_tffs_factory(monkeypatch):
    settings = replace(
        OF_CLIENTS, clients_per_round=None, width_factor=12, rounds=1, dtype="float32"
    )
    arrays = {name: getattr(DATA, name).astype("f") for name in ("x_train", "y_train")}
    data = replace(DATA, **arrays)
    (multiplier,) = privacy.account(data, settings).noise_multipliers
    assert 0.97 * 2 < spent(multiplier, 1, 1) <= 2

    def both(multiplier):
        monkeypatch.setattr(privacy, "noise_multiplier", lambda *budget: multiplier)
        factory = tff.aggregators.DifferentiallyPrivateFactory.gaussian_fixed(multiplier, 3, 0.4)
        runs = settings, replace(settings, epsilon=None, aggregator=factory)
        return np.array([flat(trained(run, data).state.weights.trainable) for run in runs])

    np.testing.assert_allclose(*(exact := both(0.0)), rtol=0, atol=1e-6)
    np.testing.assert_allclose(
        (both(multiplier) - exact).std(axis=1), multiplier * 0.4 / 3, rtol=0.05
    )


def test_the_servers_noise_is_new_for_each_round_and_run():
    settings = replace(OF_CLIENTS, width_factor=12, noise_seed=None, learning_rate=1e-12)
    draws, network = [], network_for(settings, MANY)
    for _ in range(2):
        trainer = Trainer(network, MANY, settings, compiled=False, architecture="wide")
        with trainer.running() as advance:
            for _ in range(3):
                advance()
                draws.append(
                    flat(trainer.state.weights.trainable) - flat(trainer.last.start.trainable)
                )
    spread = trainer.problem.account.noise_multipliers[0] * 0.4 / 2
    np.testing.assert_allclose(np.cov(np.array(draws) / spread), np.eye(6), atol=0.085)


@pytest.mark.tff
@pytest.mark.slow
@pytest.mark.parametrize("settings, data", [(PRIVATE, DATA), (OF_CLIENTS, MANY)])
def test_tffs_executor_takes_the_same_steps(settings, data):
    runs = (trained(replace(settings, runtime=runtime), data) for runtime in ("graph", "native"))
    np.testing.assert_allclose(*(flat(r.state.weights.trainable) for r in runs), atol=1e-12)


def reading(use):
    return Algorithm("reading", client=ClientTransform(apply=use))


@pytest.mark.parametrize(
    "changes, cause",
    [
        ({"model": user_models.noisy}, "BatchNorm"),
        ({"model": user_models.noisy, "privacy_unit": "client"}, "BatchNorm"),
        ({"solver": "newton", "model": "linear"}, "sums get no noise"),
        ({"width_factor": "inf", "eta0": 1}, "landmarks"),
        ({"loss": lambda targets, outputs, client: outputs[:, 0]}, "counts the rows"),
        ({"loss": lambda y, f: f[:, 0] * tf.reduce_mean(y[:, 0])}, "looks across"),
        ({"algorithm": reading(lambda g, client: g * client.loss)}, "withholds"),
        ({"algorithm": reading(lambda g, client: g / client.class_counts[0])}, "withholds"),
        ({"algorithm": reading(lambda g, client: client.gradient_at(g))}, "withholds"),
        ({"privacy_unit": "client", "aggregator": "median"}, "plain mean"),
        ({"privacy_unit": "client", "algorithm": "scaffold"}, "plain mean"),
        ({"privacy_unit": "client", "algorithm": "local"}, "plain mean"),
        (
            {"privacy_unit": "client"}
            | {"algorithm": Algorithm("telling", ClientTransform(report=lambda c, _: c.loss))},
            "unknown sensitivity",
        ),
    ],
)
def test_what_would_void_the_guarantee_is_refused(changes, cause):
    with pytest.raises(UserError, match=cause):
        trained(replace(PRIVATE, **changes), DATA)
