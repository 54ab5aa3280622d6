"""Read rows of one file's matrix into a buffer, by the fastest route that the file allows."""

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
    data: Array
    indices: Array
    n_vars: int
    route: str
    block_rows: float

    def read(self, rows: Rows, spans: Spans, buffer: Buffer, cold: bool) -> None:
        self.data.copy(spans, buffer.values, 0, cold)
        if self.indices.copy(spans, buffer.indices, self.n_vars, cold):
            sort_columns(*buffer, spans.targets, spans.stops - spans.starts, self.n_vars)


@dataclass(frozen=True)
class Dense:
    """Each of `bands` holds `width` columns, the last of them padded."""

    bands: list[Array]
    width: int
    n_vars: int
    route: str
    block_rows: float

    def read(self, rows: Rows, spans: Spans, buffer: Buffer, cold: bool) -> None:
        starts = rows * self.width
        for band, column in zip(self.bands, range(0, self.n_vars, self.width), strict=True):
            own = Spans(starts, starts + min(self.width, self.n_vars - column), spans.targets + column)
            band.copy(own, buffer.values, 0, cold)


@dataclass(frozen=True)
class General:
    """Slices through h5py or zarr, as anndata does."""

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
        for values, out in zip((block.data.astype(buffer.values.dtype), block.indices), buffer, strict=True):
            raw, fill = np.frombuffer(values.tobytes(), np.uint8), np.zeros(1, values.dtype)
            whole = np.zeros(1, np.int64), 0, max(1, len(values))
            gather(raw, *whole, fill, edges[:-1], edges[1:], spans.targets, out, 0)


def open_reader(node: Node) -> tuple[Reader, NDArray[np.int64] | None]:
    """With it, unless the matrix is dense, where each row starts among the stored values."""
    matrix, mapped = Matrix(node), functools.cache(hdf5.map_file)
    n_obs, n_vars = matrix.shape

    def bands(array: Any) -> list[Array] | None:
        return hdf5.bands(array, mapped) if isinstance(array, h5py.Dataset) else zarr.bands(array)

    def block_rows(array: Array, values_per_row: float) -> float:
        return 1 if isinstance(array, Mapped) else _CHUNKS_IN_BLOCK * array.chunk_length / max(1, values_per_row)

    if matrix.layout == "dense":
        if not (own := bands(node)):
            return General(matrix), None
        width = (node.chunks or node.shape)[1]
        return Dense(own, width, n_vars, own[0].route, block_rows(own[0], width)), None
    indptr = matrix.row_edges()
    if matrix.layout == "csc" or not (data := bands(node["data"])) or not (indices := bands(node["indices"])):
        return General(matrix), indptr
    slower = max(data[0], indices[0], key=lambda array: block_rows(array, 1))
    return Sparse(data[0], indices[0], n_vars, slower.route, block_rows(slower, indptr[-1] / max(1, n_obs))), indptr
