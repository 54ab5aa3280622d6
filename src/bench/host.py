"""What this process may really use, and what a result records of the machine."""

import functools
import importlib.metadata
import json
import os
import platform
import shutil
import subprocess
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

UNDECLARED_MEMORY_MB = 1  # What SLURM says of a node whose site does not manage memory.
_ALWAYS_RECORDED = ("loaderbench", "torch", "triton", "numpy", "scipy", "anndata", "cupy-cuda12x", "cupy-cuda13x")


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


def _cpu_model() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def describe(usable: Limits) -> dict[str, str | int]:
    """What a result records of this machine."""
    return {
        "name": platform.node(),
        "system": f"{platform.system()} {platform.release()} {platform.machine()}",
        "cpu": _cpu_model(),
        "cpus": usable.cpus,
        "memory_mb": usable.memory_bytes // 10**6,
    }


@functools.cache
def version_of(distribution: str) -> str | None:
    """The version of a package, or None if it is not installed."""
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def versions(distributions: Iterable[str]) -> dict[str, str]:
    """The versions of Python, of the core packages and of these. Those that are not installed are left out."""
    found = {"python": platform.python_version()}
    for name in (*_ALWAYS_RECORDED, *distributions):
        if version := version_of(name):
            found[name] = version
    return found


@functools.cache
def commit() -> str | None:
    """loaderbench's own git commit: from its checkout, or from pip's note of the URL that it was installed from."""
    checkout = Path(__file__).parents[2]
    if (checkout / ".git").exists():
        with suppress(OSError, subprocess.SubprocessError):
            command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
            return subprocess.run(command, cwd=checkout, capture_output=True, text=True, check=True).stdout.strip()
    with suppress(importlib.metadata.PackageNotFoundError, KeyError):
        origin = importlib.metadata.distribution("loaderbench").read_text("direct_url.json") or "{}"
        return str(json.loads(origin)["vcs_info"]["commit_id"])
    return None
