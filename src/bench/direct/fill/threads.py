"""The threads that fill a buffer with rows, in the order in which those will be delivered."""

import itertools
import math
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bench.cells.matrix import Rows
from bench.cells.part import naming
from bench.direct.fill.buffers import Buffer, Buffers
from bench.direct.fill.collection import Collection
from bench.direct.kernels.cutting import order_rows
from bench.direct.kernels.destinations import Copy, Room, send_from
from bench.direct.kernels.gather import Numbers, Spans
from bench.direct.storage.base import ReadStep

type Totals = NDArray[np.float64]

_LEAST_VALUES_IN_TASK = 2**17  # Each thread gets one task, but a small buffer is shared between fewer.
_MOST_HELD_BYTES = 2**27  # In all the reads that are under way. Only very large chunks come to that.


class Filled(NamedTuple):
    """A full buffer, and the places at which its rows start and stop."""

    buffer: Buffer
    places: Numbers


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


class Threads:
    """The `count` threads that decode and copy, and the `in_flight` that wait for their reads."""

    def __init__(self, count: int, in_flight: int) -> None:
        self._count = count
        # How many steps each copying thread keeps under way, besides the one that it runs.
        self._steps_ahead = math.ceil(in_flight / count) if in_flight > 1 else 0
        self._copiers = ThreadPoolExecutor(count, thread_name_prefix="direct")
        self._waiters = ThreadPoolExecutor(in_flight, thread_name_prefix="direct-read")

    def start_filling(
        self, collection: Collection, wanted: Wanted, buffers: Buffers, totals: Totals
    ) -> Callable[[], Filled]:
        """Returns a function that waits until the buffer is full. Unless `totals` is empty, it gets each row's sum."""
        start = self._start_cutting if collection.source.sparse and collection.cuts else self._start_copying
        return start(collection, wanted, buffers, totals)

    def _start_copying(
        self, collection: Collection, wanted: Wanted, buffers: Buffers, totals: Totals
    ) -> Callable[[], Filled]:
        """Each row's place in its batch is known before it is read, so that no row is moved within the buffer."""
        starts, stops = collection.extents(wanted.rows)
        places = _places((stops - starts)[wanted.picks])
        buffer = buffers.take(int(places[-1]))
        targets, target_stops = places[wanted.firsts], places[wanted.firsts + 1]

        def copy(first: int, stop: int) -> None:
            own = slice(first, stop)
            room = Room(*buffer, totals[own])
            self._read(collection, wanted.rows[own], Spans(starts[own], stops[own], targets[own]), room)
            if room.unsorted[0]:
                order_rows(buffer.indices, buffer.values, targets[own], target_stops[own], collection.width)
            if len(wanted.rows) < len(wanted.picks):
                is_repeat = wanted.firsts[wanted.picks] != np.arange(len(wanted.picks))
                repeats = np.flatnonzero(is_repeat & (first <= wanted.picks) & (wanted.picks < stop))
                originals = wanted.picks[repeats]
                _copy_rows(buffer, Spans(targets[originals], target_stops[originals], places[repeats]), buffer)

        def finish() -> Filled:
            if np.array_equal(target_stops - targets, stops - starts):
                return Filled(buffer, places)
            # Some row held a column twice, and is shorter now that its values are added up.
            return _arranged(buffer, targets[wanted.picks], target_stops[wanted.picks], buffers)

        return self._share(copy, _task_edges(collection, wanted.rows, starts, stops, self._count), finish)

    def _start_cutting(
        self, collection: Collection, wanted: Wanted, buffers: Buffers, totals: Totals
    ) -> Callable[[], Filled]:
        """A cut row's length is known only once it is read. So what is kept goes to scratch memory first."""
        starts, stops = collection.extents(wanted.rows)
        uncut = _places(stops - starts)
        values, indices, origins = buffers.take_scratch(int(uncut[-1]))
        cut_starts, cut_stops = np.empty_like(starts), np.empty_like(stops)

        def cut(first: int, stop: int) -> None:
            own, scratch = slice(first, stop), slice(uncut[first], uncut[stop])
            room = Room(values[scratch], indices[scratch], totals[own], origins[scratch])
            edges = uncut[first : stop + 1]
            self._read(collection, wanted.rows[own], Spans(starts[own], stops[own], edges[:-1] - edges[0]), room)
            found = origins[scratch][: room.counts[0]]
            cut_edges = edges[0] + np.searchsorted(found, (edges - edges[0]).astype(found.dtype))
            cut_starts[own], cut_stops[own] = cut_edges[:-1], cut_edges[1:]
            order_rows(indices, values, cut_starts[own], cut_stops[own], collection.width)

        def finish() -> Filled:
            return _arranged(Buffer(values, indices), cut_starts[wanted.picks], cut_stops[wanted.picks], buffers)

        return self._share(cut, _task_edges(collection, wanted.rows, starts, stops, self._count), finish)

    def _share(
        self, work: Callable[[int, int], None], edges: list[int], finish: Callable[[], Filled]
    ) -> Callable[[], Filled]:
        """Start a task for the rows between each two edges. The one that ends last calls `finish`."""
        n_done = itertools.count(1)

        def task(first: int, stop: int) -> Filled | None:
            work(first, stop)
            return finish() if next(n_done) == len(edges) - 1 else None

        tasks = [self._copiers.submit(task, *share) for share in pairwise(edges)]

        def wait() -> Filled:
            [filled] = filter(None, [task.result() for task in tasks])
            return filled

        return wait

    def _read(self, collection: Collection, rows: Rows, spans: Spans, room: Room) -> None:
        under_way: deque[tuple[Path, ReadStep]] = deque()
        held_bytes = 0

        def run_oldest() -> int:
            path, step = under_way.popleft()
            with naming(path):
                step.run()
            return step.n_bytes

        for path, step in collection.steps(rows, spans, room, self._waiters):
            under_way.append((path, step))
            held_bytes += step.n_bytes
            while len(under_way) > self._steps_ahead or held_bytes > _MOST_HELD_BYTES // self._count:
                held_bytes -= run_oldest()
        while under_way:
            run_oldest()

    def close(self) -> None:
        self._copiers.shutdown(wait=False, cancel_futures=True)
        self._waiters.shutdown(cancel_futures=True)  # A task that is running ends at its next read.
        self._copiers.shutdown()


def _task_edges(collection: Collection, rows: Rows, starts: Numbers, stops: Numbers, threads: int) -> list[int]:
    """Cut ascending rows into a task for each thread. Rows that start in the same chunk stay together."""
    n_values = int((stops - starts).sum())
    n_tasks = min(threads, len(rows), 1 + n_values // _LEAST_VALUES_IN_TASK)
    edges = {0, len(rows)}
    reach = collection.most_chunk_values * len(rows) // max(1, n_values)  # The rows in a chunk.
    for task in range(1, n_tasks):
        cut = task * len(rows) // n_tasks
        near = slice(cut - 1, cut + reach)
        if reach:
            chunks = collection.first_chunks(rows[near], starts[near])
            cut += int(np.count_nonzero(chunks[1:] == chunks[0]))
        edges.add(cut)
    return sorted(edges)


def _places(lengths: Numbers) -> Numbers:
    """Where rows of these lengths start and stop, if they follow each other."""
    places = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=places[1:])
    return places


def _arranged(rows: Buffer, starts: Numbers, stops: Numbers, buffers: Buffers) -> Filled:
    """A new buffer in which these rows of another follow each other."""
    places = _places(stops - starts)
    buffer = buffers.take(int(places[-1]))
    _copy_rows(rows, Spans(starts, stops, places[:-1]), buffer)
    return Filled(buffer, places)


def _copy_rows(source: Buffer, spans: Spans, target: Buffer) -> None:
    for array, out in zip(source, target, strict=True):
        if len(out):
            send_from(array, spans, Copy(out))
