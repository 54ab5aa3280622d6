"""What a job must ask a scheduler for, for each GPU, to run as a case did."""

import math
from typing import NamedTuple

from bench.results.schema import Result

_MEMORY_MARGIN = 1.25  # For the peaks between the monitor's samples, and for what else a script holds.
_ROOM_TO_KEEP = 2.2  # `direct` keeps rows only if they fit in half the memory.
_CPU_SLACK = 0.05  # The kernel counts time in ticks, so a case can seem to use a little more than its CPUs.
_GB = 2**30  # As SLURM reads --mem=1G.


class Needs(NamedTuple):
    """The cheaper of two is the lesser: CPUs count first, then those of them that were busy, and then memory."""

    cpus: int
    busy_cpus: int
    memory_gb: int


def needs_of(result: Result) -> Needs:
    hardware = result.config["hardware"]
    ranks = hardware["ranks"]
    available = max(1, int(result.host["cpus"]) * hardware["nodes"] // ranks)
    busy = max(1, math.ceil(result.metrics["busy_cpus"] / ranks - _CPU_SLACK))
    # A SLURM that binds no task to its CPUs lets a case use more than it was given.
    cpus = max(min(hardware["cpus"] or available, available), busy)
    n_bytes = _MEMORY_MARGIN * 1e6 * result.metrics.get("job_memory_mb", 0) + hardware["nodes"] * cached_bytes(result)
    if kept_bytes := 1e6 * result.metrics.get("kept_mb", 0):  # They are those of one rank, and of the sample.
        of_whole = kept_bytes * result.dataset.scale
        n_bytes = max(n_bytes + ranks * (of_whole - kept_bytes), ranks * _ROOM_TO_KEEP * of_whole)
    return Needs(cpus, busy, math.ceil(n_bytes / ranks / _GB))


def cached_bytes(result: Result) -> float:
    """The page cache that the rate depends on. A scheduler charges it to the job, and evicts it at the job's limit."""
    if result.conditions.page_cache != "warm" or result.conditions.holds_dataset:
        return 0
    return 1e6 * result.metrics["store_size_mb"] * result.dataset.scale
