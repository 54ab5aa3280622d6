"""Put a store into the page cache or out of it, without root, and judge by the bytes read whether that worked."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import psutil

from bench.cells.listing import files_under
from bench.trial.unmapping import maps_of, release

CAN_EVICT = hasattr(os, "posix_fadvise")
_NETWORK = ("nfs", "lustre", "gpfs", "beegfs", "ceph", "cifs", "smb", "panfs", "wekafs", "9p", "fuse.", "virtiofs")
_MOST_MEMORY_SHARE = 0.9  # A store that would take more of the memory is not warmed, even on request.
# With disk reads under the first share of the delivered rows' stored size, a case was warm. From the second on, cold.
_WARM_READ_SHARE, _COLD_READ_SHARE = 0.05, 0.5
_OUT_OF_CORE_READ_SHARE = 0.75  # Not 1, as a little is found in the cache, and a store holds more than its matrix.


def choose(asked: str, epoch_bytes: int, memory_bytes: int) -> str:
    """The state to attempt: "warm", "cold" or "asis". Warming a store that cannot stay in memory only wastes time."""
    if asked == "auto":
        return "warm" if epoch_bytes <= memory_bytes // 2 else "asis"
    if asked == "warm" and epoch_bytes > _MOST_MEMORY_SHARE * memory_bytes:
        return "asis"
    return asked


def warm(paths: Iterable[Path]) -> None:
    """Read every file once, so that it is in the page cache."""
    buffer = bytearray(2**20)
    for path in files_under(paths):
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def evict(paths: Iterable[Path]) -> None:
    """Drop the files from the page cache.

    Files on tmpfs and pages that other processes have mapped stay, and so does everything without posix_fadvise.
    """
    if not CAN_EVICT:
        return
    files = list(files_under(paths))
    release(maps_of(os.getpid(), {str(path.resolve()) for path in files}))
    for path in files:
        with path.open("rb") as file:
            with suppress(OSError):
                os.fdatasync(file.fileno())  # Dirty pages cannot be dropped.
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def reached(attempted: str, read_share: float | None, path: Path) -> str:
    """The state that a case ran in, given its disk reads as a share of the stored size of the rows it delivered."""
    if attempted == "asis":
        return "asis"
    if read_share is None:
        return "unconfirmed"
    if read_share < _WARM_READ_SHARE:
        # Lustre and GPFS do not count their reads here, so that silence proves nothing.
        return "unconfirmed" if attempted != "warm" and on_network(path) else "warm"
    if read_share < _COLD_READ_SHARE:
        return "mixed"
    state = "out_of_core" if attempted == "out_of_core" and read_share >= _OUT_OF_CORE_READ_SHARE else "cold"
    return f"{state} (client)" if on_network(path) else state


def on_network(path: Path) -> bool:
    """Whether the path lies on a network file system."""
    mounts = [mount for mount in psutil.disk_partitions(all=True) if path.resolve().is_relative_to(mount.mountpoint)]
    if not mounts:
        return False
    # Reversed, because of two mounts at one point the later hides the earlier.
    innermost = max(reversed(mounts), key=lambda mount: len(mount.mountpoint))
    return innermost.fstype.startswith(_NETWORK)
