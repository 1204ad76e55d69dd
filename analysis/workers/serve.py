"""A worker process: answers the pickled jobs on its standard input until that closes."""

import contextlib
import gc
import importlib
import logging
import os
import pickle
import queue
import sys
import threading
import time
import traceback
from typing import IO

import psutil
import threadpoolctl

from analysis.runs import identity, train
from analysis.workers.jobs import Job, Lost
from analysis.workers.worker import Answer, Crowded, Share, Unsuited
from tff_wide import machine, reuse
from tff_wide.errors import InstallError
from tff_wide.storage.run_folder import RunFolder

_MOST_GROWTH = 10**9  # bytes, beyond which a worker makes way for a new one
_MOST_KEPT = 2**27  # bytes of models and batches, from one job for the next


class _Server:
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


def _serve(parent: int) -> None:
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


if __name__ == "__main__":
    _serve(int(sys.argv[1]))
