"""The storages that read into memory of their own: for files that will not stay in the page cache, and for URLs."""

import ctypes
import errno
import functools
import mmap
import os
import sys
import time
import weakref
from collections import defaultdict, deque
from contextlib import suppress
from pathlib import Path

import numba
import numpy as np

from bench.cells.remote import CONNECTIONS, file_system, is_remote, reaching
from bench.direct.kernels.gather import Numbers
from bench.direct.storage.base import Raw, Staged

_BLOCK_BYTES = 2**12  # O_DIRECT needs offsets, sizes and memory in whole blocks of the device.
_STEPS_IN_SLAB = 8  # Such a slab gets huge pages, which the kernel pins for a read far sooner.
_MOST_OPEN_FILES = 64

_not_forked: "weakref.WeakSet[mmap.mmap]" = weakref.WeakSet()
_RETRY_PAUSES_SECONDS = (0.1, 0.5, 2.0)


class Disk(Staged):
    """Reads local files. With `direct_io` it bypasses the page cache, for as long as the file system allows that."""

    in_flight = 32
    most_gap = 2**14
    alignment = _BLOCK_BYTES
    most_reads = 64
    step_bytes = 2**20

    def __init__(self, direct_io: bool) -> None:
        self.direct_io = direct_io and hasattr(os, "O_DIRECT")
        self._open = functools.lru_cache(_MOST_OPEN_FILES)(_OpenFile)
        self._free: dict[int, deque[Raw]] = defaultdict(deque)  # By process, since a child lacks this memory.

    def close_files(self) -> None:
        self._open.cache_clear()

    def _read_all(self, file: str, reads: Numbers, n_bytes: int) -> Raw:
        memory = self._take(n_bytes)
        direct_io = self.direct_io
        try:
            if len(reads):
                self._open(file, direct_io).read_all(reads, memory)
        except OSError as error:
            if not direct_io or error.errno != errno.EINVAL:
                raise
            self.direct_io = False
            self._open(file, False).read_all(reads, memory)
        return memory

    def _take(self, n_bytes: int) -> Raw:
        if n_bytes > self.step_bytes:
            return _aligned_memory(n_bytes + -n_bytes % _BLOCK_BYTES)
        try:
            return self._free[os.getpid()].pop()
        except IndexError:
            taken, *others = _aligned_memory(_STEPS_IN_SLAB * self.step_bytes).reshape(_STEPS_IN_SLAB, -1)
            self._free[os.getpid()].extend(others)
            return np.asarray(taken)

    def _give_back(self, memory: Raw) -> None:
        if len(memory) == self.step_bytes:
            self._free[os.getpid()].append(memory)


class Bucket(Staged):
    """Reads with ranged requests, through fsspec. A request that fails or comes back short is tried again."""

    in_flight = CONNECTIONS
    most_gap = 2**19
    alignment = 1
    most_reads = 1
    step_bytes = 2**23

    def __init__(self, url: Path) -> None:
        self._url = url

    def _read_all(self, file: str, reads: Numbers, n_bytes: int) -> Raw:
        with reaching(file):
            contents = [self._request_with_retries(file, start, stop) for start, stop, _ in reads.tolist()]
        return np.frombuffer(b"".join(contents), np.uint8)

    def _request_with_retries(self, file: str, start: int, stop: int) -> bytes:
        for seconds in _RETRY_PAUSES_SECONDS:
            try:
                return self._request(file, start, stop)
            except (FileNotFoundError, PermissionError):
                raise
            except Exception:  # Each file system has types of its own for a dropped connection.
                time.sleep(seconds)
        return self._request(file, start, stop)

    def _request(self, file: str, start: int, stop: int) -> bytes:
        content: bytes = file_system(self._url).cat_file(file, start=start, end=stop)
        if len(content) != stop - start:
            raise OSError(f"{len(content)} bytes came in place of {stop - start}")
        return content


def plain_storage(path: Path) -> Staged:
    """A storage for the small reads that find where a file's chunks lie."""
    return Bucket(path) if is_remote(path) else Disk(direct_io=False)


class _OpenFile:
    """A descriptor that stays open for as long as any thread refers to it."""

    def __init__(self, name: str, direct_io: bool) -> None:
        self._descriptor = os.open(name, os.O_RDONLY | (os.O_DIRECT if direct_io else 0))
        weakref.finalize(self, os.close, self._descriptor)
        if hasattr(os, "posix_fadvise"):  # Each read is exactly what is needed, so reading ahead would be waste.
            os.posix_fadvise(self._descriptor, 0, 0, os.POSIX_FADV_RANDOM)

    def read_all(self, reads: Numbers, memory: Raw) -> None:
        """Make the reads in a compiled loop. If one fails or comes back short, go on in Python, which can say why."""
        n_done = _read_until_short(self._descriptor, reads, memory)
        for start, stop, place in reads[n_done:].tolist():
            whole_blocks = memory.data[place : place + stop - start + (start - stop) % _BLOCK_BYTES]
            done = 0
            while start + done < stop:
                count = os.preadv(self._descriptor, [whole_blocks[done:]], start + done)
                done += count
                if not count or os.fstat(self._descriptor).st_size < stop:
                    raise EOFError(f"it ends before byte {stop}")


_pread = numba.types.ExternalFunction("pread", numba.intp(numba.intc, numba.uintp, numba.uintp, numba.int64))


@numba.njit(nogil=True, cache=True)  # type: ignore[untyped-decorator]
def _read_until_short(descriptor: int, reads: Numbers, memory: Raw) -> int:
    """Make each read in whole blocks, without the GIL. Returns how many came back whole before one did not."""
    for index in range(len(reads)):
        start, stop, place = reads[index]
        target = memory[place : place + stop - start + (start - stop) % _BLOCK_BYTES]
        if _pread(descriptor, target.ctypes.data, len(target), start) < stop - start:
            return index
    return len(reads)


def _aligned_memory(n_bytes: int) -> Raw:
    """A fork leaves it out. open(2) warns that O_DIRECT may otherwise corrupt it if the process forks during a read."""
    memory = mmap.mmap(-1, n_bytes, flags=mmap.MAP_PRIVATE)
    if sys.platform == "linux":
        memory.madvise(mmap.MADV_DONTFORK)
        _not_forked.add(memory)
        with suppress(OSError):  # The kernel may have been built without huge pages.
            memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8)


def _never_unmap() -> None:
    """A forked child may use those addresses for something else, which freeing our objects would then unmap."""
    for memory in _not_forked:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(memory))


os.register_at_fork(after_in_child=_never_unmap)
