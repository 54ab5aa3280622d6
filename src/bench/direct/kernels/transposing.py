"""The compiled loops that make rows of a CSC matrix, in two steps that each stay within the CPU's caches.

`deal_values` sorts a stretch of the stored values into bins of neighbouring rows. `collect_rows` then sorts one bin's
values, from all the stretches, into its rows. In between, a value has a key: its row within the bin, and in the lowest
`column_bits` its new column. That is `width` for a gene that counts only towards the row's total.
"""

from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

from bench.direct.kernels.gather import Numbers

UNWANTED = -1  # In place of a row's position, or of a new column.


@numba.njit(nogil=True, cache=True)  # type: ignore[untyped-decorator]
def count_values(
    rows: NDArray[np.int32], edges: Numbers, columns: NDArray[np.int32], positions: NDArray[np.int32], row_bits: int
) -> Numbers:
    """Replace each value's row by its position among the wanted rows, and count the values for each bin.

    The values from `edges[i]` to `edges[i + 1]` go to `columns[i]`. All `rows` must be below `len(positions)`.
    """
    counts = np.zeros((len(positions) >> row_bits) + 2, np.int64)  # The unwanted are counted first.
    for index, column in enumerate(columns):
        if column == UNWANTED:
            continue
        own = rows[edges[index] : edges[index + 1]]
        latest, run = 0, 0  # Rows mostly ascend, and adding to memory for each would wait for the one before.
        for item in range(len(own)):
            position = positions[np.uint32(own[item])]
            own[item] = position
            if position == UNWANTED:
                continue
            if position >> row_bits != latest:
                counts[latest + 1] += run
                latest, run = position >> row_bits, 0
            run += 1
        counts[latest + 1] += run
    return counts[1:]


@numba.njit(nogil=True, cache=True, _nrt=False)  # type: ignore[untyped-decorator]
def deal_values(
    positions: NDArray[np.int32],
    values: NDArray[Any],
    edges: Numbers,
    columns: NDArray[np.int32],
    row_bits: int,
    column_bits: int,
    next_free: Numbers,
    keys: NDArray[np.uint32],
    dealt: NDArray[Any],
) -> None:
    """Write each wanted value and its key to the place that is `next_free` for its bin."""
    in_bin = (1 << row_bits) - 1
    for index, column in enumerate(columns):
        if column == UNWANTED:
            continue
        own_positions, own_values = positions[edges[index] : edges[index + 1]], values[edges[index] : edges[index + 1]]
        latest, at = 0, next_free[0]
        for item in range(len(own_positions)):
            position = own_positions[item]
            if position == UNWANTED:
                continue
            if position >> row_bits != latest:
                next_free[latest] = at
                latest = position >> row_bits
                at = next_free[latest]
            keys[np.uint64(at)], dealt[np.uint64(at)] = (position & in_bin) << column_bits | column, own_values[item]
            at += 1
        next_free[latest] = at


@numba.njit(nogil=True, cache=True)  # type: ignore[untyped-decorator]
def collect_rows(
    keys: NDArray[np.uint32],
    dealt: NDArray[Any],
    starts: Numbers,
    stops: Numbers,
    n_rows: int,
    column_bits: int,
    width: int,
    values: NDArray[Any],
    indices: NDArray[Any],
    totals: NDArray[np.float64],
) -> Numbers:
    """Write a bin's rows one after the other, and return where they start and end. Its values lie in these spans."""
    places, of_column = np.zeros(n_rows + 2, np.int64), np.uint32((1 << column_bits) - 1)
    for span in range(len(starts)):
        for key in keys[starts[span] : stops[span]]:
            places[np.uint64((key >> column_bits) + 2)] += (key & of_column) != width
    places = np.cumsum(places)
    next_free = places[1:]  # Each ends up where the next row starts.
    for span in range(len(starts)):
        own_keys, own_values = keys[starts[span] : stops[span]], dealt[starts[span] : stops[span]]
        for item in range(len(own_keys)):
            row, column = np.uint64(own_keys[item] >> column_bits), own_keys[item] & of_column
            if len(totals):
                totals[row] += own_values[item]
            if column != width:
                at = np.uint64(next_free[row])
                values[at], indices[at] = own_values[item], column
                next_free[row] += 1
    return places[:-1]
