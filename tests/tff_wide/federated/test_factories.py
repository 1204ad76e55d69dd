"""The factories of `tff.aggregators`, through the lowering and on TFF's own executor."""

import dataclasses

import numpy as np
import pytest

from tests.helpers import flat, random_data, trained
from tff_wide.backend import tff
from tff_wide.settings import TrainingSettings
from tff_wide.training.trainer import Trainer

pytestmark = pytest.mark.tff
BASE = TrainingSettings(model="linear", rounds=2, batch_size=4, loss="cross_entropy")
DATA = random_data()
DATA = dataclasses.replace(
    DATA, **{a: getattr(DATA, a).astype("f") for a in ("x_train", "y_train", "x_test", "y_test")}
)


def run(factory="mean", **changes):
    return trained(dataclasses.replace(BASE, aggregator=factory, **changes), DATA)


def weights(trainer):
    return flat(*trainer.state.weights)


@pytest.fixture(scope="module")
def fedavg():
    return run()


def test_the_mean_is_fedavg(fedavg):
    np.testing.assert_allclose(weights(run(tff.aggregators.MeanFactory())), weights(fedavg), 1e-6)


def test_a_stateful_factory_gives_the_weights_of_tffs_executor_and_resumes(fedavg):
    def clipping():
        norm = tff.aggregators.PrivateQuantileEstimationProcess.no_noise(0.1, 0.5, 0.5)
        return tff.aggregators.clipping_factory(norm, tff.aggregators.MeanFactory())

    ours, theirs = run(clipping), run(clipping, runtime="native")
    np.testing.assert_allclose(weights(ours), weights(theirs), rtol=0, atol=1e-6)
    assert np.abs(weights(ours) - weights(fedavg)).max() > 1e-2
    assert ours.measured == pytest.approx(theirs.measured)
    assert ours.measured["aggregator_clipping_norm"] > 0.11
    resumed = Trainer(ours.network, DATA, ours.settings)
    resumed.restore(ours.checkpoint())
    for trainer in (ours, resumed):
        with trainer.running() as advance:
            assert advance()
    assert np.array_equal(weights(ours), weights(resumed)) and ours.measured == resumed.measured


@pytest.mark.parametrize(
    ("name", "tolerance"), [("secure_aggregator", 1e-4), ("compression_aggregator", 1e-2)]
)
def test_a_secure_or_compressed_mean_is_near_the_mean(name, tolerance, fedavg):
    trainer = run(getattr(tff.learning, name)(zeroing=False, clipping=False))
    np.testing.assert_allclose(weights(trainer), weights(fedavg), rtol=0, atol=tolerance)


def test_private_noise_has_its_size_and_is_new_in_each_round():
    factory = tff.aggregators.DifferentiallyPrivateFactory.gaussian_fixed(1.5, 3, clip=2.0)
    trainer, steps = run(factory, learning_rate=1e-9, rounds=1), []
    with trainer.running() as advance:
        for _ in range(200):
            before = weights(trainer)
            advance()
            steps.append(weights(trainer) - before)
    assert np.std(steps, axis=0).mean() == pytest.approx(1.5 * 2.0 / 3, rel=0.1)
