"""Read chosen rows of an on-disk matrix, in memory that is bounded by those rows."""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray

from bench.cells.groups import Node, chunk_rows, is_array, is_zarr_array, readable, text_attr, trips_zarrs, zarr_files

Rows: TypeAlias = NDArray[np.int64]
Block: TypeAlias = Any  # Rows in memory: a CSR matrix or a NumPy array.

_SCAN_VALUES = 2**24  # A pass over a CSC matrix holds this many values at a time.
_INDPTR_ENTRIES = 2**20
_FIRST_VALUES = 4096


class BadOffsets(ValueError):
    """A sparse matrix's indptr is wrong. That is mostly the doing of the program that wrote it."""


class Matrix:
    """A dense, CSR or CSC matrix. `cache_indptr` trades 8 bytes a row for quicker scattered reads."""

    def __init__(self, node: Node, *, cache_indptr: bool = False) -> None:
        if is_array(node):
            self.layout = "dense"
            shape = node.shape
            self._data = readable(node)
        else:
            encoding = text_attr(node, "h5sparse_format") or text_attr(node, "encoding-type") or ""
            self.layout = encoding.removesuffix("_matrix")
            if self.layout not in ("csr", "csc"):
                raise ValueError("it is neither an array nor a sparse matrix")
            shape = node.attrs["shape" if "shape" in node.attrs else "h5sparse_shape"]
            self._data, self._indices = readable(node["data"]), readable(node["indices"])
            indptr = readable(node["indptr"], checked=True)
            self._indptr = indptr[...] if cache_indptr else indptr
        if len(shape) != 2 or self._data.dtype.kind not in "biuf":
            raise ValueError(f"it is not a two-dimensional matrix of real numbers, but {self._data.dtype} {shape}")
        self.shape = (int(shape[0]), int(shape[1]))
        self.n_values = int(np.prod(self._data.shape, dtype=np.int64))
        self.trips_zarrs = trips_zarrs(self._data)
        self.stored_dtype = np.dtype(self._data.dtype)
        # SciPy holds neither half precision nor a foreign byte order.
        native = self.stored_dtype.newbyteorder("=")
        self.dtype = np.dtype(np.float32) if native == np.float16 else native

    def first_values(self) -> NDArray[Any]:
        """Some thousands of the stored values, which are quick to read in any layout."""
        length = 1 + _FIRST_VALUES // max(1, self.shape[1]) if self.layout == "dense" else _FIRST_VALUES
        return np.asarray(self._data[:length], self.dtype).ravel()

    def check(self) -> None:
        """Raise if the sparse arrays disagree in their lengths."""
        if self.layout == "dense":
            return
        if self._indices.dtype.kind not in "iu":
            raise ValueError(f"its indices are {self._indices.dtype}, not integers")
        major = self.shape[1] if self.layout == "csc" else self.shape[0]
        if self._indptr.shape != (major + 1,):
            raise ValueError("its indptr does not match its shape")
        end = int(self._indptr[major])
        if end < 0 or self.n_values > np.iinfo(self._indptr.dtype).max:
            raise BadOffsets("its indptr has wrapped around, as 32-bit offsets do past 2^31 values")
        # SciPy allows spare values at the end. After rows that are empty, they are rather those rows' own.
        ends_early = major > 0 and end < self.n_values and self._indptr[major - 1] == end
        if ends_early or end > min(self.n_values, self._indices.shape[0]):
            raise BadOffsets(f"its indptr ends at {end:,}, and it has {self.n_values:,} values")

    def check_offsets(self) -> None:
        """Raise unless a sparse matrix's indptr ascends from 0. This reads all of it."""
        if self.layout != "dense":
            deque(self._indptr_steps(), maxlen=0)

    def checked_indptr(self) -> NDArray[np.int64]:
        return np.cumsum(np.concatenate([[0], *self._indptr_steps()]), dtype=np.int64)

    def stored_between(self, start: int, stop: int) -> tuple[NDArray[Any], NDArray[np.int64]]:
        """A sparse matrix's values and indices, as they lie."""
        return np.asarray(self._data[start:stop], self.dtype), np.asarray(self._indices[start:stop], np.int64)

    def row_lengths(self) -> Iterator[NDArray[np.int64]]:
        """The number of values that each row stores, some rows at a time. Raises if the indptr is damaged."""
        if self.layout == "dense":
            yield np.full(self.shape[0], self.shape[1])
            return
        if self.layout == "csr":
            yield from self._indptr_steps()
            return
        n_values = sum(int(steps.sum()) for steps in self._indptr_steps())
        lengths = np.zeros(self.shape[0], np.int64)
        for start in range(0, n_values, _SCAN_VALUES):
            rows = self._indices[start : min(start + _SCAN_VALUES, n_values)].astype(np.int64)
            if rows.min() < 0 or rows.max() >= self.shape[0]:
                raise ValueError("a row index is out of range")
            lengths += np.bincount(rows, minlength=self.shape[0])
        yield lengths

    def _indptr_steps(self) -> Iterator[NDArray[np.int64]]:
        """The differences between the entries of the indptr, which for an atlas is too large to hold."""
        last = 0
        for start in range(0, self._indptr.shape[0], _INDPTR_ENTRIES):
            edges = np.asarray(self._indptr[start : start + _INDPTR_ENTRIES], np.int64)
            steps = np.diff(edges, prepend=last)
            if steps.min() < 0 or (start == 0 and edges[0] != 0):
                raise BadOffsets("its indptr does not ascend from 0")
            yield steps if start else steps[1:]
            last = edges[-1]

    def take(self, rows: Rows) -> Block:
        """The given rows, which are sorted and distinct. Consecutive ones are read together."""
        if self.layout == "csc":
            return self._scan_columns(rows)
        if self.layout == "dense":
            return read_rows(self._data, rows).astype(self.dtype, copy=False)
        run_firsts, run_lasts = _runs_of(rows)
        starts, stops = rows[run_firsts], rows[run_lasts] + 1
        if isinstance(self._indptr, np.ndarray):
            begins, ends = self._indptr[rows].astype(np.int64), self._indptr[rows + 1].astype(np.int64)
        else:
            begins = _read_runs(self._indptr, starts, stops).astype(np.int64)
            ends = _read_runs(self._indptr, starts + 1, stops + 1).astype(np.int64)
        if begins[0] < 0 or ends[-1] > self.n_values or (ends < begins).any():
            raise ValueError("its indptr is damaged")
        value_starts, value_stops = begins[run_firsts], ends[run_lasts]
        data = _read_runs(self._data, value_starts, value_stops).astype(self.dtype, copy=False)
        indices = _read_runs(self._indices, value_starts, value_stops)
        indptr = np.r_[0, np.cumsum(ends - begins)]
        return sp.csr_matrix((data, indices, indptr), shape=(len(rows), self.shape[1]))

    def _scan_columns(self, rows: Rows) -> Block:
        """The given rows of a CSC matrix, which can only be found by a pass over all its values."""
        position = np.full(self.shape[0], -1, dtype=np.int32)
        position[rows] = np.arange(len(rows))
        indptr = self._indptr[...].astype(np.int64)
        data = [np.empty(0, self.dtype)]
        new_rows = [np.empty(0, np.int32)]
        columns = [np.empty(0, np.int32)]
        for start in range(0, indptr[-1], _SCAN_VALUES):
            span = slice(start, min(start + _SCAN_VALUES, indptr[-1]))
            positions = position[self._indices[span]]
            kept = np.flatnonzero(positions >= 0)
            data.append(self._data[span][kept].astype(self.dtype))
            new_rows.append(positions[kept])
            columns.append(np.asarray(np.searchsorted(indptr, start + kept, side="right") - 1, np.int32))
        # SciPy's way from coordinates would add up a value that is stored twice, and `row_lengths` counts both.
        row_of_value = np.concatenate(new_rows)
        order = np.argsort(row_of_value, kind="stable")
        edges = np.r_[0, np.cumsum(np.bincount(row_of_value, minlength=len(rows)))]
        arrays = np.concatenate(data)[order], np.concatenate(columns)[order], edges
        return sp.csr_matrix(arrays, shape=(len(rows), self.shape[1]))


def by_part(rows: Rows, lengths: Sequence[int]) -> Iterator[tuple[int, Rows]]:
    """Split sorted rows between consecutive parts of these lengths.

    Yields the index of each part that has any of the rows, and those rows counted from the part's start.
    """
    offsets = np.r_[0, np.cumsum(lengths)]
    cuts = np.asarray(np.searchsorted(rows, offsets))
    for part in np.flatnonzero(np.diff(cuts)).tolist():
        yield part, rows[cuts[part] : cuts[part + 1]] - offsets[part]


def stack(blocks: Sequence[Block]) -> Block:
    """The rows of all the blocks as one block."""
    if len(blocks) == 1:
        return blocks[0]
    return sp.vstack(blocks, format="csr") if sp.issparse(blocks[0]) else np.concatenate(blocks)


def row_sums(block: Block) -> NDArray[np.float64]:
    return np.asarray(block.astype(np.float64).sum(axis=1)).ravel()


def read_rows(array: Node, rows: Rows) -> NDArray[Any]:
    """The given rows of an array, which are sorted and distinct. Consecutive ones are read together."""
    run_firsts, run_lasts = _runs_of(rows)
    return _read_runs(array, rows[run_firsts], rows[run_lasts] + 1)


def _runs_of(rows: Rows) -> tuple[Rows, Rows]:
    """The positions in `rows` of the first and the last row of each run of consecutive ones."""
    breaks = np.flatnonzero(np.diff(rows) != 1) + 1
    return np.r_[0, breaks], np.r_[breaks - 1, -1]


def _read_runs(array: Node, starts: Rows, stops: Rows) -> NDArray[Any]:
    """The slices `array[start:stop]`, joined."""
    runs = list(zip(starts.tolist(), stops.tolist(), strict=True))
    if is_zarr_array(array):
        pieces = zarr_files().read_runs(array, runs, chunk_rows(array))
    else:
        pieces = [array[start:stop] for start, stop in runs]
    return np.asarray(pieces[0] if len(pieces) == 1 else np.concatenate(pieces))
