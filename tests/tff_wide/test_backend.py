"""The GPU logic, on a faked list of devices."""

import dataclasses
import gc
import os
import subprocess
import sys

import pytest

import analysis
from tff_wide import backend, machine
from tff_wide.backend import tf
from tff_wide.runtimes.graph import GraphRuntime
from tff_wide.storage.run_folder import RunFolder


@pytest.fixture
def set_up(monkeypatch):
    """Sets up a machine with one GPU, of which TensorFlow sees this compute capability or none."""

    def run(capability, kernels=("sm_60", "sm_75", "compute_80")):
        details = {"compute_capability": capability}
        built = {"cuda_compute_capabilities": kernels} if kernels else {}
        monkeypatch.setattr(machine, "gpus", lambda: [machine.Gpu("GPU-0", 10**9)])
        monkeypatch.setattr(tf.config, "list_physical_devices", lambda _: [0] if capability else [])
        monkeypatch.setattr(tf.config.experimental, "get_device_details", lambda _: details)
        monkeypatch.setattr(tf.sysconfig, "get_build_info", lambda: built)
        backend._set_up_gpus.__wrapped__()

    yield run
    tf.config.experimental.enable_tensor_float_32_execution(True)


def test_memory_growth_is_asked_for_on_import():
    assert os.environ["TF_FORCE_GPU_ALLOW_GROWTH"] == "true"


def test_a_gpu_that_tensorflow_cannot_use_is_reported(set_up, caplog):
    set_up(None)
    assert "runs on the CPU" in caplog.text and "cuda extra" in caplog.text


@pytest.mark.parametrize(
    ("capability", "compiles"), [((8, 6), False), ((7, 0), True), ((12, 0), True)]
)
def test_a_gpu_gets_no_tf32_and_a_long_compilation_is_announced(
    set_up, caplog, capability, compiles
):
    set_up(capability)
    assert not tf.config.experimental.tensor_float_32_execution_enabled()
    assert ("compiles them first" in caplog.text) == compiles


def test_a_build_that_does_not_list_its_kernels_announces_no_compilation(set_up, caplog):
    set_up((8, 6), kernels=None)
    assert not caplog.text


@pytest.mark.parametrize("device", ["CPU:0", "GPU:0"])
def test_only_a_gpu_needs_deterministic_operations_and_only_for_a_while(monkeypatch, device):
    monkeypatch.setattr(backend, "device", lambda: device)
    with backend.repeatable(True):
        assert backend.tf_config.is_op_determinism_enabled() == (device == "GPU:0")
    assert not backend.tf_config.is_op_determinism_enabled()


def test_a_gpu_without_a_deterministic_gradient_names_the_flag(blobs, tmp_path, monkeypatch):
    def call(*arguments, run=GraphRuntime.__call__):
        if backend.tf_config.is_op_determinism_enabled():
            words = "A deterministic GPU implementation of ResizeNearestNeighborGrad is not"
            raise tf.errors.UnimplementedError(None, None, f"{words} currently available.")
        return run(*arguments)

    monkeypatch.setattr(backend, "device", lambda: "GPU:0")
    monkeypatch.setattr(GraphRuntime, "__call__", call)
    settings = analysis.Settings(dataset=blobs, rounds=1)
    with pytest.raises(analysis.UserError, match=r"ResizeNearest.*--deterministic=false"):
        analysis.train(settings, tmp_path / "stopped")
    analysis.train(settings.replace(deterministic=False), tmp_path / "run")
    assert RunFolder(tmp_path / "run").is_whole()
    assert not RunFolder(tmp_path / "run").config().compiled


def test_resuming_on_another_kind_of_device_is_warned_of(blobs, tmp_path, caplog):
    folder = RunFolder(tmp_path)
    analysis.train(analysis.Settings(dataset=blobs, rounds=1), tmp_path)
    folder.write_config(dataclasses.replace(folder.config(), device="GPU:0"))
    analysis.train(analysis.Settings(dataset=blobs, rounds=2), tmp_path)
    assert "with the GPU and goes on from its weights with the CPU" in caplog.text


def test_the_import_leaves_the_garbage_collector_on():
    assert gc.isenabled()


@pytest.mark.tff
def test_a_script_that_fails_prints_only_its_own_error():
    script = """
import threading
from tff_wide.backend import tff
threading.Thread(target=lambda: threading.Event().wait(), daemon=True).start()  # keeps tff alive
raise ValueError("mine")
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stderr.endswith("ValueError: mine\n")
