"""What a pool of workers offers, the pool of local processes, and the choice of it or Dask."""

import concurrent.futures
import contextlib
import importlib.util
import logging
import math
import threading
import time
from collections.abc import Mapping
from typing import Protocol

from analysis.workers.jobs import Ended, Job, Results, Sources
from analysis.workers.worker import POLL_SECONDS, Answer, Crowded, Share, Slot
from tff_wide import fields, machine
from tff_wide.errors import UserError

_LOG = logging.getLogger(__name__)
_SCHEMES = ("tcp", "tls", "inproc", "ucx", "ws", "wss")  # Dask's own


class Pool(Protocol):
    """Workers that live across calls, and the data that was read for them."""

    sources: Sources

    @property
    def size(self) -> int:
        """How many jobs it runs at once."""

    def start(self, jobs: int) -> None:
        """Gets workers ready for this many jobs, without waiting for them."""

    def as_completed(self, jobs: Mapping[str, Job], deadline: float = ...) -> Results:
        """Yields each job as it ends.

        Jobs that are under way at the `time.monotonic()` of `deadline`, or when the generator is
        closed, are stopped and not yielded.
        """

    def close(self) -> None:
        """Ends the workers."""


class LocalPool:
    """Processes on this machine, among which its cores, memory and GPUs are shared."""

    def __init__(self, size: int) -> None:
        self.size, self.sources = size, Sources()
        self._slots = [Slot(environment) for environment in machine.deal_gpus(size)]
        self._kinds = dict.fromkeys(self._slots, "")  # of each slot's last job
        self._share = Share(machine.thread_share(size), size, max(1, len(machine.workers_gpus())))

    def start(self, jobs: int) -> None:
        for slot in self._slots[:jobs]:
            slot.start(self._share)

    def as_completed(self, jobs: Mapping[str, Job], deadline: float = math.inf) -> Results:
        waiting, share, stop = dict(jobs), self._share, threading.Event()
        running: dict[concurrent.futures.Future[Answer], tuple[Slot, str]] = {}
        crowded: dict[str, int] = {}  # how many like it fit in memory at once
        threads = concurrent.futures.ThreadPoolExecutor(self.size)
        try:
            while (waiting or running or crowded) and time.monotonic() < deadline:
                if not (waiting or running):
                    share = share._replace(workers=min(share.workers - 1, max(crowded.values())))
                    waiting, crowded = {name: jobs[name] for name in jobs if name in crowded}, {}
                    _LOG.info(
                        "%d cells fit in memory only %d at a time.", len(waiting), share.workers
                    )
                    for slot in self._slots[share.workers :]:
                        slot.close()
                busy = {slot for slot, _ in running.values()}
                for slot in self._slots[: share.workers]:
                    if waiting and slot not in busy:
                        name = self._choose(slot, waiting)
                        future = threads.submit(slot.run, waiting.pop(name), share, stop.is_set)
                        running[future] = slot, name
                for future in concurrent.futures.wait(
                    running, POLL_SECONDS, "FIRST_COMPLETED"
                ).done:
                    (_, name), answer = running.pop(future), future.result()
                    if isinstance(answer.result, Crowded):
                        crowded[name] = answer.result.workers
                    else:
                        yield Ended(name, answer.result, answer.seconds)
        finally:
            stop.set()
            threads.shutdown()

    def _choose(self, slot: Slot, waiting: Mapping[str, Job]) -> str:
        """Picks a job of the slot's last kind, or else of a kind that no other slot has traced."""
        cost = dict.fromkeys(self._kinds.values(), 2) | {self._kinds[slot]: 0}
        name = min(waiting, key=lambda name: cost.get(waiting[name].kind, 1))
        self._kinds[slot] = waiting[name].kind
        return name

    def close(self) -> None:
        for slot in self._slots:
            slot.close()


def open_pool(workers: int, scheduler: str | None) -> contextlib.closing[Pool]:
    """Returns a pool for a `with` block, whose workers start when they are first needed.

    Args:
        workers: The number of local processes.
        scheduler: The address of a Dask scheduler, or a Dask cluster, in place of local processes.
    """
    workers = fields.count("workers", workers)
    if not scheduler:
        return contextlib.closing(LocalPool(workers))
    if workers > 1:
        raise UserError(f"--workers must be 1 with --scheduler, not {workers}.")
    address = getattr(scheduler, "scheduler_address", scheduler)
    scheme, _, place = str(address).rpartition("://")
    if not (isinstance(address, str) and (scheme or "tcp") in _SCHEMES and place):
        raise UserError(
            f"--scheduler must be a Dask scheduler's address, as tcp://HOST:PORT, not {address!r}."
        )
    if importlib.util.find_spec("distributed") is None:
        raise UserError("--scheduler needs Dask: install tff-wide with its dask extra.")
    from analysis.workers.dask import DaskPool

    return contextlib.closing(DaskPool(address))
