"""Add to a result the host's limits, and the rates at which the case's rows would reach them."""

import statistics
from collections.abc import Sequence

from bench.case import Case
from bench.results.schema import Result, distinct_share
from bench.stores.prepare import Prepared
from bench.trial import ceilings, cuda, machine

_LEAST_ROW_BYTES = 8


def add_host_limits(result: Result, case: Case, prepared: Prepared, ranks: Sequence[int]) -> None:
    """`ranks` are those that this task ran."""
    if prepared.epoch_bytes < ceilings.LEAST_STORE_BYTES or case.loader is None or case.hardware.nodes > 1:
        return
    copy = ceilings.copy_bytes_per_sec(case.request.cpus * len(ranks))
    result.metrics["host_copy_mb_per_sec"] = copy / 1e6
    job = case.request.job
    # A task among several can measure only its own share. And only the bus counts the bytes of rows that were cut.
    if len(ranks) == case.hardware.ranks and (case.on_gpu or (job.genes is None and not job.matrices)):
        row_bytes = max(_LEAST_ROW_BYTES, _copied_row_bytes(result, case, prepared))
        result.metrics["copy_limit_samples_per_sec"] = copy / row_bytes
        if case.on_gpu and (bus := _bus_bytes_per_sec(case, ranks)):
            result.metrics["host_bus_mb_per_sec"] = bus / 1e6
            result.metrics["bus_limit_samples_per_sec"] = bus / row_bytes
    if not case.streams and (disk := ceilings.disk_bytes_per_sec(prepared.stored.paths)):
        result.metrics["host_disk_mb_per_sec"] = disk / 1e6
        rows_read = prepared.source.shape[0] / prepared.epoch_bytes * disk
        result.metrics["disk_limit_samples_per_sec"] = rows_read / statistics.median(map(distinct_share, result.trials))


def _copied_row_bytes(result: Result, case: Case, prepared: Prepared) -> float:
    """The size of a row as the host hands it over."""
    if case.on_gpu:  # A GPU widens it and makes it dense in its own memory.
        return statistics.median(trial.metrics["bus_bytes_per_sample"] for trial in result.trials)
    if result.conditions.layout == "dense":
        return 4 * prepared.source.shape[1]
    return 8 * prepared.source.values_per_row  # A float32 value and an int32 column.


def _bus_bytes_per_sec(case: Case, ranks: Sequence[int]) -> float | None:
    """Each GPU is measured alone. GPUs that share a switch get less together, so the sum is still a limit."""
    total = 0.0
    for rank in ranks:
        speed = cuda.bus_bytes_per_sec(machine.device_of(case, rank))
        if speed is None:
            return None
        total += speed
    return total
