"""The memory that threads fill with rows."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bench.datasets.source import Source
from bench.delivery.buffers import Pool, aligned


class Buffer(NamedTuple):
    """The values of some rows and their column indices. For dense rows, `indices` is empty."""

    values: NDArray[Any]
    indices: NDArray[Any]


class Buffers:
    """Hands out buffers for a source's rows, from a pool.

    They hold float32 values and int32 indices. With `narrow`, both stay as narrow as they can, for a GPU to widen them.
    """

    def __init__(self, source: Source, *, narrow: bool, pinned: bool) -> None:
        self._value_dtype: np.dtype[Any] = np.dtype(np.float32)
        if narrow and source.dtype.itemsize < self._value_dtype.itemsize:
            self._value_dtype = np.dtype(np.uint8) if source.dtype.kind == "b" else np.dtype(source.dtype.str)
        self._index_dtype = np.dtype(np.uint16 if narrow and source.shape[1] <= 2**16 else np.int32)
        self._sparse = source.sparse
        self.pinned = pinned
        self._pool = Pool(pinned)

    def take(self, count: int) -> Buffer:
        """A buffer for `count` values. It is used again once the last array or tensor that views it is gone."""
        value_bytes = aligned(count * self._value_dtype.itemsize)
        index_bytes = count * self._index_dtype.itemsize if self._sparse else 0
        memory = self._pool.take(value_bytes + index_bytes)
        values = memory[:value_bytes].view(self._value_dtype)[:count]
        return Buffer(values, memory[value_bytes:].view(self._index_dtype))
