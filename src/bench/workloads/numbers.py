"""A growing log of integers that is cheap enough for the timed loop."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

# NumPy asks for huge pages at this size. With small ones, page faults would triple the cost of the loop.
_CHUNK = 2**22


class Numbers:
    def __init__(self) -> None:
        self.length = 0
        self._full: list[NDArray[np.int64]] = []
        self._chunk, self._used = np.empty(0, np.int64), 0

    def append(self, numbers: Any) -> NDArray[np.int64]:
        """Returns the copy. The loader may reuse its buffer, and a tensor from a worker holds a file descriptor."""
        if type(numbers) is not np.ndarray:
            on_host: Any = numbers.cpu() if isinstance(numbers, torch.Tensor) else numbers
            numbers = np.asarray(on_host.get() if hasattr(on_host, "__cuda_array_interface__") else on_host)
        count = len(numbers)
        if self._used + count > len(self._chunk):
            self._full.append(self._chunk[: self._used])
            self._chunk, self._used = np.empty(max(_CHUNK, count), np.int64), 0
        copy = self._chunk[self._used : self._used + count]
        copy[:] = numbers
        self._used += count
        self.length += count
        return copy

    def drain(self) -> NDArray[np.int64]:
        """All of them, freeing each chunk as it is copied."""
        whole, stop = np.empty(self.length, np.int64), self.length
        self._full.append(self._chunk[: self._used])
        while self._full:
            chunk = self._full.pop()
            whole[stop - len(chunk) : stop] = chunk
            stop -= len(chunk)
        return whole
