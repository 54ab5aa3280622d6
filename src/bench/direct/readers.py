"""Read rows of one file's matrix into a buffer, by the fastest route that the file allows."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from bench.direct import hdf5, zarr
from bench.direct.arrays import Bands, Destination, Fetch
from bench.direct.buffers import Buffer
from bench.direct.gather import Spans, cut_at_chunks, gather, sort_columns
from bench.direct.storage import Step
from bench.io.anndata.groups import Node
from bench.io.anndata.matrix import Matrix, Rows

_GENERAL_CHUNK_ROWS = 16  # A slice through h5py or zarr costs about as much as decoding so many rows.


class Reader(ABC):
    """Reads one file's matrix.

    Attributes
    ----------
    codec
        The matrix's compressor, if it has one.
    chunk_values
        How many of the matrix's values must be read to get at one. In a dense matrix, they are whole rows.
    stored_bytes
        The size of the matrix as stored, or 0 if it is not read through a `Storage`.
    """

    codec: str | None = None
    chunk_values: int
    stored_bytes: int = 0

    @abstractmethod
    def steps(self, rows: Rows, spans: Spans, buffer: Buffer, fetch: Fetch) -> Iterator[Step]:
        """The steps that copy ascending rows of the file into the buffer. `spans` are those of their values."""


class Sparse(Reader):
    """Reads a CSR matrix, and sorts the columns of rows that were stored out of order."""

    def __init__(self, data: Bands, indices: Bands, n_vars: int) -> None:
        [self._data], [self._indices] = data.arrays, indices.arrays
        self._n_vars = n_vars
        self.codec = self._data.codec or self._indices.codec
        self.chunk_values = max(array.chunk_length if array.codec else 1 for array in (self._data, self._indices))
        self.stored_bytes = data.stored_bytes + indices.stored_bytes

    def steps(self, rows: Rows, spans: Spans, buffer: Buffer, fetch: Fetch) -> Iterator[Step]:
        columns = Destination(buffer.indices, limit=self._n_vars)

        def sort_if_needed() -> None:
            if columns.unsorted:
                sort_columns(buffer.values, buffer.indices, spans.targets, spans.stops - spans.starts, self._n_vars)

        yield from self._data.steps(spans, Destination(buffer.values), fetch)
        yield from self._indices.steps(spans, columns, fetch)
        yield Step(sort_if_needed)


class Dense(Reader):
    """Reads a dense matrix band by band. A band is a column of chunks, and the last one is padded."""

    def __init__(self, bands: Bands, chunk_shape: tuple[int, int], n_vars: int) -> None:
        self._bands = bands.arrays
        height, self._width = chunk_shape
        self._n_vars = n_vars
        self.codec = self._bands[0].codec
        self.chunk_values = height * n_vars if self.codec else 1
        self.stored_bytes = bands.stored_bytes

    def steps(self, rows: Rows, spans: Spans, buffer: Buffer, fetch: Fetch) -> Iterator[Step]:
        starts = rows * self._width
        for band, column in zip(self._bands, range(0, self._n_vars, self._width), strict=True):
            band_spans = Spans(starts, starts + min(self._width, self._n_vars - column), spans.targets + column)
            yield from band.steps(band_spans, Destination(buffer.values), fetch)


class General(Reader):
    """Reads any matrix, more slowly, by slicing it through h5py or zarr as anndata does."""

    def __init__(self, matrix: Matrix) -> None:
        self._matrix = matrix
        self.chunk_values = max(1, _GENERAL_CHUNK_ROWS * matrix.n_values // matrix.shape[0])

    def steps(self, rows: Rows, spans: Spans, buffer: Buffer, fetch: Fetch) -> Iterator[Step]:
        yield Step(functools.partial(self._read, rows, spans, buffer))

    def _read(self, rows: Rows, spans: Spans, buffer: Buffer) -> None:
        block = self._matrix.take(rows)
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
    segments = cut_at_chunks(edges[:-1], edges[1:], targets, max(1, len(values)))
    raw = np.frombuffer(values.tobytes(), np.uint8)
    gather(raw, segments["start"] * values.itemsize, segments, np.zeros(1, values.dtype), out, 0)


def open_reader(node: Node, path: Path) -> Reader:
    """The fastest reader for a matrix of the file at `path`."""
    matrix = Matrix(node)

    def bands_of(array: Any) -> Bands | None:
        return hdf5.bands(array, path) if isinstance(array, h5py.Dataset) else zarr.bands(array, path)

    if matrix.layout == "dense" and (bands := bands_of(node)):
        return Dense(bands, node.chunks or node.shape, matrix.shape[1])
    if matrix.layout == "csr" and (data := bands_of(node["data"])) and (indices := bands_of(node["indices"])):
        return Sparse(data, indices, matrix.shape[1])
    return General(matrix)
