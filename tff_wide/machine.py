"""What this machine offers: platform, cores, memory, and child processes that end with us."""

import contextlib
import ctypes
import os
import platform
import signal
import sys
from pathlib import Path

import humanize
import psutil

from tff_wide.errors import UserError

_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_PR_SET_PDEATHSIG = 1


def require_supported_platform() -> None:
    python = "{}.{}".format(*sys.version_info[:2])
    if (platform.system(), platform.machine(), python) != ("Linux", "x86_64", "3.11"):
        raise UserError(
            "tff-wide supports Linux on x86-64 with Python 3.11, as TensorFlow Federated limits "
            f"it; this is {platform.system()} on {platform.machine()} with Python {python}."
        )


def cores() -> int:
    """The number of cores that this process may use."""
    return len(os.sched_getaffinity(0))


def memory_limit() -> int:
    """Physical memory in bytes, or the container's limit where that is lower."""
    limits = [psutil.virtual_memory().total]
    for path in _CGROUP_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limits)


def require_memory(needed: float, what: str, remedy: str) -> None:
    """Refuses work whose estimated bytes exceed the machine's memory."""
    limit = memory_limit()
    if needed > limit:
        raise UserError(
            f"{what} needs about {format_bytes(needed)} of memory, and the limit here is "
            f"{format_bytes(limit)}. {remedy}"
        )


def format_bytes(count: float) -> str:
    return humanize.naturalsize(count)


def die_with_parent(parent: int) -> None:
    """Has the kernel kill this process when the thread of `parent` that started it ends."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:  # it ended before the request was in place
        os._exit(1)
