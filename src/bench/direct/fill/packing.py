"""Fill buffers in two steps: read rows and pack them, and later widen those of a few batches at a time.

That is a copy more than `copying` makes. But packed counts take two fifths of the memory, may be kept for later
epochs, and need not have a length that is known before they are read.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np

from bench.cells.matrix import Rows
from bench.direct.fill.buffers import Arena, Buffers, Filled, Packed
from bench.direct.fill.collection import Collection
from bench.direct.fill.threads import Threads, places_of, task_edges
from bench.direct.kernels.cutting import order_rows
from bench.direct.kernels.destinations import Room
from bench.direct.kernels.gather import Numbers, Spans
from bench.direct.kernels.packing import KINDS, measure_rows, pack_rows, unpack_rows
from bench.direct.storage.base import ReadStep

# A thread reads so many values into its scratch memory, and packs them while they are still in the CPU's caches.
_VALUES_AT_ONCE, _UNCUT_VALUES_AT_ONCE = 2**20, 2**24
_STEPS_AHEAD = 8  # So that the kernel hears of the next rows' reads while these are decoded.


def start_packing(
    team: Threads, collection: Collection, buffers: Buffers, rows: Rows, arena: Arena, table: Packed, at: Numbers
) -> Callable[[], None]:
    """Pack ascending rows into the arena, and note each in the table, at its item of `at`. Returns how to wait."""
    starts, stops = collection.extents(rows)
    uncut = places_of(stops - starts)
    cuts_sparse = collection.source.sparse and collection.cuts
    n_tasks = team.n_tasks(len(rows), int(uncut[-1]))
    n_rounds = 1 + int(uncut[-1]) // (n_tasks * (_UNCUT_VALUES_AT_ONCE if cuts_sparse else _VALUES_AT_ONCE))
    edges = task_edges(collection, rows, starts, stops, n_tasks * n_rounds)
    groups = iter(list(pairwise(edges)))  # Each thread takes the next one that is left.

    def pack(room: Room, places: Numbers, own: slice) -> None:
        if room.origins is not None:
            places = np.searchsorted(room.origins[: room.counts[0]], places.astype(room.origins.dtype))
        row_starts, row_stops = places[:-1], places[1:].copy()
        if cuts_sparse or room.unsorted[0]:
            order_rows(room.indices, room.values, row_starts, row_stops, collection.width)
        forms, bytes_at = measure_rows(room.values, row_starts, row_stops, buffers.index_bytes)
        offsets = arena.reserve(int(bytes_at[-1])) + bytes_at[:-1]
        pack_rows(room.values, room.indices, row_starts, forms, offsets, arena.memory)
        if table.totals is not None:
            table.totals[at[own]] = room.totals
        table.forms[at[own]] = forms
        table.offsets[at[own]] = offsets  # Last, since another pass takes a row to be whole once it has an offset.

    def steps() -> Iterator[tuple[Path, ReadStep]]:
        values, indices, origins = buffers.take_scratch(team.scratch, int(np.diff(uncut[edges]).max()))
        for first, stop in groups:
            if team.is_closed:
                raise CancelledError
            own, places = slice(first, stop), uncut[first : stop + 1] - uncut[first]
            totals = np.zeros(0 if table.totals is None else stop - first)
            room = Room(
                values[: places[-1]], indices[: places[-1]], totals, origins if cuts_sparse else None, used_soon=True
            )
            yield from collection.steps(rows[own], Spans(starts[own], stops[own], places[:-1]), room, team.waiters)
            yield collection.source.paths[0], ReadStep(partial(pack, room, places, own))

    tasks = [team.copiers.submit(team.run, steps(), _STEPS_AHEAD) for _ in range(n_tasks)]

    def wait() -> None:
        for task in tasks:
            task.result()

    return wait


def start_streaming(team: Threads, collection: Collection, buffers: Buffers, rows: Rows) -> Callable[[], Packed]:
    """As `start_packing`, into an arena of the rows' own."""
    starts, stops = collection.extents(rows)
    arena = buffers.take_arena(len(rows), int((stops - starts).sum()))
    table = Packed.empty(arena.memory, len(rows), with_totals=collection.with_totals)
    wait = start_packing(team, collection, buffers, rows, arena, table, np.arange(len(rows)))

    def packed() -> Packed:
        wait()
        return table

    return packed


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
