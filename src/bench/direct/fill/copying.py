"""Fill a buffer straight from the files, with the rows in the order in which they will be delivered."""

import itertools
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from bench.cells.matrix import Rows
from bench.direct.fill.buffers import Buffer, Buffers, Filled
from bench.direct.fill.collection import Collection
from bench.direct.fill.threads import Threads, places_of, task_edges
from bench.direct.kernels.cutting import order_rows
from bench.direct.kernels.destinations import Copy, Room, send_from
from bench.direct.kernels.gather import Numbers, Spans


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
        team.run(collection.steps(wanted.rows[own], spans, room, team.waiters))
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
