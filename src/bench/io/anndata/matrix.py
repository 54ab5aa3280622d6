"""Read chosen rows of an on-disk matrix, in memory that is bounded by those rows."""

import asyncio
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import scipy.sparse as sp
import zarr
from numpy.typing import NDArray
from zarr.core.sync import sync

from bench.io.anndata.groups import Node, is_array, text_attr

type Rows = NDArray[np.int64]
type Block = Any  # Rows in memory: a CSR matrix or a NumPy array.

_SCAN_VALUES = 2**24


class Matrix:
    """A dense, CSR or CSC matrix. `cache_indptr` trades 8 bytes a row for quicker scattered reads."""

    def __init__(self, node: Node, *, cache_indptr: bool = False) -> None:
        if is_array(node):
            self.layout, shape, self._data = "dense", node.shape, node
        else:
            encoding = text_attr(node, "h5sparse_format") or text_attr(node, "encoding-type") or ""
            self.layout = encoding.removesuffix("_matrix")
            if self.layout not in ("csr", "csc"):
                raise ValueError("it is neither an array nor a sparse matrix")
            shape = node.attrs["shape" if "shape" in node.attrs else "h5sparse_shape"]
            self._data, self._indices = node["data"], node["indices"]
            self._indptr = node["indptr"][...] if cache_indptr else node["indptr"]
        if len(shape) != 2 or self._data.dtype.kind not in "biuf":
            raise ValueError(f"it is not a two-dimensional matrix of real numbers, but {self._data.dtype} {shape}")
        self.shape = (int(shape[0]), int(shape[1]))
        self.n_values = int(np.prod(self._data.shape, dtype=np.int64))
        self.stored_dtype = np.dtype(self._data.dtype)
        # SciPy holds neither half precision nor a foreign byte order.
        native = self.stored_dtype.newbyteorder("=")
        self.dtype = np.dtype(np.float32) if native == np.float16 else native

    def check(self) -> None:
        """Raise if the sparse arrays disagree in their lengths."""
        if self.layout == "dense":
            return
        major = self.shape[self.layout == "csc"]
        if self._indptr.shape != (major + 1,) or self._indptr[major] > min(self.n_values, self._indices.shape[0]):
            raise ValueError("its indptr does not match its shape and its data")

    def row_edges(self) -> NDArray[np.int64]:
        """The checked indptr that a sparse matrix has, or would have, as CSR."""
        edges = np.asarray(self._indptr[...], np.int64)
        if edges[0] != 0 or (np.diff(edges) < 0).any():
            raise ValueError("its indptr is damaged")
        if self._indices.dtype.kind not in "iu":
            raise ValueError(f"its indices are {self._indices.dtype}, not integers")
        if self.layout == "csr":
            return edges
        lengths = np.zeros(self.shape[0] + 1, np.int64)
        for start in range(0, edges[-1], _SCAN_VALUES):
            rows = self._indices[start : min(start + _SCAN_VALUES, edges[-1])].astype(np.int64)
            if rows.min() < 0 or rows.max() >= self.shape[0]:
                raise ValueError("a row index is out of range")
            lengths[1:] += np.bincount(rows, minlength=self.shape[0])
        return np.cumsum(lengths)

    def take(self, rows: Rows) -> Block:
        """The given rows, which are sorted and distinct. Consecutive ones are read together."""
        if self.layout == "csc":
            return self._scan_columns(rows)
        breaks = np.flatnonzero(np.diff(rows) != 1) + 1
        starts, stops = rows[np.r_[0, breaks]], rows[np.r_[breaks - 1, -1]] + 1
        if self.layout == "dense":
            return _read_runs(self._data, starts, stops).astype(self.dtype, copy=False)
        if isinstance(self._indptr, np.ndarray):
            begins, ends = self._indptr[rows].astype(np.int64), self._indptr[rows + 1].astype(np.int64)
        else:
            begins = _read_runs(self._indptr, starts, stops).astype(np.int64)
            ends = _read_runs(self._indptr, starts + 1, stops + 1).astype(np.int64)
        if begins[0] < 0 or ends[-1] > self.n_values or (ends < begins).any():
            raise ValueError("its indptr is damaged")
        runs = begins[np.r_[0, breaks]], ends[np.r_[breaks - 1, -1]]
        data = _read_runs(self._data, *runs).astype(self.dtype, copy=False)
        indptr = np.r_[0, np.cumsum(ends - begins)]
        return sp.csr_matrix((data, _read_runs(self._indices, *runs), indptr), shape=(len(rows), self.shape[1]))

    def _scan_columns(self, rows: Rows) -> Block:
        """CSC has no way to a row but a pass over all its values."""
        position = np.full(self.shape[0], -1, dtype=np.int32)
        position[rows] = np.arange(len(rows))
        indptr = self._indptr[...].astype(np.int64)
        found: list[Any] = [(np.empty(0, self.dtype), np.empty(0, np.int32), np.empty(0, np.int32))]
        for start in range(0, indptr[-1], _SCAN_VALUES):
            span = slice(start, min(start + _SCAN_VALUES, indptr[-1]))
            where = position[self._indices[span]]
            kept = np.flatnonzero(where >= 0)
            columns = np.asarray(np.searchsorted(indptr, start + kept, side="right") - 1, np.int32)
            found.append((self._data[span][kept].astype(self.dtype), where[kept], columns))
        data, where, columns = map(np.concatenate, zip(*found, strict=True))
        return sp.csr_matrix((data, (where, columns)), shape=(len(rows), self.shape[1]))


def by_part(rows: Rows, lengths: Sequence[int]) -> Iterator[tuple[int, Rows]]:
    """Split sorted rows between consecutive parts: each part that has any, with its own numbers for them."""
    offsets = np.r_[0, np.cumsum(lengths)]
    cuts = np.asarray(np.searchsorted(rows, offsets))
    for part in np.flatnonzero(np.diff(cuts)).tolist():
        yield part, rows[cuts[part] : cuts[part + 1]] - offsets[part]


def stack(blocks: Sequence[Block]) -> Block:
    if len(blocks) == 1:
        return blocks[0]
    return sp.vstack(blocks, format="csr") if sp.issparse(blocks[0]) else np.concatenate(blocks)


def _read_runs(array: Node, starts: Rows, stops: Rows) -> NDArray[Any]:
    runs = list(zip(starts.tolist(), stops.tolist(), strict=True))
    pieces = sync(_gather(array, runs)) if isinstance(array, zarr.Array) else [array[a:b] for a, b in runs]
    return np.asarray(pieces[0] if len(pieces) == 1 else np.concatenate(pieces))


async def _gather(array: Node, runs: list[tuple[int, int]]) -> list[NDArray[Any]]:
    """A zarr read costs a millisecond and decodes whole chunks: join the runs that share one, and overlap the reads."""
    chunk = array.chunks[0]
    groups = [[runs[0]]]
    for start, stop in runs[1:]:
        first, last = groups[-1][0][0], groups[-1][-1][1]
        if start // chunk <= last // chunk and start - first < 32 * chunk:
            groups[-1].append((start, stop))
        else:
            groups.append([(start, stop)])
    in_flight = asyncio.Semaphore(16)

    async def read(group: list[tuple[int, int]]) -> NDArray[Any]:
        first = group[0][0]
        async with in_flight:
            span = await array.async_array.getitem(slice(first, group[-1][1]))
        return np.asarray(span if len(group) == 1 else np.concatenate([span[a - first : b - first] for a, b in group]))

    return await asyncio.gather(*map(read, groups))
