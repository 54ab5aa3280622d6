"""The threads of one pass, and the way in which they read rows straight to their places in a buffer."""

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import nullcontext
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bench.cells.matrix import Rows
from bench.cells.part import naming
from bench.delivery.pool import Pool, is_collecting
from bench.direct.fill.buffers import Buffer, Buffers, Filled, places_of
from bench.direct.fill.collection import Collection
from bench.direct.kernels.cutting import order_rows
from bench.direct.kernels.gather import Numbers, Spans
from bench.direct.kernels.sending import Copy, Room, send_from
from bench.direct.order.sampler import NextRows
from bench.direct.storage.base import ReadStep

_LEAST_VALUES_IN_TASK = 2**17  # Each thread gets a task, but a small buffer is shared between fewer.
_MOST_HELD_BYTES = 2**27  # In all the reads that are under way. Only very large chunks come to that.
_MOST_PLANNERS = 64
FILES_TRANSPOSED = 3  # So that the threads have work while one is opened, or waits for its last stretch.


class Threads:
    """Each pool starts its threads only when it is first given work.

    Attributes
    ----------
    copiers, waiters
        The `count` threads that decode and copy, and the `in_flight` that wait for their reads.
    unpackers
        These widen packed rows. Among the copiers, a batch would wait until the whole next buffer is read.
    planners
        These wait for the others, and hand on their work. `transposers` do so for one CSC file each.
    next_rows
        Says which rows the epoch is sure to read. Only with it may a chunk's checksum be left to another read.
    scratch, sorting
        The memory that copiers read into, and that transposers sort in. It goes with the pass, since later ones
        may read nothing.
    """

    def __init__(self, count: int, in_flight: int, next_rows: NextRows | None = None) -> None:
        self.count, self.next_rows, self.is_closed = count, next_rows, False
        # How many steps each copying thread keeps under way, besides the one that it runs.
        self._steps_ahead = math.ceil(in_flight / count) if in_flight > 1 else 0
        self.copiers = ThreadPoolExecutor(count, thread_name_prefix="direct")
        self.waiters = ThreadPoolExecutor(in_flight, thread_name_prefix="direct-read")
        self.unpackers = ThreadPoolExecutor(count, thread_name_prefix="direct-unpack")
        self.planners = ThreadPoolExecutor(_MOST_PLANNERS, thread_name_prefix="direct-plan")
        self.transposers = ThreadPoolExecutor(FILES_TRANSPOSED, thread_name_prefix="direct-transpose")
        self.scratch, self.sorting = Pool(most_kept=count), Pool(most_kept=FILES_TRANSPOSED)

    def n_tasks(self, n_rows: int, n_values: int) -> int:
        return min(self.count, n_rows, 1 + n_values // _LEAST_VALUES_IN_TASK)

    def run(self, steps: Iterable[tuple[Path | None, ReadStep]], least_ahead: int = 0) -> None:
        """Run the steps in order on this thread, while the next ones' reads are under way. Errors name their file."""
        under_way: deque[tuple[Path | None, ReadStep]] = deque()
        held_bytes, most_ahead = 0, max(self._steps_ahead, least_ahead)

        def run_oldest() -> int:
            path, step = under_way.popleft()
            with naming(path) if path else nullcontext():
                step.run()
            return step.n_bytes

        for path, step in steps:
            under_way.append((path, step))
            held_bytes += step.n_bytes
            while len(under_way) > most_ahead or held_bytes > _MOST_HELD_BYTES // self.count:
                held_bytes -= run_oldest()
        while under_way:
            run_oldest()

    def finish(self, tasks: Sequence[Future[None]]) -> None:
        """Wait for the tasks. If one fails, those that have not begun never will."""
        try:
            for task in tasks:
                task.result()
        finally:
            for task in tasks:
                task.cancel()
        if self.is_closed:  # They may have ended early.
            raise CancelledError

    def close(self) -> None:
        self.is_closed = True
        if is_collecting():
            return
        pools = self.planners, self.transposers, self.unpackers, self.copiers, self.waiters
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


def _copy_rows(source: Buffer, spans: Spans, target: Buffer) -> None:
    for array, out in zip(source, target, strict=True):
        if len(out):
            send_from(array, spans, Copy(out))
