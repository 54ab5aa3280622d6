"""Read rows of one file's matrix into a buffer, by the fastest route that the file allows."""

import functools
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, NamedTuple

import h5py
import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray

from bench.cells.genes import Targets, move_columns
from bench.cells.groups import may_be_zarr
from bench.cells.matrix import Matrix, Rows, row_sums
from bench.cells.part import Part, reading
from bench.cells.remote import is_remote
from bench.direct.formats import hdf5
from bench.direct.formats.chunked_array import Bands, Fetch
from bench.direct.kernels.cutting import LEFT_OUT
from bench.direct.kernels.gather import Spans
from bench.direct.kernels.sending import Copy, Destination, FindGenes, PickColumns, PickValues, Room, send_from
from bench.direct.storage.base import ReadStep

_GENERAL_CHUNK_ROWS = 16  # A slice through h5py or zarr costs about as much as decoding so many rows.


class Columns:
    """Where a file's genes go among the `width` columns of a batch.

    `targets` has the new column of each, or `LEFT_OUT`. Without it, they all stay where they are.
    `sparse` is whether the batch is.
    """

    def __init__(self, width: int, targets: Targets | None, *, sparse: bool) -> None:
        self.width, self.targets, self.sparse = width, targets, sparse
        self._table = np.array([] if targets is None else targets, np.int32)
        self._is_wanted = (self._table != LEFT_OUT).astype(np.uint8)

    def destinations(self, room: Room) -> tuple[Destination, Destination]:
        """Those of a sparse matrix's indices and of its values, which must be sent in that order."""
        if room.origins is None:
            for_indices = Copy(room.indices, self.width, room.unsorted, used_soon=room.used_soon)
            return for_indices, Copy(room.values, totals=room.totals, used_soon=room.used_soon)
        return (
            FindGenes(self._is_wanted, self._table, room.origins, room.indices, room.counts),
            PickValues(room.origins, room.values, room.counts, room.totals),
        )


class Reader(ABC):
    """Reads one file's matrix.

    Attributes
    ----------
    codec
        The matrix's compressor, if it has one.
    chunk_values
        How many of the matrix's values must be read to get at one. In a dense matrix, they are whole rows of a batch.
    stored_bytes
        The size of the matrix as stored, or 0 if it is not read through a `Storage`.
    """

    codec: str | None = None
    chunk_values: int
    stored_bytes: int = 0

    def begin_pass(self) -> None:  # noqa: B027
        """Called before the threads of a pass start."""

    @abstractmethod
    def steps(self, rows: Rows, spans: Spans, room: Room, fetch: Fetch) -> Iterator[ReadStep]:
        """The steps that copy distinct, ascending rows of the file into the room. `spans` are those of their values."""


class Sparse(Reader):
    """Reads a CSR matrix."""

    def __init__(self, data: Bands, indices: Bands, columns: Columns) -> None:
        [self._data], [self._indices] = data.arrays, indices.arrays
        self._columns = columns
        self.codec = self._data.codec or self._indices.codec
        self.chunk_values = max(array.chunk_length if array.codec else 1 for array in (self._data, self._indices))
        self.stored_bytes = data.stored_bytes + indices.stored_bytes

    def steps(self, rows: Rows, spans: Spans, room: Room, fetch: Fetch) -> Iterator[ReadStep]:
        for_indices, for_values = self._columns.destinations(room)
        yield from self._indices.steps(spans, for_indices, fetch, room.next_starts)
        yield from self._data.steps(spans, for_values, fetch, room.next_starts)


class Dense(Reader):
    """Reads a dense matrix band by band. A band is a column of chunks, and the last one is padded."""

    def __init__(self, bands: Bands, chunk_shape: tuple[int, ...], n_vars: int, columns: Columns) -> None:
        self._bands = bands.arrays
        height, self._band_width = chunk_shape
        self._n_vars, self._columns = n_vars, columns
        self.codec = self._bands[0].codec
        self.chunk_values = height * columns.width if self.codec else 1
        self.stored_bytes = bands.stored_bytes

    def steps(self, rows: Rows, spans: Spans, room: Room, fetch: Fetch) -> Iterator[ReadStep]:
        width, targets = self._columns.width, self._columns.targets
        if targets is not None and np.count_nonzero(targets != LEFT_OUT) < width:  # The file lacks some of the genes.
            yield ReadStep(functools.partial(_clear, room.values.reshape(-1, width), spans.targets // width))
        starts = rows * self._band_width
        for band, first in zip(self._bands, range(0, self._n_vars, self._band_width), strict=True):
            stops = starts + min(self._band_width, self._n_vars - first)
            if targets is None:
                copy = Copy(room.values, totals=room.totals, used_soon=room.used_soon)
                yield from band.steps(Spans(starts, stops, spans.targets + first), copy, fetch)
                continue
            wanted = np.flatnonzero(targets[first : first + self._band_width] != LEFT_OUT)
            if len(wanted) or len(room.totals):
                pick = PickColumns(wanted, targets[first + wanted].astype(np.int64), room.values, room.totals)
                yield from band.steps(Spans(starts, stops, spans.targets), pick, fetch)


def _clear(matrix: NDArray[Any], rows: Rows) -> None:
    matrix[rows] = 0


class General(Reader):
    """Reads any matrix, more slowly, by slicing it through h5py or zarr as anndata does."""

    def __init__(self, part: Part, columns: Columns) -> None:
        self._part, self._columns = part, columns
        # A local HDF5 file is opened for each read, since there may be more of them than a process gets descriptors.
        self._stays_open = is_remote(part.path) or may_be_zarr(part.path)
        self._matrix: Matrix | None = None
        self._process = 0
        self.chunk_values = _general_chunk_values(part.n_values / part.n_obs if columns.sparse else columns.width)

    def begin_pass(self) -> None:
        if self._stays_open and self._process != os.getpid():  # A remote file's connections do not survive a fork.
            with reading(self._part.path):
                self._matrix, self._process = self._part.matrix(), os.getpid()

    def steps(self, rows: Rows, spans: Spans, room: Room, fetch: Fetch) -> Iterator[ReadStep]:
        yield ReadStep(functools.partial(self._read, rows, spans, room))

    def _read(self, rows: Rows, spans: Spans, room: Room) -> None:
        width, targets = self._columns.width, self._columns.targets
        block = self._part.without_other_features((self._matrix or self._part.matrix()).take(rows))
        if not self._columns.sparse:
            moved = block if targets is None else move_columns(block.astype(room.values.dtype), targets, width)
            room.values.reshape(-1, width)[spans.targets // width] = moved
            if len(room.totals):
                room.totals[:] = row_sums(block)
            return
        block = sp.csr_matrix(block)
        edges = block.indptr.astype(np.int64)
        in_block = Spans(edges[:-1], edges[1:], spans.targets)
        for_indices, for_values = self._columns.destinations(room)
        send_from(block.indices, in_block, for_indices)
        send_from(block.data.astype(room.values.dtype), in_block, for_values)


class ByColumn(Reader):
    """Stands for a CSC matrix, whose rows come from `fill/transposing.py`."""

    def __init__(self, part: Part) -> None:
        self.chunk_values = _general_chunk_values(part.n_values / part.n_obs)

    def steps(self, rows: Rows, spans: Spans, room: Room, fetch: Fetch) -> Iterator[ReadStep]:
        raise NotImplementedError


class StoredArrays(NamedTuple):
    """Where a matrix's chunks lie: those of its values, and then those of its indices if it is sparse."""

    bands: list[Bands]
    chunk_shape: tuple[int, ...]


def stored_arrays(part: Part) -> StoredArrays | None:
    """None if only h5py or zarr can read it."""
    node, found = part.open()[part.key], []
    arrays = [node["data"], node["indices"]] if part.sparse else [node]
    for array in arrays:
        if isinstance(array, h5py.Dataset):
            bands = hdf5.bands(array, part.path)
        else:
            from bench.direct.formats import zarr  # An .h5ad must work without zarr 3.

            bands = zarr.bands(array, part.path)
        if bands is None:
            return None
        found.append(bands)
    return StoredArrays(found, arrays[0].chunks or arrays[0].shape)


def open_reader(
    part: Part, stored: StoredArrays | None, columns: Columns, *, adds_up: bool, with_totals: bool
) -> Reader:
    """The fastest reader for a file's matrix. `adds_up` says that several of its columns are one gene."""
    if part.layout == "csc":
        return ByColumn(part)
    if not stored or (with_totals and part.other_features) or (not part.sparse and (columns.sparse or adds_up)):
        return General(part, columns)
    if part.sparse:
        return Sparse(stored.bands[0], stored.bands[1], columns)
    return Dense(stored.bands[0], stored.chunk_shape, len(part.genes), columns)


def _general_chunk_values(row_values: float) -> int:
    return max(1, int(_GENERAL_CHUNK_ROWS * row_values))
