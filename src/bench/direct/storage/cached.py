"""The storage for files that will stay in the page cache, once they have been read."""

import functools
import os
import resource
import sys
from collections.abc import Iterator
from concurrent.futures import Executor
from pathlib import Path

import psutil

from bench.direct.kernels.gather import UNWRITTEN
from bench.direct.storage.base import Extents, ReadStep, Use
from bench.direct.storage.disk import Disk
from bench.direct.storage.mapped_file import MappedFile, guard_maps

_MOST_READAHEAD_BYTES = 2**17  # Linux may cut a longer request short.
# The file systems that are known to start reading when they are advised to. Lustre's client, for one, does not.
_TAKE_ADVICE = {"btrfs", "ext2", "ext3", "ext4", "f2fs", "overlay", "tmpfs", "xfs"}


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


def takes_advice(path: Path) -> bool:
    """Whether `Cached` suits this file. Any other needs threads to keep its reads in flight."""
    if sys.platform != "linux":
        return False
    file_systems = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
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
