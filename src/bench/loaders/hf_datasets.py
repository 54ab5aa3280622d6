"""Hugging Face `datasets`: random rows of its mapped Arrow files, or a stream of Parquet through a shuffle buffer."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import ClassVar, Self

from bench.cells.batch import Batch
from bench.config import Count, Positive
from bench.contracts import AFTER_READING, Epochs, Footprint, Request, Stored
from bench.loaders.base import Loader
from bench.loaders.frameworks import QUEUED_BATCHES, data_loader, with_default_workers
from bench.loaders.rows import BY_SAMPLER, JobBatches

_BATCHES_IN_A_WORKER = 6  # What it holds at once: Arrow's rows, their copy as CSR, and those that it has queued.
_COPIES_OF_THE_BUFFER = 5  # Its tokens are int64, and it is joined and permuted into new tables.


@dataclass(frozen=True)
class HfDatasets(Loader):
    """The store decides how it reads: `arrow` is mapped, and `parquet` is streamed."""

    num_workers: Count | None = None
    buffer_size: Positive = 16_384
    max_buffer_input_shards: Positive = 10

    formats: ClassVar[tuple[str, ...]] = ("arrow", "parquet")
    requires: ClassVar[tuple[str, ...]] = ("datasets", "pyarrow")
    extra: ClassVar[str] = "hf"
    preload: ClassVar[tuple[str, ...]] = ("datasets", "bench.loaders.hf_batches")

    def resolve(self, stored: Stored, request: Request) -> Self:
        if self.num_workers is None and stored.format == "parquet" and not request.shuffle:
            return replace(self, num_workers=0)  # Workers would interleave the files.
        return with_default_workers(self, stored, request)

    def footprint(self, stored: Stored, request: Request) -> Footprint:
        workers = self.num_workers or 0
        batch_bytes = min(request.batch_size, stored.shape[0]) * stored.row_bytes
        held = _BATCHES_IN_A_WORKER * batch_bytes
        if stored.format == "parquet":
            held += _COPIES_OF_THE_BUFFER * min(self.buffer_size, stored.shape[0]) * stored.row_bytes
        return Footprint(
            workers=workers, memory_bytes=max(1, workers) * held, shared_bytes=QUEUED_BATCHES * workers * batch_bytes
        )

    def job_methods(self, stored: Stored, request: Request) -> Mapping[str, str]:
        return {"genes": AFTER_READING} | (BY_SAMPLER if stored.format == "arrow" else {})

    @contextmanager
    def open(self, stored: Stored, request: Request) -> Iterator[Epochs]:
        from bench.loaders.hf_batches import Mapped, Streamed

        order: JobBatches | Streamed
        if stored.format == "arrow":
            order = JobBatches(stored.shape[0], request)
            loader = data_loader(Mapped(stored, request), self.num_workers, order)
        else:
            order = Streamed(stored, request, self.buffer_size, self.max_buffer_input_shards)
            loader = data_loader(order, self.num_workers)

        def batches(epoch: int) -> Iterator[Batch]:
            order.epoch = epoch
            yield from loader

        yield batches
