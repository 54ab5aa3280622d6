"""Fill the next buffer with threads while the batches of this one are used."""

from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from itertools import pairwise

import numpy as np
import torch

from bench.contracts import Batch
from bench.delivery.tensors import Csr
from bench.direct.buffers import Buffers
from bench.direct.collection import Collection
from bench.direct.plan import Fill

_LEAST_VALUES_IN_TASK = 2**17  # A small buffer is shared between fewer threads.


def read_batches(collection: Collection, fills: Iterable[Fill], buffers: Buffers, threads: int) -> Generator[Batch]:
    """Batches on the host, as views of the buffers. Closing the generator ends its threads."""
    executor = ThreadPoolExecutor(threads, thread_name_prefix="direct")
    try:
        ready: Iterator[Batch] = iter(())
        for fill in fills:
            started = _start_filling(collection, fill, buffers, executor, threads)
            yield from ready
            ready = started
        yield from ready
    finally:
        executor.shutdown(cancel_futures=True)


def _start_filling(
    collection: Collection, fill: Fill, buffers: Buffers, executor: Executor, threads: int
) -> Iterator[Batch]:
    """Start reading one buffer in threads. The iterator that is returned waits for them, and then gives its batches.

    Each row's place in its batch is known before it is read, so that it is copied only once.
    """
    starts, stops = collection.extents(fill.rows)
    places = np.zeros(len(fill.rows) + 1, np.int64)
    np.cumsum(stops - starts, out=places[1:])
    buffer = buffers.take(int(places[-1]))
    n_tasks = min(threads, len(fill.rows), 1 + len(buffer.values) // _LEAST_VALUES_IN_TASK)
    in_file_order = np.argsort(fill.rows)
    tasks = [
        executor.submit(collection.read, fill.rows[share], places[share], buffer)
        for share in np.array_split(in_file_order, n_tasks)
    ]

    def batches() -> Iterator[Batch]:
        for task in tasks:
            task.result()
        source = collection.source
        for start, stop in pairwise(fill.edges):
            rows = fill.rows[start:stop]
            shape = (len(rows), source.shape[1])
            span = slice(places[start], places[stop])
            values = torch.from_numpy(buffer.values[span])
            labels = None if source.labels is None else source.labels.codes[rows].astype(np.int64)
            if source.sparse:
                index_type = np.int32 if span.stop - span.start < 2**31 else np.int64
                indptr = torch.from_numpy((places[start : stop + 1] - span.start).astype(index_type))
                yield Batch(Csr(indptr, torch.from_numpy(buffer.indices[span]), values, shape), rows, labels)
            else:
                yield Batch(values.view(shape), rows, labels)

    return batches()
