"""Where packed rows go: into the memory of one buffer, into the host's shared memory, or into the cache on a disk."""

import os
from abc import ABC, abstractmethod
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from numpy.typing import NDArray

from bench.cells.matrix import Rows
from bench.delivery.pool import aligned
from bench.direct.fill.buffers import Arena, Buffers, Packed
from bench.direct.fill.threads import Threads
from bench.direct.kernels.gather import Numbers
from bench.direct.kernels.packing import measure_rows, pack_rows
from bench.direct.kernels.sharing import claim_rows

_NOT_AT_WORK = (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD, psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)


class Shelf(ABC):
    """Takes one matrix's rows from any thread. `spare_folder` is where large scratch files may go, if anywhere."""

    is_sparse: bool
    spare_folder: Path | None = None

    def claim(self, rows: Rows) -> Rows:
        """Those of the rows that the caller should read. It must `release` them, whether or not it has added them."""
        return rows

    def release(self, rows: Rows) -> None:  # noqa: B027
        """Let others read those that were not added."""

    def pack(
        self, rows: Rows, values: NDArray[Any], indices: NDArray[Any], starts: Numbers, stops: Numbers, totals: Any
    ) -> None:
        """Add ascending rows, which lie between these places in the arrays. `totals` is empty unless wanted."""
        forms, edges = measure_rows(values, starts, stops, indices.itemsize if self.is_sparse else 0)
        memory, start = self.reserve(int(edges[-1]))
        offsets = start + edges[:-1]
        pack_rows(values, indices, starts, forms, offsets, memory)
        self.add(rows, Packed(memory, offsets, forms, totals.astype(np.float32) if len(totals) else None))

    @abstractmethod
    def reserve(self, n_bytes: int) -> tuple[NDArray[np.uint8], int]:
        """Memory to pack rows into, and where in it to start. Raises `NoRoom` if there is none."""

    @abstractmethod
    def add(self, rows: Rows, packed: Packed) -> None:
        """Take the rows that were packed there."""


class OneBuffer(Shelf):
    """For the ascending rows of one buffer, which have about so many values. `table` has an item for each."""

    def __init__(self, buffers: Buffers, rows: Rows, n_values: int, *, with_totals: bool) -> None:
        self._rows, self.is_sparse = rows, buffers.index_bytes > 0
        self.arena = buffers.take_arena(len(rows), n_values)
        self.table = Packed.empty(self.arena.memory, len(rows), with_totals=with_totals)

    def reserve(self, n_bytes: int) -> tuple[NDArray[np.uint8], int]:
        return self.arena.memory, self.arena.reserve(n_bytes)

    def add(self, rows: Rows, packed: Packed) -> None:
        self.table.set(np.searchsorted(self._rows, rows), packed)


class Lasting(Shelf):
    """Keeps rows for all the passes and ranks of a host. Its tables lie in `memory`, with an item for each row.

    A row's owner is the process that is reading it, so that the others wait for it and do not read it too.
    """

    COLUMNS: tuple[type[np.number], ...] = (np.int64, np.uint32, np.int32, np.float32)

    def __init__(self, memory: NDArray[np.uint8], n_rows: int, *, sparse: bool, with_totals: bool) -> None:
        self.is_sparse, self._columns, start = sparse, [], 0
        for dtype in map(np.dtype, self.COLUMNS):
            self._columns.append(memory[start : start + n_rows * dtype.itemsize].view(dtype))
            start += aligned(n_rows * dtype.itemsize)
        offsets, forms, self._owners, totals, *_ = self._columns
        self.table = Packed(memory[:0], offsets, forms, totals if with_totals else None)

    @classmethod
    def table_bytes(cls, n_rows: int) -> int:
        return sum(aligned(n_rows * np.dtype(dtype).itemsize) for dtype in cls.COLUMNS)

    def lacking(self, rows: Rows) -> Rows:
        return np.extract(self.table.offsets[rows] == 0, rows)

    def claim(self, rows: Rows) -> Rows:
        claimed: Rows = claim_rows(rows, self.table.offsets, self._owners, os.getpid())
        return claimed

    def release(self, rows: Rows) -> None:
        self._owners[rows] = 0

    def without_owner(self, rows: Rows) -> Rows:
        """Those that nobody is reading. They include those of a process that was killed or stopped."""
        owners = self._owners[rows]
        gone = [process for process in np.unique(owners).tolist() if process and not _is_at_work(process)]
        self.release(rows[np.isin(owners, gone)])
        return rows[np.isin(owners, [0, *gone])]

    @abstractmethod
    def fetch(self, team: Threads, buffers: Buffers, rows: Rows) -> Packed | None:
        """These rows, which are all there, or None if some turn out to be damaged."""


class InMemory(Lasting):
    def __init__(
        self, memory: NDArray[np.uint8], arena: Arena, n_rows: int, *, sparse: bool, with_totals: bool
    ) -> None:
        super().__init__(memory, n_rows, sparse=sparse, with_totals=with_totals)
        self.arena, self.table = arena, self.table._replace(memory=arena.memory)

    def reserve(self, n_bytes: int) -> tuple[NDArray[np.uint8], int]:
        return self.arena.memory, self.arena.reserve(n_bytes)

    def add(self, rows: Rows, packed: Packed) -> None:
        self.table.set(rows, packed)

    def fetch(self, team: Threads, buffers: Buffers, rows: Rows) -> Packed:
        return self.table.pick(rows)


def _is_at_work(process: int) -> bool:
    with suppress(psutil.Error):
        return psutil.Process(process).status() not in _NOT_AT_WORK
    return False
