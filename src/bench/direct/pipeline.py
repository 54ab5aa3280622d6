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

_LEAST_VALUES_IN_TASK = 2**17


def read_batches(collection: Collection, fills: Iterable[Fill], buffers: Buffers, threads: int) -> Generator[Batch]:
    """Batches on the host, as views of the buffers. Closing the generator ends its threads."""
    executor = ThreadPoolExecutor(threads, "direct")
    try:
        ready: Iterator[Batch] = iter(())
        for fill in fills:
            started = _start(collection, fill, buffers, executor, threads)
            yield from ready
            ready = started
        yield from ready
    finally:
        executor.shutdown(cancel_futures=True)


def _start(collection: Collection, fill: Fill, buffers: Buffers, executor: Executor, threads: int) -> Iterator[Batch]:
    """Each row's place in its batch is known before it is read, so that it is copied only once."""
    starts, stops = collection.extents(fill.rows)
    places = np.zeros(len(fill.rows) + 1, np.int64)
    np.cumsum(stops - starts, out=places[1:])
    buffer = buffers.take(int(places[-1]))
    count = min(threads, len(fill.rows), 1 + len(buffer.values) // _LEAST_VALUES_IN_TASK)
    tasks = [
        executor.submit(collection.read, fill.rows[own], places[own], buffer)
        for own in np.array_split(np.argsort(fill.rows), count)
    ]

    def batches() -> Iterator[Batch]:
        for task in tasks:
            task.result()
        source = collection.source
        for start, stop in pairwise(fill.edges):
            rows, own = fill.rows[start:stop], slice(places[start], places[stop])
            values, shape = torch.from_numpy(buffer.values[own]), (len(rows), source.shape[1])
            labels = None if source.labels is None else source.labels.codes[rows].astype(np.int64)
            if source.sparse:
                index_type = np.int32 if own.stop - own.start < 2**31 else np.int64
                indptr = torch.from_numpy((places[start : stop + 1] - own.start).astype(index_type))
                yield Batch(Csr(indptr, torch.from_numpy(buffer.indices[own]), values, shape), rows, labels)
            else:
                yield Batch(values.view(shape), rows, labels)

    return batches()
