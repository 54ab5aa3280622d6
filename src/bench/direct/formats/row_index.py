"""Where each row of a sparse matrix starts and stops, in a quarter of the memory that its indptr takes."""

from collections.abc import Iterable
from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

from bench.cells.matrix import Rows

_STRIDE = 32  # The start of every so many rows is kept. The lengths between two of them fill one cache line.


class RowIndex:
    """Made from the lengths of `n_rows` rows, which come in pieces."""

    def __init__(self, n_rows: int, pieces: Iterable[NDArray[np.integer]]) -> None:
        self._lengths: NDArray[Any] = np.zeros(n_rows + -n_rows % _STRIDE, np.uint16)
        done = 0
        for piece in pieces:
            if piece.max(initial=0) > np.iinfo(self._lengths.dtype).max:
                self._lengths = self._lengths.astype(np.min_scalar_type(piece.max()))
            self._lengths[done : done + len(piece)] = piece
            done += len(piece)
        self._kept_starts = _kept_starts(self._lengths)

    def extents(self, rows: Rows) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Where these rows start and stop among all the values."""
        extents: tuple[NDArray[np.int64], NDArray[np.int64]] = _extents(rows, self._lengths, self._kept_starts)
        return extents

    def rows_from(self, values: NDArray[np.int64]) -> Rows:
        """For each place among all the values, the first row that starts there or later."""
        rows: Rows = _rows_from(values, self._lengths, self._kept_starts)
        return rows


@numba.njit(cache=True)  # type: ignore[untyped-decorator]
def _rows_from(values: NDArray[np.int64], lengths: NDArray[Any], kept: NDArray[np.int64]) -> Rows:
    rows = np.empty_like(values)
    for index, value in enumerate(values):
        stride = max(0, np.searchsorted(kept, value) - 1)
        row, start = stride * _STRIDE, kept[stride]
        while start < value and row < len(lengths):
            start += np.int64(lengths[row])
            row += 1
        rows[index] = row
    return rows


@numba.njit(cache=True)  # type: ignore[untyped-decorator]
def _kept_starts(lengths: NDArray[Any]) -> NDArray[np.int64]:
    kept = np.zeros(len(lengths) // _STRIDE + 1, np.int64)
    for index in range(1, len(kept)):
        kept[index] = kept[index - 1] + np.int64(lengths[(index - 1) * _STRIDE : index * _STRIDE].sum())
    return kept


@numba.njit(cache=True)  # type: ignore[untyped-decorator]
def _extents(rows: Rows, lengths: NDArray[Any], kept: NDArray[np.int64]) -> tuple[Rows, Rows]:
    starts, stops = np.empty_like(rows), np.empty_like(rows)
    for index, row in enumerate(rows):
        stride, within = divmod(row, _STRIDE)
        near = lengths[stride * _STRIDE : (stride + 1) * _STRIDE]
        start = kept[stride]
        for earlier in range(_STRIDE):  # Always as many steps, which the CPU takes at once.
            start += np.int64(near[earlier]) * (earlier < within)
        starts[index], stops[index] = start, start + np.int64(near[within])
    return starts, stops
