"""The pool of local processes."""

import concurrent.futures
import logging
import math
import threading
import time
from collections.abc import Hashable, Mapping

from analysis.workers.pool import POLL_SECONDS, Pool, Results
from analysis.workers.worker import Crowded, Job, Share, Slot
from tff_wide import machine

_LOG = logging.getLogger(__name__)


class LocalPool(Pool):
    """Processes on this machine, among which its cores, memory and GPUs are shared."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self._slots = [Slot(environment) for environment in machine.deal_gpus(size)]
        self._threads = [concurrent.futures.ThreadPoolExecutor(1) for _ in range(size)]
        self._kinds: list[Hashable] = [None] * size
        self._share = Share(machine.thread_share(size), size, max(1, len(machine.workers_gpus())))

    @property
    def size(self) -> int:
        return len(self._slots)

    def start(self, jobs: int) -> None:
        for thread, slot in zip(self._threads[:jobs], self._slots, strict=False):
            thread.submit(slot.start, self._share)

    def run(self, jobs: Mapping[str, Job], deadline: float = math.inf) -> Results:
        workers = self.size
        while jobs:
            crowded = {}
            passing = self._run_on(workers, dict(jobs), deadline)
            try:
                for name, result in passing:
                    if isinstance(result, Crowded):
                        crowded[name] = result.workers
                    else:
                        yield name, result
            finally:
                passing.close()
            jobs = {name: job for name, job in jobs.items() if name in crowded}
            if jobs:
                workers = min(workers - 1, max(crowded.values()))
                _LOG.info("%d cells fit in memory only %d at a time.", len(jobs), workers)
                for thread, slot in zip(
                    self._threads[workers:], self._slots[workers:], strict=True
                ):
                    thread.submit(slot.close).result()

    def _run_on(self, workers: int, waiting: dict[str, Job], deadline: float) -> Results:
        running: dict[concurrent.futures.Future[object], tuple[int, str]] = {}
        share, stopping = self._share._replace(workers=workers), threading.Event()
        try:
            while (waiting or running) and (left := deadline - time.monotonic()) > 0:
                busy = {index for index, _ in running.values()}
                for index in [i for i in range(workers) if i not in busy][: len(waiting)]:
                    name = self._choose(index, waiting)
                    job = waiting.pop(name)
                    self._kinds[index] = job.kind
                    future = self._threads[index].submit(
                        self._slots[index].run, job, share, lambda: not stopping.is_set()
                    )
                    running[future] = index, name
                done, _ = concurrent.futures.wait(
                    running, min(left, POLL_SECONDS), concurrent.futures.FIRST_COMPLETED
                )
                for future in done:
                    yield running.pop(future)[1], future.result()
        finally:
            stopping.set()
            concurrent.futures.wait(running)

    def _choose(self, index: int, waiting: Mapping[str, Job]) -> str:
        """A job of the worker's last kind, or else of a kind that no other worker has."""

        def cost(name: str) -> int:
            kind = waiting[name].kind
            if kind == self._kinds[index]:
                return 0
            return 2 if kind in self._kinds else 1

        return min(waiting, key=cost)

    def close(self) -> None:
        for thread, slot in zip(self._threads, self._slots, strict=True):
            thread.submit(slot.close)
        for thread in self._threads:
            thread.shutdown()
