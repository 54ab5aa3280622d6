"""What no loader can beat on this host: the speed of copying memory, and of reading the disk."""

import functools
import mmap
import os
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path

import numpy as np

from bench.io.disk import files_under

LEAST_STORE_BYTES = 2**26  # A smaller store may sit in the CPU's caches, where neither limit holds.
_COPY_BYTES, _COPY_ROUNDS = 2**28, 5
_READ_BYTES, _MOST_READS, _READS_AT_ONCE, _READ_SECONDS = 2**21, 256, 16, 1.0
_disks: dict[int, float | None] = {}


@functools.cache
def copy_bytes_per_sec(threads: int) -> float:
    """The best of a few copies between buffers that are already paged in."""
    source, target = np.ones((2, threads, _COPY_BYTES // threads), np.uint8)
    seconds = []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(_COPY_ROUNDS):
            started = time.perf_counter()
            list(pool.map(np.copyto, target, source))
            seconds.append(time.perf_counter() - started)
    return float(source.nbytes / min(seconds))


def disk_bytes_per_sec(paths: Sequence[Path]) -> float | None:
    """Once for each file system. None where files cannot be read past the page cache, or are too small to tell."""
    if _disks.get(device := paths[0].stat().st_dev) is None:
        try:
            _disks[device] = _read_directly(paths) if hasattr(os, "O_DIRECT") else None
        except OSError:
            return None
    return _disks[device]


def _read_directly(paths: Sequence[Path]) -> float | None:
    every = ((file, at) for file in files_under(paths) for at in range(0, file.stat().st_size, _READ_BYTES))
    reads, started = list(islice(every, _MOST_READS)), time.perf_counter()

    def read(own: list[tuple[Path, int]]) -> int:
        aligned, total = mmap.mmap(-1, _READ_BYTES), 0
        for file, offset in own:
            descriptor = os.open(file, os.O_RDONLY | os.O_DIRECT)
            try:
                total += os.preadv(descriptor, [aligned], offset)
            finally:
                os.close(descriptor)
            if time.perf_counter() - started > _READ_SECONDS:
                break
        return total

    with ThreadPoolExecutor(_READS_AT_ONCE) as pool:
        total = sum(pool.map(read, (reads[first::_READS_AT_ONCE] for first in range(_READS_AT_ONCE))))
    return total / (time.perf_counter() - started) if total >= _READS_AT_ONCE * _READ_BYTES else None
