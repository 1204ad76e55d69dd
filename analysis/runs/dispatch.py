"""Chooses where cells run: in local processes or on a Dask cluster."""

import contextlib
import importlib.util
from collections.abc import Iterator

from analysis.runs.pools import LocalPool, Pool
from tff_wide import fields
from tff_wide.errors import UserError

__all__ = ["Pool", "open_pool"]

_SCHEMES = ("tcp", "tls", "inproc", "ucx", "ws", "wss")  # Dask's own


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
        from analysis.runs.cluster import ClusterPool

        pool: Pool = ClusterPool(address)
    else:
        pool = LocalPool(workers)
    with contextlib.closing(pool):
        yield pool
