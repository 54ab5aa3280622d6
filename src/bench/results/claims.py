"""What one case's figures may be taken to show: of the model, of its shuffle, of the limits, and of a job's needs."""

import math
from typing import NamedTuple

from bench.results.schema import Result
from bench.watch import BUSY_WAIT_SHARE

MIN_MIXING = 0.8  # From benchmarks/enough_mixing.py.
_MOST_EPOCH_REPEAT = 0.5
_LIMITS = ("copy", "disk", "bus", "model")
_LEAST_READ_SHARE = 0.5  # The disk limits a case that reads at least this share of what it delivers from there.
_MEMORY_MARGIN = 1.25  # For the peaks between the monitor's samples, and for what else a script holds.
_ROOM_TO_KEEP = 2.2  # `direct` keeps rows only if they fit in half the memory.
_CPU_SLACK = 0.05  # The kernel counts time in ticks, so a case can seem to use a little more than its CPUs.
_GB = 2**30  # As SLURM reads --mem=1G.


def has_short_window(result: Result) -> bool:
    """Such a rate may be wrong by any factor, so it supports no claim."""
    return any(trial.too_short for trial in result.trials)


def has_small_sample(result: Result) -> bool:
    """Whether its rows are too few to stand for a dataset larger than memory."""
    return result.dataset.n_obs < (result.conditions.least_n_obs or 0)


def large_enough_sample(result: Result) -> tuple[str, int]:
    """The setting, and its value, that give a small sample enough rows. dataset=pbmc grows by whole copies."""
    n_obs = result.conditions.least_n_obs or 0
    if copies := result.config["dataset"].get("copies"):
        return "dataset.copies", math.ceil(copies * n_obs / result.dataset.n_obs)
    return "dataset.n_obs", n_obs


def has_model_limit(result: Result) -> bool:
    return "model_limit_samples_per_sec" in result.metrics


def keeps_model_busy(result: Result) -> bool | None:
    """Yes or no if the whole interval of the waiting says so, and otherwise None."""
    if "wait_share_low" not in result.metrics or has_short_window(result):
        return None
    if result.metrics["wait_share_high"] <= BUSY_WAIT_SHARE:
        return True
    return False if result.metrics["wait_share_low"] > BUSY_WAIT_SHARE else None


def has_unsure_waiting(result: Result) -> bool:
    """Whether it takes more trials to tell if the model is kept busy."""
    return has_model_limit(result) and not has_short_window(result) and keeps_model_busy(result) is None


def holds_beyond_memory(result: Result) -> bool:
    """Whether the rate is that of a dataset which is too large for the page cache."""
    cache = str(result.conditions.page_cache)
    if has_short_window(result) or (cache.startswith("out_of_core") and has_small_sample(result)):
        return False
    exceeds_memory = result.metrics.get("store_size_mb", 0) > float(result.host.get("memory_mb", "inf"))
    return cache.startswith(("out_of_core", "remote")) or (exceeds_memory and cache in ("cold", "asis"))


def shuffle_fault(result: Result, min_mixing: float) -> str:
    """Why a case does not shuffle well, or nothing if it does. A `min_mixing` of 0 accepts any order.

    Mixing alone is not enough: a pre-shuffled store that is read in order mixes well, but repeats its batches.
    """
    if not min_mixing:
        return ""
    if not result.config["shuffle"]:
        return "does not shuffle"
    if result.metrics.get("mixing", 1) < min_mixing:
        return "mixes poorly"
    return "repeats its batches" if result.metrics.get("epoch_repeat", 0) > _MOST_EPOCH_REPEAT else ""


def applying(result: Result) -> dict[str, float]:
    """The limits that apply to a case, in samples a second by their names."""
    limits = {}
    for name in _LIMITS:
        metric = f"{name}_limit_samples_per_sec"
        if metric in result.metrics:
            limits[name] = result.metrics[metric]
    if "disk" in limits and _reads_from_page_cache(result):
        del limits["disk"]
    return limits


def _reads_from_page_cache(result: Result) -> bool:
    row_mb = result.metrics["host_disk_mb_per_sec"] / result.metrics["disk_limit_samples_per_sec"]
    delivered_mb = row_mb * sum(trial.samples for trial in result.trials)
    read_mb = sum(trial.metrics.get("disk_read_mb", 0) for trial in result.trials)
    return read_mb < _LEAST_READ_SHARE * delivered_mb


def nearest(result: Result) -> tuple[str, float] | None:
    """The lowest limit that applies, and the case's rate as a share of it."""
    limits = applying(result)
    if not limits:
        return None
    name = min(limits, key=lambda name: limits[name])
    return name, result.metrics["samples_per_sec"] / limits[name]


class Needs(NamedTuple):
    """The cheaper of two is the lesser: CPUs count first, then those of them that were busy, and then memory."""

    cpus: int
    busy_cpus: int
    memory_gb: int


def needs_of(result: Result) -> Needs:
    hardware = result.config["hardware"]
    ranks, nodes = hardware["ranks"], hardware["nodes"]
    available = max(1, int(result.host["cpus"]) * nodes // ranks)
    busy = max(1, math.ceil(result.metrics["busy_cpus"] / ranks - _CPU_SLACK))
    # A SLURM that binds no task to its CPUs lets a case use more than it was given.
    cpus = max(min(hardware["cpus"] or available, available), busy)
    n_bytes = _MEMORY_MARGIN * 1e6 * result.metrics.get("job_memory_mb", 0) + nodes * cached_bytes(result)
    if kept_bytes := 1e6 * result.metrics.get("kept_mb", 0):  # They are those of one node, and of the sample.
        of_whole = kept_bytes * result.dataset.scale
        n_bytes = max(n_bytes + nodes * (of_whole - kept_bytes), nodes * _ROOM_TO_KEEP * of_whole)
    return Needs(cpus, busy, math.ceil(n_bytes / ranks / _GB))


def cached_bytes(result: Result) -> float:
    """The page cache that the rate depends on. A scheduler charges it to the job, and evicts it at the job's limit."""
    if result.conditions.page_cache != "warm" or result.conditions.holds_dataset:
        return 0
    return 1e6 * result.metrics["store_size_mb"] * result.dataset.scale
