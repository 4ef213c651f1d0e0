"""Checks that a task fits in memory before it starts."""

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

lazy import psutil

_MAX_UNCHECKED_BYTES = 2**26
_CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")


def check_memory_available(n_bytes: float, task: str, hint: str) -> None:
    """Raise MemoryError, naming ``task`` and giving ``hint``, unless ``n_bytes`` are available."""
    if n_bytes > _MAX_UNCHECKED_BYTES and n_bytes > (available := get_available_memory()):
        raise MemoryError(
            f"{task} needs about {n_bytes / 1e9:,.1f} GB of memory, "
            f"and {max(0, available) / 1e9:,.1f} GB is available. {hint}"
        )


def get_available_memory() -> int:
    """Return the bytes available under the limits of the machine, process, cgroups and SLURM."""
    available = [psutil.virtual_memory().available]
    if sys.platform == "linux":
        process = psutil.Process()
        used = process.memory_info()
        if (limit := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
            available.append(limit - used.vms)
        available += [limit - used.rss for limit in (*_read_cgroup_limits(), *_read_slurm_limits())]
    return min(available)


def _read_cgroup_limits() -> Iterator[int]:
    """Yield the memory limit of this process's cgroup and of each ancestor, in v1 and v2.

    SLURM and systemd set the limit on an ancestor. A container may see its own cgroup at the root.
    """
    try:
        lines = _CGROUP_MEMBERSHIP.read_text(errors="surrogateescape").splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, name = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        file_name = "memory.limit_in_bytes" if controllers else "memory.max"
        cgroup = PurePosixPath(name.lstrip("/"))
        for directory in (cgroup, *cgroup.parents):
            with suppress(OSError, ValueError):  # no such file, or "max"
                yield int((_CGROUP_ROOT / controllers / directory / file_name).read_text())


def _read_slurm_limits() -> Iterator[int]:
    """Yield the job's allocation on this node, which some clusters enforce without cgroups."""
    per_node, per_cpu, cpu_count = (
        int(text) if (text := os.environ.get(name, "")).isdecimal() else 0
        for name in ("SLURM_MEM_PER_NODE", "SLURM_MEM_PER_CPU", "SLURM_CPUS_ON_NODE")
    )
    if mebibytes := per_node or per_cpu * cpu_count:  # --mem=0 requests the whole node
        yield mebibytes * 2**20
