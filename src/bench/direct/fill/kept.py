"""The rows that are kept in memory for later epochs, and whether they fit there."""

import weakref
from collections.abc import Mapping
from contextlib import closing
from functools import cached_property
from typing import Any

import numpy as np
import psutil

from bench import allocation
from bench.cells.errors import InputError
from bench.cells.matrix import Rows
from bench.direct.fill.buffers import Arena, Buffers, Packed
from bench.direct.fill.collection import Collection
from bench.direct.fill.threads import Threads, start_packing
from bench.direct.order.population import RowNumbers

_TABLE_BYTES = 12  # For each row of the files: its offset and its form.
_SAMPLE_RUNS, _SAMPLE_RUN_ROWS, _ROWS_MEASURED = 32, 16, 2**16
_SMALL_SHARE = 8  # A job that takes at most an eighth of the memory, even unpacked, needs no closer estimate.
_LEAST_FREE_SHARE, _MOST_OF_FREE = 0.05, 0.75

_reserved: "weakref.WeakKeyDictionary[Kept, int]" = weakref.WeakKeyDictionary()  # By all the loaders of this process.


class Kept:
    """The packed rows of a job. The loaders that are split from one share it, and a pickled copy starts empty.

    `asked` is the argument `in_memory`, and `rows` are the job's, or None for all. If they are a sample, the whole is
    `scale` times as large, and that must fit. `memory_bytes` is this rank's share, if the caller knows it.
    """

    def __init__(
        self,
        asked: bool | None,
        collections: Mapping[str, Collection],
        rows: RowNumbers | None,
        scale: float = 1,
        memory_bytes: int | None = None,
    ) -> None:
        self._arguments = asked, collections, rows, scale, memory_bytes
        self._asked, self._collections, self._rows, self._scale, self._memory_bytes = self._arguments
        self._n_obs = next(iter(collections.values())).source.shape[0]
        self._n_rows = self._n_obs if rows is None else len(rows)
        self._has_let_go, self._share = asked is False, 0
        self.held: tuple[Arena, dict[str, Packed]] | None = None  # Each table has an item for each row of the files.

    def __reduce__(self) -> tuple[Any, ...]:
        return Kept, self._arguments

    def keeps(self, world_size: int) -> bool:
        """Whether rows are kept, or will be. Raises if they were asked for and cannot be."""
        if self._has_let_go or self.held:
            return not self._has_let_go
        budget = self._budget(world_size)
        fits = self._scale * self._needed(budget) <= budget
        if self._asked and not fits:
            needed = self._scale * self.n_bytes
            raise InputError(
                f"in_memory=True needs {needed / 1e9:,.3g} GB, and this rank has {budget / 1e9:,.3g} GB. "
                "Choose fewer genes or cells, ask for more memory, or leave in_memory out."
            )
        if self._asked:  # So that a second loader is refused at its own start.
            _reserved[self] = self._needed(budget)
        return fits

    def begin_pass(self, world_size: int) -> None:
        if self.held:
            return
        if not self.keeps(world_size):
            self._has_let_go = True
            return
        budget = self._budget(world_size)
        try:
            arena = Arena(np.empty(min(budget, 2 * self._most_bytes), np.uint8))
        except MemoryError:  # As under `ulimit -v`.
            self.let_go()
            return
        tables = {
            path: Packed.empty(arena.memory, self._n_obs, with_totals=collection.with_totals)
            for path, collection in self._collections.items()
        }
        _reserved[self] = self._needed(budget)
        self.held = arena, tables

    def let_go(self) -> None:
        """Stream from now on. The memory is freed once the batches that are under way have been unpacked."""
        self.held, self._has_let_go = None, True
        _reserved.pop(self, None)

    def check_memory(self) -> None:
        """Let go if the machine, the container or this rank's share is running out. The model needs memory too."""
        if self._asked or not self.held:
            return
        own = psutil.Process().memory_info()
        own_bytes = own.rss - getattr(own, "shared", 0)  # Without the pages of files, which only Linux tells.
        if min(allocation.free_bytes(), self._share - own_bytes) < _LEAST_FREE_SHARE * self._share:
            self.let_go()

    def for_rows(self, rows: RowNumbers) -> "Kept":
        """This one if these rows are all the job's, and otherwise one that keeps nothing."""
        return self if self._rows is None or self._is_selected[rows].all() else Kept(False, self._collections, rows)

    def with_their_chunks(self, rows: Rows, collection: Collection) -> Rows:
        """All the job's rows that are decoded to get at these ascending ones."""
        if (edges := collection.chunk_edges) is None:
            return rows
        chunks = np.unique(np.searchsorted(edges, rows, side="right") - 1)
        lengths = edges[chunks + 1] - edges[chunks]
        near = np.repeat(edges[chunks + 1] - np.cumsum(lengths), lengths) + np.arange(lengths.sum())
        return near if self._rows is None else np.union1d(rows, near[self._is_selected[near]])

    @cached_property
    def _is_selected(self) -> np.ndarray:
        mask = np.zeros(self._n_obs, bool)
        mask[self._rows] = True
        return mask

    def _budget(self, world_size: int) -> int:
        self._share = self._memory_bytes or allocation.limits().memory_bytes // allocation.ranks_on_host(world_size)
        of_others = sum(n_bytes for other, n_bytes in _reserved.items() if other is not self)
        if self._asked:
            return max(0, self._share - of_others)
        if self._memory_bytes:  # The caller has set it aside.
            return max(0, self._share // 2 - of_others)
        free = allocation.free_bytes() // allocation.ranks_on_host(world_size)
        return max(0, min(self._share // 2 - of_others, int(_MOST_OF_FREE * free)))

    def _needed(self, budget: int) -> int:
        return self._most_bytes if self._scale * self._most_bytes <= budget / _SMALL_SHARE else self.n_bytes

    @cached_property
    def n_bytes(self) -> int:
        """An estimate of what all the job's rows take, from packing a few."""
        firsts = np.arange(_SAMPLE_RUNS) * self._n_rows // _SAMPLE_RUNS
        rows, total = self._rows_at(firsts[:, None] + np.arange(_SAMPLE_RUN_ROWS)), 0.0
        for collection in self._collections.values():
            buffers, n_values = _buffers_for(collection), _count_values(collection, rows)
            arena = buffers.take_arena(len(rows), n_values)
            table = Packed.empty(arena.memory, len(rows), with_totals=False)
            collection.begin_reading()
            with closing(Threads(1, collection.in_flight)) as team:
                start_packing(team, collection, buffers, rows, arena, table, np.arange(len(rows)))()
            total += arena.used * (self._n_values(collection) + self._n_rows) / (n_values + len(rows))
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
        return _TABLE_BYTES * self._n_obs * len(self._collections)

    def _n_values(self, collection: Collection) -> float:
        """About how many values the job's rows have before they are cut."""
        rows = self._rows_at(np.arange(0, self._n_rows, 1 + self._n_rows // _ROWS_MEASURED))
        return _count_values(collection, rows) * self._n_rows / len(rows)

    def _rows_at(self, members: Rows) -> Rows:
        members = members[members < self._n_rows]
        return np.unique(members if self._rows is None else self._rows[members]).astype(np.int64)


def _buffers_for(collection: Collection) -> Buffers:
    return Buffers(collection.source, collection.width, collection.dtype)


def _count_values(collection: Collection, rows: Rows) -> int:
    starts, stops = collection.extents(rows)
    return int((stops - starts).sum())
