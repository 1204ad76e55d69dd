"""A real Dask scheduler and workers, on the loopback address."""

import concurrent.futures
import contextlib
import os
import signal
import sys

import filelock
import numpy as np
import portpicker
import psutil
import pytest

import analysis
from analysis import Settings, UserError
from analysis.sweeps.sweep import run_cells
from analysis.workers import dask as dask_pool
from analysis.workers.jobs import Job, Lost, pack, train_cell
from analysis.workers.pool import open_pool
from tests.analysis.workers import parts
from tests.helpers import all_gone, command, started, wait_until
from tests.user_models import plain
from tff_wide import machine
from tff_wide.storage.run_folder import RunFolder, State, Status

LOCAL = ["--host=127.0.0.1", "--no-dashboard", "--dashboard-address=127.0.0.1:0"]
DASK = [sys.executable, "-m", "dask"]


class Cluster:
    def __init__(self, stack):
        port, self._stack = portpicker.pick_unused_port(), stack
        self.address = f"tcp://127.0.0.1:{port}"
        self.scheduler = stack.enter_context(
            started([*DASK, "scheduler", f"--port={port}", *LOCAL])
        )

    def add_worker(self, threads=1, nanny="--no-nanny"):
        flags = [self.address, f"--nthreads={threads}", nanny, *LOCAL]
        return psutil.Process(self._stack.enter_context(started([*DASK, "worker", *flags])).pid)


@pytest.fixture
def dask(monkeypatch):
    # Dask gives a task up at its first lost worker here, and by default at its fourth.
    monkeypatch.setenv("DASK_DISTRIBUTED__SCHEDULER__ALLOWED_FAILURES", "0")
    with concurrent.futures.ThreadPoolExecutor() as threads, contextlib.ExitStack() as stack:
        yield Cluster(stack), threads


@pytest.fixture
def endless(blobs):
    return Settings(dataset=blobs, rounds=10**7, eval_every=10**7, checkpoint_every=1)


def said(caplog, text):
    return sum(text in message for message in caplog.messages)


@pytest.mark.slow
def test_a_long_cell_outlasts_a_lost_worker_and_its_own_lock(dask, endless, tmp_path, caplog):
    (servers, threads), long = dask, RunFolder(tmp_path / "long")
    in_memory = {"dataset": dict(np.load(endless.dataset)), "model": lambda *given: plain(*given)}
    cells = {"short": endless.replace(rounds=2, **in_memory), "long": endless.replace(seed=1)}
    with open_pool(1, servers.address) as pool:
        sweep = threads.submit(run_cells, cells, tmp_path, pool)
        wait_until(lambda: said(caplog, "has no worker"))
        first = servers.add_worker()
        wait_until(lambda: long.status().round > 0)
        (process,), log = first.children(), (tmp_path / "short/log.txt").read_text()
        first.kill()
        assert all_gone([process])
        with filelock.FileLock(long.path / ".lock", 30):  # as a first attempt that is cut off would
            wait_until(lambda: said(caplog, "has no worker") == 2)
            reached, second = long.status().round, servers.add_worker()
            wait_until(lambda: said(caplog, "may be an earlier attempt"))
        wait_until(lambda: long.status().round > reached)
        (process,) = second.children()
        servers.scheduler.kill()
        with pytest.raises(UserError, match=r"scheduler at .* is gone"):
            sweep.result(60)
    assert all_gone([process])
    assert (tmp_path / "short/log.txt").read_text() == log and log.count("Training") == 1
    assert RunFolder(tmp_path / "short").is_whole() and not list(tmp_path.rglob("error.txt"))


@pytest.mark.slow
def test_a_worker_under_its_nanny_trains_each_part_as_it_stands_now(dask, blobs, tmp_path):
    servers, settings, rule = dask[0], parts.one_round(blobs), tmp_path / "rule.py"
    servers.add_worker(nanny="--nanny")
    with open_pool(1, servers.address) as pool:

        def train(**aggregators):
            cells = {name: settings.replace(aggregator=a) for name, a in aggregators.items()}
            source = pool.sources.of(settings)
            todo = {n: pack(train_cell, source, cell, tmp_path / n) for n, cell in cells.items()}
            assert {ended.result for ended in pool.as_completed(todo)} == {Status("finished", 1)}

        rule.write_text(parts.SOURCE.format(2))
        train(mean="mean", file=f"{rule}:scaled", closure=parts.closure(4))
        rule.write_text(parts.SOURCE.format(3))
        train(edited=f"{rule}:scaled")
    parts.assert_scaled(tmp_path, {"file": 2, "closure": 4, "edited": 3})


def test_a_dead_scheduler_leaves_the_cells_pending(dask, endless, tmp_path, caplog):
    servers, threads = dask
    sweep = threads.submit(analysis.sweep, endless, tmp_path, seeds=2, scheduler=servers.address)
    wait_until(lambda: said(caplog, "has no worker"))
    servers.scheduler.kill()
    with pytest.raises(UserError, match=r"scheduler at .* is gone"):
        sweep.result(60)
    assert list(analysis.load_sweep(tmp_path)["state"]) == ["pending"] * 2
    assert "Traceback" not in caplog.text


def test_the_data_leaves_the_scheduler_with_a_client_that_is_killed(dask, blobs, tmp_path):
    address = dask[0].address
    sweep = command(
        "sweep", f"--dataset={blobs}", f"--scheduler={address}", f"--output_dir={tmp_path}"
    )
    with dask_pool.distributed.Client(address, set_as_default=False) as other:
        anothers = other.submit(bytes, key="another's")

        def held():
            return other.run_on_scheduler(lambda dask_scheduler: list(dask_scheduler.tasks))

        with started(sweep):
            wait_until(lambda: len(held()) == 3)  # the data and the cell too
        assert wait_until(lambda: held() == [anothers.key], 30)


@pytest.mark.slow
def test_a_cell_takes_its_share_of_the_cores_and_ends_with_ctrl_c(dask, blobs, tmp_path):
    servers, folder = dask[0], RunFolder(tmp_path / "seed=0")
    worker = servers.add_worker(threads=machine.cores())
    flags = f"--dataset={blobs}", "--rounds=10000000", "--checkpoint_every=1"
    sweep = command("sweep", *flags, f"--scheduler={servers.address}", f"--output_dir={tmp_path}")
    with started(sweep) as process:
        wait_until(lambda: folder.status().round > 0)
        (cell,) = worker.children()
        os.kill(process.pid, signal.SIGINT)
        assert process.wait(30) == 130 and "Traceback" not in process.stderr.read()
    assert all_gone([cell]) and worker.is_running()
    assert folder.config().settings["threads"] == 1 and folder.outcome().state == "running"


def test_a_cell_is_given_up_only_after_losses_without_progress(tmp_path):
    folder = RunFolder(tmp_path)
    attempt = dask_pool._Attempt("cell", Job(tmp_path, b"", None, "", "", []), 0)

    def lose(result):
        goes_on, attempt.progress = attempt.goes_on_after(result), attempt.measure()
        return goes_on

    assert all(lose(dask_pool._GIVEN_UP) for _ in range(9))  # it never began
    for round_ in range(1, 10):
        folder.write_status(Status(State.RUNNING, round_))
        assert lose(Lost("Its process ended by SIGTERM."))
    assert not lose(Lost("ValueError: it would only be raised again", ended=False))
    assert [lose(Lost("")) for _ in range(4)] == [True, True, True, False]


@pytest.mark.parametrize("address", ["http://127.0.0.1:8787", "slurm://queue", "tcp://", 8786])
def test_an_address_of_another_kind_is_refused(address, tmp_path):
    with pytest.raises(UserError, match="--scheduler must be a Dask scheduler's address"):
        analysis.sweep(Settings(), tmp_path / "sweep", scheduler=address)
    assert not list(tmp_path.iterdir())
