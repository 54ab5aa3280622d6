"""Read rows of one file's matrix into a buffer, by the fastest route that the file allows.

Each reader has the name of its `route`, and `block_rows`: how many consecutive rows it needs to read efficiently.
Its `read` takes ascending rows of the file, and the spans of their values.
"""

import functools
from dataclasses import dataclass
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from bench.direct import hdf5, zarr
from bench.direct.arrays import Array, Mapped
from bench.direct.buffers import Buffer
from bench.direct.gather import Spans, gather, sort_columns
from bench.io.anndata.groups import Node
from bench.io.anndata.matrix import Matrix, Rows

type Reader = Sparse | Dense | General

_GENERAL_BLOCK_ROWS = 64
_CHUNKS_IN_BLOCK = 4  # A block starts and ends inside chunks, so that about one more than it holds is decoded.


@dataclass(frozen=True)
class Sparse:
    """Reads a CSR matrix, and sorts the columns of rows that were stored out of order."""

    data: Array
    indices: Array
    n_vars: int
    route: str
    block_rows: float

    def read(self, rows: Rows, spans: Spans, buffer: Buffer, cold: bool) -> None:
        self.data.copy(spans, buffer.values, limit=0, cold=cold)
        unsorted = self.indices.copy(spans, buffer.indices, limit=self.n_vars, cold=cold)
        if unsorted:
            sort_columns(buffer.values, buffer.indices, spans.targets, spans.stops - spans.starts, self.n_vars)


@dataclass(frozen=True)
class Dense:
    """Reads a dense matrix band by band. A band is a column of chunks, `width` values wide. The last one is padded."""

    bands: list[Array]
    width: int
    n_vars: int
    route: str
    block_rows: float

    def read(self, rows: Rows, spans: Spans, buffer: Buffer, cold: bool) -> None:
        starts = rows * self.width
        for band, column in zip(self.bands, range(0, self.n_vars, self.width), strict=True):
            band_spans = Spans(starts, starts + min(self.width, self.n_vars - column), spans.targets + column)
            band.copy(band_spans, buffer.values, limit=0, cold=cold)


@dataclass(frozen=True)
class General:
    """Reads any matrix, more slowly, by slicing it through h5py or zarr as anndata does."""

    matrix: Matrix
    route: str = "general"
    block_rows: float = _GENERAL_BLOCK_ROWS

    def read(self, rows: Rows, spans: Spans, buffer: Buffer, cold: bool) -> None:
        block = self.matrix.take(rows)
        if isinstance(block, np.ndarray):
            buffer.values.reshape(-1, block.shape[1])[spans.targets // block.shape[1]] = block
            return
        edges = block.indptr.astype(np.int64)
        if not np.array_equal(np.diff(edges), spans.stops - spans.starts):
            raise ValueError("it holds a value twice, which sum_duplicates() mends")
        block.check_format(full_check=True)
        block.sort_indices()
        _scatter(block.data.astype(buffer.values.dtype), edges, spans.targets, buffer.values)
        _scatter(block.indices, edges, spans.targets, buffer.indices)


def _scatter(values: NDArray[Any], edges: NDArray[np.int64], targets: NDArray[np.int64], out: NDArray[Any]) -> None:
    """Copy each `values[edges[i] : edges[i + 1]]` to `targets[i]` in `out`. `gather` sees the values as one chunk."""
    raw = np.frombuffer(values.tobytes(), np.uint8)
    offsets = np.zeros(1, np.int64)
    fill = np.zeros(1, values.dtype)
    gather(raw, offsets, 0, max(1, len(values)), fill, edges[:-1], edges[1:], targets, out, 0)


def open_reader(node: Node) -> tuple[Reader, NDArray[np.int64] | None]:
    """The fastest reader for a matrix, and the matrix's indptr as CSR, or None if it is dense."""
    matrix = Matrix(node)
    n_obs, n_vars = matrix.shape
    mapped = functools.cache(hdf5.map_file)

    def bands_of(array: Any) -> list[Array] | None:
        return hdf5.bands(array, mapped) if isinstance(array, h5py.Dataset) else zarr.bands(array)

    if matrix.layout == "dense":
        bands = bands_of(node)
        if not bands:
            return General(matrix), None
        width = (node.chunks or node.shape)[1]
        return Dense(bands, width, n_vars, bands[0].route, _block_rows(bands[0], width)), None

    indptr = matrix.row_edges()
    data = bands_of(node["data"]) if matrix.layout == "csr" else None
    indices = bands_of(node["indices"]) if data else None
    if not data or not indices:
        return General(matrix), indptr
    slower = max(data[0], indices[0], key=lambda array: _block_rows(array, 1))
    values_per_row = indptr[-1] / max(1, n_obs)
    return Sparse(data[0], indices[0], n_vars, slower.route, _block_rows(slower, values_per_row)), indptr


def _block_rows(array: Array, values_per_row: float) -> float:
    """How many consecutive rows to read together, so that little of what is decoded goes to waste."""
    if isinstance(array, Mapped):
        return 1
    return _CHUNKS_IN_BLOCK * array.chunk_length / max(1, values_per_row)
