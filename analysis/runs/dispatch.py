"""Hands a sweep's jobs to local workers or to a Dask cluster, and yields each as it ends."""

import concurrent.futures
import threading
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any

from analysis.runs import workers
from tff_wide.errors import UserError

Job = dict[str, Any]
_CONNECT_SECONDS = 10


def run_locally(jobs: Sequence[Job], processes: int, threads: int) -> Generator[Job, None, None]:
    started: list[workers.Worker] = []
    local, lock, stopping = threading.local(), threading.Lock(), threading.Event()

    def run(job: Job) -> Job:
        with lock:
            if stopping.is_set():
                return job
            if getattr(local, "worker", None) is None:
                local.worker = workers.Worker(threads)
                started.append(local.worker)
        if not local.worker.run(job) and not stopping.is_set():
            workers.record_error(Path(job["folder"]), "Its worker process was killed.")
            local.worker = None
        return job

    with concurrent.futures.ThreadPoolExecutor(processes) as pool:
        try:
            for future in concurrent.futures.as_completed([pool.submit(run, job) for job in jobs]):
                yield future.result()
        finally:
            with lock:
                stopping.set()
            for worker in started:
                worker.close()


def run_on_cluster(jobs: Sequence[Job], address: str) -> Generator[Job, None, None]:
    """Dask sends a lost worker's cell to another, where it resumes from its checkpoint."""
    try:
        import distributed
    except ImportError:
        raise UserError("--scheduler needs Dask: install tff-wide with its dask extra.") from None
    try:
        client = distributed.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise UserError(f"--scheduler={address} cannot be reached: {error}") from error
    with client:
        futures = {client.submit(workers.run_alone, job, pure=False): job for job in jobs}
        for future in distributed.as_completed(futures, loop=client.loop):
            if future.status != "finished":
                reason = future.exception() if future.status == "error" else future.status
                workers.record_error(Path(futures[future]["folder"]), f"Dask reported: {reason!r}")
            yield futures[future]
