"""SLAF: scans several fragments of a Lance table at once, and shuffles the cells that it has whole."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np
import scipy.sparse as sp

from bench.cells.batch import Batch
from bench.config import Positive
from bench.contracts import Epochs, Footprint, Request, Stored, Unsupported
from bench.loaders.base import Loader
from bench.loaders.rows import epoch_seed, labels_at
from bench.stores.contents import read_labels
from bench.stores.slaf import COLUMNS, open_slaf

_RECORD_BYTES = 12  # A cell's number, a gene's number and a value.
_COPIES_OF_A_READ = 4


@dataclass(frozen=True)
class Slaf(Loader):
    n_scanners: Positive = 16
    prefetch_batch_size: Positive = 4_194_304

    formats: ClassVar[tuple[str, ...]] = ("slaf",)
    requires: ClassVar[tuple[str, ...]] = ("slafdb", "pylance", "polars")
    extra: ClassVar[str] = "slaf"
    settling_seconds: ClassVar[float] = 10

    def resolve(self, stored: Stored, request: Request) -> Self:
        if not request.shuffle or request.drop_last or request.world_size > 1:
            raise Unsupported(
                "SLAF always shuffles, ends each read with a short batch, and has no shards. "
                "Use shuffle=true, drop_last=false and one rank."
            )
        if self.n_scanners > 100 or not 1000 <= self.prefetch_batch_size <= 10**7:
            raise Unsupported("SLAF takes up to 100 n_scanners, and a prefetch_batch_size from 1000 to 10000000.")
        return self

    def footprint(self, stored: Stored, request: Request) -> Footprint:
        scanned_bytes = _RECORD_BYTES * self.n_scanners * self.prefetch_batch_size
        table_bytes = 3 * stored.shape[0] * stored.row_bytes  # At most: a record is three times a dense value.
        return Footprint(memory_bytes=_COPIES_OF_A_READ * min(scanned_bytes, table_bytes))

    @contextmanager
    def open(self, stored: Stored, request: Request) -> Iterator[Epochs]:
        from slaf.ml.datasets import SLAFIterableDataset

        array, labels = open_slaf(stored), read_labels(stored)
        n_values = array.expression.count_rows()

        def batches(epoch: int) -> Iterator[Batch]:
            np.random.seed(epoch_seed(request, epoch))  # SLAF draws its scanners from NumPy's global generator.
            dataset = SLAFIterableDataset(  # SLAFDataLoader wraps this class, but would fix the seed.
                array,
                tokenizer=None,
                batch_size=request.batch_size,
                seed=epoch_seed(request, epoch),
                raw_mode=True,
                verbose=False,
                use_mixture_of_scanners=True,
                n_scanners=self.n_scanners,
                prefetch_batch_size=self.prefetch_batch_size,
            )
            # slafdb 0.5's iterator waits 80 s after the last row, so the epoch ends by counting the values.
            values_left = n_values
            try:
                if not values_left:
                    return
                for batch in dataset:
                    cells, genes, values = (batch["x"][name].to_numpy() for name in COLUMNS)
                    row_starts = np.flatnonzero(cells[1:] != cells[:-1]) + 1
                    indptr = np.r_[0, row_starts, len(cells)]
                    rows = cells[indptr[:-1]].astype(np.int64)
                    x = sp.csr_matrix((values, genes, indptr), shape=(len(rows), stored.shape[1]))
                    yield Batch(x, rows, labels_at(labels, rows))
                    values_left -= len(values)
                    if not values_left:
                        return
            finally:
                dataset.prefetcher.stop()

        yield batches
