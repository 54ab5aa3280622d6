"""Fill the next buffer with threads while the batches of this one are used."""

import math
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from bench.contracts import Batch
from bench.datasets.part import reading
from bench.delivery.tensors import Csr
from bench.direct.buffers import Buffer, Buffers
from bench.direct.collection import Collection
from bench.direct.gather import Spans
from bench.direct.plan import Fill
from bench.direct.storage import Step
from bench.io.anndata.matrix import Rows

_LEAST_VALUES_IN_TASK = 2**17  # Each thread gets one task, but a small buffer is shared between fewer.
_MOST_HELD_BYTES = 2**27  # In all the reads that are under way. Only very large chunks come to that.


class _Filling(NamedTuple):
    """A buffer that `tasks` are filling. `places` are where its rows start and stop in it."""

    fill: Fill
    buffer: Buffer
    places: NDArray[np.int64]
    tasks: list[Future[None]]


class _Threads:
    """The `count` threads that decode and copy, and those that wait for their reads."""

    def __init__(self, collection: Collection, count: int) -> None:
        self._collection = collection
        self._count = count
        # How many steps each copying thread keeps under way, besides the one that it runs.
        self._steps_ahead = math.ceil(collection.in_flight / count) if collection.in_flight > 1 else 0
        self._copiers = ThreadPoolExecutor(count, thread_name_prefix="direct")
        self._waiters = ThreadPoolExecutor(collection.in_flight, thread_name_prefix="direct-read")

    def start_filling(self, fill: Fill, buffers: Buffers) -> _Filling:
        """Each row's place in its batch is known before it is read, so that no row is moved within the buffer."""
        starts, stops = self._collection.extents(fill.rows)
        places = np.zeros(len(fill.rows) + 1, np.int64)
        np.cumsum(stops - starts, out=places[1:])
        buffer = buffers.take(int(places[-1]))
        order = np.argsort(fill.rows)
        rows, spans = fill.rows[order], Spans(starts[order], stops[order], places[order])
        tasks = []
        for first, stop in pairwise(_task_edges(self._collection, rows, spans, int(places[-1]), self._count)):
            share = Spans(*(column[first:stop] for column in spans))
            tasks.append(self._copiers.submit(self._copy, rows[first:stop], share, buffer))
        return _Filling(fill, buffer, places, tasks)

    def _copy(self, rows: Rows, spans: Spans, buffer: Buffer) -> None:
        under_way: deque[tuple[Path, Step]] = deque()
        held_bytes = 0

        def run_oldest() -> int:
            path, step = under_way.popleft()
            with reading(path):
                step.run()
            return step.n_bytes

        for path, step in self._collection.steps(rows, spans, buffer, self._waiters):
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


def read_batches(collection: Collection, fills: Iterable[Fill], buffers: Buffers, threads: int) -> Generator[Batch]:
    """Batches on the host, as views of the buffers. Closing the generator ends its threads."""
    unfinished: list[Batch] = []  # The pieces of a batch that lies in several buffers.
    # The consumer still holds a buffer's last batch when the buffer is wanted again. So that two buffers do and not
    # three, that batch is copied, but only where the disk sets the rate and a GPU's copies hold no further batches.
    copy_last = collection.in_flight > 1 and not buffers.pinned
    with closing(_Threads(collection, threads)) as team:
        ready: Iterator[Batch] = iter(())
        for fill in fills:
            filling = team.start_filling(fill, buffers)
            yield from ready
            ready = _batches(collection, filling, unfinished, copy_last)
        yield from ready


def _task_edges(collection: Collection, rows: Rows, spans: Spans, n_values: int, threads: int) -> list[int]:
    """Cut ascending rows into a task for each thread. Rows that start in the same chunk stay together."""
    n_tasks = min(threads, len(rows), 1 + n_values // _LEAST_VALUES_IN_TASK)
    edges = {0, len(rows)}
    reach = collection.most_chunk_values * len(rows) // max(1, n_values)  # The rows in a chunk.
    for task in range(1, n_tasks):
        cut = task * len(rows) // n_tasks
        near = slice(cut - 1, cut + reach)
        if reach:
            chunks = collection.first_chunks(rows[near], spans.starts[near])
            cut += int(np.count_nonzero(chunks[1:] == chunks[0]))
        edges.add(cut)
    return sorted(edges)


def _batches(collection: Collection, filling: _Filling, unfinished: list[Batch], copy_last: bool) -> Iterator[Batch]:
    """Wait until the buffer is full, and give its batches. The piece of one that goes on is left in `unfinished`."""
    fill = filling.fill
    for task in filling.tasks:
        task.result()
    collection.check_unchanged(remote_too=False)
    for start, stop in pairwise(fill.edges):
        is_last = stop == len(fill.rows)
        batch = _batch(collection, filling, start, stop, copy=is_last and copy_last and start > 0)
        if is_last and not fill.ends_batch:
            unfinished.append(batch)
        elif unfinished:
            batch = _joined([*unfinished, batch])
            unfinished.clear()
            yield batch
        else:
            yield batch


def _batch(collection: Collection, filling: _Filling, start: int, stop: int, *, copy: bool) -> Batch:
    """These rows of a buffer, as a view of it unless they are to be copied."""
    source, buffer, places = collection.source, filling.buffer, filling.places
    rows = filling.fill.rows[start:stop]
    shape = (len(rows), source.shape[1])
    span = slice(places[start], places[stop])
    values, indices = (torch.from_numpy(array[span].copy() if copy else array[span]) for array in buffer)
    labels = None if source.labels is None else source.labels.codes[rows].astype(np.int64)
    if not source.sparse:
        return Batch(values.view(shape), rows, labels)
    index_type = np.int32 if span.stop - span.start < 2**31 else np.int64
    indptr = torch.from_numpy((places[start : stop + 1] - span.start).astype(index_type))
    return Batch(Csr(indptr, indices, values, shape), rows, labels)


def _joined(pieces: list[Batch]) -> Batch:
    """One batch from its pieces. They are dense, since only then do buffers hold whole blocks and not whole batches."""
    labels = None if pieces[0].labels is None else np.concatenate([piece.labels for piece in pieces])
    return Batch(torch.cat([piece.x for piece in pieces]), np.concatenate([piece.rows for piece in pieces]), labels)
