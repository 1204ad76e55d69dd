"""What every pool of workers offers, and the pool of local processes."""

import abc
import concurrent.futures
import logging
import math
import threading
import time
from collections.abc import Generator, Hashable, Mapping

from analysis.runs.sources import Sources
from analysis.runs.workers import Crowded, Job, Share, Slot
from tff_wide import machine

_LOG = logging.getLogger(__name__)
POLL_SECONDS = 0.2

Results = Generator[tuple[str, object], None, None]


class Pool(abc.ABC):
    """Workers that live across calls.

    Attributes:
        sources: The data sets that its cells have read.
        known: Answers that its workers have given and that need not be asked for again.
    """

    def __init__(self) -> None:
        self.sources = Sources()
        self.known: dict[Hashable, object] = {}

    @property
    @abc.abstractmethod
    def size(self) -> int:
        """How many cells it runs at once."""

    @abc.abstractmethod
    def start(self, jobs: int) -> None:
        """Gets workers ready for this many jobs, without waiting for them."""

    @abc.abstractmethod
    def run(
        self, jobs: Mapping[str, Job], deadline: float = math.inf, in_order: bool = True
    ) -> Results:
        """Yields each job's name and result, or `Lost`, as it ends.

        Jobs that are under way at the `time.monotonic()` of `deadline`, or when the generator is
        closed, are stopped and not yielded. Without `in_order`, a worker stays with one kind.
        """

    @abc.abstractmethod
    def close(self) -> None:
        """Ends the workers."""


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

    def run(
        self, jobs: Mapping[str, Job], deadline: float = math.inf, in_order: bool = True
    ) -> Results:
        workers = self.size
        while jobs:
            crowded = {}
            passing = self._run_on(workers, dict(jobs), deadline, in_order)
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

    def _run_on(
        self, workers: int, waiting: dict[str, Job], deadline: float, in_order: bool
    ) -> Results:
        running: dict[concurrent.futures.Future[object], tuple[int, str]] = {}
        share, stopping = self._share._replace(workers=workers), threading.Event()
        try:
            while (waiting or running) and (left := deadline - time.monotonic()) > 0:
                busy = {index for index, _ in running.values()}
                for index in [i for i in range(workers) if i not in busy][: len(waiting)]:
                    name = next(iter(waiting)) if in_order else self._choose(index, waiting)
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
