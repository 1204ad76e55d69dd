"""What runs on a Dask cluster. Each worker thread hands its jobs to a process of its own."""

import functools
import os
import threading
import time

import distributed
from distributed.comm import get_address_host

from analysis.workers.worker import Job, Share, Slot
from tff_wide import machine

_SLOTS: dict[int, tuple[str, Slot]] = {}  # by thread, with the pool that it serves


def same(job: Job) -> Job:
    """Hides a job from Dask, which would take a tuple apart in search of tasks."""
    return job


def run_job(job: "functools.partial[Job]", token: str, pause: float) -> object:
    time.sleep(pause)
    worker, thread = distributed.get_worker(), threading.get_ident()
    task = worker.state.tasks[worker.get_current_task()]
    owner, slot = _SLOTS.get(thread, (token, Slot()))
    if owner != token:  # another sweep's modules may be stale
        slot.close()
    _SLOTS[thread] = token, slot

    def wanted() -> bool:
        """Dask cannot stop a task, but marks one whose client or scheduler is gone."""
        return task.state == "executing" and worker.status.name not in ("closing", "closed")

    return slot.run(job(), _share(worker), wanted)


def _share(worker: distributed.Worker) -> Share:
    """The worker's cores over its threads, or fewer where other workers crowd its host."""
    host = get_address_host(worker.address)
    threads = distributed.get_client().nthreads()
    on_host = sum(count for address, count in threads.items() if get_address_host(address) == host)
    of_host = max(1, (os.cpu_count() or 1) // max(1, on_host))
    return Share(min(machine.thread_share(worker.state.nthreads), of_host))


def dataset_prefix(client: str) -> str:
    return f"tff-wide-{client}-"


class DataLeavesWithItsClient(distributed.SchedulerPlugin):
    """A published dataset would outlive a client that is killed."""

    name, idempotent = "tff-wide-data", True

    def remove_client(self, scheduler: distributed.Scheduler, client: str) -> None:
        datasets = scheduler.extensions["publish"].datasets
        for name in [name for name in datasets if str(name).startswith(dataset_prefix(client))]:
            del datasets[name]


def fetch(name: str) -> bytes:
    return bytes(distributed.get_client().get_dataset(name))


def close_slots(token: str) -> None:
    for owner, slot in list(_SLOTS.values()):
        if owner == token:
            slot.close()
