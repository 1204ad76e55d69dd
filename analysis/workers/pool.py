"""What every pool of workers offers, and the choice between local processes and Dask."""

import abc
import contextlib
import importlib.util
import math
from collections.abc import Generator, Hashable, Iterator, Mapping

from analysis.settings import Settings
from analysis.workers.worker import Job
from tasks.settings import READER_SETTINGS
from tasks.source import Source
from tasks.task import read_source
from tff_wide import fields
from tff_wide.errors import UserError

POLL_SECONDS = 0.2
_SCHEMES = ("tcp", "tls", "inproc", "ucx", "ws", "wss")  # Dask's own

Results = Generator[tuple[str, object], None, None]


class Sources:
    """The data sets of a pool's cells, each read once."""

    def __init__(self) -> None:
        self._read: dict[tuple[object, ...], dict[str | None, Source]] = {}

    def of(self, cell: Settings, data_hash: str | None = None) -> Source:
        """The cell's data. With a stored run's hash, it is read as it was when that run began."""
        key = tuple(getattr(cell, name) for name in READER_SETTINGS)
        readings = self._read.setdefault(key, {})
        if data_hash not in readings:
            source = read_source(cell)
            readings[data_hash] = readings.setdefault(source.digest(), source)
        return readings[data_hash]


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
    def run(self, jobs: Mapping[str, Job], deadline: float = math.inf) -> Results:
        """Yields each job's name and result, or `Lost`, as it ends.

        Jobs that are under way at the `time.monotonic()` of `deadline`, or when the generator is
        closed, are stopped and not yielded. A worker stays with one kind of job while it can.
        """

    @abc.abstractmethod
    def close(self) -> None:
        """Ends the workers."""


def _address(scheduler: object) -> str:
    address = getattr(scheduler, "scheduler_address", scheduler)  # of a Dask cluster object
    scheme, _, place = str(address).rpartition("://")
    if not (isinstance(address, str) and (scheme or "tcp") in _SCHEMES and place):
        raise UserError(
            f"--scheduler must be a Dask scheduler's address, as tcp://HOST:PORT, not {address!r}."
        )
    if importlib.util.find_spec("distributed") is None:
        raise UserError("--scheduler needs Dask: install tff-wide with its dask extra.")
    return address


@contextlib.contextmanager
def open_pool(workers: int, scheduler: str | None) -> Iterator[Pool]:
    """A pool whose workers start when they are first needed, and end with the `with` block.

    Args:
        workers: The number of local processes.
        scheduler: The address of a Dask scheduler, in place of local processes.
    """
    workers = fields.count("workers", workers)
    if scheduler and workers > 1:
        raise UserError(f"--workers must be 1 with --scheduler, not {workers}.")
    if scheduler:
        address = _address(scheduler)
        from analysis.workers.dask import DaskPool

        pool: Pool = DaskPool(address)
    else:
        from analysis.workers.local import LocalPool

        pool = LocalPool(workers)
    with contextlib.closing(pool):
        yield pool
