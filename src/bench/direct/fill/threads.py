"""The threads of one pass, and how rows are shared out between them."""

import math
from collections import deque
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from bench.cells.matrix import Rows
from bench.cells.part import naming
from bench.delivery.collector import is_collecting
from bench.delivery.pool import Pool
from bench.direct.fill.collection import Collection
from bench.direct.kernels.gather import Numbers
from bench.direct.storage.base import ReadStep

_LEAST_VALUES_IN_TASK = 2**17  # Each thread gets a task, but a small buffer is shared between fewer.
_MOST_HELD_BYTES = 2**27  # In all the reads that are under way. Only very large chunks come to that.
_MOST_PLANNERS = 64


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
    scratch
        The memory that copiers read into. It goes with the pass, since later ones may read nothing.
    """

    def __init__(self, count: int, in_flight: int) -> None:
        self.count, self.is_closed = count, False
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
