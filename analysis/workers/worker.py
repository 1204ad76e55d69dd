"""Worker processes: how they are started and asked, and then how they answer.

A worker runs one job after another, so that TensorFlow is imported and a round is traced once.
It is a plain subprocess. Those of `multiprocessing` and loky cannot be started by a Dask worker
under its nanny, and loky's make way for a new one, traces and all, once they grow by 300 MB.
"""

import concurrent.futures
import contextlib
import gc
import importlib
import logging
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from typing import IO, Any, NamedTuple

import cloudpickle
import psutil
import threadpoolctl

from analysis.runs import identity, train
from analysis.workers.jobs import Job, Lost
from tff_wide import machine, reuse
from tff_wide.errors import InstallError
from tff_wide.storage.run_folder import RunFolder

POLL_SECONDS = 0.1
_KEPT_WORKERS = 2  # pooled and federated cells split their threads differently
_MOST_GROWTH = 10**9  # bytes, beyond which a worker makes way for a new one
_MOST_KEPT = 2**27  # bytes of models, from one job for the next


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
            [sys.executable, "-P", "-c", f"import {__name__} as w; w.serve({os.getpid()})"],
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
            if self.process.poll() is not None and hasattr(os, "killpg"):
                with contextlib.suppress(OSError):  # what it forked would keep the pipe open
                    os.killpg(self.process.pid, signal.SIGKILL)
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


class _Server:
    """What a worker process holds from one job to the next."""

    def __init__(self) -> None:
        self._backend = importlib.import_module("tff_wide.backend")
        self._threads: tuple[int, int] | None = None
        self._source, self._source_bytes = None, 0
        self._idle_bytes = psutil.Process().memory_info().rss
        gc.freeze()  # or each collection would go through TensorFlow's objects
        gc.set_threshold(machine.OBJECTS_PER_COLLECTION)
        reuse.allow(_MOST_KEPT)
        logging.basicConfig(handlers=[logging.NullHandler()], force=True)  # a cell has its own log
        for package in ("analysis", "tasks", "tff_wide"):
            logging.getLogger(package).setLevel(logging.INFO)
        terminal = logging.StreamHandler()  # what is wrong with a GPU cannot wait for the log
        terminal.setFormatter(logging.Formatter("warning: %(message)s"))
        logging.getLogger("tff_wide.backend").addHandler(terminal)

    def answer(self, job: Job, share: Share, source: bytes | None) -> Answer:
        os.chdir(job.cwd)
        # Last on the path, so that the user's files shadow nothing.
        sys.path += [entry for entry in job.path if entry not in sys.path]
        if source is not None:
            self._source, self._source_bytes = pickle.loads(source), len(source)
        work, settings = pickle.loads(job.work)
        stored = identity.stored_config(RunFolder(job.folder))
        if not (settings.threads or stored):
            settings = settings.replace(threads=share.threads)
        threads = train.thread_plan(settings, stored)
        if self._threads is None:  # TensorFlow fixes them once in a process
            self._threads = threads
            self._backend.configure(*threads)
            threadpoolctl.threadpool_limits(threads[0], "blas")
        if threads != self._threads:
            return Answer(Unsuited())
        began = time.monotonic()
        try:
            with machine.shared_by(share.workers, share.gpus):
                result = work(self._source, settings, job.folder)
        except machine.CrowdedError as error:
            result = Crowded(error.workers)
        return Answer(result, time.monotonic() - began, spent=self._has_grown(share))

    def _has_grown(self, share: Share) -> bool:
        """TensorFlow gives back little of what it took, and nothing on a GPU."""
        gc.collect()
        gc.freeze()  # the traces that are kept
        grown = psutil.Process().memory_info().rss - self._idle_bytes - self._source_bytes
        if (config := self._backend.tf.config).get_visible_devices("GPU"):
            grown = max(grown, config.experimental.get_memory_info("GPU:0")["peak"])
        return grown > min(_MOST_GROWTH, machine.memory_limit() / share.workers / 4)


def _listen(pipe: IO[bytes], messages: queue.SimpleQueue) -> None:
    """Ends the process, even in the middle of a job, once its parent is gone."""
    with contextlib.suppress(Exception):
        while True:
            messages.put(pickle.load(pipe))
    os._exit(0)


def serve(parent: int) -> None:
    """A worker's life: answers the pickled jobs on its standard input until that closes."""
    machine.die_with_parent(parent)
    # What a user's code reads or prints must not touch the pipes.
    pipe, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    messages: queue.SimpleQueue = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(pipe, messages), daemon=True).start()
    try:
        server = _Server()
        while True:
            answers.write(pickle.dumps(server.answer(*messages.get())))
            answers.flush()
    except Exception as error:  # the last answer: this process is not to be trusted any more
        lost = Lost(f"{type(error).__name__}: {error}\n\n{traceback.format_exc()}", ended=False)
        pickle.dump(Answer(error if isinstance(error, InstallError) else lost, spent=True), answers)
        answers.flush()
        threading.Event().wait()  # for the parent, which reads the answer after sending a job
