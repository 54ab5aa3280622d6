"""Host memory that is used again once nothing refers to it. Fresh pages would cost more than filling them does."""

import gc
import threading
import weakref
from collections import deque
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

BATCHES_IN_FLIGHT = 2  # The consumer gets batch n only once the GPU has finished batch n - BATCHES_IN_FLIGHT.
BATCHES_HELD = BATCHES_IN_FLIGHT + 1  # Delivery holds the host memory of those, and of the batch that it fetches ahead.
_CACHE_LINE = 64
_this_thread = threading.local()
gc.callbacks.append(lambda phase, _: setattr(_this_thread, "is_collecting", phase == "start"))


def pinned_size(n_bytes: int) -> int:
    """The bytes that torch really takes when asked for `n_bytes` of pinned memory: the next power of two."""
    return 1 << (n_bytes - 1).bit_length() if n_bytes else 0


def aligned(n_bytes: int) -> int:
    """Rounded up to whole cache lines, so that an array of any dtype may follow."""
    return -(-n_bytes // _CACHE_LINE) * _CACHE_LINE


class Pool:
    """Lends out blocks of host memory, and keeps a few returned ones to lend again.

    `pinned_for` names the GPU that will read them, such as "cuda:1". Without one they are ordinary memory.
    """

    def __init__(self, pinned_for: str | None = None, most_kept: int = BATCHES_HELD) -> None:
        self._pinned_for = pinned_for
        self._free: deque[NDArray[np.uint8]] = deque(maxlen=most_kept)

    def take(self, n_bytes: int) -> NDArray[np.uint8]:
        """An array of `n_bytes`. It returns to the pool when the last array or tensor that views it is gone."""
        memory = self._reuse_or_allocate(n_bytes)
        # NumPy points a view at the last array in its chain of bases. The memoryview makes that this one.
        lease = np.frombuffer(memory.data, np.uint8)
        weakref.finalize(lease, self._free.append, memory).atexit = False
        return lease[:n_bytes]

    def _reuse_or_allocate(self, n_bytes: int) -> NDArray[np.uint8]:
        with suppress(IndexError):  # No free block is left.
            while True:
                memory = self._free.pop()
                if len(memory) >= n_bytes:  # One that is too small is dropped.
                    return memory
        if self._pinned_for:
            import torch  # Not at the top: footprints use this module while planning, which does without torch.

            # Pinning opens a context on the thread's current GPU, and the script may have changed the default device.
            with torch.cuda.device(self._pinned_for):
                size = pinned_size(max(1, n_bytes))
                return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True).numpy()
        # With room for rows that are a little longer. NumPy asks for huge pages, but does not align to cache lines.
        memory = np.empty(n_bytes + n_bytes // 8 + _CACHE_LINE, np.uint8)
        padding = -memory.ctypes.data % _CACHE_LINE
        return memory[padding:]


def is_collecting() -> bool:
    """Whether Python's garbage collector is running on this thread.

    It closes a pass that was left early and is held by a cycle of references. That happens on any thread and under any
    lock, so the pass must not wait for its threads then. They end by themselves once their pools are gone.
    """
    return getattr(_this_thread, "is_collecting", False)
