"""Read rows and pack them, and later widen those of a few batches at a time.

That is a copy more than reading straight into a buffer. But packed counts take two fifths of the memory, may be kept
for later epochs, and need not have a length that is known before they are read.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np

from bench.cells.matrix import Rows
from bench.direct.fill.buffers import Buffers, Filled, NoRoom, Packed, places_of
from bench.direct.fill.collection import Collection
from bench.direct.fill.shelves import OneBuffer, Shelf
from bench.direct.fill.threads import Threads, task_edges
from bench.direct.fill.transposing import Transposition
from bench.direct.kernels.cutting import order_rows
from bench.direct.kernels.gather import Numbers, Spans
from bench.direct.kernels.packing import KINDS, unpack_rows
from bench.direct.kernels.sending import Room
from bench.direct.storage.base import ReadStep

# A thread reads so many values into its scratch memory, and packs them while they are still in the CPU's caches.
_VALUES_AT_ONCE, _UNCUT_VALUES_AT_ONCE = 2**20, 2**24
_STEPS_AHEAD = 8  # So that the kernel hears of the next rows' reads while these are decoded.


def start_packing(
    team: Threads, collection: Collection, buffers: Buffers, rows: Rows, shelf: Shelf
) -> Callable[[], None]:
    """Put those of these ascending rows on the shelf that it lets this process claim. Returns how to wait."""

    def transpose(file: int, wanted: Rows) -> None:
        claimed = shelf.claim(wanted)
        try:
            if len(claimed):
                Transposition(team, collection, buffers, file, shelf).put(claimed)
        finally:
            shelf.release(claimed)

    by_row, by_file = collection.by_layout(rows)
    tasks = [team.transposers.submit(transpose, *own) for own in by_file.items()]
    tasks += _start_reading(team, collection, buffers, by_row, shelf) if len(by_row) else []
    return partial(team.finish, tasks)


def _start_reading(
    team: Threads, collection: Collection, buffers: Buffers, all_rows: Rows, shelf: Shelf
) -> list[Future[None]]:
    all_starts, all_stops = collection.extents(all_rows)
    uncut = places_of(all_stops - all_starts)
    cuts_sparse = collection.source.sparse and collection.cuts
    n_tasks = team.n_tasks(len(all_rows), int(uncut[-1]))
    n_rounds = 1 + int(uncut[-1]) // (n_tasks * (_UNCUT_VALUES_AT_ONCE if cuts_sparse else _VALUES_AT_ONCE))
    edges = task_edges(collection, all_rows, all_starts, all_stops, n_tasks * n_rounds)
    groups = iter(list(pairwise(edges)))  # Each thread takes the next one that is left.

    def pack(rows: Rows, room: Room, places: Numbers) -> None:
        collection.check_unchanged(rows)
        if room.origins is not None:
            places = np.searchsorted(room.origins[: room.counts[0]], places.astype(room.origins.dtype))
        starts, stops = places[:-1], places[1:].copy()
        if cuts_sparse or room.unsorted[0]:
            order_rows(room.indices, room.values, starts, stops, collection.width)
        shelf.pack(rows, room.values, room.indices, starts, stops, room.totals)

    def steps(claimed: list[Rows]) -> Iterator[tuple[Path | None, ReadStep]]:
        values, indices, origins = buffers.take_scratch(team.scratch, int(np.diff(uncut[edges]).max()))
        for first, stop in groups:
            if team.is_closed:
                return
            claimed.append(rows := shelf.claim(all_rows[first:stop]))
            if not len(rows):
                continue
            starts, stops = collection.extents(rows)
            places, totals = places_of(stops - starts), np.zeros(len(rows) if collection.with_totals else 0)
            room = Room(
                values[: places[-1]], indices[: places[-1]], totals, origins if cuts_sparse else None, used_soon=True
            )
            yield from collection.steps(rows, Spans(starts, stops, places[:-1]), room, team.waiters, team.next_rows)
            yield None, ReadStep(partial(pack, rows, room, places))

    def read() -> None:
        claimed: list[Rows] = []
        try:
            team.run(steps(claimed), _STEPS_AHEAD)
        finally:
            for rows in claimed:
                shelf.release(rows)

    return [team.copiers.submit(read) for _ in range(n_tasks)]


def start_streaming(
    team: Threads, collection: Collection, buffers: Buffers, rows: Rows, margin: int = 1
) -> Callable[[], OneBuffer]:
    """As `start_packing`, onto a shelf of the rows' own."""
    n_values = margin * (collection.count_values(rows) + 1)
    shelf = OneBuffer(buffers, rows, n_values, with_totals=collection.with_totals)
    wait = start_packing(team, collection, buffers, rows, shelf)

    def filled() -> OneBuffer:
        try:
            wait()
        except NoRoom:  # The lengths of a CSC file's rows are only guessed.
            return start_streaming(team, collection, buffers, rows, 4 * margin)()
        return shelf

    return filled


def unpack(team: Threads, buffers: Buffers, rows: Packed) -> Filled:
    places = places_of((rows.forms // KINDS).astype(np.int64))
    buffer = buffers.take(int(places[-1]))

    def widen(first: int, stop: int) -> None:
        own = slice(first, stop)
        unpack_rows(rows.memory, rows.offsets[own], rows.forms[own], tuple(buffers.as_read), places[own], *buffer)

    n_tasks = team.n_tasks(len(rows.forms), int(places[-1]))
    mine, *others = pairwise(task * len(rows.forms) // n_tasks for task in range(n_tasks + 1))
    tasks = [team.unpackers.submit(widen, *share) for share in others]
    widen(*mine)
    for task in tasks:
        task.result()
    return Filled(buffer, places, rows.totals)
