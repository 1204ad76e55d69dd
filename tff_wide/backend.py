"""Imports TensorFlow and the federated language quietly, and sets up their threads and devices."""

import contextlib
import functools
import gc
import importlib.metadata
import logging
import os
import platform
import textwrap
import warnings
from collections.abc import Iterator

from tff_wide import machine
from tff_wide.errors import InstallError

machine.set_tensorflow_defaults()
warnings.filterwarnings("ignore", "pkg_resources is deprecated")

_SENSITIVE = ["tensorflow", "tensorflow-federated", "federated-language", "keras", "tf-keras"]
_SENSITIVE += ["numpy", "ml-dtypes", "protobuf"]


@contextlib.contextmanager
def _importing() -> Iterator[None]:
    """Hides the notes that TensorFlow writes at any log level, and pauses garbage collection."""
    with contextlib.ExitStack() as after, open(os.devnull, "wb") as nowhere:
        terminal = after.enter_context(os.fdopen(os.dup(2), "wb"))
        after.callback(os.dup2, terminal.fileno(), 2)
        if os.environ["TF_CPP_MIN_LOG_LEVEL"] == "3":
            os.dup2(nowhere.fileno(), 2)
        if gc.isenabled():  # the libraries' objects are many, and stay
            after.callback(gc.enable)
        gc.disable()
        yield


def _cannot_import(error: Exception) -> InstallError:
    installed = [f"Python {platform.python_version()}"]
    for name in _SENSITIVE:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            installed.append(f"{name} {importlib.metadata.version(name)}")
    cause = textwrap.shorten(f"{type(error).__name__}: {error}", 300)
    return InstallError(
        f"TensorFlow cannot be imported ({cause}). Installed are {', '.join(installed)}. Install "
        "tff-wide in a new environment, where pip chooses versions that work together."
    )


try:
    with _importing():
        from tff_wide import stack
        from tff_wide.stack import tf, tff
except Exception as error:
    raise _cannot_import(error) from error

# isort: split
from tensorflow.python.framework import config as tf_config  # noqa: E402

__all__ = ["configure", "device", "parallelism", "stack", "tf", "tff", "versions"]
_LOG = logging.getLogger(__name__)

tf.get_logger().setLevel(logging.ERROR)


def configure(threads: int | None, per_operation: int | None = None) -> tuple[int, int]:
    """Asks for a thread count (default: every core), and sets up the GPU if there is one.

    The first request in a process is the one that holds.

    Returns:
        The thread count in force, and the number for each operation.
    """
    threading, threads = tf.config.threading, threads or machine.cores()
    with contextlib.suppress(RuntimeError):
        if not threading.get_inter_op_parallelism_threads():
            threading.set_inter_op_parallelism_threads(threads)
            threading.set_intra_op_parallelism_threads(per_operation or threads)
    _set_up_gpus()
    return parallelism(), threading.get_intra_op_parallelism_threads() or machine.cores()


@functools.cache
def _set_up_gpus() -> None:
    """Also says the two things that TensorFlow's quiet log level hides."""
    gpus = tf.config.list_physical_devices("GPU")
    if not gpus and machine.gpus():
        _LOG.warning(
            "This machine has an NVIDIA GPU, but TensorFlow found no CUDA that it can use, so this "
            "runs on the CPU. Install the cuda extra; TF_CPP_MIN_LOG_LEVEL=0 shows what is missing."
        )
    if not gpus:
        return
    # TF32 keeps 10 bits of a float32, which is too few for a kernel.
    tf.config.experimental.enable_tensor_float_32_execution(False)
    capability = tf.config.experimental.get_device_details(gpus[0]).get("compute_capability")
    if capability and _lacks_kernels_for(*capability):
        _LOG.warning(
            "This TensorFlow has no kernels for the GPU (compute capability %d.%d), so the driver "
            "compiles them first. That can take 30 minutes, once.",
            *capability,
        )


def _lacks_kernels_for(major: int, minor: int) -> bool:
    """A kernel runs on its own major version of the hardware, from its minor version on."""
    built = tf.sysconfig.get_build_info().get("cuda_compute_capabilities", ())
    numbers = [int("".join(filter(str.isdigit, name))) for name in built]
    suited = [number // 10 == major and number % 10 <= minor for number in numbers]
    return bool(suited) and not any(suited)  # some builds do not say which they have


@contextlib.contextmanager
def repeatable(wanted: bool) -> Iterator[None]:
    """In this scope a GPU adds in a fixed order, as the CPU does, so a run resumes bit for bit."""
    with contextlib.ExitStack() as after:
        if wanted and device() != "CPU:0" and not tf_config.is_op_determinism_enabled():
            tf_config.enable_op_determinism()
            after.callback(tf_config.disable_op_determinism)
        yield


def parallelism() -> int:
    """How many operations may run at once."""
    return tf.config.threading.get_inter_op_parallelism_threads() or machine.cores()


def device() -> str:
    """The device on which TensorFlow places operations."""
    return "GPU:0" if tf.config.get_visible_devices("GPU") else "CPU:0"


@functools.cache
def versions() -> dict[str, str]:
    """Of Python and of the packages that decide a run's digits."""
    names = ("tff-wide", *stack.PACKAGES, "numpy")
    installed = {name: importlib.metadata.version(name) for name in names}
    return {"python": platform.python_version(), **installed}
