import logging

import numpy as np
import pandas as pd
import pytest
import scipy.special

import analysis
from analysis import Settings, UserError
from analysis.runs import infinite_width
from analysis.theory import limit
from analysis.theory.dynamics import LinearDynamics
from tasks.task import load_task
from tests.helpers import planned_batches, results_of, trained
from tff_wide import streams
from tff_wide.models.network import Network
from tff_wide.storage.run_folder import RunFolder


@pytest.fixture(scope="module")
def settings(blobs):
    shared = {"partition": "natural", "dtype": "float64", "sigma_w": 1.5, "batch_size": 5}
    return Settings(dataset=blobs, width_factor="inf", eta0=0.5, rounds=6, **shared)


def outputs_of(settings, folder):
    analysis.train(settings, folder)
    return np.load(folder / "test_outputs.npz")["outputs"]


def finite(settings, width_factor=1):
    return analysis.Experiment(settings.replace(width_factor=width_factor))


def kernel_fedavg(kernel, data, s):
    """FedAvg under cross-entropy on f = Θa. Returns a, and never factors Θ."""
    a = np.zeros_like(data.y_train)
    for round_ in range(1, s.rounds + 1):
        planned, local = planned_batches(data, s, round_), []
        for batches in planned.values():
            local.append(own := a.copy())
            for batch in batches:
                error = scipy.special.softmax(kernel[batch] @ own, axis=1) - data.y_train[batch]
                own[batch] -= s.eta0 * error / len(batch)
        a = np.average(local, axis=0, weights=data.sizes[list(planned)])
    return a


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"local_epochs": 2, "clients_per_round": 2},
        {"algorithm": "fedprox", "prox_mu": 0.5, "weight_decay": 0.5},  # both vanish
    ],
    ids=str,
)
def test_it_is_fedavg_in_kernel_space_under_cross_entropy(settings, tmp_path, changes):
    settings, experiment = settings.replace(**changes), finite(settings)
    data = experiment.data
    a = kernel_fedavg(experiment.initial_kernel("limit", data.x_train), data, settings)
    expected = experiment.initial_kernel("limit", data.x_test, data.x_train) @ a
    assert np.abs(expected).max() > 0.5
    np.testing.assert_allclose(outputs_of(settings, tmp_path), expected, rtol=0, atol=1e-10)
    costs = pd.read_csv(tmp_path / "metrics.csv")[["bytes_communicated", "train_flops"]]
    assert costs.isna().all(axis=None)
    assert '"width_factor": "inf"' in (tmp_path / "config.json").read_text()


def test_it_is_the_linear_dynamics_under_mse_even_with_duplicated_rows(settings, tmp_path):
    arrays = dict(np.load(settings.dataset))
    arrays["x_train"][20:35] = arrays["x_train"][:15]
    np.savez(tmp_path / "d.npz", **arrays)
    settings = settings.replace(dataset=tmp_path / "d.npz", loss="mse", batch_size=0, eta0=0.1)
    experiment = finite(settings)
    data, kernel = experiment.data, experiment.initial_kernel("limit", experiment.data.x_train)
    a = LinearDynamics(kernel, -data.y_train, data.client_train, eta0=0.1, local_steps=5).fedavg(6)
    expected = experiment.initial_kernel("limit", data.x_test, data.x_train) @ a
    np.testing.assert_allclose(outputs_of(settings, tmp_path / "run"), expected, rtol=0, atol=1e-10)
    assert len(np.load(tmp_path / "run/features.npz")["landmarks"]) == 30


def test_finite_networks_with_their_initial_outputs_subtracted_approach_it(settings, tmp_path):
    from benchmarks.limit import centred

    infinite, distances = outputs_of(settings, tmp_path), []
    for width_factor in (1, 8, 128):
        experiment = finite(settings, width_factor)
        data, network = experiment.data, centred(experiment.network)
        assert isinstance(network, Network) and network.width == 8 * width_factor
        weights = trained(experiment.settings, data, network).state.weights
        error = network.predict(weights, data.x_test) - infinite
        distances.append(np.linalg.norm(error) / np.linalg.norm(infinite))
    assert distances[0] > 2 * distances[1] > 4 * distances[2] and distances[2] < 0.1


def test_another_model_takes_the_tapes_kernel_and_says_so(settings, tmp_path):
    own = {"model": "tests.user_models:plain", "sigma_w": 1.0}
    settings = settings.replace(**own, kernel_width_factor=3)
    experiment = finite(settings.replace(kernel_width_factor=8), 3)
    data = experiment.data

    def averaged(x):
        blocks = experiment.initial_kernel("empirical", x, data.x_train).reshape(len(x), 3, -1, 3)
        return np.einsum("ikjk->ij", blocks) / 3

    expected = averaged(data.x_test) @ kernel_fedavg(averaged(data.x_train), data, settings)
    np.testing.assert_allclose(outputs_of(settings, tmp_path), expected, rtol=0, atol=1e-9)
    assert RunFolder(tmp_path).config().limit_kernel == "an estimate from width factor 3"


def test_past_the_rank_it_is_fedavg_on_nystroms_kernel(settings, tmp_path):
    settings, experiment = settings.replace(kernel_rank=20), finite(settings)
    outputs, data = outputs_of(settings, tmp_path), experiment.data
    z = np.load(tmp_path / "features.npz")["landmarks"]
    train, test, gram = (
        experiment.initial_kernel("limit", x, z) for x in (data.x_train, data.x_test, z)
    )
    projected = np.linalg.solve(gram, train.T)
    expected = test @ projected @ kernel_fedavg(train @ projected, data, settings)
    np.testing.assert_allclose(outputs, expected, rtol=0, atol=1e-9)
    assert "Nyström features on 20 of the 45" in RunFolder(tmp_path).config().limit_kernel


def test_it_resumes_bit_for_bit_with_the_landmarks_that_it_began_with(
    settings, tmp_path, monkeypatch
):
    settings = settings.replace(dtype="float32", algorithm="scaffold", clients_per_round=2)
    analysis.train(settings, tmp_path / "whole")
    analysis.train(settings.replace(rounds=2), tmp_path / "cut")
    monkeypatch.setattr(limit, "independent_rows", None)
    analysis.train(settings, tmp_path / "cut")
    assert results_of(tmp_path / "cut") == results_of(tmp_path / "whole")
    assert not (tmp_path / infinite_width.CACHE).exists()


def test_the_runs_of_a_study_share_their_features(settings, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    experiment = finite(settings)
    kernel = experiment.initial_kernel("limit", experiment.data.x_train)
    largest = np.linalg.eigvalsh(kernel)[-1] / 45
    data, _ = infinite_width.Limit(load_task(settings)).features(tmp_path / infinite_width.CACHE)
    assert np.linalg.norm(data.x_train, 2) ** 2 / 45 == pytest.approx(largest)
    analysis.train(settings, tmp_path / "a")
    analysis.train(settings.replace(seed=1, shuffle_clients=True, eta0=1), tmp_path / "rates/b")
    assert caplog.text.count("Computing the features") == 1
    analysis.train(settings.replace(sigma_b=0.5), tmp_path / "c")
    assert caplog.text.count("Computing the features") == 2


def test_seeds_share_nystroms_features_too(settings, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    (tmp_path / infinite_width.CACHE).mkdir()
    for seed in (1, 2):
        analysis.train(settings.replace(seed=seed, kernel_rank=20), tmp_path / str(seed))
    assert caplog.text.count("Computing the features") == 1


def test_a_run_that_drew_its_own_landmarks_resumes_with_them(settings, tmp_path, monkeypatch):
    settings = settings.replace(seed=1, kernel_rank=20)
    own = np.sort(streams.generator(1, streams.Stream.LANDMARKS).permutation(45)[:20])
    with monkeypatch.context() as release:
        release.setattr(limit, "candidates", lambda *_: own)
        analysis.train(settings, tmp_path / "whole")
        analysis.train(settings.replace(rounds=2), tmp_path / "cut")
    analysis.train(settings, tmp_path / "cut")
    assert results_of(tmp_path / "cut") == results_of(tmp_path / "whole")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": "tests.user_models:dropout"}, "Dropout layer"),
        ({"probes": "ntk"}, "--probes"),
        ({"personalize": "head"}, "--personalize=head"),
        ({"model": "tests.user_models:wrong_outputs"}, "must give one output"),
        ({"init": "width", "sigma_b": 0}, "the kernel is zero"),
    ],
)
def test_what_has_no_limit_is_refused_by_name(settings, tmp_path, changes, message):
    with pytest.raises(UserError, match=f"^--width_factor=inf.*{message}") as refusal:
        analysis.train(settings.replace(**changes), tmp_path / "run")
    assert refusal.value.notice.code == "no_limit"
    assert not list(tmp_path.glob("run/[!.]*"))
