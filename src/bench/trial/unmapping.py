"""Release a process's mapped pages of a store, since the kernel evicts no page that is mapped.

Without root, only the process itself can do that. So each process of an out-of-core trial has a thread that does it
when the `Evictor` asks. This module needs only the standard library, because every worker imports it as it starts.
"""

import ctypes
import json
import mmap
import os
import socket
import threading
from collections.abc import Container, Iterable
from contextlib import suppress
from pathlib import Path

type Map = tuple[int, int, str]  # Its first address, the one after its last, and its file.

_ADDRESS_VARIABLE = "BENCH_EVICTOR"
_MOST_PATH_BYTES = 4096

# These calls keep the GIL. Taking it back from a busy loader would cost 5 ms for each.
_libc = ctypes.PyDLL(None)
_libc.madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def maps_of(pid: int, files: Container[str]) -> list[Map]:
    """A process's maps of these files, other than those that may hold changes of its own."""
    maps = []
    with suppress(OSError):
        for line in os.fsdecode(Path(f"/proc/{pid}/maps").read_bytes()).splitlines():
            name = line[line.find("/") :]
            if name in files:
                extent, permissions, _ = line.split(maxsplit=2)
                if permissions.endswith("s") or "w" not in permissions:
                    start, stop = (int(address, 16) for address in extent.split("-"))
                    maps.append((start, stop, name))
    return maps


def release(maps: Iterable[Map]) -> None:
    """Release the pages of these maps of this process. The maps stay valid, and fault their pages in anew."""
    target = ctypes.create_string_buffer(_MOST_PATH_BYTES)
    for start, stop, name in maps:
        # The map may have been closed since it was listed. Other memory in its place would be wiped.
        length = _libc.readlink(f"/proc/self/map_files/{start:x}-{stop:x}".encode(), target, len(target))
        if target.raw[: max(0, length)] == os.fsencode(name):
            _libc.madvise(start, stop - start, mmap.MADV_DONTNEED)


def worker_environment(address: str) -> dict[str, str]:
    """The variables that make a process's fresh Python workers serve the evictor at this address."""
    folders = [str(Path(__file__).with_name("worker_site")), os.environ.get("PYTHONPATH")]
    return {_ADDRESS_VARIABLE: address, "PYTHONPATH": os.pathsep.join(folder for folder in folders if folder)}


def serve_evictor() -> None:
    """Answer the evictor that the environment names, if any, in this process and in all that are forked from it."""
    if _ADDRESS_VARIABLE in os.environ:
        _start_thread()
        os.register_at_fork(after_in_child=_start_thread)


def _start_thread() -> None:
    threading.Thread(target=_serve, args=[os.environ[_ADDRESS_VARIABLE]], name="unmapping", daemon=True).start()


def _serve(address: str) -> None:
    with suppress(OSError), socket.socket(socket.AF_UNIX) as evictor:
        evictor.connect(f"\0{address}")
        for request in evictor.makefile():
            release(json.loads(request))
            evictor.send(b".")
