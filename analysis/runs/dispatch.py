"""Chooses where cells run: in local processes or on a Dask cluster."""

import contextlib
import importlib.util
import numbers
from collections.abc import Iterator

from analysis.runs.pools import LocalPool, Pool
from tff_wide.errors import UserError

__all__ = ["Pool", "check_pool", "open_pool"]

_SCHEMES = ("tcp", "tls")


def check_pool(workers: int, scheduler: str | None) -> None:
    """Refuses arguments that `open_pool` cannot serve, without starting or reaching anything."""
    if not isinstance(workers, numbers.Integral) or workers < 1 or (scheduler and workers > 1):
        raise UserError(f"--workers must be at least 1, and 1 with --scheduler, not {workers!r}.")
    if not scheduler:
        return
    scheme, _, place = str(scheduler).rpartition("://")
    if not (isinstance(scheduler, str) and (scheme or "tcp") in _SCHEMES and place):
        raise UserError(
            "--scheduler must be a Dask scheduler's address, as tcp://HOST:PORT or "
            f"tls://HOST:PORT, not {scheduler!r}."
        )
    if importlib.util.find_spec("distributed") is None:
        raise UserError("--scheduler needs Dask: install tff-wide with its dask extra.")


@contextlib.contextmanager
def open_pool(workers: int, scheduler: str | None) -> Iterator[Pool]:
    """A pool whose workers start when they are first needed, and end with the `with` block.

    Args:
        workers: The number of local processes.
        scheduler: The address of a Dask scheduler, in place of local processes.
    """
    check_pool(workers, scheduler)
    if scheduler:
        from analysis.runs.cluster import ClusterPool

        pool: Pool = ClusterPool(scheduler)
    else:
        pool = LocalPool(workers)
    with contextlib.closing(pool):
        yield pool
