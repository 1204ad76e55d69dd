"""A worker process: answers pickled requests on its standard input until that closes."""

import contextlib
import gc
import importlib
import logging
import os
import pickle
import queue
import sys
import threading
import traceback
from typing import IO

import psutil

from analysis.workers.worker import Crowded, Lost, OtherThreads, Request, Share
from tff_wide import machine, reuse
from tff_wide.errors import InstallError

_MOST_GROWTH = 10**9  # bytes, beyond which a worker makes way for a new one
_MOST_KEPT = 2**27

Message = tuple[Request, Share, bytes | None]


class _Server:
    def __init__(self) -> None:
        self._threads: tuple[int, int] | None = None
        self._source: object = None
        self._source_bytes = 0
        self._idle_bytes = psutil.Process().memory_info().rss

    def answer(self, request: Request, share: Share, source: bytes | None) -> tuple[object, bool]:
        """The job's result, and whether this process should be replaced."""
        try:
            os.chdir(request.cwd)
            # Last on the path, so that the user's files shadow nothing.
            sys.path += [entry for entry in request.path if entry not in sys.path]
            if source is not None:
                self._source, self._source_bytes = pickle.loads(source), len(source)
            with machine.shared_by(share.workers, share.gpus):
                return self._work(request, share), self._has_grown(share)
        except machine.CrowdedError as error:
            return Crowded(error.workers), False
        except Exception as error:
            reason = f"{type(error).__name__}: {error}\n\n{traceback.format_exc()}"
            return Lost(reason, ended=False), True

    def _work(self, request: Request, share: Share) -> object:
        import threadpoolctl

        from analysis.runs import identity, train
        from tff_wide import backend
        from tff_wide.storage.run_folder import RunFolder

        function, settings = pickle.loads(request.work)
        stored = identity.stored_config(RunFolder(request.folder))
        if not (settings.threads or stored):
            settings = settings.replace(threads=share.threads)
        threads = train.thread_plan(settings, stored)
        if self._threads is None:
            self._threads = threads
            backend.configure(*threads)
            threadpoolctl.threadpool_limits(threads[0], "blas")
        if threads != self._threads:
            return OtherThreads()
        return function(self._source, settings, request.folder)

    def _has_grown(self, share: Share) -> bool:
        """TensorFlow gives back little of what it took, and nothing on a GPU."""
        from tff_wide.backend import tf

        gc.collect()
        gc.freeze()  # or each collection would go through all the traces that are kept
        grown = psutil.Process().memory_info().rss - self._idle_bytes - self._source_bytes
        if tf.config.get_visible_devices("GPU"):
            grown = max(grown, tf.config.experimental.get_memory_info("GPU:0")["peak"])
        return grown > min(_MOST_GROWTH, machine.memory_limit() / share.workers / 4)


def _listen(pipe: IO[bytes], messages: "queue.SimpleQueue[Message]") -> None:
    """Ends the process, even in the middle of a job, once its parent is gone."""
    with contextlib.suppress(Exception):
        while True:
            messages.put(pickle.load(pipe))
    os._exit(0)


def _serve(parent: int) -> None:
    machine.die_with_parent(parent)
    # What a user's model reads or prints must not touch the pipes.
    pipe, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    messages: queue.SimpleQueue[Message] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(pipe, messages), daemon=True).start()

    gc.disable()  # until the libraries' objects are frozen, which keeps `_has_grown` quick
    try:
        for module in ("tff_wide.training.loop", "analysis.runs.probes", "analysis.workers.jobs"):
            importlib.import_module(module)
    except InstallError as error:
        messages.get()
        pickle.dump((error, True), answers)
        answers.flush()
        os._exit(1)
    logging.basicConfig(handlers=[logging.NullHandler()], force=True)  # until a cell has a log
    terminal = logging.StreamHandler()  # what is wrong with a GPU cannot wait for the log
    terminal.setFormatter(logging.Formatter("warning: %(message)s"))
    logging.getLogger("tff_wide.backend").addHandler(terminal)
    gc.freeze()
    gc.set_threshold(machine.OBJECTS_PER_COLLECTION)
    gc.enable()
    reuse.allow(_MOST_KEPT)
    server = _Server()
    while True:
        pickle.dump(server.answer(*messages.get()), answers)
        answers.flush()


if __name__ == "__main__":
    _serve(int(sys.argv[1]))
