"""cellstream: decodes any rows of its own archive, without the GIL. It has no sampler, so it gets a permutation."""

from collections import deque
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from bench.cells.batch import Batch
from bench.cells.matrix import Rows
from bench.config import Count, Positive
from bench.contracts import AFTER_READING, Epochs, Footprint, Request, Stored
from bench.datasets.cut import cut_columns
from bench.loaders.base import Loader
from bench.loaders.rows import BY_SAMPLER, JobBatches, chosen_genes, labels_at
from bench.stores.contents import read_labels

_MOST_PREFETCHED = 16


@dataclass(frozen=True)
class Cellstream(Loader):
    n_threads: Positive = 1
    prefetch: Count | None = None

    formats: ClassVar[tuple[str, ...]] = ("cellstream",)
    requires: ClassVar[tuple[str, ...]] = ("cellstream",)
    extra: ClassVar[str] = "cellstream"
    preload: ClassVar[tuple[str, ...]] = ("cellstream",)

    def resolve(self, stored: Stored, request: Request) -> Self:
        return self if self.prefetch is not None else replace(self, prefetch=min(request.cpus, _MOST_PREFETCHED))

    def footprint(self, stored: Stored, request: Request) -> Footprint:
        rows = min((self.prefetch or 0) * request.batch_size, stored.shape[0])
        return Footprint(memory_bytes=rows * stored.row_bytes)

    def job_methods(self, stored: Stored, request: Request) -> Mapping[str, str]:
        return BY_SAMPLER | {"genes": AFTER_READING}

    @contextmanager
    def open(self, stored: Stored, request: Request) -> Iterator[Epochs]:
        import cellstream

        labels = read_labels(stored)
        prefetch = self.prefetch or 0
        sampler, genes = JobBatches(stored.shape[0], request), chosen_genes(request)

        def gather(drawn: Rows) -> Batch:
            rows = np.sort(drawn)
            x = archive.gather_rows(rows, self.n_threads, np.float32)
            return Batch(cut_columns(x, genes), rows, labels_at(labels, rows))

        def batches(epoch: int) -> Iterator[Batch]:
            pending: deque[Future[Batch]] = deque()
            for rows in sampler.of(epoch):
                pending.append(pool.submit(gather, rows))
                if len(pending) > prefetch:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()

        with closing(cellstream.open(stored.paths[0])) as archive, ThreadPoolExecutor(max(1, prefetch)) as pool:
            yield batches
