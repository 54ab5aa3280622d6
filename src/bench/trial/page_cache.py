"""Put a store into the page cache or keep it out, without root, and judge by the bytes read whether that worked.

The `Evictor` keeps a store out while a trial reads it, as a far larger store would keep itself out. It works beside
the trial, as the kernel's own reclaim would. Stopping the clock for it would not be true, because a loader's threads
and workers would go on filling their queues for free.
"""

import json
import os
import socket
import struct
import threading
import time
import uuid
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

import psutil

from bench.cells.listing import files_under
from bench.trial.unmapping import Map, maps_of, release, worker_environment

CAN_EVICT = hasattr(os, "posix_fadvise")
_NETWORK = ("nfs", "lustre", "gpfs", "beegfs", "ceph", "cifs", "smb", "panfs", "wekafs", "9p", "fuse.", "virtiofs")
_MOST_MEMORY_SHARE = 0.9  # A store that would take more of the memory is not warmed, even on request.
# With disk reads under the first share of the delivered rows' stored size, a case was warm. From the second on, cold.
_WARM_READ_SHARE, _COLD_READ_SHARE = 0.05, 0.5
_OUT_OF_CORE_READ_SHARE = 0.75  # Not 1, as a little is found in the cache, and a store holds more than its matrix.

_RESIDENT_SHARE = 0.08  # The store is evicted each time that the trial has read so much of it.
_FAST_DISK_BYTES_PER_SEC = 8e9  # The reads are counted as often as such a disk would need.
_LEAST_PAUSE_SECONDS, _MOST_PAUSE_SECONDS = 0.002, 0.1
_MOST_ANSWER_SECONDS = 0.02
_MOST_MAPS_AGE_SECONDS = 1.0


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


class _Reader:
    """One process of the trial, which has connected to the evictor."""

    def __init__(self, connection: socket.socket) -> None:
        connection.settimeout(_MOST_ANSWER_SECONDS)
        self.connection = connection
        pid, _, _ = struct.unpack("3i", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        self._process = psutil.Process(pid)
        self._read_bytes = 0
        self._maps: list[Map] = []
        self._connected = self._maps_due = time.monotonic()
        self._owes_answer = False

    def newly_read_bytes(self) -> int:
        """What it has read from disk since this was last asked."""
        earlier, self._read_bytes = self._read_bytes, self._process.io_counters().read_bytes
        return self._read_bytes - earlier

    def ask_to_unmap(self, files: set[str]) -> None:
        """Ask it to release its maps of these files, if it has any and is not still busy with that."""
        now = time.monotonic()
        if now >= self._maps_due:  # Listing takes milliseconds, and most maps are made early in a process's life.
            self._maps = maps_of(self._process.pid, files)
            self._maps_due = now + min(_MOST_MAPS_AGE_SECONDS, (now - self._connected) / 4)
        if self._maps and not self._owes_answer:
            self.connection.sendall(json.dumps(self._maps).encode() + b"\n")
            self._owes_answer = True

    def await_answer(self) -> None:
        """Wait briefly. The pages of a process that answers late are evicted the next time."""
        if self._owes_answer:
            with suppress(TimeoutError):
                self.connection.recv(1)
                self._owes_answer = False


class Evictor:
    """A thread that runs within `with`. `stored_bytes` is this evictor's share of what an epoch reads.

    `environment` has the variables that the trial's processes need to find it.
    """

    def __init__(self, paths: Sequence[Path], stored_bytes: int) -> None:
        self._paths = paths
        self._files = {str(path.resolve()) for path in files_under(paths)}
        self._most_resident_bytes = _RESIDENT_SHARE * stored_bytes
        self._address = f"loaderbench-{uuid.uuid4().hex}"
        self.environment = worker_environment(self._address)
        self._readers: list[_Reader] = []
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="evictor")

    def __enter__(self) -> Self:
        evict(self._paths)
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(f"\0{self._address}")  # An abstract address, which leaves no file behind.
        self._listener.listen(socket.SOMAXCONN)
        self._listener.setblocking(False)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopped.set()
        self._thread.join()
        for connection in (self._listener, *(reader.connection for reader in self._readers)):
            connection.close()

    def _run(self) -> None:
        pause = self._most_resident_bytes / _FAST_DISK_BYTES_PER_SEC
        resident_bytes = 0  # At most, since reads that bypass the page cache count too.
        while not self._stopped.wait(min(max(pause, _LEAST_PAUSE_SECONDS), _MOST_PAUSE_SECONDS)):
            self._accept_readers()
            resident_bytes += self._count_reads()
            if resident_bytes > self._most_resident_bytes:
                self._evict()
                resident_bytes = 0

    def _accept_readers(self) -> None:
        with suppress(BlockingIOError, psutil.Error):
            while True:
                self._readers.append(_Reader(self._listener.accept()[0]))

    def _count_reads(self) -> int:
        total = 0
        for reader in list(self._readers):
            try:
                total += reader.newly_read_bytes()
            except psutil.Error:  # It has ended.
                self._readers.remove(reader)
                reader.connection.close()
        return total

    def _evict(self) -> None:
        for reader in self._readers:
            with suppress(OSError):
                reader.ask_to_unmap(self._files)
        for reader in self._readers:
            with suppress(OSError):
                reader.await_answer()
        for file in self._files:
            with suppress(OSError), open(file, "rb", buffering=0) as opened:  # noqa: PTH123
                os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
