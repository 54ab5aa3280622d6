"""The compiled loops that copy spans of a chunked array to their places in a buffer, without the GIL.

The intrinsics at the end are instructions about the CPU's caches, for which numba has no function. On x86 and Arm
alike, LLVM finds the opcode.
"""

from typing import Any, NamedTuple, TypeAlias

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic
from numpy.typing import NDArray

LINE = 64  # The bytes in a cache line.


class Spans(NamedTuple):
    """Ascending stretches of a flat array, and where in a buffer each one goes."""

    starts: NDArray[np.int64]
    stops: NDArray[np.int64]
    targets: NDArray[np.int64]


# A segment is the part of a span that lies in one chunk: `count` values from the chunk's value number `start` on.
# `continues` says that the span began in the chunk before, and `span` which one it is.
SEGMENT = np.dtype([(name, np.int64) for name in ("chunk", "start", "count", "target", "continues", "span")])
Numbers: TypeAlias = NDArray[np.int64]
Segments: TypeAlias = NDArray[np.void]

UNWRITTEN = -1  # The offset of a chunk that was never written.
_PAGE, _PREFETCH_PAGES = 4096, 3
SEGMENTS_AHEAD = 8  # The ends of a segment are prefetched this many segments before it is copied.


@numba.njit(cache=True)  # type: ignore[untyped-decorator]
def cut_at_chunks(
    starts: NDArray[np.int64], stops: NDArray[np.int64], targets: NDArray[np.int64], chunk_length: int
) -> Segments:
    """The segments of these spans, in order. An empty span has none."""
    most = 2 * len(starts) + (stops - starts).sum() // chunk_length
    segments = np.empty(most, SEGMENT)
    n_segments = 0
    for span in range(len(starts)):
        at = starts[span]
        while at < stops[span]:
            segment = segments[n_segments]
            segment["chunk"], segment["start"] = divmod(at, chunk_length)
            segment["count"] = min(stops[span] - at, chunk_length - segment["start"])
            segment["target"] = targets[span] + at - starts[span]
            segment["continues"] = at > starts[span]
            segment["span"] = span
            at += segment["count"]
            n_segments += 1
    return segments[:n_segments]


@numba.njit(inline="always")  # type: ignore[untyped-decorator]
def prefetch_pages(address: int, n_bytes: int) -> None:
    """Ask for a line of each of the first pages, so that the CPU has looked them up by the time they are read."""
    for offset in range(0, min(n_bytes, _PREFETCH_PAGES * _PAGE), _PAGE):
        prefetch(address + offset)


@numba.njit(inline="always")  # type: ignore[untyped-decorator]
def copy_plainly(source: NDArray[Any], target: NDArray[Any]) -> None:
    for index in range(len(target)):
        target[index] = source[index]


@numba.njit(inline="always")  # type: ignore[untyped-decorator]
def copy_past_caches(source: NDArray[Any], target: NDArray[Any], next_source: int) -> None:
    """Copy and convert. Whole lines bypass the CPU's caches, which a buffer would leave long before it is used.

    Meanwhile the source at the address `next_source` is prefetched, so that reading and writing overlap.
    """
    in_line = LINE // target.itemsize
    first_whole = min(len(target), -int(np.intp(target.ctypes.data)) % LINE // target.itemsize)
    after_whole = len(target) - (len(target) - first_whole) % in_line
    for index in range(first_whole):
        target[index] = source[index]
    for index in range(first_whole, after_whole, in_line):
        stream_line(source, target, index)
        prefetch(next_source + index * source.itemsize)
    for index in range(after_whole, len(target)):
        target[index] = source[index]


@numba.njit(inline="always")  # type: ignore[untyped-decorator]
def _check_columns(columns: NDArray[Any], limit: int) -> bool:
    """Raise unless all are from 0 to below `limit`. Returns whether they are out of order or repeated."""
    later = columns[1:]
    unsorted = False
    for index in range(len(later)):
        unsorted |= later[index] <= columns[index]
    low, high = columns[0], columns[-1]
    if unsorted:
        for index in range(len(columns)):
            low, high = min(low, columns[index]), max(high, columns[index])
    if low < 0 or high >= limit:
        raise ValueError("a column index is out of range")
    return unsorted


# The order of the additions is left open, so that the CPU makes several at once. For counts it changes nothing.
@numba.njit(nogil=True, cache=True, fastmath={"reassoc"}, _nrt=False)  # type: ignore[untyped-decorator]
def sum_of(values: NDArray[Any]) -> float:
    total = 0.0
    for index in range(len(values)):
        total += np.float64(values[index])
    return total


# Without `_nrt`, slices count no references. That takes an atomic instruction, which waits for all streamed lines.
@numba.njit(nogil=True, cache=True, _nrt=False)  # type: ignore[untyped-decorator]
def gather(
    raw: NDArray[np.uint8],
    positions: NDArray[np.int64],
    segments: Segments,
    fill: NDArray[Any],
    out: NDArray[Any],
    limit: int,
    unsorted: NDArray[np.bool_],
    totals: NDArray[np.float64],
    used_soon: bool,
) -> None:
    """Copy the segments' values to their targets in `out`, converting them to its dtype.

    Each segment's values begin at its byte in `positions` within `raw`, unless that is `UNWRITTEN`.
    `fill` holds the value of unwritten chunks, in the stored dtype.

    If `limit` is not 0, the values are column indices. They must then be from 0 to below `limit`, and `unsorted[0]`
    is set if some span may not be strictly ascending.

    Unless `totals` is empty, each segment's sum is added to its span's. Values that are `used_soon` stay in the caches.

    Memory is reached only through slices, which clip, so that wrong arguments cannot lead outside an array.
    """
    raw_address, out_address = np.intp(raw.ctypes.data), np.intp(out.ctypes.data)
    last = len(segments) - 1
    for index in range(len(segments)):
        ahead = min(index + SEGMENTS_AHEAD, last)
        source_ahead = raw_address + positions[ahead]
        target_ahead = out_address + segments[ahead]["target"] * out.itemsize
        count = segments[ahead]["count"]
        prefetch_pages(source_ahead, count * fill.itemsize)
        prefetch(target_ahead)  # The two lines that the target fills only in part.
        prefetch(target_ahead + count * out.itemsize - 1)
        count, place = segments[index]["count"], segments[index]["target"]
        target = out[place : place + count]
        if positions[index] == UNWRITTEN:
            target[:] = fill[0]
            if len(totals):
                totals[segments[index]["span"]] += count * np.float64(fill[0])
            if limit:
                _check_columns(fill, limit)
                unsorted[0] = True
            continue
        stored = raw[positions[index] : positions[index] + count * fill.itemsize]
        if len(stored) != count * fill.itemsize or len(target) != count:
            raise ValueError("a chunk ends before its values do")
        source = stored.view(fill.dtype)
        if used_soon:
            copy_plainly(source, target)
        else:
            copy_past_caches(source, target, raw_address + positions[min(index + 1, last)])
        if len(totals):
            totals[segments[index]["span"]] += sum_of(source)
        if limit:
            unsorted[0] |= _check_columns(source, limit)
            if segments[index]["continues"]:
                unsorted[0] |= source[0] <= out[place - 1]
    finish_streaming()


@intrinsic  # type: ignore[untyped-decorator]
def prefetch(_: Any, address: Any) -> Any:
    """Ask the CPU for a cache line. This is a hint, which no address can make fail."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer, number = ir.IntType(8).as_pointer(), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [pointer, number, number, number])
        function = builder.module.declare_intrinsic("llvm.prefetch", [pointer], kind)
        for_reading, locality, data_cache = number(0), number(2), number(1)
        builder.call(function, [builder.inttoptr(arguments[0], pointer), for_reading, locality, data_cache])

    return numba.void(numba.intp), generate


@intrinsic  # type: ignore[untyped-decorator]
def stream_line(_: Any, source: Any, target: Any, index: Any) -> Any:
    """Copy one cache line of `target` from `source`, starting at `index` in both, and convert the values.

    An ordinary store first reads the line that it overwrites. This one goes straight to memory, which saves a third
    of the traffic. The line must be aligned and lie inside `target`. Call `finish_streaming` after the last one.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        width = 8 * LINE // target.dtype.bitwidth

        def line_at(kind: Any, array: Any) -> Any:
            data = context.make_array(kind)(context, builder, array).data
            vector = ir.VectorType(context.get_data_type(kind.dtype), width)
            return builder.bitcast(builder.gep(data, [arguments[2]]), vector.as_pointer())

        values = builder.load(line_at(source, arguments[0]), align=1)
        if conversion := _conversion(source.dtype, target.dtype):
            values = getattr(builder, conversion)(values, ir.VectorType(context.get_data_type(target.dtype), width))
        store = builder.store(values, line_at(target, arguments[1]), align=LINE)
        store.set_metadata("nontemporal", builder.module.add_metadata([ir.IntType(32)(1)]))

    return numba.void(source, target, numba.intp), generate


@intrinsic  # type: ignore[untyped-decorator]
def finish_streaming(_: Any) -> Any:
    """Make the streamed lines visible to other threads."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.fence("seq_cst")

    return numba.void(), generate


def _conversion(source: Any, target: Any) -> str | None:
    """LLVM's instruction that turns one of numba's types into another."""
    if isinstance(source, numba.types.Float) and not isinstance(target, numba.types.Float):
        return "fptosi" if target.signed else "fptoui"
    if isinstance(source, numba.types.Float):
        return None if source == target else "fptrunc" if source.bitwidth > target.bitwidth else "fpext"
    if isinstance(target, numba.types.Float):
        return "sitofp" if source.signed else "uitofp"
    if source.bitwidth < target.bitwidth:
        return "sext" if source.signed else "zext"
    return "trunc" if source.bitwidth > target.bitwidth else None
