"""Small problems, a NumPy implementation of the algorithms, and ways to start the binaries."""

import contextlib
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pandas as pd
import psutil

from tff_wide.data import FederatedData
from tff_wide.plans import plan_round


def random_data(shape=(5,), outputs=3, sizes=(3, 0, 7, 14), seed=0):
    rng = np.random.default_rng(seed)
    count = sum(sizes)
    x = rng.normal(size=(count + 6, *shape))
    y = np.eye(outputs)[rng.integers(outputs, size=count + 6)]
    clients = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    arrays = x[:count], y[:count], x[count:], y[count:]
    return FederatedData(*arrays, clients, len(sizes), True, np.arange(6) % len(sizes))


def network_for(settings, data):
    from tff_wide.models.keras_models import build_model
    from tff_wide.models.network import Network

    return Network(build_model(settings, data.input_shape, data.outputs), data.input_shape)


def trained(settings, data, network=None, compiled=False):
    """A trainer after `settings.rounds` rounds."""
    from tff_wide.training.trainer import Trainer

    shared = repr(settings.family) if network is None and settings.model == "fnn" else None
    network = network or network_for(settings, data)
    trainer = Trainer(network, data, settings, compiled=compiled, architecture=shared)
    with trainer.running() as advance:
        while trainer.round < settings.rounds:
            assert advance(settings.rounds - trainer.round)
    return trainer


def flat(*parts):
    return np.concatenate([np.ravel(array) for part in parts for array in part])


class NumpyFNN:
    """The ReLU FNN and its gradient by hand, on one parameter vector."""

    def __init__(self, arrays, loss):
        self.shapes, self.loss, self.initial = [a.shape for a in arrays], loss, flat(arrays)

    def forward(self, theta, x):
        ends = np.cumsum([np.prod(shape) for shape in self.shapes])[:-1]
        w = [a.reshape(s) for a, s in zip(np.split(theta, ends), self.shapes, strict=True)]
        h1 = np.maximum(x @ w[0] + w[1], 0)
        h2 = np.maximum(h1 @ w[2] + w[3], 0)
        return h2 @ w[4] + w[5], w, h1, h2

    def gradient(self, theta, x, y):
        f, w, h1, h2 = self.forward(theta, x)
        if self.loss == "cross_entropy":
            f = np.exp(f) / np.exp(f).sum(axis=1, keepdims=True)
        d3 = (f - y) / len(x)
        d2 = d3 @ w[4].T * (h2 > 0)
        d1 = d2 @ w[2].T * (h1 > 0)
        return flat([x.T @ d1, d1.sum(0), h1.T @ d2, d2.sum(0), h2.T @ d3, d3.sum(0)])


def numpy_client(model, data, s, start, batches, rate, correction):
    """A client's weights after its batches, and the sum of its gradients' coefficients."""
    own, first, second, coefficient, total = start, 0, 0, 0, 0
    for step, batch in enumerate(batches, 1):
        g = model.gradient(own, data.x_train[batch], data.y_train[batch])
        if s.clip_norm:
            g = g * min(1, s.clip_norm / np.linalg.norm(g))
        g = g + s.weight_decay * own + (s.prox_mu or 0) * (own - start) + correction
        if s.client_optimizer == "adam":
            first, second = 0.9 * first + 0.1 * g, 0.999 * second + 0.001 * g**2
            direction = first / (1 - 0.9**step) / (np.sqrt(second / (1 - 0.999**step)) + 1e-8)
        else:
            direction = first = s.momentum * first + g
        coefficient = s.momentum * coefficient + 1
        own, total = own - rate * direction, total + coefficient
    return own, total


def planned_batches(data, s, round_):
    """For each client of the round, the examples of each of its steps."""
    plan, planned = plan_round(data, s, round_), {}
    for client, batches in zip(plan.clients, plan.batches, strict=True):
        repeats = (s.local_epochs or s.local_steps) if len(batches) == 1 else 1
        planned[client] = [batch[batch >= 0] for batch in batches] * repeats
    return planned


def numpy_training(model, data, settings, rate):
    """Each algorithm as its paper writes it. Returns each client's θ and the last Eq. 17."""
    s, theta, sizes = settings, model.initial, np.bincount(data.client_train)
    first, second, server_control = (np.zeros_like(theta) for _ in range(3))
    controls, alone = np.zeros((data.clients, len(theta))), np.tile(theta, (data.clients, 1))
    for round_ in range(1, s.rounds + 1):
        planned, eta = (
            planned_batches(data, s, round_),
            rate * s.learning_rate_decay ** (round_ - 1),
        )
        local, lengths, p = [], [], sizes[list(planned)] / sizes[list(planned)].sum()
        for client, batches in planned.items():
            start = alone[client].copy() if s.algorithm == "local" else theta
            correction = server_control - controls[client]
            alone[client], length = numpy_client(model, data, s, start, batches, eta, correction)
            local.append(alone[client].copy())
            lengths.append(length)
            if s.algorithm == "scaffold":
                controls[client] += (theta - local[-1]) / (length * eta) - server_control
        server_control = np.average(controls, axis=0, weights=sizes)
        divergence = p @ np.linalg.norm(local - p @ local, axis=1)
        step = p @ local - theta
        if s.algorithm == "fednova":
            step = (p @ lengths) * (p / lengths) @ (local - theta)
        elif s.algorithm == "fedavgm":
            step = first = s.server_momentum * first + step
        elif s.algorithm == "fedadam":
            first = s.server_momentum * first + (1 - s.server_momentum) * step
            second = 0.99 * second + 0.01 * step**2
            step = first / (np.sqrt(second) + 1e-3)
        theta = theta + (s.server_learning_rate or 1) * step
    return alone if s.algorithm == "local" else np.tile(theta, (data.clients, 1)), divergence


def results_of(folder):
    """All that a run's result consists of, apart from its timings."""
    with np.load(folder / "final_weights.npz") as archive:
        weights = [archive[name].tobytes() for name in archive]
    metrics = pd.read_csv(folder / "metrics.csv", dtype=str).drop(columns="train_seconds")
    return weights, metrics.to_csv(), (folder / "client_metrics.csv").read_text()


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def command(name, *flags):
    return [sys.executable, "-m", f"binaries.{name}", *map(str, flags)]


def run_binary(name, *flags, status=0, **options):
    result = subprocess.run(
        command(name, *flags), capture_output=True, text=True, timeout=300, **options
    )
    assert result.returncode == status, result.stderr
    assert "Traceback" not in result.stderr
    return result


@contextlib.contextmanager
def started(arguments):
    """A process in a group of its own, of which nothing is left afterwards."""
    process = subprocess.Popen(
        arguments,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        # A test run in the background of a shell inherits an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.communicate()


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)
    return result


def all_gone(processes):
    def alive(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    return wait_until(lambda: not any(map(alive, processes)), 30)


def traced_operations(network):
    """The types of the operations in a training step's forward pass."""
    from tff_wide.backend import tf
    from tff_wide.models.network import SEED_SPEC

    train = tf.function(network.train, autograph=False)
    graph = train.get_concrete_function(network.spec, network.input_spec, SEED_SPEC).graph
    return {operation.type for operation in graph.get_operations()}
