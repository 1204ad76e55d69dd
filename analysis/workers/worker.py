"""Worker processes, as the process that starts them sees them. serve.py is their other side.

A worker runs one job after another, so that TensorFlow is imported and a round is traced once.
It is a plain subprocess: `multiprocessing` would run a script with no `__main__` guard again.
"""

import contextlib
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Hashable, Mapping
from pathlib import Path
from typing import NamedTuple

import psutil

from tff_wide.errors import InstallError

_POLL_SECONDS = 0.1
_KEPT_WORKERS = 2  # pooled and federated cells split their threads differently


class Request(NamedTuple):
    """What a worker needs for a job, apart from the data.

    Attributes:
        folder: The cell's run folder, as an absolute path.
        work: A function and the cell's settings, by cloudpickle.
        cwd: What relative paths in the settings start from.
        path: The caller's `sys.path`, on which the modules that `work` names are found.
    """

    folder: Path
    work: bytes
    cwd: str
    path: tuple[str, ...]


class Job(NamedTuple):
    """A request and its data.

    Attributes:
        source: Names the data. A worker that holds it already is not sent it again.
        fetch: Gives the pickled `Source`.
        kind: Jobs of one kind share a traced round.
    """

    request: Request
    source: int
    fetch: Callable[[], bytes]
    kind: Hashable = None


class Lost(NamedTuple):
    """In place of a job's result: its process ended, or else it raised an unforeseen error."""

    reason: str
    ended: bool = True


class Crowded(NamedTuple):
    """In place of a job's result: it fits in memory only with at most `workers` at once."""

    workers: int


class Stopped(NamedTuple):
    """In place of a job's result: it was no longer wanted."""


class OtherThreads(NamedTuple):
    """In place of a job's result: the process has fixed other thread counts than it asks for."""


class Share(NamedTuple):
    """A worker's part of the machine: its default threads, and how many share how many GPUs."""

    threads: int
    workers: int = 1
    gpus: int = 1


class Worker:
    """A worker process. On Linux it is killed when the thread that made it ends."""

    def __init__(self, threads: int, environment: Mapping[str, str]) -> None:
        # Huge pages speed up products with wide weights; glibc reads this at start only.
        defaults = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
        self._process = subprocess.Popen(
            # -P keeps the current folder, with any tasks.py or analysis.py, off the path.
            [sys.executable, "-P", "-m", "analysis.workers.serve", str(os.getpid())],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**defaults, **os.environ, "OPENBLAS_NUM_THREADS": str(threads), **environment},
            # Ctrl-C reaches the sweep alone, which then closes its workers.
            process_group=0,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        self._source: int | None = None
        self._answers: queue.SimpleQueue[tuple[object, bool] | None] = queue.SimpleQueue()
        threading.Thread(target=self._listen, daemon=True).start()

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def run(self, job: Job, share: Share, wanted: Callable[[], bool]) -> object:
        """The job's result. The process is closed if it is spent, or once `wanted()` is false."""
        assert self._process.stdin
        source = None if job.source == self._source else job.fetch()
        self._source = job.source
        with contextlib.suppress(OSError):  # a dead worker is noticed below
            pickle.dump((job.request, share, source), self._process.stdin)
            self._process.stdin.flush()
        while wanted():
            with contextlib.suppress(queue.Empty):
                answer = self._answers.get(timeout=_POLL_SECONDS)
                result, spent = answer or (Lost(self._how_it_ended()), True)
                if spent:
                    self.close()
                if isinstance(result, InstallError):  # no fault of the job's
                    raise result
                return result
        self.close()
        return Stopped()

    def close(self) -> None:
        assert self._process.stdin
        if self.alive:
            with contextlib.suppress(psutil.Error):
                for child in psutil.Process(self._process.pid).children(recursive=True):
                    child.kill()
            self._process.kill()
            self._process.wait()
        with contextlib.suppress(OSError):
            self._process.stdin.close()

    def _listen(self) -> None:
        assert self._process.stdout
        with self._process.stdout as answers, contextlib.suppress(Exception):
            while True:
                self._answers.put(pickle.load(answers))
        self._answers.put(None)

    def _how_it_ended(self) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(10)
        self.close()
        if (status := self._process.returncode) >= 0:
            return f"Its process ended with status {status}."
        name = {known.value: known.name for known in signal.Signals}.get(-status, "a signal")
        hint = " If memory ran out, lower --workers." if name == "SIGKILL" else ""
        return f"Its process ended by {name}.{hint}"


class Slot:
    """Runs one job at a time, on workers that it starts and replaces as needed.

    Use it from one thread, which must live as long as the workers should.
    """

    def __init__(self, environment: Mapping[str, str] | None = None) -> None:
        self._environment = environment or {}
        self._workers: list[Worker] = []  # the last used comes first

    def start(self, share: Share) -> None:
        """Lets a worker import TensorFlow before its first job is ready."""
        if not any(worker.alive for worker in self._workers):
            self.close()
            self._workers = [Worker(share.threads, self._environment)]

    def run(self, job: Job, share: Share, wanted: Callable[[], bool]) -> object:
        for worker in self._workers:
            if worker.alive:
                result = worker.run(job, share, wanted)
                if not isinstance(result, OtherThreads):
                    self._workers.sort(key=lambda other: other is not worker)
                    return result
        kept = [worker for worker in self._workers if worker.alive][: _KEPT_WORKERS - 1]
        for worker in set(self._workers) - set(kept):
            worker.close()
        self._workers = [Worker(share.threads, self._environment), *kept]
        return self._workers[0].run(job, share, wanted)

    def close(self) -> None:
        while self._workers:
            self._workers.pop().close()
