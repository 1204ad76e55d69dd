"""Local workers: what they keep, when they are replaced, and that none is left behind."""

import logging
import os
import pickle
import subprocess
import sys
import threading
import time

import numpy as np
import pandas as pd
import psutil
import pytest

from analysis import Settings, UserError
from analysis.sweeps.sweep import run_cells
from analysis.workers import jobs
from analysis.workers.jobs import Job
from analysis.workers.pool import open_pool
from analysis.workers.worker import Answer, Crowded, Share, Worker
from tests.analysis.workers import parts
from tests.helpers import all_gone, snapshot, wait_until
from tests.user_models import plain
from tff_wide import machine
from tff_wide.fields import InMemory
from tff_wide.storage.run_folder import RunFolder, Status

ONE_THREAD = Settings(threads=1)
SOURCE = np.arange(3)


def ask(pool, work, folder, settings=ONE_THREAD):
    (ended,) = pool.as_completed({"job": jobs.pack(work, SOURCE, settings, folder)})
    return ended.result


def pid(source, settings, folder):
    return os.getpid()


def test_a_worker_lives_across_calls_and_keeps_its_data(pool, tmp_path):
    def work(source, settings, folder):
        print("Printing and reading disturb nothing.", sys.stdin.read())
        source.append("seen")
        return os.getpid(), len(source)

    job = jobs.pack(work, [], ONE_THREAD, tmp_path)
    asked = job, job, job._replace(source=[])
    pids, uses = zip(*(e.result for j in asked for e in pool.as_completed({"job": j})), strict=True)
    assert uses == (1, 2, 1) and len(set(pids) - {os.getpid()}) == 1


def test_a_refusal_keeps_its_code(pool, blobs, tmp_path):
    probed = Settings(dataset=blobs, width_factor="inf", eta0=1, probes="ntk", threads=1)
    job = jobs.pack(jobs.train_cell, pool.sources.of(probed), probed, tmp_path)
    ((_, status, _),) = pool.as_completed({"cell": job})
    assert (status.state, status.code) == ("crashed", "no_limit")
    assert RunFolder(tmp_path).outcome() == status


def test_a_function_beside_the_script_is_found_and_shadows_nothing(pool, tmp_path, monkeypatch):
    (tmp_path / "beside_the_script.py").write_text(
        "from tff_wide.backend import tf\n"
        "def build(k, shape, outputs):\n"
        "    return tf.keras.Sequential([tf.keras.layers.Dense(n) for n in (k, outputs)])\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    from beside_the_script import build

    table = pd.DataFrame({"x": np.arange(40.0), "kind": ["low"] * 20 + ["high"] * 20})
    settings = Settings(dataset=table, label_column="kind", clients=2, rounds=1, threads=1)
    cells = {
        "module": settings.replace(model=build),
        "closure": settings.replace(model=lambda k, shape, outputs: build(2 * k, shape, outputs)),
    }
    assert set(run_cells(cells, tmp_path / "sweep", pool).values()) == {"finished"}
    assert [RunFolder(tmp_path / "sweep" / name).config().width for name in cells] == [4, 8]
    assert all("Training" in (tmp_path / "sweep" / name / "log.txt").read_text() for name in cells)
    assert not any(b"cloudpickle" in content for content in snapshot(tmp_path / "sweep").values())


@pytest.mark.slow
def test_a_warm_worker_trains_each_part_as_it_stands_now(pool, blobs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "wrapper.py").write_text("from rule import scaled")
    settings, worker = parts.one_round(blobs), ask(pool, pid, tmp_path)

    def train(name, aggregator):
        cell = settings.replace(aggregator=aggregator)
        job = jobs.pack(jobs.train_cell, pool.sources.of(cell), cell, tmp_path / name)
        assert [ended.result for ended in pool.as_completed({name: job})] == [Status("finished", 1)]

    train("mean", "mean")
    for scale in (2, 3):  # the edit keeps the file's size
        (tmp_path / "rule.py").write_text(parts.SOURCE.format(scale))
        train(f"file-{scale}", "wrapper.py:scaled")
    train("closure", parts.closure(4))
    parts.assert_scaled(tmp_path, {"file-2": 2, "file-3": 3, "closure": 4})
    assert ask(pool, pid, tmp_path) == worker


def test_what_cannot_be_pickled_is_left_behind_or_refused(tmp_path):
    lock = threading.Lock()
    job = jobs.pack(pid, SOURCE, Settings(dataset=InMemory.of(lock)), tmp_path)
    assert str(pickle.loads(job.work)[1].dataset) == "<lock>"
    with pytest.raises(UserError, match="--model=<lambda> cannot be sent"):
        jobs.pack(pid, SOURCE, Settings(model=lambda *_: lock), tmp_path)
    with pytest.raises(UserError, match=r"^--aggregator=<lambda> cannot be sent"):
        jobs.pack(pid, SOURCE, Settings(model=plain, aggregator=lambda *_: lock), tmp_path)


def test_a_cell_gets_its_threads_and_a_grown_worker_is_replaced(pool, tmp_path):
    def threads(source, settings, folder):
        from tff_wide import backend

        return backend.configure(None), os.getpid()

    def grow(source, settings, folder):
        sys.kept = np.ones(130_000_000)
        return os.getpid()

    (one, first), (three, other) = (
        ask(pool, threads, tmp_path, Settings(threads=count)) for count in (1, 3)
    )
    assert (one, three) == ((1, 1), (3, 1))
    assert ask(pool, pid, tmp_path) == first != other
    assert ask(pool, grow, tmp_path, Settings(threads=3)) == other
    assert not psutil.pid_exists(other)


def test_at_its_deadline_a_cell_keeps_its_progress_or_else_is_stopped(pool, blobs, tmp_path):
    endless = Settings(dataset=blobs, rounds=10**7, threads=1)
    source, folder = pool.sources.of(endless), RunFolder(tmp_path)
    worker = psutil.Process(ask(pool, pid, tmp_path))

    def for_a_moment(source, settings, path):
        while not RunFolder(path).status().round:
            status = jobs.train_cell(source, settings, path, until=time.time() + 1)
        return status

    ((_, status, seconds),) = pool.as_completed(
        {"cell": jobs.pack(for_a_moment, source, endless, tmp_path)}
    )
    assert seconds >= 1
    assert status.state == "running" and folder.load().round == status.round > 0
    job = jobs.pack(jobs.train_cell, source, endless, tmp_path)
    assert not list(pool.as_completed({"cell": job}, deadline=time.monotonic() + 0.5))
    assert not worker.is_running() and not list(tmp_path.rglob("error.txt"))


def test_a_log_on_a_full_disk_prints_nothing(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    (tmp_path / "log.txt").symlink_to("/dev/full")
    with jobs._logging_to(tmp_path / "log.txt"):
        logging.getLogger("analysis").warning("lost")
    assert capsys.readouterr().err == ""


def test_a_closed_pipe_ends_a_busy_worker_beside_a_users_tasks_py(tmp_path, monkeypatch):
    """The parent lives on, so this is the way out on platforms with no death signal."""
    for name in ("tasks.py", "analysis.py"):
        (tmp_path / name).write_text("raise SystemExit('shadowed')")
    monkeypatch.chdir(tmp_path)

    def hang(source, settings, folder):
        (folder / "begun").touch()
        time.sleep(600)

    def close_once_begun():
        if (tmp_path / "begun").exists():
            worker.process.stdin.close()
        return False

    worker = Worker(1, {})
    answer = worker.run(jobs.pack(hang, SOURCE, ONE_THREAD, tmp_path), Share(1), close_once_begun)
    assert (tmp_path / "begun").exists()
    assert answer.result.reason == "Its process ended with status 0."


@pytest.mark.parametrize("death_signal", [True, False])
def test_no_worker_outlives_a_killed_parent(death_signal, tmp_path):
    if not death_signal:
        (tmp_path / "sitecustomize.py").write_text(
            "from tff_wide import machine\nmachine.die_with_parent = lambda parent: None\n"
        )
    script = (
        "from analysis.workers.pool import open_pool\n"
        "with open_pool(1, None) as pool:\n    pool.start(1)\n    input()"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    with subprocess.Popen(
        [sys.executable, "-c", script], stdin=subprocess.PIPE, env=environment
    ) as parent:
        (worker,) = wait_until(psutil.Process(parent.pid).children)
        wait_until(lambda: os.readlink(f"/proc/{worker.pid}/fd/0") == os.devnull)
        parent.kill()
        assert all_gone([worker])


class FakeSlot:
    """Answers at once. A job's `source` is how many like it fit in memory together."""

    def __init__(self, environment):
        self.environment, self.ran = environment, []

    def run(self, job, share, stops):
        if share.workers > job.source:
            return Answer(Crowded(job.source))
        self.ran.append(job.kind)
        time.sleep(0.02)
        return Answer(share.workers)

    def close(self):
        pass


def fake_job(fitting, kind="any"):
    return Job(None, b"", fitting, kind, "", [])


@pytest.fixture
def faked(monkeypatch):
    monkeypatch.setattr("analysis.workers.pool.Slot", FakeSlot)


def test_cells_stay_with_the_worker_of_their_kind(faked):
    todo = {f"{kind}{i}": fake_job(9, kind) for i in range(3) for kind in "ab"}
    with open_pool(1, None) as pool:
        assert [ended.name for ended in pool.as_completed(todo)] == [
            "a0",
            "a1",
            "a2",
            "b0",
            "b1",
            "b2",
        ]
    with open_pool(2, None) as pool:
        list(pool.as_completed(dict(sorted(todo.items()))))
        assert [slot.ran[0] for slot in pool._slots] == ["a", "b"]


def test_cells_too_large_to_share_the_memory_run_with_fewer_beside_them(faked):
    todo = {"huge": fake_job(1), "large": fake_job(2), "small": fake_job(9)}
    with open_pool(4, None) as pool:
        assert [ended[:2] for ended in pool.as_completed(todo)] == [
            ("small", 4),
            ("large", 2),
            ("huge", 1),
        ]


def test_each_worker_sees_one_gpu(faked, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,1")
    monkeypatch.setattr(machine, "_installed_gpus", tuple)
    with open_pool(3, None) as pool:
        assert [slot.environment["CUDA_VISIBLE_DEVICES"] for slot in pool._slots] == ["3", "1", "3"]


def test_a_killed_worker_is_lost_at_once_though_its_fork_holds_the_pipe(tmp_path):
    def work(source, settings, folder):
        if child := os.fork():
            (folder / "child").write_text(str(child))
            os.kill(os.getpid(), 9)
        time.sleep(600)

    with open_pool(1, None) as pool:
        assert "SIGKILL" in ask(pool, work, tmp_path).reason
    child = int((tmp_path / "child").read_text())
    assert not psutil.pid_exists(child) or all_gone([psutil.Process(child)])
