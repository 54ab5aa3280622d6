"""Memory that the ranks of a job on one host find by its name, and that is freed when the last of them has ended.

It is a file of `memfd_create`, which lies in no folder: a small /dev/shm does not limit it, and `kill -9` leaves
nothing behind. A rank opens that of another through /proc, as only the same user may.
"""

import errno
import mmap
import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from bench.cells.listing import digest

CAN_SHARE = hasattr(os, "memfd_create") and Path("/proc/self/fd").is_dir()
_OF_THE_JOB = ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "SLURM_JOB_ID")  # Other jobs have other budgets.
_MOST_WAIT_SECONDS, _PAUSE_SECONDS = 5, 0.005


def shared_memory(name: str | None, n_bytes: int) -> NDArray[np.uint8]:
    """The memory of this name, or else so many zeros. Without a name, it is this process's alone.

    Only the pages that are written to take any. Raises a `MemoryError` or an `OSError` if too few addresses are left.
    """
    if name is None:
        return np.zeros(n_bytes, np.uint8)  # NumPy asks for huge pages, from which rows come 4% more quickly.
    name = f"loaderbench-{digest(name, os.geteuid(), [os.environ.get(variable) for variable in _OF_THE_JOB])}"
    with _in_turn(name):
        descriptor = _find(name)
        if descriptor is None:
            return _new(name, n_bytes)
    return _mapped(descriptor)


def _new(name: str, n_bytes: int) -> NDArray[np.uint8]:
    descriptor = os.memfd_create(name)
    try:
        os.ftruncate(descriptor, n_bytes)
    except OSError:  # `ulimit -f` holds for such files too.
        os.close(descriptor)
        return np.frombuffer(mmap.mmap(-1, n_bytes), np.uint8)
    return _mapped(descriptor)


def _mapped(descriptor: int) -> NDArray[np.uint8]:
    """The map keeps a copy of the descriptor, by which the other ranks find it."""
    try:
        return np.frombuffer(mmap.mmap(descriptor, 0), np.uint8)
    finally:
        os.close(descriptor)


def _find(name: str) -> int | None:
    """A new descriptor of the file, if any of this user's processes has it open."""
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):  # It has just ended.
            for link in (process / "fd").iterdir() if process.stat().st_uid == os.geteuid() else ():
                with suppress(OSError):
                    if os.readlink(link) == f"/memfd:{name} (deleted)":  # noqa: PTH115
                        descriptor = os.open(link, os.O_RDWR)
                        # The process may have used that number for another file meanwhile.
                        if os.readlink(f"/proc/self/fd/{descriptor}") == f"/memfd:{name} (deleted)":  # noqa: PTH115
                            return descriptor
                        os.close(descriptor)
    return None


@contextmanager
def _in_turn(name: str) -> Iterator[None]:
    """So that only one rank makes the file. An abstract socket's address serves as a lock that ends with its process.

    Nothing listens there. Without the lock, two ranks may each keep their own rows, which is only wasteful.
    """
    deadline = time.monotonic() + _MOST_WAIT_SECONDS
    with socket.socket(socket.AF_UNIX) as lock:
        while time.monotonic() < deadline:
            try:
                lock.bind(f"\0{name}")
                break
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    break
            time.sleep(_PAUSE_SECONDS)
        yield
