"""The rows in a cache. Each process that adds any writes two files of its own, and only ever appends to them.

N.rows has the packed rows, and N.index has a record for each. With one writer for a file, the folder may lie on a file
system that several hosts share, and needs no lock. Nothing is flushed, either. Each row has a checksum, which is tested
whenever it is read, so one that a crash or a bad disk has spoilt is simply decoded again.
"""

import os
import secrets
import shutil
import threading
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from bench.cells.matrix import Rows
from bench.direct.fill.buffers import Buffers, NoRoom, Packed, places_of
from bench.direct.fill.shelves import Lasting
from bench.direct.fill.threads import Threads, Wanted
from bench.direct.kernels.gather import Numbers
from bench.direct.kernels.packing import ALIGNMENT, KINDS, checksums, copy_checked, packed_sizes
from bench.direct.storage.base import Extents, Raw, ReadStep
from bench.direct.storage.uncached import Disk

_RECORD = np.dtype([("row", "<i8"), ("offset", "<i8"), ("form", "<u4"), ("total", "<f4"), ("checksum", "<u4")])
_RECORDS_AT_ONCE = 2**20
_PLACE_BITS = 42  # An offset has the number of a file, and in so many bits the place there.
_FILE_NUMBERS = 2 ** (63 - _PLACE_BITS)
_SPARE_SHARE, _MOST_SPARE_BYTES = 0.05, 2 * 10**10  # The job's checkpoints need the disk too.


def room_in(folder: Path) -> float:
    """The bytes that may still be written there."""
    with suppress(OSError):
        total, _, free = shutil.disk_usage(folder)
        return free - min(_SPARE_SHARE * total, _MOST_SPARE_BYTES)
    return 0


class OnDisk(Lasting):
    """`buffers` are any of the matrix's. `direct_io` says whether to read past the page cache."""

    COLUMNS = (*Lasting.COLUMNS, np.uint32)

    def __init__(
        self, memory: NDArray[np.uint8], folder: Path, n_rows: int, buffers: Buffers, *, with_totals: bool
    ) -> None:
        super().__init__(memory, n_rows, sparse=buffers.index_bytes > 0, with_totals=with_totals)
        self.spare_folder = self._folder = folder
        self.direct_io = False
        self._checksums = self._columns[-1]
        self._item_bytes = buffers.as_read.values.itemsize, buffers.index_bytes
        self._disks = {direct_io: Disk(direct_io) for direct_io in (False, True)}
        self._writers: dict[int, _Writer] = {}  # By process, since a fork must not write to its parent's files.
        self._n_loaded: dict[Path, int] = {}
        self._has_written = False

    def load(self) -> None:
        """Learn of the rows that other jobs and hosts have added. A later record takes the place of an earlier one."""
        for disk in self._disks.values():
            disk.close_files()  # An open file takes its room on the disk even when it has been removed.
        with suppress(OSError):  # The cache was removed. `fetch` will notice.
            for index in sorted(self._folder.glob("*.index"), key=lambda path: path.stat().st_mtime_ns):
                done, n_bytes = self._n_loaded.get(index, 0), index.with_suffix(".rows").stat().st_size
                while len(records := np.fromfile(index, _RECORD, _RECORDS_AT_ONCE, offset=done * _RECORD.itemsize)):
                    self._note(records[self._is_possible(records, int(index.stem), n_bytes)])
                    self._n_loaded[index] = done = done + len(records)

    def _is_possible(self, records: NDArray[np.void], file: int, n_bytes: int) -> NDArray[np.bool_]:
        """Whether a damaged record could at least not lead outside the tables or the file."""
        files, places = np.divmod(records["offset"], 2**_PLACE_BITS)
        is_in_file = (files == file) & (places + packed_sizes(records["form"].copy(), *self._item_bytes) <= n_bytes)
        is_a_row = (records["row"] >= 0) & (records["row"] < len(self._checksums))
        return np.asarray(is_in_file & is_a_row & (places % ALIGNMENT == 0) & (records["form"] % KINDS < KINDS - 1))

    def _note(self, records: NDArray[np.void]) -> None:
        self._checksums[records["row"]] = records["checksum"]
        self.table.set(records["row"], Packed(self.table.memory, records["offset"], records["form"], records["total"]))

    def reserve(self, n_bytes: int) -> tuple[NDArray[np.uint8], int]:
        if room_in(self._folder) < n_bytes:
            raise NoRoom
        return np.zeros(n_bytes, np.uint8), 0  # With zeros between the rows, each has the same checksum every time.

    def add(self, rows: Rows, packed: Packed) -> None:
        records = np.zeros(len(rows), _RECORD)
        records["row"], records["offset"], records["form"] = rows, packed.offsets, packed.forms
        records["total"] = 0 if packed.totals is None else packed.totals
        sizes = packed_sizes(packed.forms, *self._item_bytes)
        records["checksum"] = checksums(packed.memory, packed.offsets, sizes, _seeds(rows, packed))
        try:
            self._writers.setdefault(os.getpid(), _Writer(self._folder)).append(packed.memory, records)
        except OSError as error:
            raise NoRoom from error
        self._has_written = True
        self._note(records)

    def fetch(self, team: Threads, buffers: Buffers, rows: Rows) -> Packed | None:
        wanted = Wanted.of(rows)
        order = np.argsort(self.table.offsets[wanted.rows], kind="stable")
        rows = wanted.rows[order]
        stored = self.table.pick(rows)
        sizes = packed_sizes(stored.forms, *self._item_bytes)
        places = places_of(sizes)
        memory, seeds, found = buffers.take_bytes(int(places[-1])), _seeds(rows, stored), np.full(len(rows), -1)
        # What was just written is still in the page cache, and reading past that would wait for the disk twice.
        disk, self._has_written = self._disks[self.direct_io and not self._has_written], False

        def use(first: int, which: slice, raw: Raw, positions: Numbers) -> None:
            own = slice(first + which.start, first + which.stop)
            copy_checked(raw, positions, sizes[own], seeds[own], memory, places[own], found[own])

        def steps(first: int, stop: int) -> Iterator[tuple[None, ReadStep]]:
            files, starts = np.divmod(stored.offsets[first:stop], 2**_PLACE_BITS)
            for start, end in pairwise([0, *(np.flatnonzero(np.diff(files)) + 1).tolist(), len(files)]):
                extents = Extents(f"{self._folder}/{files[start]}.rows", starts[start:end], sizes[first:][start:end])
                yield from ((None, step) for step in disk.steps(extents, partial(use, first + start), team.waiters))

        n_tasks = team.n_tasks(len(rows), int(places[-1]))
        shares = pairwise(task * len(rows) // n_tasks for task in range(n_tasks + 1))
        for task in [team.copiers.submit(team.run, steps(*share)) for share in shares]:
            with suppress(OSError, EOFError):
                task.result()
        if (is_whole := found == self._checksums[rows]).all():
            return stored._replace(memory=memory, offsets=places[:-1]).pick(np.argsort(order)[wanted.picks])
        self.table.offsets[rows[~is_whole]] = 0
        return None


def _seeds(rows: Rows, packed: Packed) -> Numbers:
    """With these, a checksum also covers which row it is, its form and its total."""
    totals = 0 if packed.totals is None else packed.totals.view(np.uint32)
    return np.asarray(3 * rows + 5 * packed.forms.astype(np.int64) + 7 * np.int64(totals) + 1)


class _Writer:
    """The two files of one process. They are made when the first rows come."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._lock = folder, threading.Lock()
        self._number = 0

    def append(self, memory: NDArray[np.uint8], records: NDArray[np.void]) -> None:
        """Write both, with the records' offsets changed from places in `memory` to those in the cache."""
        with self._lock:
            number, self._number = self._number or self._new_number(), 0  # After a failure, they are not used again.
            with (self._folder / f"{number}.rows").open("r+b") as file:
                records["offset"] += (number << _PLACE_BITS) + file.seek(0, os.SEEK_END)
                file.write(memory.data)
                is_full = file.tell() > 2 ** (_PLACE_BITS - 1)
            with (self._folder / f"{number}.index").open("ab") as file:
                file.write(records.tobytes())
            self._number = 0 if is_full else number

    def _new_number(self) -> int:
        while True:
            number = 1 + secrets.randbelow(_FILE_NUMBERS - 1)
            with suppress(FileExistsError):
                (self._folder / f"{number}.rows").touch(exist_ok=False)
                return number
