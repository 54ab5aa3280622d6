"""Which rows are kept for later epochs, and where: in the host's shared memory, in the cache, or nowhere."""

import hashlib
import os
import time
import warnings
import weakref
from collections.abc import Mapping
from contextlib import closing, suppress
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import psutil
from numpy.typing import NDArray

from bench import allocation
from bench.cells.errors import InputError
from bench.cells.listing import digest
from bench.cells.matrix import Rows
from bench.delivery.pool import aligned
from bench.direct.fill.buffers import Arena, Buffers
from bench.direct.fill.collection import CACHED_SHARE, Collection
from bench.direct.fill.on_disk import OnDisk, room_in
from bench.direct.fill.packing import start_streaming
from bench.direct.fill.shared import CAN_SHARE, shared_memory
from bench.direct.fill.shelves import InMemory, Lasting
from bench.direct.fill.threads import Threads
from bench.direct.order.population import RowNumbers

_SAMPLE_RUNS, _SAMPLE_RUN_ROWS, _ROWS_MEASURED = 32, 16, 2**16
_SMALL_SHARE = 8  # A job that takes at most an eighth of the room, even unpacked, needs no closer estimate.
_LEAST_FREE_SHARE, _MOST_OF_FREE = 0.05, 0.75
_SECONDS_BETWEEN_LOOKS = 0.5  # A look at the memory reads a dozen files, which takes as long as some batches do.
_HEADER_BYTES = aligned(1)  # Its first byte says that a rank has let go of the rows, so that all do.
# For the cache, each chunk is decoded whole, to test its checksum. In such stretches, few are decoded twice.
_CHUNKS_IN_STRETCH = 8

CACHE_CURE = 'To decode them once, pass Atlas(paths, cache="FOLDER") with a folder on a quick disk.'

_reserved: "weakref.WeakKeyDictionary[Kept, int]" = weakref.WeakKeyDictionary()  # By all the loaders of this process.


class Held(NamedTuple):
    """A shelf for each matrix, and the memory that the host's ranks share. Without an `arena`, they are the cache's."""

    shelves: Mapping[str, Lasting]
    memory: NDArray[np.uint8]
    arena: Arena | None


class Kept:
    """The packed rows of a job. The loaders that are split from one share them.

    `asked` is the argument `in_memory`, and `rows` are the job's, or None for all. If they are a sample, the whole is
    `scale` times as large, and that must fit. `memory_bytes` is this rank's share, if the caller knows it.
    """

    def __init__(
        self,
        asked: bool | None,
        collections: Mapping[str, Collection],
        rows: RowNumbers | None,
        direct_io: bool | None = None,
        scale: float = 1,
        memory_bytes: int | None = None,
    ) -> None:
        self._arguments = asked, collections, rows, direct_io, scale, memory_bytes
        self._asked, self._collections, self._rows, self._direct_io, self._scale, self._memory_bytes = self._arguments
        source = next(iter(collections.values())).source
        self._n_obs, self._cache = source.shape[0], None if asked else source.cache.folder
        self._n_rows = self._n_obs if rows is None else len(rows)
        gains = not all(collection.is_as_quick_as_kept for collection in collections.values())
        self._may_use_memory, self._share, self._n_sharing = gains if asked is None else asked, 0, 1
        self.held: Held | None = None
        self._sole_holder: int | None = None  # The process, unless the ranks share what is held.
        self._last_look = 0, 0.0  # The bytes that were kept then, and the time.

    def __reduce__(self) -> tuple[Any, ...]:
        return Kept, self._arguments

    @property
    def in_cache(self) -> bool:
        """Whether rows are kept in the cache, or will be if it has room."""
        return self._cache is not None

    def in_memory(self, world_size: int) -> bool:
        """Whether rows are kept in memory, or will be. Raises if they were asked for and cannot be."""
        if self.in_cache or not self._may_use_memory:
            return False
        if self.held:
            return True
        budget = self._budget(world_size)
        fits = self._scale * self._needed(budget) <= budget
        if self._asked and not fits:
            needed = self._scale * self.n_bytes
            raise InputError(
                f"in_memory=True needs {needed / 1e9:,.3g} GB, and the job has {budget / 1e9:,.3g} GB on this host. "
                "Choose fewer genes or cells, ask for more memory, or leave in_memory out."
            )
        if self._asked:  # So that a second loader is refused at its own start.
            _reserved[self] = self._needed(budget)
        return fits

    def begin_pass(self, world_size: int) -> None:
        name = self._name if CAN_SHARE and allocation.ranks_on_host(world_size) > 1 else None
        if not self.held or self._sole_holder not in (None, os.getpid()):  # A fork would wait for its parent's reads.
            self.held, self._sole_holder = None, None if name else os.getpid()
        if self.in_cache:
            self._open_cache(name)
        if not self.held and self.in_memory(world_size):
            with suppress(MemoryError, OSError):  # As under `ulimit -v`.
                self._open_memory(name, self._budget(world_size))
        if not self.held:
            self._may_use_memory = False

    def _open_memory(self, name: str | None, budget: int) -> None:
        table_bytes = InMemory.table_bytes(self._n_obs)
        tables_end = _HEADER_BYTES + table_bytes * len(self._collections)
        for_rows = max(_HEADER_BYTES, min(budget - self._table_bytes, 2 * self._most_bytes))
        memory = shared_memory(name, tables_end + for_rows)
        arena, shelves = Arena(memory[tables_end:]), {}
        for number, (path, own) in enumerate(self._collections.items()):
            tables = memory[_HEADER_BYTES + number * table_bytes :]
            shelves[path] = InMemory(tables, arena, self._n_obs, sparse=own.source.sparse, with_totals=own.with_totals)
        _reserved[self], self.held = self._needed(budget), Held(shelves, memory, arena)

    def _open_cache(self, name: str | None) -> None:
        assert self._cache is not None
        if self.held:
            shelves: Any = self.held.shelves
            for shelf in shelves.values():
                shelf.load()
            return
        table_bytes, shelves = OnDisk.table_bytes(self._n_obs), {}
        memory = shared_memory(name and f"{name} {self._cache}", _HEADER_BYTES + table_bytes * len(self._collections))
        for number, (path, own) in enumerate(self._collections.items()):
            folder, tables = self._cache / own.identity, memory[_HEADER_BYTES + number * table_bytes :]
            with suppress(OSError):  # There is then no room in it.
                folder.mkdir(exist_ok=True)
            shelves[path] = OnDisk(tables, folder, self._n_obs, _buffers_for(own), with_totals=own.with_totals)
            shelves[path].load()
        self.held, room, rows = Held(shelves, memory, None), room_in(self._cache), self._rows_measured
        lacking = max(len(shelf.lacking(rows)) for shelf in shelves.values()) / len(rows)
        if lacking and lacking * self._needed(room) > room:
            self.let_go()
            return
        direct_io = self._direct_io
        if direct_io is None:
            n_bytes = self._most_bytes / 2 if lacking else sum(file.stat().st_size for file in self._cache.glob("*/*"))
            direct_io = self._scale * n_bytes > CACHED_SHARE * allocation.limits().memory_bytes
        for shelf in shelves.values():
            shelf.direct_io = direct_io

    def let_go(self) -> None:
        """Read the files from now on. Memory is freed once all ranks have unpacked the batches that are under way."""
        held, cache, self.held, self._cache = self.held, self._cache, None, None
        if held and held.arena:
            held.memory[0], self._may_use_memory = True, False
            if any(collection.has_csc for collection in self._collections.values()):
                warnings.warn(f"Memory ran short, so CSC files are now decoded many times. {CACHE_CURE}", stacklevel=1)
        elif held and cache:
            warnings.warn(
                f"The cache {cache.parents[2]} has no room for the rows, or was removed, so this job goes on without "
                "it. Make room there, or choose another folder as cache.",
                stacklevel=1,
            )
        _reserved.pop(self, None)

    def check_memory(self) -> None:
        """Let go if the machine, the container or the job's share is running out. The model needs memory too."""
        if not (held := self.held) or not held.arena:
            return
        if held.memory[0] or (not self._asked and self._is_short_of_memory(held.arena.used)):
            self.let_go()

    def _is_short_of_memory(self, kept_bytes: int) -> bool:
        kept_then, then = self._last_look
        if kept_bytes == kept_then and time.monotonic() - then < _SECONDS_BETWEEN_LOOKS:
            return False
        self._last_look, own = (kept_bytes, time.monotonic()), psutil.Process().memory_info()
        private = own.rss - getattr(own, "shared", 0)  # Without shared memory and the pages of files.
        used = self._n_sharing * private + (0 if self._sole_holder else kept_bytes)
        left = min(allocation.free_bytes(), self._share - used)
        return bool(left < _LEAST_FREE_SHARE * self._share / self._n_sharing)

    def for_rows(self, rows: RowNumbers) -> "Kept":
        """This one if these rows are all the job's, and otherwise one that keeps nothing in memory."""
        if self._rows is None or self._is_selected[rows].all():
            return self
        return Kept(False, self._collections, rows, self._direct_io)

    def with_neighbours(self, rows: Rows, collection: Collection) -> Rows:
        """All the job's rows that are decoded to get at these ascending ones."""
        if (edges := collection.decoded_edges(_CHUNKS_IN_STRETCH if self.in_cache else 1)) is None:
            return rows
        chunks = np.unique(np.searchsorted(edges, rows, side="right") - 1)
        lengths = edges[chunks + 1] - edges[chunks]
        near = np.repeat(edges[chunks + 1] - np.cumsum(lengths), lengths) + np.arange(lengths.sum())
        return near if self._rows is None else np.union1d(rows, near[self._is_selected[near]])

    @cached_property
    def _name(self) -> str:
        rows = None if self._rows is None else hashlib.sha256(np.sort(self._rows).data).hexdigest()
        return digest([(own.identity, own.stamps) for own in self._collections.values()], rows)

    @cached_property
    def _is_selected(self) -> np.ndarray:
        mask = np.zeros(self._n_obs, bool)
        mask[self._rows] = True
        return mask

    def _budget(self, world_size: int) -> int:
        """Ranks that share out the rows keep one copy of them, in the memory that they have together."""
        on_host = allocation.ranks_on_host(world_size)
        self._n_sharing = min(on_host, world_size) if CAN_SHARE else 1
        self._share = self._n_sharing * (self._memory_bytes or allocation.limits().memory_bytes // on_host)
        of_others = sum(n_bytes for other, n_bytes in _reserved.items() if other is not self)
        if self._asked:
            return max(0, self._share - of_others)
        if self._memory_bytes:  # The caller has set it aside.
            return max(0, self._share // 2 - of_others)
        free = self._n_sharing * allocation.free_bytes() // on_host
        return max(0, min(self._share // 2 - of_others, int(_MOST_OF_FREE * free)))

    def _needed(self, room: float) -> int:
        return self._most_bytes if self._scale * self._most_bytes <= room / _SMALL_SHARE else self.n_bytes

    @cached_property
    def n_bytes(self) -> int:
        """An estimate of what all the job's rows take, from packing a few."""
        firsts = np.arange(_SAMPLE_RUNS) * self._n_rows // _SAMPLE_RUNS
        rows, total = self._rows_at(firsts[:, None] + np.arange(_SAMPLE_RUN_ROWS)), 0.0
        for collection in self._collections.values():
            buffers, (by_row, by_file) = _buffers_for(collection), collection.by_layout(rows)
            n_bytes = sum(len(own) * collection.guess_row_bytes(file, buffers) for file, own in by_file.items())
            if len(by_row):
                collection.begin_reading()
                with closing(Threads(1, collection.in_flight)) as team:
                    n_bytes += start_streaming(team, collection, buffers, by_row)().arena.used
            n_values = collection.count_values(rows)
            total += n_bytes * (self._n_values(collection) + self._n_rows) / (n_values + len(rows))
        return int(total) + self._table_bytes

    @cached_property
    def _most_bytes(self) -> int:
        """What the rows would take if none were cut or narrowed."""
        sizes = (
            _buffers_for(own).most_packed_bytes(self._n_rows, self._n_values(own)) for own in self._collections.values()
        )
        return sum(sizes) + self._table_bytes

    @property
    def _table_bytes(self) -> int:
        return InMemory.table_bytes(self._n_obs) * len(self._collections)

    def _n_values(self, collection: Collection) -> float:
        """About how many values the job's rows have before they are cut."""
        return collection.count_values(self._rows_measured) * self._n_rows / len(self._rows_measured)

    @cached_property
    def _rows_measured(self) -> Rows:
        return self._rows_at(np.arange(0, self._n_rows, 1 + self._n_rows // _ROWS_MEASURED))

    def _rows_at(self, members: Rows) -> Rows:
        members = members[members < self._n_rows]
        return np.unique(members if self._rows is None else self._rows[members]).astype(np.int64)


def _buffers_for(collection: Collection) -> Buffers:
    return Buffers(collection.source, collection.width, collection.dtype)
