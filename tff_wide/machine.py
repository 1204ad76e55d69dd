"""What this machine offers: cores, memory, GPUs, and child processes that end with us."""

import contextlib
import ctypes
import functools
import importlib.util
import math
import os
import platform
import signal
import subprocess
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import humanize
import psutil

from tff_wide.errors import UserError

OBJECTS_PER_COLLECTION = 50_000  # of garbage; tracing and drawing make many that stay
PROCESS_BYTES = 8 * 10**8  # Python, TensorFlow and TFF
_CGROUPS, _MEMBERSHIPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_PR_SET_PDEATHSIG = 1
_VISIBLE = "CUDA_VISIBLE_DEVICES"

_sharing = (1, 1)  # processes, and the GPUs that they are spread over
_left_to_workers: "list[Gpu]" = []


class CrowdedError(UserError):
    """Work that would fit in memory if at most `workers` processes shared it."""

    def __init__(self, message: str, workers: int) -> None:
        super().__init__(message)
        self.workers = workers


class Gpu(NamedTuple):
    """A GPU as CUDA_VISIBLE_DEVICES names it, and its bytes, which are infinite if unknown."""

    name: str
    memory: float


def has_tff() -> bool:
    """Whether TensorFlow Federated itself is installed, and not only its language."""
    return importlib.util.find_spec("tensorflow_federated") is not None


def set_tensorflow_defaults() -> None:
    """TensorFlow reads these once, so call it before any code that may import TensorFlow."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    # TensorFlow leaves oneDNN off without AVX-512, where it still makes convolutions far faster.
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
    # Imported inside absl's app.run, TensorFlow makes its context before it turns eager mode on.
    os.environ.setdefault("TF2_BEHAVIOR", "1")
    # Whatever first touches a GPU would otherwise take all of its memory.
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    # Room to keep the kernels that the driver compiles for a GPU that is newer than TensorFlow.
    os.environ.setdefault("CUDA_CACHE_MAXSIZE", str(2**32))
    if not has_tff():
        os.environ["TF_USE_LEGACY_KERAS"] = "1"


def cores() -> int:
    """The number of cores that this process may use, within any CPU quota."""
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else ()
    limits = [len(allowed) or os.cpu_count() or 1]
    for group in _control_groups("cpu"):
        quota = _numbers(group / "cpu.max") or [
            *_numbers(group / "cpu.cfs_quota_us"),
            *_numbers(group / "cpu.cfs_period_us"),
        ]
        if len(quota) == 2 and min(quota) > 0:
            limits.append(math.ceil(quota[0] / quota[1]))
    return min(limits)


def thread_share(workers: int) -> int:
    """The threads of each of `workers` processes that share the cores."""
    return max(1, cores() // workers)


def memory_limit() -> int:
    """Physical memory in bytes, or less under a container, a batch job or `ulimit -v`."""
    limits, process = [psutil.virtual_memory().total], psutil.Process()
    if hasattr(psutil, "RLIMIT_AS") and (space := process.rlimit(psutil.RLIMIT_AS)[0]) > 0:
        limits.append(max(space - process.memory_info().vms, 0))
    for group in _control_groups("memory"):
        limits += _numbers(group / "memory.max") + _numbers(group / "memory.limit_in_bytes")
    return min(limits)


def _control_groups(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and of all above it, whose limits bind it too."""
    with contextlib.suppress(OSError):
        for line in _MEMBERSHIPS.read_text("utf-8", "replace").splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):  # version 2, or 1
                group = PurePosixPath(path.lstrip("/"))
                root = _CGROUPS / controller if controllers else _CGROUPS
                yield from (root / folder for folder in (group, *group.parents))


def _numbers(path: Path) -> list[int]:
    """The numbers in a cgroup's file. There are none if it is absent or says "max"."""
    try:
        return [int(word) for word in path.read_text("ascii").split()]
    except (OSError, ValueError):
        return []


def gpus() -> list[Gpu]:
    """The NVIDIA GPUs that this process may use, found without TensorFlow."""
    if _VISIBLE not in os.environ:
        return list(_installed_gpus())
    visible = []
    for name in map(str.strip, os.environ[_VISIBLE].split(",")):
        if not (name.isdigit() or name.startswith(("GPU-", "MIG-"))):
            break  # as CUDA does, at -1 for example
        # CUDA and nvidia-smi may number the GPUs differently, so a number gets the least memory.
        sizes = [g.memory for g in _installed_gpus() if name.isdigit() or g.name.startswith(name)]
        visible.append(Gpu(name, min(sizes, default=math.inf)))
    return visible


@functools.cache
def _installed_gpus() -> tuple[Gpu, ...]:
    query = ["nvidia-smi", "--query-gpu=uuid,memory.total", "--format=csv,noheader,nounits"]
    try:
        table = subprocess.run(query, capture_output=True, check=True, timeout=30).stdout
    except (OSError, subprocess.SubprocessError):
        return ()
    rows = (line.partition(", ") for line in table.decode("ascii", "replace").splitlines())
    return tuple(
        Gpu(name, int(mebibytes) * 2**20 if mebibytes.isdigit() else math.inf)
        for name, _, mebibytes in rows
        if name.startswith("GPU-")
    )


def workers_gpus() -> list[Gpu]:
    """The GPUs on which this process's runs train, even if it has left them to its workers."""
    return _left_to_workers or gpus()


def deal_gpus(workers: int) -> list[dict[str, str]]:
    """For each worker, the environment that shows it one GPU. They are dealt in turn."""
    names = [gpu.name for gpu in workers_gpus()]
    return [{_VISIBLE: names[i % len(names)]} if names else {} for i in range(workers)]


def leave_gpus_to_workers() -> None:
    """Hides the GPUs from this process's TensorFlow, which must not have started yet."""
    if visible := gpus():
        _left_to_workers[:], os.environ[_VISIBLE] = visible, "-1"


@contextlib.contextmanager
def shared_by(workers: int, gpus: int = 1) -> Iterator[None]:
    """A scope whose memory checks leave room for `workers` such processes, on `gpus` GPUs."""
    global _sharing
    before, _sharing = _sharing, (workers, gpus)
    try:
        yield
    finally:
        _sharing = before


def require_memory(
    needed: float, what: str, remedy: str, *, gpu: bool = False, code: str = "memory"
) -> None:
    """Refuses work whose estimated bytes exceed the machine's memory, or the first GPU's.

    Raises:
        CrowdedError: If it fits, but not beside the other processes of `shared_by`.
    """
    workers, devices = _sharing if gpu else (_sharing[0], 1)
    limit = next((first.memory for first in workers_gpus()), math.inf) if gpu else memory_limit()
    if needed * math.ceil(workers / devices) <= limit:
        return
    message = (
        f"{what} needs about {format_bytes(needed)} of {'GPU memory' if gpu else 'memory'}, and "
        f"the limit here is {format_bytes(limit)}. {remedy}"
    )
    if needed > limit:
        raise UserError(message, code)
    raise CrowdedError(message, devices * int(limit // needed))


def format_bytes(count: float) -> str:
    return humanize.naturalsize(count)


def die_with_parent(parent: int) -> None:
    """On Linux, has the kernel kill this process when the thread of `parent` that made it ends."""
    if platform.system() == "Linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != parent:  # it ended before the request was in place
            os._exit(1)
