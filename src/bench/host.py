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

_ALWAYS_RECORDED = ("loaderbench", "torch", "triton", "numpy", "scipy", "anndata", "cupy-cuda12x", "cupy-cuda13x")


@dataclass(frozen=True)
class Limits:
    cpus: int
    memory_bytes: int
    shared_bytes: int | None = None


def allowed_cpus() -> list[int]:
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else list(range(os.cpu_count() or 1))


def limits(root: Path = Path("/")) -> Limits:
    """The least of the machine's size, the affinity mask, every enclosing cgroup and the SLURM allocation."""
    cpus, memory = [len(allowed_cpus())], [psutil.virtual_memory().total]
    for folder in _cgroups(root):
        for name in ("memory.max", "memory.limit_in_bytes"):
            with suppress(OSError, ValueError):
                memory.append(int((folder / name).read_text()))
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):
                quota, period = map(int, " ".join((folder / name).read_text() for name in names).split())
                cpus += [max(1, quota // period)] if quota > 0 else []
    if allocated := int(os.environ.get("SLURM_CPUS_PER_TASK", 0)):
        cpus.append(allocated)
    if megabytes := int(os.environ.get("SLURM_MEM_PER_NODE", 0)):
        memory.append(megabytes * 2**20)
    shared = shutil.disk_usage("/dev/shm").free if Path("/dev/shm").is_dir() else None
    return Limits(min(cpus), min(memory), shared)


def _cgroups(root: Path) -> Iterator[Path]:
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            own = Path(path.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / level for level in (own, *own.parents))


def describe(usable: Limits) -> dict[str, str | int]:
    cpu = platform.processor() or platform.machine()
    with suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        cpu = next(line for line in lines if line.startswith("model name")).partition(":")[2].strip()
    return {
        "name": platform.node(),
        "system": f"{platform.system()} {platform.release()} {platform.machine()}",
        "cpu": cpu,
        "cpus": usable.cpus,
        "memory_mb": usable.memory_bytes // 10**6,
    }


@functools.cache
def version_of(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def versions(distributions: Iterable[str]) -> dict[str, str]:
    found = {name: version for name in (*_ALWAYS_RECORDED, *distributions) if (version := version_of(name))}
    return {"python": platform.python_version(), **found}


@functools.cache
def commit() -> str | None:
    """Of loaderbench itself: from its checkout, or from pip's note of the git URL that it was installed from."""
    checkout = Path(__file__).parents[2]
    if (checkout / ".git").exists():
        with suppress(OSError, subprocess.SubprocessError):
            command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
            return subprocess.run(command, cwd=checkout, capture_output=True, text=True, check=True).stdout.strip()
    with suppress(importlib.metadata.PackageNotFoundError, KeyError):
        origin = importlib.metadata.distribution("loaderbench").read_text("direct_url.json") or "{}"
        return str(json.loads(origin)["vcs_info"]["commit_id"])
    return None
