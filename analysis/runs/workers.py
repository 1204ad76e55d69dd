"""Runs each cell of a sweep in a process of its own, so it can crash alone and frees its memory.

A worker imports TensorFlow once, runs nothing itself, and forks for each cell. Jobs and answers
are lines of JSON on its standard input and output.
"""

import contextlib
import importlib
import json
import logging
import os
import signal
import subprocess
import sys
import traceback
from pathlib import Path
from typing import Any

from analysis.runs.training import train
from analysis.settings import Settings
from tff_wide import machine
from tff_wide.errors import DivergedError, UserError
from tff_wide.storage.run_folder import ERROR, RunFolder

_RECORDED = 1  # the exit status of a cell that wrote its own error file


def job(settings: Settings, folder: Path) -> dict[str, Any]:
    """A cell as plain data. Relative paths in its settings are relative to the current folder."""
    return {"settings": vars(settings), "folder": str(folder.resolve()), "cwd": str(Path.cwd())}


class Worker:
    """A worker process. It is killed when the thread that made it ends, if not before."""

    def __init__(self, threads: int | None = None) -> None:
        # Huge pages speed up products with wide weights; glibc reads this at start only.
        environment = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1", **os.environ}
        if threads:
            environment["OPENBLAS_NUM_THREADS"] = str(threads)
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(os.getpid())],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=environment,
            process_group=0,  # Ctrl-C reaches the sweep alone, which then closes its workers
        )

    def run(self, job: dict[str, Any]) -> bool:
        """Runs a cell, whose outcome is in its folder. False means that this worker is gone."""
        assert self._process.stdin and self._process.stdout
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps(job), file=self._process.stdin, flush=True)
        return bool(self._process.stdout.readline())

    def close(self) -> None:
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()


def run_alone(job: dict[str, Any]) -> None:
    """Runs a cell on a worker of its own. This is the task that goes to a Dask cluster."""
    with contextlib.closing(Worker(job["settings"]["threads"])) as worker:
        if not worker.run(job):
            record_error(Path(job["folder"]), "Its worker process was killed.")


def record_error(folder: Path, message: str) -> None:
    RunFolder(folder).record_error(message)


def _run_cell(job: dict[str, Any]) -> int:
    folder = Path(job["folder"])
    try:
        os.chdir(job["cwd"])
        folder.mkdir(parents=True, exist_ok=True)
        (folder / ERROR).unlink(missing_ok=True)
        logging.basicConfig(filename=folder / "log.txt", format="%(message)s", force=True)
        for package in ("analysis", "tasks", "tff_wide"):
            logging.getLogger(package).setLevel(logging.INFO)
        with contextlib.suppress(DivergedError):  # status.json says so
            train(Settings(**job["settings"]), folder)
        return 0
    except UserError as error:
        record_error(folder, str(error))
    except Exception as error:
        record_error(folder, f"{type(error).__name__}: {error}\n\n{traceback.format_exc()}")
    return _RECORDED


def _serve(parent: int) -> None:
    machine.die_with_parent(parent)
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # what a user's model prints must not be taken for an answer
    for module in ("analysis.runs.probes", "tff_wide.training.loop"):
        importlib.import_module(module)
    for line in sys.stdin:
        cell, worker = json.loads(line), os.getpid()
        if (child := os.fork()) == 0:
            status = _RECORDED + 1
            try:
                machine.die_with_parent(worker)
                status = _run_cell(cell)
            finally:
                os._exit(status)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if status not in (0, _RECORDED):
            how = f"by {signal.Signals(-status).name}" if status < 0 else f"with status {status}"
            hint = " If memory ran out, lower --workers." * (status == -signal.SIGKILL)
            record_error(Path(cell["folder"]), f"Its process ended {how}.{hint}")
        print(status, file=answers, flush=True)


if __name__ == "__main__":
    _serve(int(sys.argv[1]))
