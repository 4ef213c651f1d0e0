"""Memory limits of cgroups and SLURM, on a mock of the kernel's files."""

import sys
from types import SimpleNamespace

import psutil
import pytest

from separa._runtime import memory

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="cgroups and SLURM need Linux")

GIB = 2**30
UNLIMITED_V1 = 9223372036854771712


@pytest.fixture(autouse=True)
def mock_machine(tmp_path, monkeypatch):
    """Mock a machine with 64 GiB available, and a process that uses 1 GiB."""
    monkeypatch.setattr(memory, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(memory, "_CGROUP_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=64 * GIB))
    monkeypatch.setattr(psutil.Process, "memory_info", lambda _: SimpleNamespace(rss=GIB, vms=GIB))
    monkeypatch.setattr(psutil.Process, "rlimit", lambda *_: [psutil.RLIM_INFINITY])
    for name in ("SLURM_MEM_PER_NODE", "SLURM_MEM_PER_CPU", "SLURM_CPUS_ON_NODE"):
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize(
    ("membership", "limits", "expected_gib"),
    [
        ("0::/", {"memory.max": 4 * GIB}, 3),
        ("0::/", {"memory.max": "max"}, 64),
        ("0::/job/step", {"job/memory.max": 3 * GIB, "job/step/memory.max": "max"}, 2),
        ("5:cpu:/\n4:memory:/docker/1f", {"memory/memory.limit_in_bytes": 6 * GIB}, 5),
        ("4:memory:/", {"memory/memory.limit_in_bytes": UNLIMITED_V1}, 64),
        (
            "4:memory:/slurm/job_7/step_0\n0::/",
            {
                "memory/slurm/job_7/step_0/memory.limit_in_bytes": UNLIMITED_V1,
                "memory/slurm/job_7/memory.limit_in_bytes": 8 * GIB,
                "memory/slurm/job_8/memory.limit_in_bytes": 2 * GIB,
            },
            7,
        ),
    ],
)
def test_lowest_cgroup_limit_applies(tmp_path, membership, limits, expected_gib):
    for name, value in (limits | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{value}\n")
    assert memory.get_available_memory() == expected_gib * GIB


@pytest.mark.parametrize(
    ("environment", "expected_gib"),
    [
        ({}, 64),
        ({"SLURM_MEM_PER_NODE": "4096"}, 3),
        ({"SLURM_MEM_PER_NODE": "0"}, 64),
        ({"SLURM_MEM_PER_CPU": "2048", "SLURM_CPUS_ON_NODE": "3"}, 5),
    ],
)
def test_slurm_allocation_applies(monkeypatch, environment, expected_gib):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert memory.get_available_memory() == expected_gib * GIB
