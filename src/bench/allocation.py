"""The CPUs and the memory that this process may really use."""

import math
import os
import resource
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

UNDECLARED_MEMORY_MB = 1  # What SLURM says of a node whose site does not manage memory.
_MEMORY_FILES = [("memory.max", "memory.current", ""), ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_")]
_SPARE_ADDRESSES = 2**32  # Threads and buffers reserve far more addresses than they use.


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
    if (megabytes := int(os.environ.get("SLURM_MEM_PER_NODE", 0))) > UNDECLARED_MEMORY_MB or (
        megabytes := int(os.environ.get("SLURM_MEM_PER_CPU", 0)) * int(os.environ.get("SLURM_CPUS_ON_NODE", 0))
    ):
        memory.append(megabytes * 2**20)
    shared = shutil.disk_usage("/dev/shm").free if Path("/dev/shm").is_dir() else None
    return Limits(min(cpus), min(memory), shared)


def cpus_of_rank(world_size: int) -> int:
    """This rank's share of the CPUs in its `limits`."""
    if "SLURM_CPUS_PER_TASK" in os.environ:  # They are those of one task, which may start several ranks.
        n_ranks = max(world_size, int(os.environ.get("WORLD_SIZE", 1)))
        sharing = math.ceil(n_ranks / int(os.environ.get("SLURM_NTASKS", 1)))
    else:
        sharing = 1 if _has_own_cpus() else ranks_on_host(world_size)
    return max(1, limits().cpus // sharing)


def free_bytes(root: Path = Path("/")) -> int:
    """How much more this process may take: the least that the machine, any enclosing cgroup and `ulimit -v` leave."""
    free = [psutil.virtual_memory().available]
    for folder in _cgroups(root):
        for limit, usage, prefix in _MEMORY_FILES:
            with suppress(OSError, ValueError, KeyError):
                left = int((folder / limit).read_text()) - int((folder / usage).read_text())
                if left < free[0]:  # The usage includes the page cache, which gives way.
                    counts = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                    free.append(left + int(counts[f"{prefix}active_file"]) + int(counts[f"{prefix}inactive_file"]))
    if (addresses := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        free.append(addresses - psutil.Process().memory_info().vms - _SPARE_ADDRESSES)
    return max(0, min(free))


def ranks_on_host(world_size: int) -> int:
    """How many processes share this host's memory. If no launcher says, all the ranks are taken to."""
    for name in ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"):
        if name in os.environ:
            return int(os.environ[name])
    tasks = int(os.environ.get("SLURM_NTASKS_PER_NODE", "1").partition("(")[0])
    return tasks if tasks > 1 else max(world_size, int(os.environ.get("WORLD_SIZE", 1)))  # One task may start ranks.


def _has_own_cpus() -> bool:
    """Whether a launcher has bound this process to some of its own CPUs, as mpirun does."""
    with suppress(AttributeError, OSError):
        return os.sched_getaffinity(0) < os.sched_getaffinity(os.getppid())
    return False


def _cgroups(root: Path) -> Iterator[Path]:
    """The folders of this process's cgroups, and of all the cgroups that enclose them."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            cgroup = Path(path.lstrip("/"))
            for level in (cgroup, *cgroup.parents):
                yield root / "sys/fs/cgroup" / controllers / level
