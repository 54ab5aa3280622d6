"""What no loader can beat on this host: the speed of copying memory, and of reading the disk."""

import functools
import os
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import islice
from pathlib import Path

import numpy as np

from bench.cells.listing import files_under

LEAST_STORE_BYTES = 2**26  # A smaller store may sit in the CPU's caches, where neither limit holds.
_COPY_BYTES, _COPY_ROUNDS = 2**28, 5
_READ_BYTES = 2**21
_MOST_READS = 1024
_READS_AT_ONCE = 16
_MOST_READ_SECONDS = 1.0
_speed_by_device: dict[int, float | None] = {}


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
