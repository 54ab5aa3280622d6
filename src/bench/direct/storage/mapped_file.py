"""A file that is mapped into memory, and whose loss is an error rather than the end of the process.

The kernel sends SIGBUS to a thread that reads a map past the end of its file. If that is one of our threads, its map is
replaced by zeros, so that the copy can end and raise an error. Any other SIGBUS goes to the handler that was there
before. Python's own handlers run too late for this, and only in the main thread.
"""

import ctypes
import mmap
import signal
import threading
from pathlib import Path

import numpy as np

from bench.direct.kernels.gather import Numbers
from bench.direct.storage.base import Use

_MAP_FIXED = 0x10  # Python's mmap lacks it.
_Action = ctypes.c_size_t * 32  # Room for a `struct sigaction`, which starts with the handler's address.

_libc = ctypes.PyDLL(None)  # Its calls keep the GIL, which a busy training loop would be slow to give back.
_libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64
_thread = threading.local()  # `file` is the one that a thread of ours is copying from.
_earlier_action: ctypes.Array[ctypes.c_size_t] | None = None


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
