"""The compiled loops: copy spans of a chunked array to their places in a buffer, without the GIL."""

from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic
from numpy.typing import NDArray


class Spans(NamedTuple):
    """Ascending stretches of a flat array, and where in a buffer each one goes."""

    starts: NDArray[np.int64]
    stops: NDArray[np.int64]
    targets: NDArray[np.int64]


UNWRITTEN = -1
_LINE, _PAGE = 64, 4096
_AHEAD = 3  # Spans, from asking for one to copying it.


@intrinsic  # type: ignore[untyped-decorator]
def _prefetch(_: Any, address: Any) -> Any:
    """Ask the CPU for a cache line. This is a hint, which no address can make fail."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer, number = ir.IntType(8).as_pointer(), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [pointer, number, number, number])
        function = builder.module.declare_intrinsic("llvm.prefetch", [pointer], kind)
        builder.call(function, [builder.inttoptr(arguments[0], pointer), number(0), number(2), number(1)])

    return numba.void(numba.intp), generate


@numba.njit(inline="always")  # type: ignore[untyped-decorator]
def _announce(start: int, size: int) -> None:
    """The CPU reads ahead by itself, but only once it has begun, and only to the end of a page."""
    for address in range(start, start + min(size, 24 * _LINE), _LINE):
        _prefetch(address)
    for address in range(start + -start % _PAGE, start + min(size, 4 * _PAGE), _PAGE):
        _prefetch(address)
        _prefetch(address + _LINE)


@numba.njit(nogil=True, cache=True)  # type: ignore[untyped-decorator]
def gather(
    raw: NDArray[np.uint8],
    offsets: NDArray[np.int64],
    first_chunk: int,
    chunk_length: int,
    fill: NDArray[Any],
    starts: NDArray[np.int64],
    stops: NDArray[np.int64],
    targets: NDArray[np.int64],
    out: NDArray[Any],
    limit: int,
) -> bool:
    """Copy and convert what the spans have in the chunks from `first_chunk` on, which lie at `offsets` in `raw`.

    `fill` holds the value of unwritten chunks, in the stored dtype. With a `limit`, the values are column indices: they
    must be from 0 to below it, and the result says whether some span may not be in ascending order.
    Memory is reached only through slices, which clip, so that wrong arguments cannot lead outside an array.
    """
    low = high = np.zeros_like(fill)[0]
    unsorted = False
    for span in range(len(starts)):
        if len(offsets) and span + _AHEAD < len(starts):
            chunk, within = divmod(starts[span + _AHEAD] - first_chunk * chunk_length, chunk_length)
            begin = offsets[min(max(chunk, 0), len(offsets) - 1)] + within * fill.itemsize
            _announce(np.intp(raw.ctypes.data) + begin, (stops[span + _AHEAD] - starts[span + _AHEAD]) * fill.itemsize)
        at = max(starts[span], first_chunk * chunk_length)
        stop = min(stops[span], (first_chunk + len(offsets)) * chunk_length)
        while at < stop:
            chunk, within = divmod(at, chunk_length)
            count = min(stop - at, chunk_length - within)
            place = targets[span] + at - starts[span]
            target = out[place : place + count]
            at += count
            if offsets[chunk - first_chunk] == UNWRITTEN:
                target[:] = fill[0]
                low, high, unsorted = min(low, fill[0]), max(high, fill[0]), True
                continue
            begin = offsets[chunk - first_chunk] + within * fill.itemsize
            stored = raw[begin : begin + count * fill.itemsize]
            if len(stored) != count * fill.itemsize or len(target) != count:
                raise ValueError("a chunk ends before its values do")
            source = stored.view(fill.dtype)
            if limit:
                for index in range(len(target)):
                    value = source[index]
                    low, high = min(low, value), max(high, value)
                    target[index] = value
                joined = out[max(place - 1, targets[span]) : place + count]
                later = joined[1:]
                for index in range(len(later)):
                    unsorted |= later[index] < joined[index]
            else:
                for index in range(len(target)):
                    target[index] = source[index]
    if limit and (low < 0 or high >= limit):
        raise ValueError("a column index is out of range")
    return unsorted


@numba.njit(nogil=True, cache=True)  # type: ignore[untyped-decorator]
def sort_columns(
    values: NDArray[Any], indices: NDArray[Any], targets: NDArray[np.int64], lengths: NDArray[np.int64], limit: int
) -> None:
    """A radix sort of each row. torch computes wrongly on CSR whose columns are out of order, and SciPy writes such."""
    for row in range(len(targets)):
        columns, own = indices[targets[row] :][: lengths[row]], values[targets[row] :][: lengths[row]]
        shift = 0
        while limit - 1 >> shift:
            old_columns, old_values, places = columns.copy(), own.copy(), np.zeros(257, np.int64)
            for column in old_columns:
                places[(column >> shift & 255) + 1] += 1
            places = np.cumsum(places)
            for index, column in enumerate(old_columns):
                digit = column >> shift & 255
                columns[places[digit]], own[places[digit]] = column, old_values[index]
                places[digit] += 1
            shift += 8
