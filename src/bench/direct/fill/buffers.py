"""The memory that threads fill with rows."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bench.cells.source import Source
from bench.delivery.pool import Pool, aligned


class Buffer(NamedTuple):
    """The values of some rows and their column indices. For dense rows, `indices` is empty."""

    values: NDArray[Any]
    indices: NDArray[Any]


class Buffers:
    """Hands out buffers for a source's rows, cut to `width` columns, from a pool.

    They hold float32 values and int32 indices. With `narrow`, both stay as narrow as they can, for a GPU to widen them.
    With `wide`, the values are float64.
    """

    def __init__(self, source: Source, width: int, pinned_for: str | None, *, narrow: bool, wide: bool) -> None:
        self._value_dtype: np.dtype[Any] = np.dtype(np.float64 if wide else np.float32)
        if narrow and source.dtype.itemsize < 4:
            self._value_dtype = np.dtype(np.uint8) if source.dtype.kind == "b" else np.dtype(source.dtype.str)
        self._index_dtype = np.dtype(np.uint16 if narrow and width <= 2**16 else np.int32)
        self._sparse = source.sparse
        self.pinned = pinned_for is not None
        self._pool, self._scratch_pool = Pool(pinned_for), Pool()

    def take(self, count: int) -> Buffer:
        """A buffer for `count` values. It is used again once the last array or tensor that views it is gone."""
        sizes = (self._value_dtype, count), (self._index_dtype, count if self._sparse else 0)
        return Buffer(*_arrays(self._pool, *sizes))

    def take_scratch(self, count: int) -> list[NDArray[Any]]:
        """Values, indices and origins for cutting `count` values. Only the pages that are written to take memory."""
        origin_dtype = np.dtype(np.uint32 if count < 2**32 else np.int64)
        sizes = (self._value_dtype, count), (self._index_dtype, count), (origin_dtype, count)
        return _arrays(self._scratch_pool, *sizes)


def _arrays(pool: Pool, *sizes: tuple[np.dtype[Any], int]) -> list[NDArray[Any]]:
    """An array of each dtype and length, in one block of the pool."""
    memory = pool.take(sum(aligned(count * dtype.itemsize) for dtype, count in sizes))
    arrays, start = [], 0
    for dtype, count in sizes:
        arrays.append(memory[start : start + count * dtype.itemsize].view(dtype))
        start += aligned(count * dtype.itemsize)
    return arrays
