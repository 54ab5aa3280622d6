"""Several files as one matrix, whose rows any thread can read into a buffer."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bench import allocation
from bench.cells.atlas import Atlas
from bench.cells.errors import InputError
from bench.cells.file_search import in_collection
from bench.cells.genes import Targets
from bench.cells.groups import may_be_zarr
from bench.cells.listing import digest, quick_stamp
from bench.cells.matrix import Rows
from bench.cells.part import Part, naming, reading
from bench.cells.remote import for_each, is_remote
from bench.direct.fill.buffers import FLOAT32, Buffers
from bench.direct.formats.chunked_array import Fetch
from bench.direct.formats.routes import ByColumn, Columns, General, Reader, StoredArrays, open_reader, stored_arrays
from bench.direct.formats.row_index import RowIndex
from bench.direct.kernels.gather import Spans
from bench.direct.kernels.packing import ALIGNMENT
from bench.direct.kernels.sending import Room
from bench.direct.order.sampler import NextRows
from bench.direct.order.sizes import Layout
from bench.direct.storage.base import ReadStep, Storage
from bench.direct.storage.cached import Cached, mounts, takes_advice
from bench.direct.storage.uncached import Bucket, Disk

_SPARSE_VALUE_BYTES, _DENSE_VALUE_BYTES = 8, 4  # A float32, with or without its int32 index.
_GUESSED_COUNT_BYTES = 1.5
_NEVER = np.iinfo(np.int64).max
_MOST_MAPS = 256  # Each holds a descriptor, of which a process often gets only 1,024.
CACHED_SHARE = 0.75  # Matrices that would take more of the memory are read past the page cache.


class Collection:
    """An atlas's genes, with a reader for each file. Rows are numbered through the files, whichever cells it has.

    `share` is this matrix's share of all that the loader reads, and so of the page cache. Values are read as `dtype`,
    and `with_totals` also added up for each row.

    Attributes
    ----------
    width, cuts
        The number of columns that are delivered, and whether they differ from those of any file.
    routes
        How each file is read.
    in_flight
        How many steps should be under way at once.
    most_chunk_values
        The most values that must be decoded to get at one.
    """

    def __init__(
        self,
        atlas: Atlas,
        direct_io: bool | None = None,
        share: float = 1,
        dtype: np.dtype[Any] = FLOAT32,
        with_totals: bool = False,
    ) -> None:
        source, parts = atlas.whole, atlas.parts
        self._arguments = source, direct_io, share, dtype, with_totals
        self.source, self.dtype, self.with_totals = source, dtype, with_totals
        self._first_rows = np.r_[0, np.cumsum(self.source.lengths)]
        self._check_stamps(parts)
        columns_of_files = _columns_of_files(source)
        self.width, self.cuts = columns_of_files[0].width, columns_of_files[0].targets is not None
        self._is_csc = np.array([part.layout == "csc" for part in parts])
        self.has_csc = bool(self._is_csc.any())
        self._row_index, in_hdf5 = source.cache.remembered(self._matrices, partial(_index, source))
        self._readers: list[Reader] = []
        for file, (part, columns) in enumerate(zip(parts, columns_of_files, strict=True)):
            with reading(part.path):
                stored = stored_arrays(part) if may_be_zarr(part.path) and part.layout != "csc" else in_hdf5[file]
                adds_up = file in source.alignment.summed
                self._readers.append(open_reader(part, stored, columns, adds_up=adds_up, with_totals=with_totals))
        # Values are counted through all the files. A file's origin is where its own start in that count.
        self._origins, _ = self.extents(self._first_rows[:-1])
        _, self._ends = self.extents(self._first_rows[1:] - 1)
        self._chunk_values = np.array([reader.chunk_values for reader in self._readers])
        self.most_chunk_values = int(self._chunk_values.max())
        self._decoded_edges: dict[int, Rows] = {}

        if direct_io is None:
            stored_bytes = sum(reader.stored_bytes for reader in self._readers)
            direct_io = stored_bytes > CACHED_SHARE * share * allocation.limits().memory_bytes
        self._disk = Disk(direct_io) if direct_io else None
        self._cached, self._with_threads = Cached(), Disk(direct_io=False)
        self._storages = list(map(partial(self._choose_storage, mounts()), self.source.paths))
        self.routes = tuple(map(self._choose_route, self.source.paths, self._readers, self._storages))
        self._has_gzip = "gzip" in self.routes
        self.in_flight = max(storage.in_flight for storage in self._storages)

    def __reduce__(self) -> tuple[Any, ...]:
        """Maps and descriptors do not pickle, so another process opens the files again."""
        return Collection, self._arguments

    def _choose_storage(self, file_systems: dict[Path, str], path: Path) -> Storage:
        if is_remote(path):
            return Bucket(path)
        return self._disk or (self._cached if takes_advice(path, file_systems) else self._with_threads)

    def _choose_route(self, path: Path, reader: Reader, storage: Storage) -> str:
        """The route's name. An uncompressed .h5ad in the page cache is mapped here."""
        if isinstance(reader, General | ByColumn):
            return "general" if isinstance(reader, General) else "csc"
        if reader.codec or storage is not self._cached or path.is_dir() or len(self._readers) > _MOST_MAPS:
            return reader.codec or "pread"
        with reading(path):
            self._cached.map(path)
        return "mmap"

    @property
    def direct_io(self) -> bool:
        """Whether any file is read past the page cache."""
        routes = {route for route, storage in zip(self.routes, self._storages, strict=True) if storage is self._disk}
        return self._disk is not None and self._disk.direct_io and bool(routes - {"general"})

    @property
    def is_as_quick_as_kept(self) -> bool:
        """Whole rows of mapped files take one copy to deliver, as packed ones do."""
        return not self.cuts and set(self.routes) == {"mmap"}

    @property
    def _matrices(self) -> list[tuple[str, str]]:
        return [(str(part.address), part.key) for part in self.source.parts]

    @cached_property
    def identity(self) -> str:
        """A digest of all that decides the packed rows, but for the files' content. `stamps` stand for that."""
        targets = self.source.alignment.targets
        distinct = {id(own): hashlib.sha256(own.tobytes()).hexdigest() for own in _distinct(targets)}
        columns = [distinct.get(id(own)) for own in targets]
        return digest(self._matrices, columns, self.width, self.dtype.str, self.with_totals)

    @property
    def stamps(self) -> list[object]:
        return [part.stamp for part in self.source.parts]

    @cached_property
    def layout(self) -> Layout:
        source = self.source
        value_bytes = _SPARSE_VALUE_BYTES if source.sparse else _DENSE_VALUE_BYTES
        values_per_row = source.stored_per_row if source.sparse else self.width
        coarsest = max(self._readers, key=lambda reader: reader.chunk_values)
        return Layout(
            n_obs=source.shape[0],
            row_bytes=max(1, math.ceil(values_per_row * value_bytes)),
            chunk_rows=coarsest.chunk_values / max(1, values_per_row) if coarsest.chunk_values > 1 else 0,
            compressed=coarsest.codec is not None,
            sparse=source.sparse,
            remote=any(map(is_remote, source.paths)),
            by_column=self.has_csc,
            shuffled=_shuffled_together(source.parts),
        )

    def block_values(self, n_chunks: int) -> tuple[int, ...]:
        """For each file, the values in about so many of the largest chunks, and in a whole number of its own."""
        counts = np.maximum(1, n_chunks * self.most_chunk_values // self._chunk_values)
        return tuple((counts * self._chunk_values).tolist())

    def block_edges(self, block_values: Sequence[int], *, counted: bool = False) -> Rows:
        """The rows at which blocks start and end. A block has those that start in one stretch of a file's values.

        The rows of a CSC file count as equally long, unless they are to be `counted`, which reads all its indices.
        """
        index, origins, ends = self._row_index, self._origins, self._ends
        if counted and self.has_csc:
            index = self._counted_index
            origins, ends = index.extents(self._first_rows[:-1])[0], index.extents(self._first_rows[1:] - 1)[1]
        firsts = np.concatenate(list(map(np.arange, origins, ends, block_values)))
        rows = -(-firsts // self.width) if index is None else index.rows_from(firsts)
        return np.unique(np.r_[np.minimum(rows, self.source.shape[0]), self._first_rows])

    @cached_property
    def _counted_index(self) -> RowIndex:
        return RowIndex(self.source.shape[0], chain.from_iterable(map(_counted_lengths, self.source.parts)))

    @cached_property
    def chunk_edges(self) -> Rows | None:
        """As `block_edges` for single chunks, or None if no file is compressed."""
        return self.block_edges(self.block_values(1)) if self.layout.compressed else None

    def decoded_edges(self, n_chunks: int) -> Rows | None:
        """The edges of the rows that are best read together: so many chunks, or a whole CSC file. None if any are."""
        if not self.layout.compressed and not self.has_csc:
            return None
        if n_chunks not in self._decoded_edges:
            values = np.where(self._is_csc, self._ends - self._origins + 1, self.block_values(n_chunks))
            self._decoded_edges[n_chunks] = self.block_edges(values.tolist())
        return self._decoded_edges[n_chunks]

    def by_layout(self, rows: Rows) -> tuple[Rows, dict[int, Rows]]:
        """Of these ascending rows, those that `steps` can read, and by their files those that must be transposed."""
        if not self.has_csc:
            return rows, {}
        cuts = np.asarray(np.searchsorted(rows, self._first_rows))
        lengths = np.diff(cuts)
        files = np.flatnonzero(self._is_csc & (lengths > 0)).tolist()
        return rows[np.repeat(~self._is_csc, lengths)], {file: rows[cuts[file] : cuts[file + 1]] for file in files}

    def first_row(self, file: int) -> int:
        return int(self._first_rows[file])

    def fetch_of(self, file: int, waiters: Executor) -> Fetch:
        return partial(self._storages[file].steps, waiters=waiters)

    def guess_row_bytes(self, file: int, buffers: Buffers) -> float:
        """What a row of a CSC file takes when it is packed. To pack a few would take a pass over all its values."""
        part = self.source.parts[file]
        with reading(part.path):
            matrix = part.matrix()
            lengths, first = np.diff(matrix.checked_indptr()), matrix.first_values()
        # Most rows of counts fit in bytes, but the first genes do not tell which.
        value_bytes = self.dtype.itemsize if ((first % 1 != 0) | (first < 0)).any() else _GUESSED_COUNT_BYTES
        n_values = int(lengths[self.source.alignment.targets_of(file) >= 0].sum())
        return n_values / part.n_obs * (buffers.index_bytes + value_bytes) + ALIGNMENT

    def begin_reading(self) -> None:
        """Call it before a pass first reads from the files."""
        self._check_stamps(self.source.parts)
        for reader in self._readers:
            reader.begin_pass()

    def check_unchanged(self, rows: Rows) -> None:
        """Raise if a local file with any of these ascending rows was changed. Call it once they have been read."""
        files = np.flatnonzero(np.diff(np.searchsorted(rows, self._first_rows)))
        self._check_stamps([part for file in files if not is_remote((part := self.source.parts[file]).path)])

    def _check_stamps(self, parts: Sequence[Part]) -> None:
        """The readers remember where the files' chunks lay."""
        for part, stamp in zip(parts, for_each(quick_stamp, [part.path for part in parts]), strict=True):
            if stamp != part.stamp:
                raise InputError(f"{part.path} has changed since it was opened. Make the Atlas or the loader anew.")

    def count_values(self, rows: Rows) -> int:
        starts, stops = self.extents(rows)
        return int((stops - starts).sum())

    def extents(self, rows: Rows) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Where these rows start and stop among all the stored values. For a CSC file, that is only a guess."""
        if self._row_index is None:
            return rows * self.width, (rows + 1) * self.width
        return self._row_index.extents(rows)

    def first_chunks(self, rows: Rows, starts: NDArray[np.int64]) -> NDArray[np.int64]:
        """For rows with these `starts` among all the values, where the chunk that holds each start begins."""
        files = np.searchsorted(self._first_rows[1:], rows, side="right")
        within_chunks: NDArray[np.int64] = (starts - self._origins[files]) % self._chunk_values[files]
        return starts - within_chunks

    def steps(
        self, rows: Rows, spans: Spans, room: Room, waiters: Executor, next_rows: NextRows | None
    ) -> Iterator[tuple[Path, ReadStep]]:
        """The steps that copy ascending rows into the room, each with its file. `spans` are the rows' extents."""
        cuts = np.asarray(np.searchsorted(rows, self._first_rows))
        next_starts = self._next_starts(rows, next_rows)
        for file in np.flatnonzero(np.diff(cuts)).tolist():
            in_file, origin, path = slice(cuts[file], cuts[file + 1]), self._origins[file], self.source.paths[file]
            own = Spans(spans.starts[in_file] - origin, spans.stops[in_file] - origin, spans.targets[in_file])
            fetch = self.fetch_of(file, waiters)
            own_next = None
            if next_starts is not None:  # A row of the next file starts in none of this one's chunks.
                own_next = np.where(next_starts[in_file] < self._ends[file], next_starts[in_file] - origin, _NEVER)
            own_room = replace(room, totals=room.totals[in_file], next_starts=own_next)
            with naming(path):
                for step in self._readers[file].steps(rows[in_file] - self._first_rows[file], own, own_room, fetch):
                    yield path, step

    def _next_starts(self, rows: Rows, next_rows: NextRows | None) -> NDArray[np.int64] | None:
        """For each row, where among all the values a later one starts that the epoch is sure to read."""
        if next_rows is None or not self.source.sparse or not self._has_gzip:
            return None
        following = next_rows(rows)
        starts, stops = self.extents(np.maximum(following, 0))
        return np.where((following >= 0) & (starts < stops), starts, _NEVER)


def _columns_of_files(source: Atlas) -> list[Columns]:
    """For each file, where its genes go. Files with the same genes share one answer.

    Among sparse rows, a dense one counts as cut too, since its length is not known until it is read.
    """
    width, alignment = source.shape[1], source.alignment
    if not alignment.moves and all(part.sparse == source.sparse for part in source.parts):
        return [Columns(width, None, sparse=source.sparse)] * len(source.parts)
    files = {id(targets): file for file, targets in enumerate(alignment.targets)}
    distinct = {key: Columns(width, alignment.targets_of(file), sparse=source.sparse) for key, file in files.items()}
    return [distinct[id(targets)] for targets in alignment.targets]


def _shuffled_together(parts: Sequence[Part]) -> bool:
    """Whether the files are one shuffled store. Files that were each shuffled alone still differ from each other."""
    if len(parts) == 1 and parts[0].shuffled:
        return True
    return len({part.path.parent for part in parts}) == 1 and in_collection(parts[0].path)


def _distinct(targets: Sequence[Targets | None]) -> list[Targets]:
    return list({id(own): own for own in targets if own is not None}.values())


def _index(source: Atlas) -> tuple[RowIndex | None, list[StoredArrays | None]]:
    """Where the rows lie among the values, and where the chunks of each HDF5 file do. CSC files are not opened yet."""

    def of_file(part: Part) -> tuple[list[NDArray[np.integer]], StoredArrays | None]:
        if part.layout == "csc":
            return [_even_lengths(part)], None
        lengths = _counted_lengths(part) if source.sparse else []
        with reading(part.path):
            return lengths, None if may_be_zarr(part.path) else stored_arrays(part)

    lengths, stored = zip(*for_each(of_file, source.parts, source.paths), strict=True)
    return RowIndex(source.shape[0], chain.from_iterable(lengths)) if source.sparse else None, list(stored)


def _counted_lengths(part: Part) -> list[NDArray[np.integer]]:
    with reading(part.path):
        return [piece.astype(np.min_scalar_type(piece.max(initial=0))) for piece in part.matrix().row_lengths()]


def _even_lengths(part: Part) -> NDArray[np.integer]:
    each, left_over = divmod(part.n_values, part.n_obs)
    return np.asarray(each + (np.arange(part.n_obs) < left_over)).astype(np.min_scalar_type(each + 1))
