"""A growing log of integers that is cheap enough for the timed loop."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from bench.delivery.tensors import as_numpy

# NumPy asks for huge pages at this size. With small ones, page faults would triple the cost of the loop.
_CHUNK = 2**22


class Numbers:
    """Integers in large chunks, so that appending never moves those that are already there."""

    def __init__(self) -> None:
        self.length = 0
        self._full: list[NDArray[np.int64]] = []
        self._chunk = np.empty(0, np.int64)
        self._used = 0
        self._capacity = 0

    def append(self, numbers: Any) -> int:
        """Copy the numbers to the log, and return their count.

        They cannot just be kept: the loader may reuse its buffer, and a worker's tensor holds a file open.
        """
        if type(numbers) is not np.ndarray:
            numbers = as_numpy(numbers)
        count = len(numbers)
        start, stop = self._used, self._used + count
        if stop > self._capacity:
            self._full.append(self._chunk[:start])
            self._capacity = max(_CHUNK, count)
            self._chunk = np.empty(self._capacity, np.int64)
            start, stop = 0, count
        self._chunk[start:stop] = numbers
        self._used = stop
        self.length += count
        return count

    def latest(self, count: int) -> NDArray[np.int64]:
        """A copy of what the latest call of `append` was given."""
        return self._chunk[self._used - count : self._used].copy()

    def drain(self) -> NDArray[np.int64]:
        """All the numbers as one array. Each chunk is freed as it is copied, so the log cannot be used afterwards."""
        whole = np.empty(self.length, np.int64)
        stop = self.length
        self._full.append(self._chunk[: self._used])
        while self._full:
            chunk = self._full.pop()
            whole[stop - len(chunk) : stop] = chunk
            stop -= len(chunk)
        return whole
