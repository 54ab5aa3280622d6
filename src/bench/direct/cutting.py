"""The compiled loops that take only some genes from stored rows. Their first four arguments are those of `gather`.

A sparse row is cut in two passes. `find_genes` reads its column indices and notes where the wanted ones lie, and
`pick_values` then touches only those of its values.
"""

from typing import Any

import numba
import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros
from numpy.typing import NDArray

from bench.direct.gather import UNWRITTEN, Segments
from bench.direct.intrinsics import LINE, prefetch

LEFT_OUT, OUT_OF_RANGE = -1, -2  # In a table of new columns, whose last entry stands for all that are out of range.
_WORD_BITS = 64


@numba.njit(inline="always")  # type: ignore[untyped-decorator]
def _stored_values(raw: NDArray[np.uint8], position: int, count: int, fill: NDArray[Any]) -> NDArray[Any]:
    stored = raw[position : position + count * fill.itemsize]
    if len(stored) != count * fill.itemsize:
        raise ValueError("a chunk ends before its values do")
    return stored.view(fill.dtype)


@numba.njit(inline="always")  # type: ignore[untyped-decorator]
def _entry(column: int, table: NDArray[Any]) -> np.uint64:
    """A negative column becomes a huge one, so one comparison keeps any column inside the table."""
    return min(np.uint64(np.int64(column)), np.uint64(len(table) - 1))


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
    raw_address = np.intp(raw.ctypes.data)
    for index in range(len(segments)):
        length, target = segments[index]["count"], segments[index]["target"]
        found, found_columns = origins[count[0] :][:length], columns[count[0] :][:length]
        if len(found) != length or len(found_columns) != length:
            raise ValueError("there is no room for a row")
        n_found = np.uint64(0)
        if positions[index] == UNWRITTEN:
            source, stride = _stored_values(raw, 0, 0, fill), 0
            if is_wanted[_entry(fill[0], is_wanted)]:
                for unwritten in range(length):
                    found[unwritten] = unwritten
                n_found = np.uint64(length)
        else:
            source, stride = _stored_values(raw, positions[index], length, fill), 1
            next_source = raw_address + positions[min(index + 1, len(segments) - 1)]
            in_line = LINE // fill.itemsize
            whole_lines = length - length % in_line
            # Each place is written, and kept by counting it. A branch would be mispredicted for every wanted gene.
            for line in range(0, whole_lines, in_line):
                prefetch(next_source + line * fill.itemsize)
                for within in range(in_line):
                    place = np.uint64(line + within)
                    found[n_found] = place
                    n_found += is_wanted[_entry(source[place], is_wanted)]
            for rest in range(whole_lines, length):
                found[n_found] = rest
                n_found += is_wanted[_entry(source[rest], is_wanted)]
        for item in range(n_found):
            column = new_columns[_entry(source[found[item]] if stride else fill[0], new_columns)]
            if column == OUT_OF_RANGE:
                raise ValueError("a column index is out of range")
            found_columns[item] = column
            found[item] += target
        count[0] += np.int64(n_found)


@numba.njit(nogil=True, cache=True, _nrt=False)  # type: ignore[untyped-decorator]
def pick_values(
    raw: NDArray[np.uint8],
    positions: NDArray[np.int64],
    segments: Segments,
    fill: NDArray[Any],
    origins: NDArray[Any],
    values: NDArray[Any],
    counts: NDArray[np.int64],
) -> None:
    """Add the values that lie at `origins`. Of the `counts[0]` that were found, `counts[1]` have been picked."""
    item, n_found = counts[1], counts[0]
    for index in range(len(segments)):
        length, target = segments[index]["count"], segments[index]["target"]
        if positions[index] == UNWRITTEN:
            while item < n_found and origins[item] < target + length:
                values[item] = fill[0]
                item += 1
            continue
        source = _stored_values(raw, positions[index], length, fill)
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
) -> None:
    """Each segment is a dense row. Copy its `wanted` columns to the `new_columns` of the row at its target."""
    for index in range(len(segments)):
        row = out[segments[index]["target"] :]
        if positions[index] == UNWRITTEN:
            for column in new_columns:
                row[column] = fill[0]
            continue
        source = _stored_values(raw, positions[index], segments[index]["count"], fill)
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
