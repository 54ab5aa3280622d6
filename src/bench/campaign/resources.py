"""What to ask SLURM for: the user's settings checked against the case, and the rest derived from it."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from bench.campaign.admit import bytes_to_write, expected_seconds
from bench.campaign.plan import Planned
from bench.console import warn
from bench.contracts import InputError, Unsupported
from bench.host import Limits
from bench.schema import suggest
from bench.slurm import commands

_CPUS_PER_RANK = 8
_HARNESS_BYTES = 2 * 10**9  # For each task: the watching process, the fork server and the audit.
_MOST_CACHED_BYTES = 32 * 10**9
_SLOW_SAMPLES_PER_SEC = 500
_SLOW_BYTES_PER_SEC = 20 * 10**6
_UNKNOWN = commands.Partition(cpus=2**10, memory_mb=2**22, minutes=None)


@dataclass(frozen=True)
class Resources:
    """CPUs for each task, and memory for each node."""

    cpus: int
    mem_gb: int
    minutes: int


def for_case(planned: Planned) -> Resources | None:
    """None for a case that cannot run there, which is then skipped."""
    case, hardware = planned.case, planned.case.hardware
    site, tasks = _partition(hardware.partition, dry_run=case.settings.dry_run), hardware.ranks_per_node
    most_cpus, most_gb = site.cpus // tasks, max(1, site.memory_mb // 1024)
    _check("cpus", hardware.cpus or 1, most_cpus)
    _check("mem_gb", hardware.mem_gb, most_gb)
    _check("timeout_min", hardware.timeout_min, site.minutes)
    cpus = hardware.cpus or min(_CPUS_PER_RANK, most_cpus)
    try:
        fit = case.fit(Limits(cpus * tasks, (hardware.mem_gb or most_gb) * 2**30), gpu=hardware.device != "cpu")
    except Unsupported as refusal:
        planned.skip(str(refusal))
        return None
    if fit.workers > cpus and not hardware.cpus:
        cpus = min(fit.workers + 1, most_cpus)
    if fit.workers > cpus:
        warn(
            f"{planned.result.name} will have {fit.workers} workers on {cpus} CPUs. "
            "Raise hardware.cpus if the nodes allow."
        )

    least = expected_seconds(case, math.inf) / 60
    if least > (limit := hardware.timeout_min or site.minutes or math.inf):
        raise InputError(
            f"{planned.result.name} needs at least {math.ceil(least)} minutes, and its job may have {limit}. "
            "Raise hardware.timeout_min, or lower repeats or max_seconds."
        )
    # The page cache counts towards a job's memory, and `page_cache=auto` warms a store that fits in half of it.
    store_bytes = case.data.outline.shape[0] * case.data.outline.row_bytes
    warmed = case.settings.page_cache == "warm" or store_bytes < _MOST_CACHED_BYTES
    memory = 2 * fit.memory_bytes + tasks * _HARNESS_BYTES + 2 * store_bytes * warmed
    # Room for a slow loader, a hang that must run into its timeout, and reading the store once.
    seconds = 2 * expected_seconds(case, _SLOW_SAMPLES_PER_SEC) + case.settings.timeout_seconds + 300
    seconds += store_bytes / _SLOW_BYTES_PER_SEC if warmed or hardware.stage_dir else 0
    return Resources(
        cpus,
        hardware.mem_gb or min(math.ceil(memory / 2**30), most_gb),
        hardware.timeout_min or _within(site, seconds),
    )


def for_preparing(cases: Sequence[Planned]) -> Resources:
    hardware, settings = cases[0].case.hardware, cases[0].case.settings
    site = _partition(hardware.prepare_partition or hardware.partition, dry_run=settings.dry_run)
    seconds = 900 + 2 * bytes_to_write(cases) / _SLOW_BYTES_PER_SEC
    mem_gb = max(1, min(max(8, hardware.mem_gb or 0), site.memory_mb // 1024))
    return Resources(min(4, site.cpus), mem_gb, _within(site, max(seconds, 60 * (hardware.timeout_min or 0))))


def _within(site: commands.Partition, seconds: float) -> int:
    return min(math.ceil(seconds / 60), site.minutes or 2**20)


def _check(key: str, asked: int | None, most: int | None) -> None:
    """SLURM accepts some such jobs, and leaves them pending for ever."""
    if asked and most is not None and asked > most:
        raise InputError(
            f"hardware.{key}={asked} is more than the partition allows ({most}). Lower it, or choose another partition."
        )


@functools.cache
def _partition(name: str | None, *, dry_run: bool) -> commands.Partition:
    try:
        found = commands.partition(name)
        if found is None and name and not dry_run:
            raise InputError(f"SLURM has no partition {name}. {suggest(name, commands.partition_names())}")
    except commands.SlurmUnreachable as error:
        if not dry_run:
            raise InputError(f"Cannot reach SLURM: {error}. Submit from a login node, or add dry_run=true.") from None
        found = None
    return found or _UNKNOWN
