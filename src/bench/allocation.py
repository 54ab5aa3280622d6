"""The CPUs and the memory that this process may really use."""

import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

UNDECLARED_MEMORY_MB = 1  # What SLURM says of a node whose site does not manage memory.


@dataclass(frozen=True)
class Limits:
    """The CPUs and the memory that a process may use. `shared_bytes` is the free space in /dev/shm, if there is one."""

    cpus: int
    memory_bytes: int
    shared_bytes: int | None = None


def allowed_cpus() -> list[int]:
    """The numbers of the CPUs that this process may run on."""
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else list(range(os.cpu_count() or 1))


def limits(root: Path = Path("/")) -> Limits:
    """The least of the machine's size, the affinity mask, every enclosing cgroup and the SLURM allocation."""
    cpus = [len(allowed_cpus())]
    memory = [psutil.virtual_memory().total]
    for folder in _cgroups(root):
        # Each limit has the files of cgroups v2, then those of v1. "max", for no limit, raises the ValueError.
        for name in ("memory.max", "memory.limit_in_bytes"):
            with suppress(OSError, ValueError):
                memory.append(int((folder / name).read_text()))
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):
                quota, period = map(int, " ".join((folder / name).read_text() for name in names).split())
                if quota > 0:
                    cpus.append(max(1, quota // period))
    if allocated := int(os.environ.get("SLURM_CPUS_PER_TASK", 0)):
        cpus.append(allocated)
    if (megabytes := int(os.environ.get("SLURM_MEM_PER_NODE", 0))) > UNDECLARED_MEMORY_MB:
        memory.append(megabytes * 2**20)
    shared = shutil.disk_usage("/dev/shm").free if Path("/dev/shm").is_dir() else None
    return Limits(min(cpus), min(memory), shared)


def _cgroups(root: Path) -> Iterator[Path]:
    """The folders of this process's cgroups, and of all the cgroups that enclose them."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            cgroup = Path(path.lstrip("/"))
            for level in (cgroup, *cgroup.parents):
                yield root / "sys/fs/cgroup" / controllers / level
