"""Imports TensorFlow and TFF quietly, and sets up their threads and devices."""

import contextlib
import functools
import importlib.metadata
import logging
import os
import platform
import warnings

from tff_wide import machine

machine.require_supported_platform()
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
# TensorFlow leaves oneDNN off without AVX-512, where it still makes convolutions far faster.
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
# Imported inside absl's app.run, TensorFlow makes its context before it turns eager mode on.
os.environ.setdefault("TF2_BEHAVIOR", "1")
warnings.filterwarnings("ignore", "pkg_resources is deprecated")

import tensorflow as tf  # noqa: E402
import tensorflow_federated as tff  # noqa: E402

__all__ = ["configure", "device", "parallelism", "tf", "tff", "versions"]
_PACKAGES = ("tff-wide", "tensorflow", "tensorflow-federated", "keras", "numpy")

tf.get_logger().setLevel(logging.ERROR)


def configure(threads: int | None, per_operation: int | None = None) -> tuple[int, int]:
    """Asks for a thread count (default: every core) and for GPU memory growth.

    The first request in a process is the one that holds.

    Returns:
        The thread count in force, and the number for each operation.
    """
    threading, threads = tf.config.threading, threads or machine.cores()
    with contextlib.suppress(RuntimeError):
        if not threading.get_inter_op_parallelism_threads():
            threading.set_inter_op_parallelism_threads(threads)
            threading.set_intra_op_parallelism_threads(per_operation or threads)
        for gpu in tf.config.list_physical_devices("GPU"):
            tf.config.experimental.set_memory_growth(gpu, True)
    return parallelism(), threading.get_intra_op_parallelism_threads() or machine.cores()


def parallelism() -> int:
    """How many operations may run at once."""
    return tf.config.threading.get_inter_op_parallelism_threads() or machine.cores()


def device() -> str:
    """The device on which TensorFlow places operations."""
    return "GPU:0" if tf.config.get_visible_devices("GPU") else "CPU:0"


@functools.cache
def versions() -> dict[str, str]:
    """Of Python and of the packages that decide a run's digits."""
    installed = {name: importlib.metadata.version(name) for name in _PACKAGES}
    return {"python": platform.python_version(), **installed}
