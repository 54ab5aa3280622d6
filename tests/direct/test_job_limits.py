"""The threads and the kept rows stay within what the job may use."""

import functools
import os
import subprocess
import sys
from pathlib import Path

import pytest
import scipy.sparse as sp

from bench import allocation
from bench.direct import DirectLoader
from support import counts, write

GIB = 2**30


def container(monkeypatch, files):
    """On a node of 64 CPUs, a cgroup with these files."""
    Path("proc/self").mkdir(parents=True, exist_ok=True)
    Path("proc/self/cgroup").write_text("0::/job\n")
    (folder := Path("sys/fs/cgroup/job")).mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (folder / name).write_text(str(text))
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: set(range(64)), raising=False)
    for name in ("limits", "free_bytes"):
        monkeypatch.setattr(allocation, name, functools.partial(getattr(allocation, name), Path.cwd()))


@pytest.mark.parametrize(
    ("quota", "world_size", "environment", "threads"),
    [
        ("100000", 1, {}, 1),
        ("max", 1, {}, 16),
        ("max", 8, {}, 8),
        ("1200000", 16, {"LOCAL_WORLD_SIZE": 4}, 3),
        ("max", 16, {"SLURM_CPUS_PER_TASK": 6, "SLURM_NTASKS": 16}, 6),
        ("max", 16, {"SLURM_CPUS_PER_TASK": 24, "SLURM_NTASKS": 2, "LOCAL_WORLD_SIZE": 8}, 3),
    ],
)
def test_threads_follow_the_quota_the_allocation_and_the_other_ranks(
    monkeypatch, quota, world_size, environment, threads
):
    container(monkeypatch, {"cpu.max": f"{quota} 100000"})
    for name, value in environment.items():
        monkeypatch.setenv(name, str(value))
    assert DirectLoader(write("a.h5ad", counts()), 2, rank=0, world_size=world_size).threads == threads


def test_a_rank_that_its_launcher_has_bound_keeps_its_cpus(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: set(range(64 if process else 4)), raising=False)
    assert DirectLoader(write("a.h5ad", counts()), 2, rank=0, world_size=8).threads == 4


@pytest.mark.parametrize(("cached", "keeps"), [(0, False), (2 * GIB, True)])
def test_rows_are_not_kept_in_a_container_that_is_full_of_more_than_the_page_cache(monkeypatch, cached, keeps):
    stat = f"anon 1\nactive_file {cached}\ninactive_file 0"
    container(monkeypatch, {"memory.max": 4 * GIB, "memory.current": int(3.98 * GIB), "memory.stat": stat})
    loader = DirectLoader(write("a.h5ad", sp.csr_matrix(counts(400)), compression="gzip"), 50)
    assert (len(list(loader)), loader.in_memory) == (8, keeps)


UNDER_A_LIMIT = """
import psutil, resource
from bench.direct import DirectLoader
list(DirectLoader("a.h5ad", in_memory=False))
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**30, resource.RLIM_INFINITY))
loader = DirectLoader("a.h5ad")
print(len(list(loader)), loader.in_memory)
"""


@pytest.mark.slow
def test_rows_are_not_kept_under_a_tight_limit_on_addresses():
    write("a.h5ad", sp.csr_matrix(counts(400)), compression="gzip")
    assert subprocess.check_output([sys.executable, "-c", UNDER_A_LIMIT], text=True).split() == ["1", "False"]
