"""Worker processes, as the process that starts them sees them. serve.py is their other side.

A worker runs one job after another, so that TensorFlow is imported and a round is traced once.
It is a plain subprocess. Those of `multiprocessing` and loky cannot be started by a Dask worker
under its nanny, and take over a `sys.path` on which a user's tasks.py may hide ours.
"""

import concurrent.futures
import contextlib
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import cloudpickle
import psutil

from analysis.workers.jobs import Job, Lost
from tff_wide.errors import InstallError

__all__ = ["Job", "Lost"]  # MOVED
POLL_SECONDS = 0.1
_KEPT_WORKERS = 2  # pooled and federated cells split their threads differently


class Share(NamedTuple):
    """A worker's part of the machine: its default threads, and how many share how many GPUs."""

    threads: int
    workers: int = 1
    gpus: int = 1


class Answer(NamedTuple):
    """A job's result, its seconds, and whether the worker must now make way for a new one."""

    result: object
    seconds: float = 0.0
    spent: bool = False


class Crowded(NamedTuple):
    """In place of a job's result: it fits in memory only with at most `workers` at once."""

    workers: int


class Unsuited:
    """In place of a job's result: it needs another process, as it asks for other threads."""


class Worker:
    """A worker process, and the thread that talks to it. On Linux it dies with that thread."""

    def __init__(self, threads: int, environment: Mapping[str, str]) -> None:
        # Huge pages speed up products with wide weights; glibc reads this at start only.
        defaults = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
        self._source: object = None
        self._thread = concurrent.futures.ThreadPoolExecutor(1)
        self.process: Any = self._thread.submit(
            subprocess.Popen,
            # -P keeps the current folder, with any tasks.py or analysis.py, off the path.
            [sys.executable, "-P", "-m", "analysis.workers.serve", str(os.getpid())],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**defaults, **os.environ, "OPENBLAS_NUM_THREADS": str(threads), **environment},
            # Ctrl-C reaches the sweep alone, which then closes its workers.
            process_group=0,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        ).result()

    def run(self, job: Job, share: Share, stops: Callable[[], bool]) -> Answer:
        """Returns the job's answer. The process is killed once `stops()` is true."""
        source = None if job.source is self._source else cloudpickle.dumps(job.source)
        self._source = job.source
        exchange = self._thread.submit(self._exchange, (job._replace(source=None), share, source))
        while not (stops() or exchange.done()):
            concurrent.futures.wait([exchange], POLL_SECONDS)
        if not exchange.done() or exchange.result().spent:
            self.close()
        if isinstance(error := exchange.result().result, InstallError):  # no fault of the job's
            raise error
        return exchange.result()

    def _exchange(self, message: object) -> Answer:
        with contextlib.suppress(OSError, EOFError, pickle.UnpicklingError):
            pickle.dump(message, self.process.stdin)
            self.process.stdin.flush()
            return pickle.load(self.process.stdout)
        status = self.process.wait()
        how = {-known: f"by {known.name}" for known in signal.Signals}.get(status)
        hint = " If memory ran out, lower --workers." if how == "by SIGKILL" else ""
        reason = f"Its process ended {how or f'with status {status}'}.{hint}"
        return Answer(Lost(reason), spent=True)

    def close(self) -> None:
        """Kills the process, and those that it started."""
        if self.process.poll() is None:
            with contextlib.suppress(psutil.Error):
                for child in psutil.Process(self.process.pid).children(recursive=True):
                    child.kill()
            self.process.kill()
        self._thread.shutdown()
        with contextlib.suppress(OSError), self.process:  # closes the pipes, and waits
            pass


class Slot:
    """Runs one job at a time, on workers that it starts and replaces as needed."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self._environment = environment
        self._workers: list[Worker] = []  # the last used comes first

    def start(self, share: Share) -> None:
        """Lets a worker import TensorFlow before its first job is ready."""
        if not self._workers:
            self._workers.append(Worker(share.threads, self._environment))

    def run(self, job: Job, share: Share, stops: Callable[[], bool]) -> Answer:
        for worker in [worker for worker in self._workers if worker.process.poll() is None]:
            answer = worker.run(job, share, stops)
            if not isinstance(answer.result, Unsuited):
                self._workers.sort(key=lambda other: other is not worker)
                return answer
        self._workers.sort(key=lambda worker: worker.process.poll() is not None)
        self.close(keep=_KEPT_WORKERS - 1)
        self._workers.insert(0, Worker(share.threads, self._environment))
        return self._workers[0].run(job, share, stops)

    def close(self, keep: int = 0) -> None:
        while len(self._workers) > keep:
            self._workers.pop().close()
