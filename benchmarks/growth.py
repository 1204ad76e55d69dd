"""How time, tracing and memory grow with ten times the clients, steps, rounds and data."""

import dataclasses
import functools
import multiprocessing
import tempfile
import time
from collections.abc import Sequence

import psutil
from absl import app, logging

from benchmarks.timing import noise, table_row, timed
from tff_wide.settings import TrainingSettings

_USUAL = TrainingSettings(width_factor=4, rounds=500, learning_rate=1e-3)
# name: (settings, examples, clients)
_CASES = {
    "usual: 10 clients, τ = 5, 500 rounds, 10,000 examples": (_USUAL, 10_000, 10),
    "100 clients, 50 rounds": (dataclasses.replace(_USUAL, rounds=50), 10_000, 100),
    "τ = 50, 50 rounds": (dataclasses.replace(_USUAL, rounds=50, local_steps=50), 10_000, 10),
    "5,000 rounds": (dataclasses.replace(_USUAL, rounds=5000), 10_000, 10),
    "100,000 examples": (_USUAL, 100_000, 10),
    "100,000 examples, 1,000 clients, 10 a round": (
        dataclasses.replace(_USUAL, clients_per_round=10),
        100_000,
        1000,
    ),
}


def measure(name: str) -> None:
    from benchmarks.compare import network_for
    from tff_wide import backend
    from tff_wide.training.measurements import Meter
    from tff_wide.training.trainer import Trainer

    backend.configure(None, 1)
    settings, examples, clients = _CASES[name]
    data = noise((28, 28, 1), examples, clients)
    trainer, memory = Trainer(network_for(settings, data), data, settings), []
    started = time.perf_counter()
    meter = Meter(trainer)
    with trainer.running() as advance:
        advance()
        tracing, started = time.perf_counter() - started, time.perf_counter()
        for tenth in range(1, 11):
            while (left := tenth * settings.rounds // 10 + 1 - trainer.round) > 0:
                advance(left)
            meter.rows()
            memory.append(psutil.Process().memory_info().rss // 10**6)
    table_row(
        name,
        1000 * (time.perf_counter() - started) / settings.rounds,
        tracing,
        memory[0],
        memory[-1],
    )


def whole_runs() -> None:
    """A table's run with personal models, from arrays to its folder, as rows and clients double."""
    import analysis.runs.prepare  # so that no run pays for TensorFlow's import

    logging.set_verbosity(logging.ERROR)
    table_row("rows", "clients", "CPU seconds")
    table_row(*["---"] * 3)
    for rows in (100_000, 200_000, 400_000):
        data = noise((20,), rows, rows // 100, outputs=2)
        arrays = {"x_train": data.x_train, "y_train": data.y_train.argmax(axis=1)}
        arrays["client_train"] = data.client_train
        settings = analysis.Settings(threads=1, rounds=20, width_factor=1).replace(
            dataset=arrays, partition="natural", personalize="head"
        )
        with tempfile.TemporaryDirectory() as folder:
            seconds = timed(functools.partial(analysis.train, settings, folder), "process_time")()
        table_row(rows, data.clients, seconds)


def main(_: Sequence[str]) -> None:
    table_row("FNN4", "ms per round", "tracing, s", "MB after a tenth", "MB at the end")
    table_row(*["---"] * 5)
    for name in _CASES:
        process = multiprocessing.get_context("spawn").Process(target=measure, args=(name,))
        process.start()
        process.join()
    whole_runs()


if __name__ == "__main__":
    app.run(main)
