import contextlib
import json
import os
import random
import signal
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest

from analysis import Settings
from tests.helpers import all_gone, command, results_of, run_binary, started, wait_until
from tff_wide.storage.run_folder import RunFolder

# Starts `train` in a new process for each line, without the import's seconds.
FORKING = """
import gc, json, os, sys
import analysis.runs.probes, tff_wide.training.loop
gc.freeze()
for line in sys.stdin:
    settings, folder = json.loads(line)
    if (child := os.fork()) == 0:
        analysis.train(analysis.Settings(**settings), folder)
        os._exit(0)
    print(child, flush=True)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
"""


@pytest.mark.slow
def test_twenty_kills_at_random_moments_change_nothing(tmp_path):
    settings = Settings(
        model="cnn",  # on digits, whose flat background makes ties in pooling
        width_factor=1,
        augment=True,
        train_per_class=6,
        test_per_class=2,
        algorithm="scaffold",
        partition="dirichlet",
        clients=4,
        clients_per_round=2,
        local_steps=2,
        batch_size=4,
        rounds=10**6,
        eval_every=3,
        checkpoint_every=2,
    )
    killed, rng, rounds = RunFolder(tmp_path / "killed"), random.Random(0), []
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", FORKING], **pipes) as server:

        def start(folder):
            print(json.dumps([vars(settings), str(folder)]), file=server.stdin, flush=True)
            return psutil.Process(int(server.stdout.readline()))

        for attempt in range(20):
            reached, run = killed.status().round, start(killed.path)
            try:
                if attempt % 2:  # during training; the others are during set-up and restoring
                    wait_until(lambda reached=reached: killed.status().round > reached)
                time.sleep(rng.uniform(0, 0.1 if attempt % 2 else 1.2))
            finally:
                run.kill()
            assert int(server.stdout.readline()) == -signal.SIGKILL
            rounds.append(killed.status().round)
        settings = settings.replace(rounds=killed.reached() + 5)
        for name in ("killed", "whole"):
            start(tmp_path / name)
            assert int(server.stdout.readline()) == 0
    assert len(set(rounds)) >= 10 and killed.is_whole()
    assert results_of(killed.path) == results_of(tmp_path / "whole")


@contextlib.contextmanager
def training(blobs, folder, *flags):
    flags = f"--dataset={blobs}", "--rounds=1000000", "--checkpoint_every=1", *flags
    with started(command("train", *flags, f"--output_dir={folder}")) as process:
        wait_until(lambda: RunFolder(folder).status().round > 0)
        yield process, psutil.Process(process.pid)


def test_the_graph_runtime_opens_no_port_and_starts_no_process(blobs, tmp_path):
    with training(blobs, tmp_path) as (_, process):
        assert (process.net_connections(), process.children()) == ([], [])


@pytest.mark.parametrize(("sent", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
@pytest.mark.tff
def test_the_native_worker_dies_with_its_run(blobs, tmp_path, sent, status):
    with training(blobs, tmp_path, "--runtime=native") as (run, process):
        (worker,) = process.children()
        os.kill(run.pid, sent)
        assert run.wait(30) == status
        assert all_gone([worker])
        assert "Traceback" not in run.stderr.read()


@pytest.mark.tff
def test_a_dead_native_worker_gives_an_error(blobs, tmp_path):
    with training(blobs, tmp_path, "--runtime=native") as (run, process):
        process.children()[0].kill()
        assert run.wait(30) == 2
        errors = run.stderr.read()
    assert "worker died" in errors and "Traceback" not in errors


@pytest.mark.tff
def test_the_native_worker_ends_after_an_exception():
    from tff_wide.runtimes import native

    before = set(psutil.Process().children())
    with pytest.raises(ZeroDivisionError), native.worker_context():
        (worker,) = set(psutil.Process().children()) - before
        raise ZeroDivisionError
    assert not worker.is_running()


def test_a_tensorflow_that_cannot_be_imported_gives_one_message(blobs, tmp_path):
    (tmp_path / "tensorflow.py").write_text("raise AttributeError('it needs another NumPy')")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    for name, *more in (["train"], ["sweep", "--seeds=3", "--workers=2"], ["study"]):
        flags = f"--dataset={blobs}", f"--output_dir={tmp_path / name}", *more
        errors = run_binary(name, *flags, status=2, env=environment).stderr
        assert errors.count("another NumPy") == 1 and f"numpy {np.__version__}" in errors
        assert len(errors.splitlines()) < 10
    assert not list(tmp_path.rglob("error.txt"))


@pytest.mark.slow
def test_ctrl_c_always_stops_a_compiled_run(tmp_path):
    script = """
import analysis, os, signal, threading
from tff_wide.storage.run_folder import RunFolder

def interrupt(folder, delay):
    while not RunFolder(folder).status().round:
        threading.Event().wait(0.01)
    threading.Timer(delay, os.kill, [os.getpid(), signal.SIGINT]).start()

settings = analysis.Settings(threads=2, width_factor=2, train_per_class=100, test_per_class=2)
for i in range(6):
    threading.Thread(target=interrupt, args=[str(i), i / 70]).start()
    try:
        analysis.train(settings.replace(rounds=3000, eval_every=100, checkpoint_every=100), str(i))
    except KeyboardInterrupt:
        print(RunFolder(str(i)).config().compiled)
"""
    with started([sys.executable, "-c", f"import os; os.chdir({str(tmp_path)!r}){script}"]) as run:
        stopped, errors = run.communicate(timeout=300)
    assert stopped.split() == ["True"] * 6, errors
