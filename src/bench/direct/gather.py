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


UNWRITTEN = -1  # The offset of a chunk that was never written.
_LINE, _PAGE = 64, 4096  # The bytes in a cache line and in a page.
_PREFETCH_LINES, _PREFETCH_PAGES = 24, 4
_SPANS_AHEAD = 3  # A span is prefetched this many spans before it is copied.
_RADIX_BITS = 8
_RADIX = 1 << _RADIX_BITS


@intrinsic  # type: ignore[untyped-decorator]
def _prefetch(_: Any, address: Any) -> Any:
    """Ask the CPU for a cache line. This is a hint, which no address can make fail."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer, number = ir.IntType(8).as_pointer(), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [pointer, number, number, number])
        function = builder.module.declare_intrinsic("llvm.prefetch", [pointer], kind)
        for_reading, locality, data_cache = number(0), number(2), number(1)
        builder.call(function, [builder.inttoptr(arguments[0], pointer), for_reading, locality, data_cache])

    return numba.void(numba.intp), generate


@numba.njit(inline="always")  # type: ignore[untyped-decorator]
def _prefetch_span(start: int, size: int) -> None:
    """Prefetch the first cache lines of a span, and of each of the next few pages that it reaches into.

    The CPU reads ahead by itself, but only once it has begun, and only to the end of a page.
    """
    for address in range(start, start + min(size, _PREFETCH_LINES * _LINE), _LINE):
        _prefetch(address)
    next_page = start + -start % _PAGE
    for address in range(next_page, start + min(size, _PREFETCH_PAGES * _PAGE), _PAGE):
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
    """Copy the spans' values to their targets in `out`, converting them to its dtype.

    `raw` holds the chunks numbered from `first_chunk` on, at the byte `offsets`. Values in other chunks are skipped.
    `fill` holds the value of unwritten chunks, in the stored dtype.

    If `limit` is not 0, the values are column indices. They must then be from 0 to below `limit`, and the result says
    whether some span may not be in ascending order.

    Memory is reached only through slices, which clip, so that wrong arguments cannot lead outside an array.
    """
    low = high = np.zeros_like(fill)[0]
    unsorted = False
    for span in range(len(starts)):
        ahead = span + _SPANS_AHEAD
        if len(offsets) and ahead < len(starts):
            chunk, within = divmod(starts[ahead] - first_chunk * chunk_length, chunk_length)
            begin = offsets[min(max(chunk, 0), len(offsets) - 1)] + within * fill.itemsize
            _prefetch_span(np.intp(raw.ctypes.data) + begin, (stops[ahead] - starts[ahead]) * fill.itemsize)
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
                low, high = min(low, fill[0]), max(high, fill[0])
                unsorted = True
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
                # With the span's last value from the chunk before, so that the order is checked across chunks too.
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
    """Sort each row by column in place, with a radix sort. All columns are below `limit`.

    torch computes wrongly on CSR whose columns are out of order, and SciPy writes such matrices.
    """
    for row in range(len(targets)):
        columns = indices[targets[row] :][: lengths[row]]
        row_values = values[targets[row] :][: lengths[row]]
        shift = 0
        while (limit - 1) >> shift:
            old_columns, old_values = columns.copy(), row_values.copy()
            places = np.zeros(_RADIX + 1, np.int64)  # Where the next column with each digit goes.
            for column in old_columns:
                digit = (column >> shift) & (_RADIX - 1)
                places[digit + 1] += 1
            places = np.cumsum(places)
            for index, column in enumerate(old_columns):
                digit = (column >> shift) & (_RADIX - 1)
                columns[places[digit]] = column
                row_values[places[digit]] = old_values[index]
                places[digit] += 1
            shift += _RADIX_BITS
