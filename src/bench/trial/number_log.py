"""A growing log of integers that is cheap enough for the timed loop."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from bench.delivery.tensors import as_numpy

# NumPy asks for huge pages at this size. With small ones, page faults would triple the cost of the loop.
_CHUNK = 2**22


class Numbers:
    def __init__(self) -> None:
        self.length = 0
        self._full: list[NDArray[np.int64]] = []
        self._chunk, self._used, self._room = np.empty(0, np.int64), 0, 0

    def append(self, numbers: Any) -> int:
        """Copies them, and returns their count. The loader may reuse its buffer, and a worker's tensor holds a file."""
        if type(numbers) is not np.ndarray:
            numbers = as_numpy(numbers)
        count = len(numbers)
        start, stop = self._used, self._used + count
        if stop > self._room:
            self._full.append(self._chunk[:start])
            self._room, start, stop = max(_CHUNK, count), 0, count
            self._chunk = np.empty(self._room, np.int64)
        self._chunk[start:stop] = numbers
        self._used = stop
        self.length += count
        return count

    def latest(self, count: int) -> NDArray[np.int64]:
        """A copy of what the latest call of `append` was given."""
        return self._chunk[self._used - count : self._used].copy()

    def drain(self) -> NDArray[np.int64]:
        """All of them, freeing each chunk as it is copied."""
        whole, stop = np.empty(self.length, np.int64), self.length
        self._full.append(self._chunk[: self._used])
        while self._full:
            chunk = self._full.pop()
            whole[stop - len(chunk) : stop] = chunk
            stop -= len(chunk)
        return whole
