"""The pool of a Dask cluster."""

import contextlib
import dataclasses
import functools
import logging
import math
import queue
import time
import uuid
from collections.abc import Iterator, Mapping

import distributed

from analysis.workers import dask_tasks
from analysis.workers.jobs import LOG
from analysis.workers.pool import POLL_SECONDS, Pool, Results
from analysis.workers.worker import Job, Lost, Stopped
from tff_wide.errors import InstallError, UserError
from tff_wide.storage.run_folder import RunFolder
from tff_wide.storage.status import State, Status

_LOG = logging.getLogger(__name__)
_CONNECT_SECONDS = 10
_WATCH_SECONDS = 2
_MOST_LOSSES = 4  # in a row without progress, as many as Dask allows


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
        """The round of the last checkpoint, and the size of the log, which each start adds to."""
        folder = RunFolder(self.job.request.folder)
        log = folder.path / LOG
        reached = max(folder.status().round, folder.extension.status().round)
        return reached, log.stat().st_size if log.exists() else 0

    def goes_on_after(self, result: object) -> bool:
        """Whether to submit the job again."""
        if isinstance(result, Status) and result.state is State.RUNNING:
            if not self.pause:
                _LOG.warning("%s Waiting for it, as it may be an earlier attempt.", result.message)
            self.pause = _WATCH_SECONDS
            return True
        ended = isinstance(result, Lost) and result.ended
        if not (ended or isinstance(result, distributed.KilledWorker)):
            return isinstance(result, Stopped)
        now = self.measure()
        if now[0] > self.progress[0]:
            self.losses = 0
        elif ended:
            self.losses += 1
        elif now != self.progress:  # otherwise it only waited on the workers that were lost
            self.losses = _MOST_LOSSES
        return self.losses < _MOST_LOSSES


class DaskPool(Pool):
    def __init__(self, address: str) -> None:
        super().__init__()
        self._address, self._token = address, uuid.uuid4().hex
        self._had_workers = True
        try:
            self._client = distributed.Client(
                address, timeout=_CONNECT_SECONDS, set_as_default=False
            )
        except Exception as error:
            raise UserError(f"--scheduler={address} cannot be reached: {error}") from error

    @property
    def size(self) -> int:
        return max(1, self._slots())

    def start(self, jobs: int) -> None:
        """The cluster starts its own workers."""

    def run(
        self, jobs: Mapping[str, Job], deadline: float = math.inf, in_order: bool = True
    ) -> Results:
        attempts: dict[distributed.Future, _Attempt] = {}
        ended: queue.SimpleQueue[distributed.Future] = queue.SimpleQueue()

        def submit(attempt: _Attempt) -> None:
            attempt.progress = attempt.measure()
            with self._connected():
                future = self._client.submit(
                    dask_tasks.run_job,
                    functools.partial(dask_tasks.same, self._portable(attempt.job)),
                    self._token,
                    attempt.pause,
                    key=f"cell-{uuid.uuid4().hex}",
                    priority=attempt.priority,
                )
            attempts[future] = attempt
            future.add_done_callback(ended.put)

        try:
            for index, (name, job) in enumerate(jobs.items()):
                submit(_Attempt(name, job, -index))
            watched = -math.inf
            while attempts and (now := time.monotonic()) < deadline:
                if now > watched + _WATCH_SECONDS:
                    watched = now
                    self._watch()
                try:
                    future = ended.get(timeout=POLL_SECONDS)
                    result = self._result(future)
                except queue.Empty:
                    continue
                attempt = attempts.pop(future)
                future.release()  # or Dask would run it again when its worker is lost
                if attempt.goes_on_after(result):
                    submit(attempt)
                elif isinstance(result, distributed.KilledWorker):
                    yield attempt.name, Lost("It lost worker after worker, and made no progress.")
                else:
                    yield attempt.name, result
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

    def _portable(self, job: Job) -> Job:
        """The job with its data kept on the scheduler, where no lost worker takes it along."""
        name = dask_tasks.dataset_prefix(self._client.id) + str(job.source)
        if name not in self._client.list_datasets():
            self._client.register_plugin(dask_tasks.DataLeavesWithItsClient())
            self._client.publish_dataset(job.fetch(), name=name)
        return job._replace(fetch=functools.partial(dask_tasks.fetch, name), kind=None)

    def _result(self, future: distributed.Future) -> object:
        try:
            return future.result(_WATCH_SECONDS)
        except distributed.KilledWorker as error:
            return error
        except InstallError:
            raise
        except Exception as error:
            self._slots()  # a lost scheduler is no fault of the cell's
            if future.status == "error":
                return Lost(f"Dask reported: {error!r}", ended=False)
            return Stopped()  # the result went with its worker, and the folder still has it

    def _watch(self) -> None:
        has_workers = self._slots() > 0
        if self._had_workers and not has_workers:
            _LOG.warning(
                "The cluster at %s has no worker. Waiting for one; after Ctrl-C, the same command "
                "resumes the sweep.",
                self._address,
            )
        self._had_workers = has_workers

    def _slots(self) -> int:
        with self._connected():
            return sum(self._client.nthreads().values())

    def _end_processes(self) -> None:
        with contextlib.suppress(UserError), self._connected():
            self._client.sync(
                self._client.run,
                dask_tasks.close_slots,
                self._token,
                on_error="ignore",
                callback_timeout=_CONNECT_SECONDS,
            )

    @contextlib.contextmanager
    def _connected(self) -> Iterator[None]:
        lost = UserError(
            f"The scheduler at {self._address} is gone. What was finished is kept: start it again "
            "and run the same command."
        )
        if self._client.status != "running":
            raise lost
        try:
            yield
        except Exception as error:
            if isinstance(error, OSError) or self._client.status != "running":
                raise lost from error
            raise
