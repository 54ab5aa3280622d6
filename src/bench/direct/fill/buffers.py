"""The memory that threads fill with rows."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bench.cells.source import Source
from bench.delivery.pool import Pool, aligned
from bench.direct.kernels.gather import Numbers
from bench.direct.kernels.packing import ALIGNMENT, Forms
from bench.direct.kernels.sharing import add_to

FLOAT32 = np.dtype(np.float32)
_COUNTER_BYTES = 8


class NoRoom(MemoryError):
    """Packed rows take more than was set aside for them."""


class Buffer(NamedTuple):
    """The values of some rows and their column indices. For dense rows, `indices` is empty."""

    values: NDArray[Any]
    indices: NDArray[Any]


class Filled(NamedTuple):
    """A full buffer, the places at which its rows start and stop, and their sums if those are wanted."""

    buffer: Buffer
    places: Numbers
    totals: NDArray[np.floating] | None = None


class Packed(NamedTuple):
    """Where some packed rows lie in `memory`, their forms, and their sums if those are wanted."""

    memory: NDArray[np.uint8]
    offsets: Numbers
    forms: Forms
    totals: NDArray[np.float32] | None

    @classmethod
    def empty(cls, memory: NDArray[np.uint8], n_rows: int, *, with_totals: bool) -> "Packed":
        """The offset 0 stands for a row that has not been packed."""
        totals = np.zeros(n_rows, np.float32) if with_totals else None
        return cls(memory, np.zeros(n_rows, np.int64), np.zeros(n_rows, np.uint32), totals)

    def pick(self, rows: Numbers | slice) -> "Packed":
        return Packed(
            self.memory, self.offsets[rows], self.forms[rows], None if self.totals is None else self.totals[rows]
        )

    def set(self, rows: Numbers, other: "Packed") -> None:
        if self.totals is not None:
            self.totals[rows] = other.totals
        self.forms[rows] = other.forms
        self.offsets[rows] = other.offsets  # Last, since others take a row to be whole once it has an offset.


class Arena:
    """Memory that threads and processes pack rows into, one after the other. It starts with a count of their bytes."""

    def __init__(self, memory: NDArray[np.uint8]) -> None:
        self.memory, self._counter = memory, memory[:_COUNTER_BYTES].view(np.int64)

    @property
    def used(self) -> int:
        return int(self._counter[0])

    def reserve(self, n_bytes: int) -> int:
        start = _COUNTER_BYTES + int(add_to(self._counter, n_bytes))
        if start + n_bytes > len(self.memory):
            raise NoRoom
        return start


class Buffers:
    """Hands out buffers for a source's rows, cut to `width` columns, from a pool.

    They hold values of `dtype` and int32 indices. Either may stay narrow, as for a GPU to widen it.
    `as_read` has empty arrays of the dtypes in which rows are read to be packed.
    """

    def __init__(
        self,
        source: Source,
        width: int,
        dtype: np.dtype[Any],
        *,
        narrow_values: bool = False,
        narrow_indices: bool = False,
        pinned_for: str | None = None,
    ) -> None:
        self._value_dtype = dtype
        if narrow_values and source.dtype.itemsize < FLOAT32.itemsize:
            self._value_dtype = np.dtype(np.uint8) if source.dtype.kind == "b" else np.dtype(source.dtype.str)
        narrow_index = np.dtype(np.uint16 if width <= 2**16 else np.int32)
        self._index_dtype = narrow_index if narrow_indices else np.dtype(np.int32)
        self._sparse = source.sparse
        self.as_read = Buffer(np.zeros(0, dtype), np.zeros(0, narrow_index))
        self.index_bytes = narrow_index.itemsize if source.sparse else 0
        self.pinned = pinned_for is not None
        self._pool, self._arena_pool = Pool(pinned_for), Pool()

    def take(self, count: int) -> Buffer:
        """A buffer for `count` values. It is used again once the last array or tensor that views it is gone."""
        sizes = (self._value_dtype, count), (self._index_dtype, count if self._sparse else 0)
        return Buffer(*arrays_in(self._pool.take, *sizes))

    def take_scratch(self, pool: Pool, count: int) -> list[NDArray[Any]]:
        """Values, indices and origins for reading `count` values. Only the pages that are written to take memory."""
        origin_dtype = np.dtype(np.uint32 if count < 2**32 else np.int64)
        n_indices = count if self._sparse else 0
        values, indices = self.as_read
        return arrays_in(pool.take, (values.dtype, count), (indices.dtype, n_indices), (origin_dtype, n_indices))

    def most_packed_bytes(self, n_rows: int, n_values: float) -> int:
        return int(n_values * (self.as_read.values.itemsize + self.index_bytes)) + 2 * ALIGNMENT * (n_rows + 1)

    def take_arena(self, n_rows: int, n_values: int) -> Arena:
        memory = self.take_bytes(self.most_packed_bytes(n_rows, n_values))
        memory[:_COUNTER_BYTES] = 0
        return Arena(memory)

    def take_bytes(self, n_bytes: int) -> NDArray[np.uint8]:
        """Memory for packed rows."""
        return self._arena_pool.take(n_bytes)


def places_of(lengths: Numbers) -> Numbers:
    """Where rows of these lengths start and stop, if they follow each other."""
    places = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=places[1:])
    return places


def arrays_in(take: Callable[[int], NDArray[np.uint8]], *sizes: tuple[np.dtype[Any], int]) -> list[NDArray[Any]]:
    """An array of each dtype and length, in one block of the memory that `take` gives."""
    memory = take(sum(aligned(count * dtype.itemsize) for dtype, count in sizes))
    arrays, start = [], 0
    for dtype, count in sizes:
        arrays.append(memory[start : start + count * dtype.itemsize].view(dtype))
        start += aligned(count * dtype.itemsize)
    return arrays
