"""What no loader can beat on this host, and the rates at which a case's rows would reach those limits."""

import functools
import os
import statistics
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import islice
from pathlib import Path

import numpy as np

from bench.cells.listing import files_under
from bench.plan.case import Case
from bench.results.schema import Result, distinct_share
from bench.stores.prepare import Prepared
from bench.trial import machine

_LEAST_ROW_BYTES = 8
LEAST_STORE_BYTES = 2**26  # A smaller store may sit in the CPU's caches, where neither limit holds.
_COPY_BYTES, _COPY_ROUNDS = 2**28, 5
_READ_BYTES = 2**21
_MOST_READS = 1024
_READS_AT_ONCE = 16
_MOST_READ_SECONDS = 1.0
_speed_by_device: dict[int, float | None] = {}


def add_host_limits(result: Result, case: Case, prepared: Prepared, ranks: Sequence[int]) -> None:
    """`ranks` are those that this task ran."""
    if prepared.epoch_bytes < LEAST_STORE_BYTES or case.loader is None or case.hardware.nodes > 1:
        return
    copy = copy_bytes_per_sec(case.request.cpus * len(ranks))
    result.metrics["host_copy_mb_per_sec"] = copy / 1e6
    job = case.request.job
    # A task among several can measure only its own share. And only the bus counts the bytes of rows that were cut.
    if len(ranks) == case.hardware.ranks and (case.on_gpu or (job.genes is None and not job.matrices)):
        row_bytes = max(_LEAST_ROW_BYTES, _copied_row_bytes(result, case, prepared))
        result.metrics["copy_limit_samples_per_sec"] = copy / row_bytes
        if case.on_gpu and (bus := _bus_bytes_per_sec(case, ranks)):
            result.metrics["host_bus_mb_per_sec"] = bus / 1e6
            result.metrics["bus_limit_samples_per_sec"] = bus / row_bytes
    if not case.streams and (disk := disk_bytes_per_sec(prepared.stored.paths)):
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
        speed = machine.bus_bytes_per_sec(machine.device_of(case, rank))
        if speed is None:
            return None
        total += speed
    return total


@functools.cache
def copy_bytes_per_sec(threads: int) -> float:
    """The speed of copying memory with so many threads: the best of a few copies between buffers that are paged in."""
    source, target = np.ones((2, threads, _COPY_BYTES // threads), np.uint8)
    seconds = []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(_COPY_ROUNDS):
            started = time.perf_counter()
            list(pool.map(np.copyto, target, source))
            seconds.append(time.perf_counter() - started)
    return float(source.nbytes / min(seconds))


def disk_bytes_per_sec(paths: Sequence[Path]) -> float | None:
    """The speed of reading these files past the page cache, measured once for each file system.

    It is None where files cannot be read that way, or are too small to tell.
    """
    device = paths[0].stat().st_dev
    if _speed_by_device.get(device) is None and hasattr(os, "O_DIRECT"):
        with suppress(OSError):
            _speed_by_device[device] = _time_direct_reads(paths)
    return _speed_by_device.get(device)


def _time_direct_reads(paths: Sequence[Path]) -> float | None:
    reads = list(islice(_all_reads(paths), _MOST_READS))
    # O_DIRECT needs aligned memory. NumPy's is in huge pages, and it is touched before the clock starts.
    memory = np.ones((_READS_AT_ONCE + 1) * _READ_BYTES, np.uint8)
    aligned = memory[-memory.ctypes.data % _READ_BYTES :][: _READS_AT_ONCE * _READ_BYTES]
    buffers = aligned.reshape(_READS_AT_ONCE, _READ_BYTES)
    started = time.perf_counter()

    def read_share(thread: int) -> int:
        n_bytes = 0
        for file, offset in reads[thread::_READS_AT_ONCE]:
            descriptor = os.open(file, os.O_RDONLY | os.O_DIRECT)
            try:
                n_bytes += os.preadv(descriptor, [buffers[thread]], offset)
            finally:
                os.close(descriptor)
            if time.perf_counter() - started > _MOST_READ_SECONDS:
                break
        return n_bytes

    with ThreadPoolExecutor(_READS_AT_ONCE) as pool:
        total_bytes = sum(pool.map(read_share, range(_READS_AT_ONCE)))
    if total_bytes < _READS_AT_ONCE * _READ_BYTES:
        return None
    return total_bytes / (time.perf_counter() - started)


def _all_reads(paths: Sequence[Path]) -> Iterator[tuple[Path, int]]:
    """The file and offset of each read that it would take to read everything."""
    for file in files_under(paths):
        for offset in range(0, file.stat().st_size, _READ_BYTES):
            yield file, offset
