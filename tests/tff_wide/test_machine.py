import math
import os

import psutil
import pytest

from tff_wide import machine
from tff_wide.errors import UserError

GIB = 2**30


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    def write(memberships, contents):
        (tmp_path / "memberships").write_text(memberships)
        for name, text in contents.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")

    monkeypatch.setattr(machine, "_CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "_MEMBERSHIPS", tmp_path / "memberships")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64))
    return write


@pytest.mark.parametrize(
    ("memberships", "contents"),
    [
        (
            "0::/slurm/job/step\n",
            {
                "slurm/job/step/memory.max": "max",
                "slurm/job/step/cpu.max": "max 100000",
                "slurm/job/memory.max": "1000",
                "slurm/job/cpu.max": "250000 100000",
                "slurm/memory.max": "2000",
                "slurm/other/memory.max": "10",
            },
        ),
        (
            "5:memory:/job/step\n4:cpu,cpuacct:/job\n3:pids:/other\n",
            {
                "memory/job/step/memory.limit_in_bytes": "9223372036854771712",
                "memory/job/memory.limit_in_bytes": "1000",
                "memory/other/memory.limit_in_bytes": "10",
                "cpu/job/cpu.cfs_quota_us": "300000",
                "cpu/job/cpu.cfs_period_us": "100000",
                "cpu/cpu.cfs_quota_us": "-1",
                "cpu/cpu.cfs_period_us": "100000",
            },
        ),
        ("0::/the/hosts/path\n", {"memory.max": "1000", "cpu.max": "30000 10000"}),
    ],
    ids=["version 2", "version 1", "container"],
)
def test_the_tightest_enclosing_cgroup_sets_the_limits(cgroups, memberships, contents):
    cgroups(memberships, contents)
    assert (machine.memory_limit(), machine.cores()) == (1000, 3)


def test_a_platform_with_no_cgroups_or_affinity_has_the_whole_machine(cgroups, monkeypatch):
    monkeypatch.delattr(os, "sched_getaffinity")
    assert machine.cores() == os.cpu_count()
    assert machine.memory_limit() == psutil.virtual_memory().total


@pytest.fixture
def two_gpus(tmp_path, monkeypatch):
    script = tmp_path / "nvidia-smi"
    script.write_text("#!/bin/sh\necho 'GPU-aa11, 16384'\necho 'GPU-bb22, 8192'\n")
    script.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    monkeypatch.setattr(machine, "_left_to_workers", [])
    machine._installed_gpus.cache_clear()
    yield
    machine._installed_gpus.cache_clear()


@pytest.mark.parametrize(
    ("visible", "expected"),
    [
        (None, [("GPU-aa11", 16 * GIB), ("GPU-bb22", 8 * GIB)]),
        ("1,0", [("1", 8 * GIB), ("0", 8 * GIB)]),
        ("GPU-aa,-1,0", [("GPU-aa", 16 * GIB)]),
        ("MIG-cc33", [("MIG-cc33", math.inf)]),
        ("", []),
        ("-1", []),
    ],
)
def test_the_gpus_are_those_that_the_user_left_visible(two_gpus, monkeypatch, visible, expected):
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert machine.gpus() == expected


def test_a_parent_hides_the_gpus_from_itself_and_still_deals_them(two_gpus):
    machine.leave_gpus_to_workers()
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "-1" and machine.gpus() == []
    dealt = [environment["CUDA_VISIBLE_DEVICES"] for environment in machine.deal_gpus(3)]
    assert dealt == ["GPU-aa11", "GPU-bb22", "GPU-aa11"]


def test_memory_is_budgeted_for_all_the_workers_on_a_gpu_or_a_host(two_gpus, monkeypatch):
    monkeypatch.setattr(machine, "memory_limit", lambda: 30 * GIB)
    with machine.shared_by(6, gpus=2):
        machine.require_memory(5 * GIB, "It", "")
        machine.require_memory(5 * GIB, "It", "", gpu=True)
        for needed, gpu, fitting in ((6, False, 5), (6, True, 4), (9, True, 2)):
            with pytest.raises(machine.CrowdedError) as crowded:
                machine.require_memory(needed * GIB, "It", "", gpu=gpu)
            assert crowded.value.workers == fitting
        with pytest.raises(UserError, match=r"GPU memory, and the limit here is 17\.2 GB") as large:
            machine.require_memory(17 * GIB, "It", "", gpu=True)
        assert not isinstance(large.value, machine.CrowdedError)
