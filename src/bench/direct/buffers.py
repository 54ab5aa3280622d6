"""Host memory that is used again once nothing refers to it. Fresh pages would cost more than filling them does."""

import weakref
from collections import deque
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

IN_USE = 3  # One being filled, one being delivered, and the one whose last batch the consumer still holds.


class Buffer(NamedTuple):
    """`indices` is empty for dense rows."""

    values: NDArray[Any]
    indices: NDArray[Any]


class Pool:
    def __init__(self, values: np.dtype[Any], indices: np.dtype[Any] | None, pinned: bool) -> None:
        self._values, self._indices, self._pinned = values, indices, pinned
        self._free: deque[NDArray[np.uint8]] = deque(maxlen=IN_USE)

    def take(self, count: int) -> Buffer:
        """Room for so many values. It comes back when the last array or tensor that views it is gone."""
        middle = -(-count * self._values.itemsize // 64) * 64
        size = middle + (0 if self._indices is None else count * self._indices.itemsize)
        memory = self._memory(size)
        # NumPy points a view at the last array in its chain of bases. The memoryview makes that this one.
        lease = np.frombuffer(memory.data, np.uint8)
        weakref.finalize(lease, self._free.append, memory).atexit = False
        return Buffer(lease[:middle].view(self._values)[:count], lease[middle:size].view(self._indices or np.int32))

    def _memory(self, size: int) -> NDArray[np.uint8]:
        with suppress(IndexError):
            while len(memory := self._free.pop()) < size:
                pass
            return memory
        if self._pinned:  # torch would round up like this anyway.
            return torch.empty(1 << max(6, (size - 1).bit_length()), dtype=torch.uint8, pin_memory=True).numpy()
        # With room for rows that are a little longer. NumPy asks for huge pages, but does not align to cache lines.
        memory = np.empty(size + size // 8 + 64, np.uint8)
        return memory[-memory.ctypes.data % 64 :]
