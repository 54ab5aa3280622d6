"""The storage for files that will stay in the page cache, once they have been read.

Some are mapped into memory, and the loss of such a file is an error rather than the end of the process. The kernel
sends SIGBUS to a thread that reads a map past the end of its file. If that is one of our threads, its map is replaced
by zeros, so that the copy can end and raise an error. Any other SIGBUS goes to the handler that was there before.
Python's own handlers run too late for this, and only in the main thread.
"""

import ctypes
import functools
import mmap
import os
import resource
import signal
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import Executor
from pathlib import Path

import numpy as np
import psutil

from bench.direct.kernels.gather import UNWRITTEN, Numbers
from bench.direct.storage.base import Extents, ReadStep, Use
from bench.direct.storage.uncached import Disk

_MOST_READAHEAD_BYTES = 2**17  # Linux may cut a longer request short.
# The file systems that are known to start reading when they are advised to. Lustre's client, for one, does not.
_TAKE_ADVICE = {"btrfs", "ext2", "ext3", "ext4", "f2fs", "overlay", "tmpfs", "xfs"}
_MAP_FIXED = 0x10  # Python's mmap lacks it.
_Action = ctypes.c_size_t * 32  # Room for a `struct sigaction`, which starts with the handler's address.

_libc = ctypes.PyDLL(None)  # Its calls keep the GIL, which a busy training loop would be slow to give back.
_libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64
_thread = threading.local()  # `file` is the one that a thread of ours is copying from.
_earlier_action: ctypes.Array[ctypes.c_size_t] | None = None


class Cached:
    """Reads through the page cache. The bytes of a file that was given to `map` are not copied at all."""

    in_flight = 1  # The kernel is told of all reads at once, and keeps them in flight.

    def __init__(self) -> None:
        self._mappings: dict[str, MappedFile] = {}
        self._unmapped = Disk(direct_io=False)
        self._cold = True  # Whether the latest steps went to the disk, so that the next probably will.

    def map(self, path: Path) -> None:
        self._mappings[str(path)] = MappedFile(path)

    def steps(self, extents: Extents, use: Use, waiters: Executor | None) -> Iterator[ReadStep]:
        reads_before = _disk_reads()
        file, starts, sizes = extents
        # Announcing reads costs more than copying cached rows does.
        if self._cold and (written := starts != UNWRITTEN).any():
            _announce(file, starts[written].tolist(), sizes[written].tolist())
        if (mapping := self._mappings.get(file)) and guard_maps():
            yield ReadStep(functools.partial(mapping.lend, use, starts))
        else:
            yield from self._unmapped.steps(extents, use, None)
        self._cold = _disk_reads() > reads_before


def mounts() -> dict[Path, str]:
    return {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}


def takes_advice(path: Path, file_systems: dict[Path, str]) -> bool:
    """Whether `Cached` suits this file, given the `mounts`. Any other needs threads to keep its reads in flight."""
    if sys.platform != "linux":
        return False
    return next((file_systems[own] for own in (path, *path.parents) if own in file_systems), None) in _TAKE_ADVICE


def _announce(file: str, starts: list[int], sizes: list[int]) -> None:
    """Have the kernel start reading each extent. Those that follow each other are joined into one request."""
    with open(file, "rb", buffering=0) as opened:  # noqa: PTH123
        start = stop = 0
        # The empty extent at the end sends off the last request.
        for offset, size in zip([*starts, 0], [*sizes, 0], strict=True):
            if offset != stop or stop - start + size > _MOST_READAHEAD_BYTES:
                if stop > start:
                    os.posix_fadvise(opened.fileno(), start, stop - start, os.POSIX_FADV_WILLNEED)
                start = offset
            stop = offset + size


def _disk_reads() -> int:
    """A count that rises whenever this thread reads from the disk."""
    usage = resource.getrusage(resource.RUSAGE_THREAD)
    return usage.ru_inblock + usage.ru_majflt


class MappedFile:
    """One file's bytes. `lost` says that part of it could not be read, and that `raw` holds zeros since then."""

    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        mapping.madvise(mmap.MADV_RANDOM)  # Rows are requested exactly. Reading around each would waste the disk.
        self.raw = np.frombuffer(mapping, np.uint8)
        self.lost = False

    def lend(self, use: Use, starts: Numbers) -> None:
        """Let `use` read the bytes. Ask `guard_maps` first."""
        _thread.file = self
        try:
            use(slice(0, len(starts)), self.raw, starts)
        finally:
            _thread.file = None
        if self.lost:
            raise OSError("it was cut short, or its disk failed")


def guard_maps() -> bool:
    """See to it that SIGBUS comes to our handler, and say whether it does.

    Once is not enough: Lightning, for one, resets every signal at the end of `fit`. A handler that came after ours is
    left in place, because it may pass signals on to ours, and the two would then do so for ever.
    """
    global _earlier_action
    action = _Action()
    _libc.sigaction(signal.SIGBUS, None, action)
    if action[0] == _HANDLER.value:
        return True
    if _earlier_action is not None and action[0] != signal.SIG_DFL:
        return False
    _earlier_action = action
    _libc.signal(signal.SIGBUS, _HANDLER)
    return True


def _handle(number: int) -> None:
    file = getattr(_thread, "file", None)
    if file is None:
        _libc.sigaction(number, _earlier_action, None)
        _libc["raise"](number)
        return
    file.lost = True
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANON | _MAP_FIXED
    _libc.mmap(file.raw.ctypes.data, len(file.raw), mmap.PROT_READ, flags, -1, 0)


_HANDLER = ctypes.cast(ctypes.CFUNCTYPE(None, ctypes.c_int)(_handle), ctypes.c_void_p)  # It keeps the callback alive.
