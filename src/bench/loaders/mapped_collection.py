"""LaminDB's MappedCollection: a map-style dataset that reads one dense row at a time."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from bench.cells.batch import Batch
from bench.cells.metadata import FILE
from bench.config import Count
from bench.contracts import AFTER_READING, Chosen, Epochs, Footprint, Opened, Request, Stored
from bench.loaders.base import Loader
from bench.loaders.frameworks import data_loader, dense_footprint, with_default_workers
from bench.loaders.rows import BY_SAMPLER, JobBatches


@dataclass(frozen=True)
class MappedCollection(Loader):
    num_workers: Count | None = None

    formats: ClassVar[tuple[str, ...]] = ("h5ad", "h5ad_compact")
    requires: ClassVar[tuple[str, ...]] = ("lamindb", "h5py")
    extra: ClassVar[str] = "lamin"
    streams: ClassVar[bool] = True
    preload: ClassVar[tuple[str, ...]] = ("bench.loaders.numbered_collection",)

    def resolve(self, stored: Stored, request: Request) -> Self:
        return with_default_workers(self, stored, request)

    def footprint(self, stored: Stored, request: Request) -> Footprint:
        return dense_footprint(self.num_workers or 0, stored, request)

    def job_methods(self, stored: Stored, request: Request) -> Mapping[str, str]:
        own = {"genes": AFTER_READING} | BY_SAMPLER
        if request.job.matrices:
            own["extras"] = "layers_keys and obsm_keys"
        return own

    @contextmanager
    def open(self, stored: Stored, request: Request) -> Iterator[Epochs]:
        from bench.loaders.numbered_collection import NumberedCollection

        with NumberedCollection(stored, request, parallel=bool(self.num_workers)) as mapped:
            weights = _label_weights(mapped, request)
            sampler = JobBatches(stored.shape[0], request, weights)
            loader = data_loader(mapped, self.num_workers, sampler, worker_init_fn=mapped.torch_worker_init_fn)

            def batches(epoch: int) -> Iterator[Batch]:
                sampler.epoch = epoch
                for x, rows, labels, matrices in loader:
                    yield Batch(x, rows, labels, matrices and matrices | request.selection.obs_at(rows))

            yield Opened(batches, Chosen(job_methods={} if weights is None else {"balance": "get_label_weights"}))


def _label_weights(mapped: Any, request: Request) -> Any:
    """The library's weights for `balance`, where they apply: to every row, one stored column, and no missing value."""
    job = request.job
    if not isinstance(job.balance, str) or job.balance == FILE or job.where or not request.selection.classes.all():
        return None
    return mapped.get_label_weights(job.balance)
