"""BioNeMo SCDL: a map-style dataset of memory-mapped rows, with its own collate function."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self

from bench.contracts import Batch, Epochs, Footprint, Request, Stored
from bench.io.anndata.matrix import Rows
from bench.loaders.base import Loader
from bench.loaders.rows import RandomBatches, pick
from bench.loaders.workers import data_loader, default_workers
from bench.schema import Count
from bench.stores.library_formats import read_labels
from bench.stores.scdl import open_scdl


@dataclass(frozen=True)
class Scdl(Loader):
    num_workers: Count | None = None

    formats: ClassVar[tuple[str, ...]] = ("scdl",)
    requires: ClassVar[tuple[str, ...]] = ("bionemo-scdl",)
    extra: ClassVar[str] = "scdl"
    preload: ClassVar[tuple[str, ...]] = ("bionemo.scdl.io.single_cell_memmap_dataset",)

    def resolve(self, stored: Stored, request: Request) -> Self:
        if self.num_workers is not None:
            return self
        return replace(self, num_workers=default_workers(request, 4 * request.batch_size * stored.row_bytes))

    def footprint(self, stored: Stored, request: Request) -> Footprint:
        workers, batch = self.num_workers or 0, min(request.batch_size, stored.shape[0]) * stored.row_bytes
        return Footprint(workers=workers, memory_bytes=max(2, 4 * workers) * batch, shared_bytes=2 * workers * batch)

    @contextmanager
    def open(self, stored: Stored, request: Request) -> Iterator[Epochs]:
        labels, sampler = read_labels(stored), RandomBatches(stored.shape[0], request)
        loader = data_loader(_Collated(stored), self.num_workers, sampler)

        def batches(epoch: int) -> Iterator[Batch]:
            sampler.epoch = epoch
            return (Batch(x, rows, pick(labels, rows)) for x, rows in loader)

        yield batches


@dataclass
class _Collated:
    """Opened in the worker, since pickling a memory map would copy it."""

    stored: Stored

    @cached_property
    def _dataset(self) -> Any:
        return open_scdl(self.stored)

    def __getitem__(self, rows: Rows) -> tuple[Any, Rows]:
        from bionemo.scdl.util.torch_dataloader_utils import collate_sparse_matrix_batch

        from bench.delivery.tensors import Csr, as_tensor

        x = collate_sparse_matrix_batch([self._dataset[row] for row in rows.tolist()])
        # In 0.1.3 it is only as wide as its last gene that has a value.
        shape = len(rows), self.stored.shape[1]
        return as_tensor(Csr(x.crow_indices().int(), x.col_indices(), x.values(), shape)), rows
