"""The pool of a Dask cluster. Each thread of its workers hands jobs to a process of its own."""

import contextlib
import dataclasses
import functools
import logging
import math
import os
import pickle
import threading
import time
import warnings
from collections.abc import Iterator, Mapping

import cloudpickle
import distributed
from distributed.comm import get_address_host

from analysis.workers.jobs import BUSY, LOG, Ended, Job, Lost, Results, Sources
from analysis.workers.worker import POLL_SECONDS, Answer, Share, Slot
from tasks.source import Source
from tff_wide import machine
from tff_wide.errors import InstallError, UserError
from tff_wide.storage.run_folder import RunFolder, Status

_LOG = logging.getLogger(__name__)
# It tells of a lost scheduler with a traceback, where the pool has a message.
logging.getLogger("distributed.batched").setLevel(logging.WARNING)
_CONNECT_SECONDS, _PAUSE_SECONDS = 10, 2
_MOST_LOSSES = 4  # in a row without progress, as many as Dask allows
_GIVEN_UP = Lost("It lost worker after worker, and made no progress.")  # by Dask
_SLOTS: dict[tuple[str, int], Slot] = {}  # on a Dask worker: by the client, and the thread


@dataclasses.dataclass
class _Attempt:
    """A submitted job, and how far its folder had come by then."""

    name: str
    job: Job
    priority: int
    progress: tuple[int, int] = (0, 0)
    losses: int = 0
    pause: float = 0

    def measure(self) -> tuple[int, int]:
        """Returns the last checkpoint's round, and the log's size, which each start adds to."""
        folder, log = RunFolder(self.job.folder), self.job.folder / LOG
        reached = max(folder.status().round, folder.extension.status().round)
        return reached, log.stat().st_size if log.exists() else 0

    def goes_on_after(self, result: object) -> bool:
        """Whether to submit the job again."""
        if isinstance(result, Status) and result.code == BUSY:
            if not self.pause:
                _LOG.warning("%s Waiting for it, as it may be an earlier attempt.", result.message)
            self.pause = _PAUSE_SECONDS
            return True
        if not (isinstance(result, Lost) and result.ended):
            return False
        if (now := self.measure())[0] > self.progress[0]:
            self.losses = 0
        elif result is not _GIVEN_UP:
            self.losses += 1
        elif now != self.progress:  # otherwise it only waited on the workers that were lost
            self.losses = _MOST_LOSSES
        return self.losses < _MOST_LOSSES


class DaskPool:
    """The `Pool` of a scheduler's workers."""

    def __init__(self, address: str) -> None:
        self.sources, self._address = Sources(), address
        self._data: dict[int, tuple[object, distributed.Future]] = {}  # by the id of a source
        try:
            self._client = distributed.Client(
                address, timeout=_CONNECT_SECONDS, set_as_default=False
            )
        except Exception as error:
            raise UserError(f"--scheduler={address} cannot be reached: {error}") from error

    @property
    def size(self) -> int:
        return max(1, self._threads())

    def start(self, jobs: int) -> None:
        """The cluster starts its own workers."""

    def as_completed(self, jobs: Mapping[str, Job], deadline: float = math.inf) -> Results:
        attempts: dict[distributed.Future, _Attempt] = {}
        had_workers = True
        try:
            for index, (name, job) in enumerate(jobs.items()):
                attempts |= self._submit(_Attempt(name, job, -index))
            while attempts and time.monotonic() < deadline:
                if not (has_workers := self._threads() > 0) and had_workers:
                    _LOG.warning(
                        "The cluster at %s has no worker. Waiting for one; after Ctrl-C, the same "
                        "command resumes the sweep.",
                        self._address,
                    )
                had_workers = has_workers
                time.sleep(POLL_SECONDS)
                for future in [future for future in attempts if future.done()]:
                    attempt, answer = attempts.pop(future), self._answer(future)
                    future.release()  # or Dask would run it again when its worker is lost
                    if attempt.goes_on_after(answer.result):
                        attempts |= self._submit(attempt)
                    else:
                        yield Ended(attempt.name, answer.result, answer.seconds)
        finally:
            if attempts:
                with contextlib.suppress(UserError), self._connected():
                    self._client.cancel(list(attempts))
                self._end_processes()

    def close(self) -> None:
        self._end_processes()
        logger = logging.getLogger("distributed.client")
        was_disabled, logger.disabled = logger.disabled, True  # cutting a reconnection is logged
        try:
            self._client.close()
        finally:
            logger.disabled = was_disabled

    def _submit(self, attempt: _Attempt) -> dict[distributed.Future, _Attempt]:
        attempt.progress, source = attempt.measure(), attempt.job.source
        # In a partial, as Dask would take a tuple apart in search of tasks.
        run = functools.partial(
            _run, attempt.job._replace(source=None), self._client.id, attempt.pause
        )
        with self._connected(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            # A task, not scattered data: the scheduler keeps it, so no lost worker takes it along.
            if id(source) not in self._data or self._data[id(source)][1].status == "error":
                data = self._client.submit(pickle.loads, cloudpickle.dumps(source), pure=False)
                self._data[id(source)] = source, data
            data = self._data[id(source)][1]
            return {self._client.submit(run, data, pure=False, priority=attempt.priority): attempt}

    def _answer(self, future: distributed.Future) -> Answer:
        try:
            return future.result(_PAUSE_SECONDS)
        except distributed.KilledWorker:
            return Answer(_GIVEN_UP)
        except InstallError:
            raise
        except Exception as error:
            self._threads()  # a lost scheduler is no fault of the cell's
            # Unless the task failed, its result went with its worker, and the folder still has it.
            return Answer(Lost(f"Dask reported: {error!r}", ended=future.status != "error"))

    def _threads(self) -> int:
        with self._connected():
            return sum(self._client.nthreads().values())

    def _end_processes(self) -> None:
        with contextlib.suppress(UserError), self._connected():
            call = self._client.run, _close_slots, self._client.id
            self._client.sync(*call, on_error="ignore", callback_timeout=_CONNECT_SECONDS)

    @contextlib.contextmanager
    def _connected(self) -> Iterator[None]:
        try:
            if self._client.status != "running":
                raise ConnectionError
            yield
        except Exception as error:
            if not isinstance(error, OSError) and self._client.status == "running":
                raise
            raise UserError(
                f"The scheduler at {self._address} is gone. What was finished is kept: start it "
                "again and run the same command."
            ) from error


def _run(job: Job, client: str, pause: float, source: Source) -> Answer:
    """Runs a job from a thread of a Dask worker."""
    time.sleep(pause)
    worker, thread = distributed.get_worker(), threading.get_ident()
    task = worker.state.tasks[worker.get_current_task()]
    for owner, its_thread in list(_SLOTS):
        if its_thread == thread and owner != client:  # of a sweep that was killed
            _SLOTS.pop((owner, thread)).close()

    def stops() -> bool:
        """Dask cannot stop a task, but marks one whose client or scheduler is gone."""
        return task.state != "executing" or worker.status.name in ("closing", "closed")

    # The thread's share of its worker's cores, or fewer where other workers crowd the host.
    host, threads = get_address_host(worker.address), distributed.get_client().nthreads()
    on_host = sum(count for address, count in threads.items() if get_address_host(address) == host)
    of_host = max(1, (os.cpu_count() or 1) // max(1, on_host))
    share = Share(min(machine.thread_share(worker.state.nthreads), of_host))
    slot = _SLOTS.setdefault((client, thread), Slot({}))
    return slot.run(job._replace(source=source), share, stops)


def _close_slots(client: str) -> None:
    for (owner, _), slot in list(_SLOTS.items()):
        if owner == client:
            slot.close()
