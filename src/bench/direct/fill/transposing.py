"""Make rows of a CSC file, and put them on a shelf. Each of its values is decoded once, and all the threads help."""

import math
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bench import allocation
from bench.cells.matrix import Rows
from bench.cells.part import naming, reading
from bench.direct.fill.buffers import Buffers, NoRoom, arrays_in, places_of
from bench.direct.fill.collection import Collection
from bench.direct.fill.on_disk import room_in
from bench.direct.fill.shelves import Shelf
from bench.direct.fill.threads import FILES_TRANSPOSED, Threads
from bench.direct.formats.csc import OpenColumns
from bench.direct.kernels.cutting import order_rows
from bench.direct.kernels.sharing import add_to
from bench.direct.kernels.transposing import UNWANTED, collect_rows, count_values, deal_values
from bench.direct.storage.base import ReadStep

_KEY = np.dtype(np.uint32)
_LEAST_IN_STRETCH, _MOST_IN_STRETCH, _STRETCHES = 2**19, 2**24, 256  # Each costs some bytes for every bin.
_VALUES_IN_BIN = 2**18
_SHARE_OF_FREE, _LEAST_BYTES = 0.25, 2**26  # For the values on their way, of all the files that are under way.
_MARGIN = 1.25  # Some rows may have more values than the file's mean.


class _TooMany(Exception):
    """The rows have more values than there is room to sort."""


class Transposition:
    """Of the file at this position in the collection."""

    def __init__(self, team: Threads, collection: Collection, buffers: Buffers, file: int, shelf: Shelf) -> None:
        self._team, self._collection, self._buffers, self._file, self._shelf = team, collection, buffers, file, shelf
        self._part = collection.source.parts[file]
        with reading(self._part.path):
            self._stored = OpenColumns(self._part)
        targets = collection.source.alignment.targets_of(file)
        self._columns = np.where(targets >= 0, targets, collection.width if collection.with_totals else UNWANTED)
        self._columns = self._columns.astype(np.int32)
        self._n_values = int(np.diff(self._stored.indptr)[self._columns != UNWANTED].sum())
        self._column_bits = collection.width.bit_length()
        rows_in_bin = max(1, _VALUES_IN_BIN * self._part.n_obs // max(1, self._n_values))
        self._row_bits = min(rows_in_bin.bit_length() - 1, 8 * _KEY.itemsize - self._column_bits)

    def put(self, rows: Rows) -> None:
        """Put these ascending rows on the shelf. If their values fit neither in memory nor on its disk, in parts."""
        dtype, folder = self._collection.dtype, self._shelf.spare_folder
        item_bytes, free = _KEY.itemsize + dtype.itemsize, allocation.free_bytes() / allocation.ranks_on_host(1)
        fitting = int(max(_LEAST_BYTES, _SHARE_OF_FREE * free / FILES_TRANSPOSED)) // item_bytes
        expected = min(self._n_values, _MARGIN * self._n_values * len(rows) / self._part.n_obs)
        take: Callable[[int], NDArray[np.uint8]] = self._team.sorting.take
        count = self._n_values
        if expected > fitting and folder and room_in(folder) > 2 * count * item_bytes:
            take = partial(_mapped_file, folder)
        elif len(rows) > 1:
            count = min(count, fitting)
        if expected <= count:
            with suppress(_TooMany):
                self._put_at_once(rows, *arrays_in(take, (_KEY, count), (dtype, count)))
                return
        for some in np.array_split(rows, min(len(rows), max(2, math.ceil(expected / count)))):
            self.put(some)

    def _put_at_once(self, rows: Rows, keys: NDArray[np.uint32], dealt: NDArray[Any]) -> None:
        positions = np.full(self._part.n_obs, UNWANTED, np.int32)
        positions[rows - self._collection.first_row(self._file)] = np.arange(len(rows))
        places = self._deal(positions, -(-len(rows) >> self._row_bits), keys, dealt)
        self._collection.check_unchanged(rows[:1])
        self._collect(rows, places, keys, dealt)

    def _deal(
        self, positions: NDArray[np.int32], n_bins: int, keys: NDArray[np.uint32], dealt: NDArray[Any]
    ) -> NDArray[np.int64]:
        """Returns for each stretch where the values of its bins start and end."""
        team, indptr, chunk = self._team, self._stored.indptr, self._stored.chunk_values
        n_stored = int(indptr[-1])
        length = chunk * max(1, min(max(_LEAST_IN_STRETCH, n_stored // _STRETCHES), _MOST_IN_STRETCH) // chunk)
        starts = range(0, n_stored, length)
        places, used = np.zeros((len(starts), n_bins + 1), np.int64), np.zeros(1, np.int64)
        stretches, fetch = iter(list(enumerate(starts))), self._collection.fetch_of(self._file, team.waiters)

        def deal(number: int, start: int, values: NDArray[Any], rows: NDArray[np.int32]) -> None:
            first, stop = np.searchsorted(indptr, start, "right") - 1, np.searchsorted(indptr, start + len(rows))
            edges, columns = np.clip(indptr[first : stop + 1] - start, 0, len(rows)), self._columns[first:stop]
            own = places_of(count_values(rows, edges, columns, positions, self._row_bits)[:n_bins])
            places[number] = own + add_to(used, int(own[-1]))
            if places[number, -1] > len(keys):
                raise _TooMany
            bits = self._row_bits, self._column_bits
            deal_values(rows, values, edges, columns, *bits, places[number].copy(), keys, dealt)

        def steps() -> Iterator[tuple[Path | None, ReadStep]]:
            sizes = ((dtype, min(length, n_stored)) for dtype in (dealt.dtype, np.dtype(np.int32)))
            scratch = arrays_in(team.scratch.take, *sizes)
            for number, start in stretches:
                if team.is_closed or used[0] > len(keys):
                    return
                values, rows = (array[: n_stored - start] for array in scratch)
                with naming(self._part.path):
                    for step in self._stored.steps(start, start + len(rows), values, rows, fetch):
                        yield self._part.path, step
                yield None, ReadStep(partial(deal, number, start, values, rows))

        self._on_all_threads(lambda: team.run(steps()), len(starts))
        return places

    def _collect(self, rows: Rows, places: NDArray[np.int64], keys: NDArray[np.uint32], dealt: NDArray[Any]) -> None:
        collection, by_bin = self._collection, places.T.copy()
        bins = iter(range(len(by_bin) - 1))
        most_values = int(np.diff(by_bin, axis=0).sum(axis=1).max())

        def collect() -> None:
            values, indices, _ = self._buffers.take_scratch(self._team.scratch, most_values)
            for number in bins:
                if self._team.is_closed:
                    return
                own = rows[number << self._row_bits : (number + 1) << self._row_bits]
                totals, spans = np.zeros(len(own) if collection.with_totals else 0), by_bin[number : number + 2]
                shape = len(own), self._column_bits, collection.width
                edges = collect_rows(keys, dealt, *spans, *shape, values, indices, totals)
                starts, stops = edges[:-1], edges[1:].copy()
                order_rows(indices, values, starts, stops, collection.width)
                self._shelf.pack(own, values, indices, starts, stops, totals)

        self._on_all_threads(collect, len(by_bin) - 1)

    def _on_all_threads(self, task: Callable[[], None], most: int) -> None:
        tasks = [self._team.copiers.submit(task) for _ in range(min(most, self._team.count))]
        self._team.finish(tasks)


def _mapped_file(folder: Path, n_bytes: int) -> NDArray[np.uint8]:
    """It has no name, so it goes with the process. Its room is taken at once, since a map cannot report a full disk."""
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(file.fileno(), 0, n_bytes)
            return np.asarray(np.memmap(file, np.uint8, "r+", shape=n_bytes))
    except OSError as error:
        raise NoRoom from error
