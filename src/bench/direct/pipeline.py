"""Fill the next buffer with threads while the batches of this one are used."""

import math
import threading
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from bench.contracts import Batch
from bench.delivery.tensors import Csr
from bench.direct.buffers import Buffer, Buffers
from bench.direct.collection import Collection
from bench.direct.gather import Spans
from bench.direct.plan import Fill
from bench.io.anndata.matrix import Rows

_VALUES_IN_TASK = 2**18  # If many reads are to be in flight. Otherwise each thread gets one task of at least this size.
_MOST_TASKS_IN_ONE = 8  # A task grows to so many times its size, or that of a chunk, rather than split a chunk.


class _Filling(NamedTuple):
    """A buffer that `tasks` are filling. `places` are where its rows start and stop in it."""

    fill: Fill
    buffer: Buffer
    places: NDArray[np.int64]
    tasks: list[Future[None]]


def read_batches(collection: Collection, fills: Iterable[Fill], buffers: Buffers, threads: int) -> Generator[Batch]:
    """Batches on the host, as views of the buffers. Closing the generator ends its threads."""
    executor = ThreadPoolExecutor(max(threads, collection.in_flight), thread_name_prefix="direct")
    cpus = threading.Semaphore(threads)
    unfinished: list[Batch] = []  # The pieces of a batch that lies in several buffers.
    try:
        ready: Iterator[Batch] = iter(())
        for fill in fills:
            filling = _start_filling(collection, fill, buffers, executor, threads, cpus)
            yield from ready
            ready = _batches(collection, filling, unfinished)
        yield from ready
    finally:
        executor.shutdown(cancel_futures=True)


def _start_filling(
    collection: Collection, fill: Fill, buffers: Buffers, executor: Executor, threads: int, cpus: threading.Semaphore
) -> _Filling:
    """Each row's place in its batch is known before it is read, so that no row is moved within the buffer."""
    starts, stops = collection.extents(fill.rows)
    places = np.zeros(len(fill.rows) + 1, np.int64)
    np.cumsum(stops - starts, out=places[1:])
    buffer = buffers.take(int(places[-1]))
    in_file_order = np.argsort(fill.rows)
    rows, spans = fill.rows[in_file_order], Spans(starts[in_file_order], stops[in_file_order], places[in_file_order])
    tasks = []
    for first, stop in pairwise(_task_edges(collection, rows, spans, threads)):
        share = Spans(*(column[first:stop] for column in spans))
        tasks.append(executor.submit(collection.read, rows[first:stop], share, buffer, cpus))
    return _Filling(fill, buffer, places, tasks)


def _task_edges(collection: Collection, rows: Rows, spans: Spans, threads: int) -> list[int]:
    """Cut ascending rows into tasks, where possible between rows that share no chunk and no read."""
    values_before = np.concatenate([[0], np.cumsum(spans.stops - spans.starts)])
    total = int(values_before[-1])
    if collection.in_flight == 1:
        n_tasks = min(threads, len(rows), 1 + total // _VALUES_IN_TASK)
        return [task * len(rows) // n_tasks for task in range(n_tasks + 1)]

    clean_cuts = np.append(np.flatnonzero(~collection.share_chunks(rows, spans)) + 1, len(rows))
    chosen = clean_cuts[np.searchsorted(values_before[clean_cuts], np.arange(_VALUES_IN_TASK, total, _VALUES_IN_TASK))]
    most_values = _MOST_TASKS_IN_ONE * max(_VALUES_IN_TASK, collection.most_chunk_values)
    edges = [0]
    for first, stop in pairwise(np.unique([0, *chosen, len(rows)]).tolist()):
        n_tasks = min(stop - first, max(1, math.ceil((values_before[stop] - values_before[first]) / most_values)))
        edges += [first + (stop - first) * task // n_tasks for task in range(1, n_tasks + 1)]
    return edges


def _batches(collection: Collection, filling: _Filling, unfinished: list[Batch]) -> Iterator[Batch]:
    """Wait until the buffer is full, and give its batches. The piece of one that goes on is left in `unfinished`."""
    fill = filling.fill
    for task in filling.tasks:
        task.result()
    collection.check_unchanged(remote_too=False)
    for start, stop in pairwise(fill.edges):
        batch = _view(collection, filling, start, stop)
        if stop == len(fill.rows) and not fill.ends_batch:
            unfinished.append(batch)
        elif unfinished:
            batch = _joined([*unfinished, batch])
            unfinished.clear()
            yield batch
        else:
            yield batch


def _view(collection: Collection, filling: _Filling, start: int, stop: int) -> Batch:
    """These rows of a buffer, as a batch."""
    source, buffer, places = collection.source, filling.buffer, filling.places
    rows = filling.fill.rows[start:stop]
    shape = (len(rows), source.shape[1])
    span = slice(places[start], places[stop])
    values = torch.from_numpy(buffer.values[span])
    labels = None if source.labels is None else source.labels.codes[rows].astype(np.int64)
    if not source.sparse:
        return Batch(values.view(shape), rows, labels)
    index_type = np.int32 if span.stop - span.start < 2**31 else np.int64
    indptr = torch.from_numpy((places[start : stop + 1] - span.start).astype(index_type))
    return Batch(Csr(indptr, torch.from_numpy(buffer.indices[span]), values, shape), rows, labels)


def _joined(pieces: list[Batch]) -> Batch:
    """One batch from its pieces. They are dense, since only then do buffers hold whole blocks and not whole batches."""
    labels = None if pieces[0].labels is None else np.concatenate([piece.labels for piece in pieces])
    return Batch(torch.cat([piece.x for piece in pieces]), np.concatenate([piece.rows for piece in pieces]), labels)
