"""Fill the next buffer with threads while the batches of this one are used."""

from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from itertools import pairwise

import numpy as np

from bench.direct.buffers import Pool
from bench.direct.collection import Collection
from bench.direct.plan import Fill
from bench.direct.transfer import Staged

_LEAST_VALUES_IN_TASK = 2**17


def stage(collection: Collection, fills: Iterable[Fill], pool: Pool, threads: int) -> Generator[Staged]:
    """Closing the generator ends its threads."""
    executor = ThreadPoolExecutor(threads, "direct")
    try:
        ready: Iterator[Staged] = iter(())
        for fill in fills:
            started = _start(collection, fill, pool, executor, threads)
            yield from ready
            ready = started
        yield from ready
    finally:
        executor.shutdown(cancel_futures=True)


def _start(collection: Collection, fill: Fill, pool: Pool, executor: Executor, threads: int) -> Iterator[Staged]:
    """Each row's place in its batch is known before it is read, so that it is copied only once."""
    starts, stops = collection.extents(fill.rows)
    places = np.zeros(len(fill.rows) + 1, np.int64)
    np.cumsum(stops - starts, out=places[1:])
    buffer = pool.take(int(places[-1]))
    count = min(threads, len(fill.rows), 1 + len(buffer.values) // _LEAST_VALUES_IN_TASK)
    tasks = [
        executor.submit(collection.read, fill.rows[own], places[own], buffer)
        for own in np.array_split(np.argsort(fill.rows), count)
    ]

    def batches() -> Iterator[Staged]:
        for task in tasks:
            task.result()
        source = collection.source
        for start, stop in pairwise(fill.edges):
            rows, own = fill.rows[start:stop], slice(places[start], places[stop])
            arrays = {"values": buffer.values[own]}
            if source.sparse:
                index_type = np.int32 if own.stop - own.start < 2**31 else np.int64
                arrays["indptr"] = (places[start : stop + 1] - own.start).astype(index_type)
                arrays["indices"] = buffer.indices[own]
            if source.labels is not None:
                arrays["labels"] = source.labels.codes[rows].astype(np.int64)
            yield Staged(rows, arrays)

    return batches()
