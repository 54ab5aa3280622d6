"""BioNeMo SCDL: a map-style dataset of memory-mapped rows, with its own collate function."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Self

from bench.cells.batch import Batch
from bench.cells.matrix import Rows
from bench.config import Count
from bench.contracts import AFTER_READING, Epochs, Footprint, Request, Stored
from bench.loaders.base import Loader
from bench.loaders.frameworks import QUEUED_BATCHES, data_loader, with_default_workers
from bench.loaders.job import cut
from bench.loaders.rows import BY_SAMPLER, JobBatches, chosen_genes, labels_at
from bench.stores.contents import read_labels
from bench.stores.scdl import open_scdl

_BATCHES_IN_A_WORKER = 4  # What it holds at once, with those that it has queued.


@dataclass(frozen=True)
class Scdl(Loader):
    num_workers: Count | None = None

    formats: ClassVar[tuple[str, ...]] = ("scdl",)
    requires: ClassVar[tuple[str, ...]] = ("bionemo-scdl",)
    extra: ClassVar[str] = "scdl"
    preload: ClassVar[tuple[str, ...]] = ("bionemo.scdl.io.single_cell_memmap_dataset",)

    def resolve(self, stored: Stored, request: Request) -> Self:
        return with_default_workers(self, stored, request)

    def footprint(self, stored: Stored, request: Request) -> Footprint:
        workers = self.num_workers or 0
        batch_bytes = min(request.batch_size, stored.shape[0]) * stored.row_bytes
        return Footprint(
            workers=workers,
            memory_bytes=max(2, _BATCHES_IN_A_WORKER * workers) * batch_bytes,
            shared_bytes=QUEUED_BATCHES * workers * batch_bytes,
        )

    def job_methods(self, stored: Stored, request: Request) -> Mapping[str, str]:
        return BY_SAMPLER | {"genes": AFTER_READING}

    @contextmanager
    def open(self, stored: Stored, request: Request) -> Iterator[Epochs]:
        labels = read_labels(stored)
        sampler = JobBatches(stored.shape[0], request)
        loader = data_loader(_Collated(stored, chosen_genes(request)), self.num_workers, sampler)

        def batches(epoch: int) -> Iterator[Batch]:
            sampler.epoch = epoch
            return (Batch(x, rows, labels_at(labels, rows)) for x, rows in loader)

        yield batches


@dataclass
class _Collated:
    """A dataset of whole batches. It opens the store in the worker, since pickling a memory map would copy it."""

    stored: Stored
    genes: Rows | None

    @cached_property
    def _dataset(self) -> Any:
        return open_scdl(self.stored)

    def __getitem__(self, rows: Rows) -> tuple[Any, Rows]:
        from bionemo.scdl.util.torch_dataloader_utils import collate_sparse_matrix_batch

        from bench.delivery.tensors import Csr, as_tensor

        x = collate_sparse_matrix_batch([self._dataset[row] for row in rows.tolist()])
        # In bionemo-scdl 0.1.3 the batch is only as wide as its last gene that has a value.
        shape = len(rows), self.stored.shape[1]
        whole = Csr(x.crow_indices().int(), x.col_indices(), x.values(), shape)
        return as_tensor(cut(whole, columns=self.genes)), rows
