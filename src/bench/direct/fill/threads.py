"""The threads of one pass, and the two ways in which they fill a buffer.

`start_copying` reads straight from the files, with the rows in the order in which they will be delivered.
`start_packing` reads rows and packs them, and `unpack` later widens those of a few batches at a time. That is a copy
more. But packed counts take two fifths of the memory, may be kept for later epochs, and need not have a length that is
known before they are read.
"""

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bench.cells.matrix import Rows
from bench.cells.part import naming
from bench.delivery.pool import Pool, is_collecting
from bench.direct.fill.buffers import Arena, Buffer, Buffers, Filled, Packed
from bench.direct.fill.collection import Collection
from bench.direct.kernels.cutting import order_rows
from bench.direct.kernels.gather import Numbers, Spans
from bench.direct.kernels.packing import KINDS, measure_rows, pack_rows, unpack_rows
from bench.direct.kernels.sending import Copy, Room, send_from
from bench.direct.order.sampler import NextRows
from bench.direct.storage.base import ReadStep

_LEAST_VALUES_IN_TASK = 2**17  # Each thread gets a task, but a small buffer is shared between fewer.
_MOST_HELD_BYTES = 2**27  # In all the reads that are under way. Only very large chunks come to that.
_MOST_PLANNERS = 64
# A thread reads so many values into its scratch memory, and packs them while they are still in the CPU's caches.
_VALUES_AT_ONCE, _UNCUT_VALUES_AT_ONCE = 2**20, 2**24
_STEPS_AHEAD = 8  # So that the kernel hears of the next rows' reads while these are decoded.


class Threads:
    """Each pool starts its threads only when it is first given work.

    Attributes
    ----------
    copiers, waiters
        The `count` threads that decode and copy, and the `in_flight` that wait for their reads.
    unpackers
        These widen packed rows. Among the copiers, a batch would wait until the whole next buffer is read.
    planners
        These wait for the others, and hand on their work.
    next_rows
        Says which rows the epoch is sure to read. Only with it may a chunk's checksum be left to another read.
    scratch
        The memory that copiers read into. It goes with the pass, since later ones may read nothing.
    """

    def __init__(self, count: int, in_flight: int, next_rows: NextRows | None = None) -> None:
        self.count, self.next_rows, self.is_closed = count, next_rows, False
        # How many steps each copying thread keeps under way, besides the one that it runs.
        self._steps_ahead = math.ceil(in_flight / count) if in_flight > 1 else 0
        self.copiers = ThreadPoolExecutor(count, thread_name_prefix="direct")
        self.waiters = ThreadPoolExecutor(in_flight, thread_name_prefix="direct-read")
        self.unpackers = ThreadPoolExecutor(count, thread_name_prefix="direct-unpack")
        self.planners = ThreadPoolExecutor(_MOST_PLANNERS, thread_name_prefix="direct-plan")
        self.scratch = Pool()

    def n_tasks(self, n_rows: int, n_values: int) -> int:
        return min(self.count, n_rows, 1 + n_values // _LEAST_VALUES_IN_TASK)

    def run(self, steps: Iterable[tuple[Path, ReadStep]], least_ahead: int = 0) -> None:
        """Run the steps in order on this thread, while the reads of the next ones are under way."""
        under_way: deque[tuple[Path, ReadStep]] = deque()
        held_bytes, most_ahead = 0, max(self._steps_ahead, least_ahead)

        def run_oldest() -> int:
            path, step = under_way.popleft()
            with naming(path):
                step.run()
            return step.n_bytes

        for path, step in steps:
            under_way.append((path, step))
            held_bytes += step.n_bytes
            while len(under_way) > most_ahead or held_bytes > _MOST_HELD_BYTES // self.count:
                held_bytes -= run_oldest()
        while under_way:
            run_oldest()

    def close(self) -> None:
        self.is_closed = True
        if is_collecting():
            return
        pools = self.planners, self.unpackers, self.copiers, self.waiters
        for pool in pools:
            pool.shutdown(wait=False, cancel_futures=True)
        for pool in pools:  # A task that is running ends at its next read.
            pool.shutdown()


def task_edges(collection: Collection, rows: Rows, starts: Numbers, stops: Numbers, n_tasks: int) -> list[int]:
    """Cut ascending rows into about so many tasks. Rows that start in the same chunk stay together."""
    edges = {0, len(rows)}
    reach = 2 * collection.most_chunk_values * len(rows) // max(1, int((stops - starts).sum()))  # Over a chunk's rows.
    for task in range(1, min(n_tasks, len(rows))):
        cut = task * len(rows) // min(n_tasks, len(rows))
        near = slice(cut - 1, cut + reach)
        if reach:
            chunks = collection.first_chunks(rows[near], starts[near])
            cut += int(np.count_nonzero(chunks[1:] == chunks[0]))
        edges.add(cut)
    return sorted(edges)


def places_of(lengths: Numbers) -> Numbers:
    """Where rows of these lengths start and stop, if they follow each other."""
    places = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=places[1:])
    return places


class Wanted(NamedTuple):
    """The rows of a buffer in ascending order, each once.

    `firsts` has a position in the buffer for each of them, and `picks` has which of them is at each position.
    """

    rows: Rows
    firsts: Numbers
    picks: Numbers

    @classmethod
    def of(cls, rows: Rows) -> "Wanted":
        order = np.argsort(rows)
        ascending = rows[order]
        is_new = np.r_[True, ascending[1:] != ascending[:-1]]
        picks = np.empty_like(order)
        picks[order] = np.cumsum(is_new) - 1
        return cls(ascending[is_new], order[is_new], picks)


def start_copying(team: Threads, collection: Collection, buffers: Buffers, wanted: Wanted) -> Callable[[], Filled]:
    """Returns a function that waits until the buffer is full. Sparse rows must not be cut.

    Each row's place in its batch is then known before it is read, so that no row is moved within the buffer.
    """
    starts, stops = collection.extents(wanted.rows)
    places = places_of((stops - starts)[wanted.picks])
    buffer, totals = buffers.take(int(places[-1])), np.zeros(len(starts) if collection.with_totals else 0)
    targets, target_stops = places[wanted.firsts], places[wanted.firsts + 1]
    edges = task_edges(collection, wanted.rows, starts, stops, team.n_tasks(len(starts), int(places[-1])))
    n_done = itertools.count(1)

    def copy(first: int, stop: int) -> Filled | None:
        own = slice(first, stop)
        room, spans = Room(*buffer, totals[own]), Spans(starts[own], stops[own], targets[own])
        team.run(collection.steps(wanted.rows[own], spans, room, team.waiters, team.next_rows))
        if room.unsorted[0]:
            order_rows(buffer.indices, buffer.values, targets[own], target_stops[own], collection.width)
        if len(wanted.rows) < len(wanted.picks):
            is_repeat = wanted.firsts[wanted.picks] != np.arange(len(wanted.picks))
            repeats = np.flatnonzero(is_repeat & (first <= wanted.picks) & (wanted.picks < stop))
            originals = wanted.picks[repeats]
            _copy_rows(buffer, Spans(targets[originals], target_stops[originals], places[repeats]), buffer)
        return finish() if next(n_done) == len(edges) - 1 else None

    def finish() -> Filled:
        sums = totals[wanted.picks].astype(np.float32) if collection.with_totals else None
        if np.array_equal(target_stops - targets, stops - starts):
            return Filled(buffer, places, sums)
        # Some row held a column twice, and is shorter now that its values are added up.
        new_places = places_of((target_stops - targets)[wanted.picks])
        new_buffer = buffers.take(int(new_places[-1]))
        _copy_rows(buffer, Spans(targets[wanted.picks], target_stops[wanted.picks], new_places[:-1]), new_buffer)
        return Filled(new_buffer, new_places, sums)

    tasks = [team.copiers.submit(copy, *share) for share in pairwise(edges)]

    def wait() -> Filled:
        [filled] = filter(None, [task.result() for task in tasks])
        return filled

    return wait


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
            yield from collection.steps(
                rows[own], Spans(starts[own], stops[own], places[:-1]), room, team.waiters, team.next_rows
            )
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


def _copy_rows(source: Buffer, spans: Spans, target: Buffer) -> None:
    for array, out in zip(source, target, strict=True):
        if len(out):
            send_from(array, spans, Copy(out))
