"""What to ask SLURM for: the user's settings checked against the case, and the rest derived from it."""

import functools
import math
from collections.abc import Sequence

from bench.allocation import Limits
from bench.cells.errors import InputError, suggest
from bench.plan.campaign import PlannedCase, Resources, bytes_to_write
from bench.slurm import commands, sbatch
from bench.system.console import warn

_CPUS_PER_RANK = 8
_HARNESS_BYTES = 2 * 10**9  # For each task: the watching process, the fork server and the audit.
_MODEL_BYTES = 8 * 10**9  # A guess, since only a trial builds the model.
_MOST_CACHED_BYTES = 32 * 10**9
_SLOW_SAMPLES_PER_SEC = 500
_SLOW_BYTES_PER_SEC = 20 * 10**6
_STARTUP_SECONDS = 300
_PREPARING_CPUS, _LEAST_PREPARING_GB, _LEAST_PREPARING_MINUTES = 4, 8, 15
_UNKNOWN_MB = 2**22
_UNKNOWN = commands.Partition(cpus=2**10, memory_mb=_UNKNOWN_MB, minutes=None)  # For a dry run where there is no SLURM.


def for_case(planned: PlannedCase) -> Resources:
    """Raises `Unsupported` if the case cannot run on the partition's nodes."""
    case, hardware, name = planned.case, planned.case.hardware, planned.result.name
    partition = _partition(sbatch.partition(planned), sbatch.cluster(planned), dry_run=case.settings.dry_run)
    tasks = hardware.ranks_per_node
    most_cpus = partition.cpus // tasks
    most_gb = _most_gb(partition)
    _check("cpus", hardware.cpus or 1, most_cpus)
    _check("mem_gb", hardware.mem_gb, most_gb)
    _check("timeout_min", hardware.timeout_min, partition.minutes)

    cpus = hardware.cpus or min(_CPUS_PER_RANK, most_cpus)
    case = case.on(Limits(cpus * tasks, (hardware.mem_gb or most_gb) * 2**30), gpu=hardware.device != "cpu")
    if case.workers > cpus and not hardware.cpus:
        cpus = min(case.workers + 1, most_cpus)
    if case.workers > cpus:
        warn(f"{name} will have {case.workers} workers on {cpus} CPUs. Raise hardware.cpus if the nodes allow.")

    least_minutes = planned.least_trials * case.trial_seconds(math.inf) / 60
    time_limit = hardware.timeout_min or partition.minutes or math.inf
    if least_minutes > time_limit:
        raise InputError(
            f"{name} needs at least {math.ceil(least_minutes)} minutes, and its job may have {time_limit}. "
            "Raise hardware.timeout_min, or lower repeats or max_seconds."
        )

    store_bytes = case.data.outline.shape[0] * case.data.outline.row_bytes
    will_be_warmed = case.settings.page_cache == "warm" or store_bytes < _MOST_CACHED_BYTES
    memory = 2 * case.memory_bytes + tasks * _HARNESS_BYTES
    if case.workload.model is not None:
        memory += tasks * _MODEL_BYTES
    if will_be_warmed:  # The page cache counts towards a job's memory, and a store is warmed if it fits in half.
        memory += 2 * store_bytes
    # Time for a slow loader, and for a hang that must run into its timeout.
    seconds = case.settings.timeout_seconds + _STARTUP_SECONDS
    trials = planned.result.most_trials if hardware.by_turns or case.has_step else planned.least_trials
    growth = max(0, case.window.grows_to_seconds - case.window.seconds)
    seconds += trials * (2 * case.trial_seconds(_SLOW_SAMPLES_PER_SEC) + growth)
    if will_be_warmed or hardware.stage_dir:
        seconds += store_bytes / _SLOW_BYTES_PER_SEC
    return Resources(
        cpus=cpus,
        mem_gb=partition.memory_mb and (hardware.mem_gb or min(math.ceil(memory / 2**30), most_gb)),
        minutes=hardware.timeout_min or _within(partition, seconds),
    )


def for_all(cases: Sequence[PlannedCase]) -> Resources:
    """What a job array asks for: the most that any of its cases needs. A job of turns needs all their time."""
    needs = [planned.resources for planned in cases if planned.resources]
    minutes = max(need.minutes for need in needs)
    if (first := cases[0]).case.hardware.by_turns:
        partition = _partition(sbatch.partition(first), sbatch.cluster(first), dry_run=first.case.settings.dry_run)
        minutes = _within(partition, 60 * sum(need.minutes for need in needs))
    return Resources(max(need.cpus for need in needs), max(need.mem_gb or 0 for need in needs) or None, minutes)


def for_preparing(cases: list[PlannedCase]) -> Resources:
    """At least the memory and time that the user set for measuring, as far as the partition allows."""
    first, hardware = cases[0], cases[0].case.hardware
    name = hardware.prepare_partition or sbatch.partition(first)
    partition = _partition(name, sbatch.cluster(first), dry_run=first.case.settings.dry_run)
    seconds = 60 * _LEAST_PREPARING_MINUTES + 2 * bytes_to_write(cases) / _SLOW_BYTES_PER_SEC
    return Resources(
        cpus=min(_PREPARING_CPUS, partition.cpus),
        mem_gb=partition.memory_mb and min(max(_LEAST_PREPARING_GB, hardware.mem_gb or 0), _most_gb(partition)),
        minutes=_within(partition, max(seconds, 60 * (hardware.timeout_min or 0))),
    )


def _most_gb(partition: commands.Partition) -> int:
    return max(1, (partition.memory_mb or _UNKNOWN_MB) // 1024)


def _within(partition: commands.Partition, seconds: float) -> int:
    """In whole minutes, and no more than the partition's limit."""
    minutes = math.ceil(seconds / 60)
    return min(minutes, partition.minutes or minutes)


def _check(key: str, asked: int | None, most: int | None) -> None:
    """SLURM accepts some such jobs, and leaves them pending for ever."""
    if asked and most is not None and asked > most:
        raise InputError(
            f"hardware.{key}={asked} is more than the partition allows ({most}). Lower it, or choose another partition."
        )


@functools.cache
def _partition(name: str | None, cluster: str | None, *, dry_run: bool) -> commands.Partition:
    try:
        found = commands.partition(name, cluster)
        if found is None and name and not dry_run:
            raise InputError(f"SLURM has no partition {name}. {suggest(name, commands.partition_names(cluster))}")
    except commands.SlurmUnreachable as error:
        if not dry_run:
            raise InputError(f"Cannot reach SLURM: {error}. Submit from a login node, or add dry_run=true.") from None
        found = None
    return found or _UNKNOWN
