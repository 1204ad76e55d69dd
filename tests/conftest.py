import contextlib
import copy
import gc
import importlib
import itertools
import logging
import os
import subprocess

import hypothesis
import numpy as np
import pytest

from tff_wide import machine

os.environ["CUDA_VISIBLE_DEVICES"] = ""
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
hypothesis.settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=40
)
hypothesis.settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # TensorFlow's objects would slow every collection
    gc.set_threshold(machine.OBJECTS_PER_COLLECTION)


def pytest_runtest_setup(item):
    if item.get_closest_marker("tff") and not machine.has_tff():
        pytest.skip("needs TensorFlow Federated")


@pytest.fixture(scope="session")
def blobs(tmp_path_factory):
    """A small .npz: three classes in five dimensions, at four clients of unequal size."""
    rng = np.random.default_rng(0)
    centres = rng.normal(size=(3, 5))
    y = np.arange(60) % 3
    x = centres[y] + 0.7 * rng.normal(size=(60, 5))
    path = tmp_path_factory.mktemp("data") / "blobs.npz"
    clients = np.repeat([0, 1, 2, 3], [3, 8, 12, 22])
    np.savez(
        path, x_train=x[:45], y_train=y[:45], x_test=x[45:], y_test=y[45:], client_train=clients
    )
    return str(path)


@pytest.fixture
def undrawn(monkeypatch):
    """Figures are built but not rendered, which takes most of a report's time."""
    from analysis.reporting.figures import style

    monkeypatch.setattr(style, "render", lambda figure: {"png": b"png", "pdf": b"pdf"})


@pytest.fixture(scope="session")
def warm_pool():
    """`warm_pool()` has a worker that has imported TensorFlow, and has read no data yet."""
    from analysis.workers.jobs import Sources
    from analysis.workers.pool import open_pool

    def reset():
        pool.sources = Sources()
        return pool

    with open_pool(1, None) as pool, pytest.MonkeyPatch.context() as patch:
        patch.setattr(pool, "close", lambda: None)  # for those who borrow it
        yield reset


@pytest.fixture(scope="session")
def borrowing(warm_pool):
    """In `with borrowing():`, sweeps and studies use the warm pool."""

    @contextlib.contextmanager
    def patched():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("analysis.workers.pool.LocalPool", lambda workers: warm_pool())
            yield

    return patched


@pytest.fixture
def one_worker(borrowing):
    with borrowing():
        yield


@pytest.fixture
def here(capsys, monkeypatch, tmp_path):
    """`run_binary` in this process, which has its imports behind it."""
    monkeypatch.chdir(tmp_path)
    loggers = list(map(logging.getLogger, (None, "analysis", "tasks", "tff_wide")))
    levels = [logger.level for logger in loggers]
    for logger, name in itertools.product(loggers, ("handlers", "propagate")):
        monkeypatch.setattr(logger, name, copy.copy(getattr(logger, name)))

    def run(name, *flags, status=0):
        with pytest.raises(SystemExit) as ended:
            importlib.import_module(f"binaries.{name}").main(flags)
        out, err = capsys.readouterr()
        assert ended.value.code == status, err
        return subprocess.CompletedProcess(flags, status, out, err)

    yield run
    for logger, level in zip(loggers, levels, strict=True):
        logger.setLevel(level)
