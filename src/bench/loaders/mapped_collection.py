"""LaminDB's MappedCollection: a map-style dataset that reads one dense row at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import ClassVar, Self

from bench.contracts import Batch, Epochs, Footprint, Request, Stored
from bench.loaders.base import Loader
from bench.loaders.rows import RandomBatches, dense_row_bytes
from bench.loaders.workers import QUEUED_BATCHES, data_loader, default_workers
from bench.schema import Count


@dataclass(frozen=True)
class MappedCollection(Loader):
    num_workers: Count | None = None

    formats: ClassVar[tuple[str, ...]] = ("h5ad", "h5ad_compact")
    requires: ClassVar[tuple[str, ...]] = ("lamindb", "h5py")
    extra: ClassVar[str] = "lamin"
    streams: ClassVar[bool] = True
    preload: ClassVar[tuple[str, ...]] = ("bench.loaders.numbered_collection",)

    def resolve(self, stored: Stored, request: Request) -> Self:
        if self.num_workers is not None:
            return self
        worker_bytes = replace(self, num_workers=1).footprint(stored, request).memory_bytes
        return replace(self, num_workers=default_workers(request, worker_bytes))

    def footprint(self, stored: Stored, request: Request) -> Footprint:
        """Each worker has two dense batches queued, and the rows of a third."""
        workers = self.num_workers or 0
        batch_bytes = min(request.batch_size, stored.shape[0]) * dense_row_bytes(stored)
        return Footprint(
            workers=workers,
            memory_bytes=max(2, (QUEUED_BATCHES + 1) * workers) * batch_bytes,
            shared_bytes=QUEUED_BATCHES * workers * batch_bytes,
            row_bytes=dense_row_bytes(stored),
        )

    @contextmanager
    def open(self, stored: Stored, request: Request) -> Iterator[Epochs]:
        from bench.loaders.numbered_collection import NumberedCollection

        with NumberedCollection(stored, parallel=bool(self.num_workers)) as mapped:
            sampler = RandomBatches(stored.shape[0], request)
            loader = data_loader(mapped, self.num_workers, sampler, worker_init_fn=mapped.torch_worker_init_fn)

            def batches(epoch: int) -> Iterator[Batch]:
                sampler.epoch = epoch
                return (Batch(*fields) for fields in loader)

            yield batches
