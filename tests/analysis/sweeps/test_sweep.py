import concurrent.futures
import contextlib
import shutil
import signal
import sys

import portpicker
import psutil
import pytest

import analysis
from analysis import Settings, UserError
from tests.helpers import all_gone, command, results_of, snapshot, started, wait_until
from tff_wide.storage.run_folder import RunFolder

GRID = {"width_factor": [1, 2], "partition": ["iid", "dirichlet"]}


@pytest.fixture(scope="module")
def settings(blobs):
    return Settings(
        dataset=blobs, batch_size=4, rounds=300, eval_every=50, checkpoint_every=20, threads=1
    )


@pytest.fixture(scope="module")
def serial(settings, tmp_path_factory, borrowing):
    folder = tmp_path_factory.mktemp("serial")
    with borrowing():
        assert list(analysis.sweep(settings, folder, grid=GRID).values()) == ["finished"] * 4
    return folder


def all_results(folder):
    return {cell.name: results_of(cell) for cell in folder.iterdir() if cell.is_dir()}


def cells_under_way(folder):
    statuses = {
        path.parent: RunFolder(path.parent).status() for path in folder.glob("*/status.json")
    }
    return [path for path, s in statuses.items() if s.state == "running" and s.round > 0]


def test_the_splits_of_a_seed_share_their_initial_weights(serial):
    iid, skewed = (serial / f"width_factor=2,partition={name},seed=0" for name in GRID["partition"])
    assert results_of(iid) != results_of(skewed)
    first, second = (analysis.load_sweep(cell).iloc[0] for cell in (iid, skewed))
    assert first["train_loss"] == second["train_loss"]


def test_only_new_cells_run_however_the_grid_is_written(settings, serial, tmp_path, one_worker):
    folder = shutil.copytree(serial, tmp_path / "sweep")
    before = snapshot(folder)
    with pytest.raises(UserError, match="--local_steps is 2 here and 5 there"):
        analysis.sweep(settings.replace(local_steps=2), folder, grid=GRID)
    assert snapshot(folder) == before

    states = analysis.sweep(
        settings.replace(partition="iid"),
        folder,
        grid={"algorithm": ["fedavg"], "width_factor": [1, 3]},
    )
    assert list(states) == [
        "width_factor=1,partition=iid,seed=0",
        "algorithm=fedavg,width_factor=3,seed=0",
    ]
    del before[folder / "sweep.json"]
    assert before.items() <= snapshot(folder).items()
    assert analysis.load_sweep(folder)["run"].nunique() == 5


@pytest.mark.slow
def test_failed_cells_are_recorded_and_stop_no_other(settings, tmp_path, undrawn, one_worker):
    fragile = settings.replace(model="tests.user_models:fragile", loss="mse", rounds=2)
    grid = {"width_factor": [3, 2, 1], "learning_rate": [1e9, 0.1]}
    states = analysis.sweep(fragile, tmp_path, grid=grid)
    assert list(states.values()) == ["crashed"] * 4 + ["diverged", "finished"]
    result = analysis.report(tmp_path)
    assert "5 of 6 runs did not finish and are in no average." in result.findings
    assert all(
        text in result.path.read_text()
        for text in ("SIGKILL", "&lt;b&gt;no such width", "diverged at round 1")
    )


@pytest.mark.slow
def test_ctrl_c_leaves_no_process_and_the_sweep_resumes(settings, serial, tmp_path):
    flags = [
        f"--{name}={value}"
        for name, value in vars(settings).items()
        if value != getattr(Settings, name)
    ]
    flags += [f"--grid={name}={','.join(map(str, values))}" for name, values in GRID.items()]
    with started(command("sweep", *flags, "--workers=2", f"--output_dir={tmp_path}")) as process:
        wait_until(lambda: cells_under_way(tmp_path))
        children = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 130
        assert len(children) == 2 and all_gone(children)
        assert "Traceback" not in process.stderr.read()
    analysis.sweep(settings, tmp_path, grid=GRID, workers=2)
    assert all_results(tmp_path) == all_results(serial)


@pytest.mark.slow
def test_a_dask_cluster_gives_the_serial_results_though_a_worker_is_killed(
    settings, serial, tmp_path
):
    port, local = (
        portpicker.pick_unused_port(),
        ["--host=127.0.0.1", "--no-dashboard", "--dashboard-address=127.0.0.1:0"],
    )
    address = f"tcp://127.0.0.1:{port}"
    dask = [sys.executable, "-m", "dask"]
    with concurrent.futures.ThreadPoolExecutor() as pool, contextlib.ExitStack() as stack:
        stack.enter_context(started([*dask, "scheduler", f"--port={port}", *local]))
        worker = [*dask, "worker", address, "--nthreads=1", "--no-nanny", *local]
        workers = [psutil.Process(stack.enter_context(started(worker)).pid) for _ in range(2)]
        sweep = pool.submit(analysis.sweep, settings, tmp_path, grid=GRID, scheduler=address)

        def busy_worker():
            locks = {str(cell / ".lock") for cell in cells_under_way(tmp_path)}
            with contextlib.suppress(psutil.Error):
                for worker in workers:
                    if locks & {
                        f.path for child in worker.children(True) for f in child.open_files()
                    }:
                        return worker

        victim = wait_until(busy_worker)
        children = victim.children(recursive=True)
        victim.kill()
        assert all_gone(children)
        assert list(sweep.result(240).values()) == ["finished"] * 4
    assert all_results(tmp_path) == all_results(serial)
    assert any("Resuming" in log.read_text() for log in tmp_path.glob("*/log.txt"))


def test_a_run_and_a_sweep_cannot_share_a_folder(settings, serial, tmp_path):
    folder = shutil.copytree(serial, tmp_path / "sweep")
    before = snapshot(folder)
    with pytest.raises(UserError, match="holds a sweep"):
        analysis.train(settings, folder)
    with pytest.raises(UserError, match="holds a single run"):
        analysis.sweep(settings, folder / "width_factor=1,partition=iid,seed=0")
    assert snapshot(folder) == before
