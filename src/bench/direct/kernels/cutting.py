"""The compiled loops that take only some genes from stored rows. `gather` explains the arguments that they share.

A sparse row is cut in two passes. `find_genes` reads its column indices and notes where the wanted ones lie, and
`pick_values` then touches only those of its values.
"""

from typing import Any

import numba
import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros
from numpy.typing import NDArray

from bench.direct.kernels.gather import LINE, SEGMENTS_AHEAD, UNWRITTEN, Segments, prefetch, prefetch_pages, sum_of

LEFT_OUT = -1  # In a table of new columns.
_WORD_BITS = 64
_AT_ONCE, _HITS_AT_ONCE = 32, 2  # Column indices that are looked up together, and wanted ones that are noted together.


@numba.njit(inline="always")  # type: ignore[untyped-decorator]
def _stored_values(raw: NDArray[np.uint8], position: int, count: int, fill: NDArray[Any]) -> NDArray[Any]:
    stored = raw[position : position + count * fill.itemsize]
    if len(stored) != count * fill.itemsize:
        raise ValueError("a chunk ends before its values do")
    return stored.view(fill.dtype)


@numba.njit(inline="always")  # type: ignore[untyped-decorator]
def _wanted_places(source: NDArray[Any], is_wanted: NDArray[np.uint8], found: NDArray[Any], next_source: int) -> int:
    """Write into `found` where the wanted columns are, and count them. Meanwhile `next_source` is prefetched.

    A branch for each wanted gene would be mispredicted. So places are always written, and kept by counting them.
    """
    n_found, whole = 0, len(source) - len(source) % _AT_ONCE
    for start in range(0, whole, _AT_ONCE):
        prefetch(next_source + start * source.itemsize)
        prefetch(next_source + (start + _AT_ONCE // 2) * source.itemsize)
        hits = np.uint64(0)  # A bit for each of these columns.
        for back in range(_AT_ONCE):
            hits += hits + is_wanted[np.uint32(source[np.uint64(start + _AT_ONCE - 1 - back)])]
        while True:
            for _ in range(_HITS_AT_ONCE):
                found[np.uint64(n_found)] = start + np.int64(trailing_zeros(hits))
                n_found += hits != 0
                hits &= hits - np.uint64(1)
            if not hits:
                break
    for place in range(whole, len(source)):
        found[np.uint64(n_found)] = place
        n_found += is_wanted[np.uint32(source[place])] != 0
    return n_found


@numba.njit(inline="always")  # type: ignore[untyped-decorator]
def _check_range(columns: NDArray[Any], limit: int) -> None:
    low = high = columns[0]
    for index in range(len(columns)):
        low, high = min(low, columns[index]), max(high, columns[index])
    if low < 0 or high >= limit:
        raise ValueError("a column index is out of range")


@numba.njit(nogil=True, cache=True, _nrt=False)  # type: ignore[untyped-decorator]
def find_genes(
    raw: NDArray[np.uint8],
    positions: NDArray[np.int64],
    segments: Segments,
    fill: NDArray[Any],
    is_wanted: NDArray[np.uint8],
    new_columns: NDArray[np.int32],
    origins: NDArray[Any],
    columns: NDArray[Any],
    count: NDArray[np.int64],
) -> None:
    """Add the wanted ones among these column indices to the `count[0]` that were found before.

    `origins` gets the place of each among the segments' targets, and `columns` its new column.
    Both have room for every index of the segments.
    """
    raw_address, last = np.intp(raw.ctypes.data), len(segments) - 1
    for index in range(len(segments)):
        length, target = segments[index]["count"], segments[index]["target"]
        found, found_columns = origins[count[0] :][:length], columns[count[0] :][:length]
        if len(found) != length or len(found_columns) != length:
            raise ValueError("there is no room for a row")
        if positions[index] == UNWRITTEN:
            _check_range(fill, len(is_wanted))
            n_found = length if is_wanted[fill[0]] else 0
            for item in range(n_found):
                found[item], found_columns[item] = target + item, new_columns[fill[0]]
        else:
            ahead = min(index + SEGMENTS_AHEAD, last)
            prefetch_pages(raw_address + positions[ahead], segments[ahead]["count"] * fill.itemsize)
            source = _stored_values(raw, positions[index], length, fill)
            _check_range(source, len(is_wanted))
            n_found = _wanted_places(source, is_wanted, found, raw_address + positions[min(index + 1, last)])
            for item in range(n_found):
                found_columns[item] = new_columns[np.uint32(source[np.uint64(found[item])])]
                found[item] += target
        count[0] += n_found


@numba.njit(nogil=True, cache=True, _nrt=False)  # type: ignore[untyped-decorator]
def pick_values(
    raw: NDArray[np.uint8],
    positions: NDArray[np.int64],
    segments: Segments,
    fill: NDArray[Any],
    origins: NDArray[Any],
    values: NDArray[Any],
    counts: NDArray[np.int64],
    totals: NDArray[np.float64],
) -> None:
    """Add the values that lie at `origins`. Of the `counts[0]` that were found, `counts[1]` have been picked."""
    raw_address = np.intp(raw.ctypes.data)
    item, n_found = counts[1], counts[0]
    ahead = item  # The values of each segment are prefetched while those of the one before are picked.
    for index in range(len(segments)):
        far = min(index + SEGMENTS_AHEAD, len(segments) - 1)
        prefetch_pages(raw_address + positions[far], segments[far]["count"] * fill.itemsize)
        following = min(index + 1, len(segments) - 1)
        length, target = segments[following]["count"], segments[following]["target"]
        while ahead < n_found and origins[ahead] < target + length:
            prefetch(raw_address + positions[following] + (origins[ahead] - target) * fill.itemsize)
            ahead += 1
        length, target = segments[index]["count"], segments[index]["target"]
        if positions[index] == UNWRITTEN:
            while item < n_found and origins[item] < target + length:
                values[item] = fill[0]
                item += 1
            if len(totals):
                totals[segments[index]["span"]] += length * np.float64(fill[0])
            continue
        source = _stored_values(raw, positions[index], length, fill)
        if len(totals):
            for line in range(0, segments[following]["count"] * fill.itemsize, LINE):
                prefetch(raw_address + positions[following] + line)
            totals[segments[index]["span"]] += sum_of(source)
        while item < n_found and 0 <= origins[item] - target < length:
            values[item] = source[np.uint64(origins[item] - target)]
            item += 1
    counts[1] = item


@numba.njit(nogil=True, cache=True, _nrt=False)  # type: ignore[untyped-decorator]
def pick_columns(
    raw: NDArray[np.uint8],
    positions: NDArray[np.int64],
    segments: Segments,
    fill: NDArray[Any],
    wanted: NDArray[np.int64],
    new_columns: NDArray[np.int64],
    out: NDArray[Any],
    totals: NDArray[np.float64],
) -> None:
    """Each segment is a dense row. Copy its `wanted` columns to the `new_columns` of the row at its target."""
    for index in range(len(segments)):
        row = out[segments[index]["target"] :]
        if positions[index] == UNWRITTEN:
            for column in new_columns:
                row[column] = fill[0]
            if len(totals):
                totals[segments[index]["span"]] += segments[index]["count"] * np.float64(fill[0])
            continue
        source = _stored_values(raw, positions[index], segments[index]["count"], fill)
        if len(totals):
            totals[segments[index]["span"]] += sum_of(source)
        for item in range(len(wanted)):
            row[new_columns[item]] = source[wanted[item]]


@numba.njit(nogil=True, cache=True)  # type: ignore[untyped-decorator]
def order_rows(
    columns: NDArray[Any], values: NDArray[Any], starts: NDArray[np.int64], stops: NDArray[np.int64], width: int
) -> None:
    """Sort each row by column in place, and add up the values of a column that it has twice, which lowers its stop.

    torch computes wrongly on CSR with any other rows, and SciPy writes such matrices. All columns are below `width`.
    """
    sums = np.zeros(width, values.dtype)
    is_set = np.zeros(width // _WORD_BITS + 1, np.uint64)  # A bit for each column.
    for row in range(len(starts)):
        own_columns, own_values = columns[starts[row] : stops[row]], values[starts[row] : stops[row]]
        in_order = True
        for item in range(1, len(own_columns)):
            in_order &= own_columns[item - 1] < own_columns[item]
        if in_order:
            continue
        for item, column in enumerate(own_columns):
            sums[column] += own_values[item]
            is_set[column // _WORD_BITS] |= np.uint64(1) << np.uint64(column % _WORD_BITS)
        length = 0
        for word, bits in enumerate(is_set):
            is_set[word] = 0
            while bits:
                column = word * _WORD_BITS + np.int64(trailing_zeros(bits))
                own_columns[length], own_values[length] = column, sums[column]
                sums[column] = 0
                length += 1
                bits &= bits - np.uint64(1)
        stops[row] = starts[row] + length
