"""The memory that threads fill with rows."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bench.datasets.source import Source
from bench.delivery.buffers import Pool, aligned


class Buffer(NamedTuple):
    """`indices` is empty for dense rows."""

    values: NDArray[Any]
    indices: NDArray[Any]


class Buffers:
    """With `narrow`, values and indices stay as narrow as they can be, for a GPU to widen them."""

    def __init__(self, source: Source, *, narrow: bool, pinned: bool) -> None:
        keeps_dtype = narrow and source.dtype.itemsize < 4
        self._values = np.dtype(source.dtype.str.replace("b", "u") if keeps_dtype else np.float32)
        self._indices = np.dtype(np.uint16 if narrow and source.shape[1] <= 2**16 else np.int32)
        self._sparse, self._pool = source.sparse, Pool(pinned)

    def take(self, count: int) -> Buffer:
        """Room for so many values. It is used again once the last array or tensor that views it is gone."""
        middle = aligned(count * self._values.itemsize)
        memory = self._pool.take(middle + (count * self._indices.itemsize if self._sparse else 0))
        return Buffer(memory[:middle].view(self._values)[:count], memory[middle:].view(self._indices))
