"""Several files as one matrix, whose rows any thread can read into a buffer."""

import functools
import math
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bench import allocation
from bench.cells.atlas import Atlas
from bench.cells.errors import InputError
from bench.cells.file_search import in_collection
from bench.cells.listing import local_stamp, stamp
from bench.cells.matrix import Rows
from bench.cells.part import Part, naming, reading
from bench.cells.remote import is_folder, is_remote, locate
from bench.direct.fill.buffers import FLOAT32
from bench.direct.formats.routes import Columns, General, Reader, open_reader
from bench.direct.formats.row_index import RowIndex
from bench.direct.kernels.gather import Spans
from bench.direct.kernels.sending import Room
from bench.direct.order.sampler import NextRows
from bench.direct.order.sizes import Layout
from bench.direct.storage.base import ReadStep, Storage
from bench.direct.storage.cached import Cached, takes_advice
from bench.direct.storage.uncached import Bucket, Disk

_SPARSE_VALUE_BYTES, _DENSE_VALUE_BYTES = 8, 4  # A float32, with or without its int32 index.
_NEVER = np.iinfo(np.int64).max
_MOST_MAPS = 256  # Each holds a descriptor, of which a process often gets only 1,024.
_CACHED_SHARE = 0.75  # Matrices that would take more of the memory are read past the page cache.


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
        stamps: dict[Path, object] | None = None,
    ) -> None:
        source, parts = atlas.whole, atlas.parts
        self._stamps = stamps or {part.path: _stamp(part.path) for part in parts}
        self._arguments = source, direct_io, share, dtype, with_totals, self._stamps
        if stamps:
            self.check_unchanged(remote_too=True)
        self.source, self.dtype, self.with_totals = source, dtype, with_totals
        columns_of_files = _columns_of_files(source)
        self.width, self.cuts = columns_of_files[0].width, columns_of_files[0].targets is not None
        self._first_rows = np.r_[0, np.cumsum(self.source.lengths)]
        self._readers: list[Reader] = []
        for file, (part, columns) in enumerate(zip(parts, columns_of_files, strict=True)):
            with reading(part.path):
                adds_up = file in source.alignment.summed
                self._readers.append(open_reader(part, columns, adds_up=adds_up, with_totals=with_totals))
        self._row_index = RowIndex(self.source.shape[0], _row_lengths(parts)) if self.source.sparse else None
        # Values are counted through all the files. A file's origin is where its own start in that count.
        self._origins, _ = self.extents(self._first_rows[:-1])
        _, self._ends = self.extents(self._first_rows[1:] - 1)
        self._chunk_values = np.array([reader.chunk_values for reader in self._readers])
        self.most_chunk_values = int(self._chunk_values.max())

        if direct_io is None:
            stored_bytes = sum(reader.stored_bytes for reader in self._readers)
            direct_io = stored_bytes > _CACHED_SHARE * share * allocation.limits().memory_bytes
        self._disk = Disk(direct_io) if direct_io else None
        self._cached, self._with_threads = Cached(), Disk(direct_io=False)
        self._storages = list(map(self._choose_storage, self.source.paths))
        self.routes = tuple(map(self._choose_route, self.source.paths, self._readers, self._storages))
        self._has_gzip = "gzip" in self.routes
        self.in_flight = max(storage.in_flight for storage in self._storages)

    def __reduce__(self) -> tuple[Any, ...]:
        """Maps and descriptors do not pickle, so another process opens the files again."""
        return Collection, self._arguments

    def _choose_storage(self, path: Path) -> Storage:
        if is_remote(path):
            return Bucket(path)
        return self._disk or (self._cached if takes_advice(path) else self._with_threads)

    def _choose_route(self, path: Path, reader: Reader, storage: Storage) -> str:
        """The route's name. An uncompressed .h5ad in the page cache is mapped here."""
        if isinstance(reader, General):
            return "general"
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

    @functools.cached_property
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
            shuffled=_shuffled_together(source.parts),
        )

    def block_values(self, n_chunks: int) -> tuple[int, ...]:
        """For each file, the values in about so many of the largest chunks, and in a whole number of its own."""
        counts = np.maximum(1, n_chunks * self.most_chunk_values // self._chunk_values)
        return tuple((counts * self._chunk_values).tolist())

    def block_edges(self, block_values: Sequence[int]) -> Rows:
        """The rows at which blocks start and end. A block has those that start in one stretch of a file's values."""
        firsts = np.concatenate(list(map(np.arange, self._origins, self._ends, block_values)))
        rows = -(-firsts // self.width) if self._row_index is None else self._row_index.rows_from(firsts)
        return np.unique(np.r_[np.minimum(rows, self.source.shape[0]), self._first_rows])

    @functools.cached_property
    def chunk_edges(self) -> Rows | None:
        """As `block_edges` for single chunks, or None if no file is compressed."""
        return self.block_edges(self.block_values(1)) if self.layout.compressed else None

    def begin_reading(self) -> None:
        """Call it before a pass first reads from the files."""
        self.check_unchanged(remote_too=True)
        for reader in self._readers:
            reader.begin_pass()

    def check_unchanged(self, *, remote_too: bool) -> None:
        """Raise if a file was changed or replaced, since the readers remember where its chunks lay."""
        for path, earlier in self._stamps.items():
            if (remote_too or not is_remote(path)) and _stamp(path) != earlier:
                raise InputError(f"{path} has changed since the loader opened it. Make the loader anew.")

    def extents(self, rows: Rows) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Where these rows start and stop among all the stored values."""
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
            fetch = functools.partial(self._storages[file].steps, waiters=waiters)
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


def _row_lengths(parts: Sequence[Part]) -> Iterator[NDArray[np.int64]]:
    for part in parts:
        with reading(part.path):
            yield from part.matrix().row_lengths()


def _stamp(path: Path) -> object:
    """Something that changes when the file does. A change deep inside a zarr folder goes unnoticed."""
    if is_remote(path):
        path = locate(str(path))  # Anew, since a file system's connections do not survive a fork.
        return None if is_folder(path) else stamp([path])
    return local_stamp(path)
