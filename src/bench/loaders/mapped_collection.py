"""LaminDB's MappedCollection: a map-style dataset that reads one dense row at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import ClassVar, Self

from bench.contracts import Batch, Epochs, Footprint, Request, Stored
from bench.loaders import snippets
from bench.loaders.base import Loader
from bench.loaders.rows import RandomBatches
from bench.loaders.workers import data_loader, default_workers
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
        each = replace(self, num_workers=1).footprint(stored, request).memory_bytes
        return replace(self, num_workers=default_workers(request, each))

    def footprint(self, stored: Stored, request: Request) -> Footprint:
        """Each worker has two dense batches queued, and the rows of a third."""
        workers, batch = self.num_workers or 0, 4 * min(request.batch_size, stored.shape[0]) * stored.shape[1]
        return Footprint(
            workers=workers,
            memory_bytes=max(2, 3 * workers) * batch,
            shared_bytes=2 * workers * batch,
            row_bytes=4 * stored.shape[1],
        )

    def snippet(self, stored: Stored, request: Request) -> str:
        return snippets.mapped_collection(self, stored, request)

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
