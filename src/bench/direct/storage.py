"""Where the stored bytes come from: a disk or a bucket. `mapping` has the third way, a memory map.

A read blocks its thread. Disks and buckets are fast only with many reads in flight, so many threads read at once.
Unlike Linux's asynchronous interfaces, that also works on network file systems, in containers and on macOS.
"""

import errno
import functools
import mmap
import os
import threading
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numba
import numpy as np
from numpy.typing import NDArray

from bench.direct.gather import UNWRITTEN
from bench.io.remote import CONNECTIONS, is_remote, reaching

type Numbers = NDArray[np.int64]

_STAGING_BYTES = 2**21  # What one thread holds at once, unless a single chunk is larger.
_MOST_OPEN_FILES = 64
_RETRY_PAUSES_SECONDS = (0.1, 0.5, 2.0)


class Fetched(NamedTuple):
    """The extents numbered `which`, at the byte `positions` in `raw`. They last until the thread fetches more."""

    which: slice
    raw: NDArray[np.uint8]
    positions: Numbers


class Storage(Protocol):
    """Gives bytes of files to any thread. `in_flight` is the number of threads that should ask at once."""

    in_flight: int

    def fetch(self, file: str, starts: Numbers, sizes: Numbers) -> Iterator[Fetched]:
        """Yield these extents in order, some at a time. The start `UNWRITTEN` is given that as its position."""


class _Staged(ABC):
    """A storage that copies extents into memory. Those with at most `_most_gap` bytes between them share a read."""

    _most_gap: int
    _alignment: int

    def fetch(self, file: str, starts: Numbers, sizes: Numbers) -> Iterator[Fetched]:
        done = 0
        while done < len(starts):
            reads, positions = _join_extents(starts[done:], sizes[done:], self._most_gap, self._alignment)
            raw = self._read_all(file, reads.tolist()) if len(reads) else b""
            which = slice(done, done + len(positions))
            yield Fetched(which, np.frombuffer(memoryview(raw).toreadonly(), np.uint8), positions)
            done = which.stop

    @abstractmethod
    def _read_all(self, file: str, reads: list[list[int]]) -> bytes | memoryview:
        """Memory that holds each read's bytes. A read is its start and stop in the file, and its place in memory."""


class Disk(_Staged):
    """Reads local files. With `direct_io` it bypasses the page cache, for as long as the file system allows that."""

    in_flight = 32
    _most_gap = 2**14
    _alignment = 2**12  # O_DIRECT needs offsets, sizes and memory in whole blocks of the device.

    def __init__(self, direct_io: bool) -> None:
        self.direct_io = direct_io and hasattr(os, "O_DIRECT")
        self._open = functools.lru_cache(_MOST_OPEN_FILES)(_OpenFile)
        self._thread = threading.local()

    def _read_all(self, file: str, reads: list[list[int]]) -> memoryview:
        start, stop, place = reads[-1]
        memory = self._staging(place + stop - start + self._alignment)
        direct_io = self.direct_io
        try:
            opened = self._open(file, direct_io)
            for start, stop, place in reads:
                whole_blocks = stop - start + (start - stop) % self._alignment
                opened.read_into(memory[place : place + whole_blocks], start, least=stop - start)
        except OSError as error:
            if not direct_io or error.errno != errno.EINVAL:
                raise
            self.direct_io = False
            return self._read_all(file, reads)
        return memory

    def _staging(self, size: int) -> memoryview:
        """Aligned memory. A thread uses the same again and again, unless it needs more than usual."""
        if size > _STAGING_BYTES:
            return _fresh_memory(size)
        if not hasattr(self._thread, "memory"):
            self._thread.memory = _fresh_memory(_STAGING_BYTES)
        memory: memoryview = self._thread.memory
        return memory


class Bucket(_Staged):
    """Reads URLs with ranged requests, through fsspec. A request that fails or comes back short is tried again."""

    in_flight = CONNECTIONS
    _most_gap = 2**17
    _alignment = 1

    def __init__(self, url: Any) -> None:
        self._files = url.fs

    def _read_all(self, file: str, reads: list[list[int]]) -> bytes:
        with reaching(file):
            return b"".join(self._read_with_retries(file, start, stop) for start, stop, _ in reads)

    def _read_with_retries(self, file: str, start: int, stop: int) -> bytes:
        for seconds in _RETRY_PAUSES_SECONDS:
            try:
                return self._read(file, start, stop)
            except (FileNotFoundError, PermissionError):
                raise
            except Exception:  # Each file system has types of its own for a dropped connection.
                time.sleep(seconds)
        return self._read(file, start, stop)

    def _read(self, file: str, start: int, stop: int) -> bytes:
        content: bytes = self._files.cat_file(file, start=start, end=stop)
        if len(content) != stop - start:
            raise OSError(f"{len(content)} bytes came in place of {stop - start}")
        return content


def plain_storage(path: Path) -> Disk | Bucket:
    """A storage for the small reads that find where a file's chunks lie."""
    return Bucket(path) if is_remote(path) else Disk(direct_io=False)


class _OpenFile:
    """A descriptor that stays open for as long as any thread refers to it."""

    def __init__(self, name: str, direct_io: bool) -> None:
        self._descriptor = os.open(name, os.O_RDONLY | (os.O_DIRECT if direct_io else 0))
        weakref.finalize(self, os.close, self._descriptor)
        if hasattr(os, "posix_fadvise"):  # Each read is exactly what is needed, so reading ahead would be waste.
            os.posix_fadvise(self._descriptor, 0, 0, os.POSIX_FADV_RANDOM)

    def read_into(self, memory: memoryview, start: int, least: int) -> None:
        """Fill at least `least` bytes of the memory. A file system may give fewer than were asked for."""
        done = 0
        while done < least:
            count = os.preadv(self._descriptor, [memory[done:]], start + done)
            if not count:
                raise EOFError(f"it ends before byte {start + least}")
            done += count


def _fresh_memory(size: int) -> memoryview:
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # The kernel pins a huge page for a read much sooner than many small ones.
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(memory)


@numba.njit(cache=True)  # type: ignore[untyped-decorator]
def _join_extents(starts: Numbers, sizes: Numbers, most_gap: int, alignment: int) -> tuple[Numbers, Numbers]:
    """Plan the reads of as many of the extents as fit a thread's memory, and at least one.

    Returns each read's start, stop and place in memory, and the position of each of those extents there.
    """
    reads = np.empty((len(starts), 3), np.int64)
    positions = np.full(len(starts), UNWRITTEN, np.int64)
    n_reads = start = stop = place = 0
    for index in range(len(starts)):
        if starts[index] == UNWRITTEN:
            continue
        joins = n_reads > 0 and stop <= starts[index] <= stop + most_gap
        if not joins:
            place += stop - start + (start - stop) % alignment
            start = starts[index] - starts[index] % alignment
        stop = starts[index] + sizes[index]
        if n_reads and place + stop - start + alignment > _STAGING_BYTES:
            return reads[:n_reads], positions[:index]
        if not joins:
            n_reads += 1
        reads[n_reads - 1] = start, stop, place
        positions[index] = place + starts[index] - start
    return reads[:n_reads], positions
