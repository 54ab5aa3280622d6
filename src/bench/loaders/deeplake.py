"""Deep Lake: a map-style dataset for PyTorch, and a generator of rows in order for TensorFlow."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar

from bench.contracts import Batch, Epochs, Footprint, Request, Stored, Unsupported
from bench.io.deeplake import assemble, matrix_columns, open_dataset
from bench.loaders.base import Loader
from bench.loaders.frameworks import Framework, tensorflow_on_the_host
from bench.loaders.rows import RandomBatches
from bench.schema import Count, Positive


@dataclass(frozen=True)
class DeepLake(Loader):
    framework: Framework = "pytorch"
    num_workers: Count = 0
    prefetch: Positive = 2
    shuffle_buffer_size: Positive = 16_384

    streams: ClassVar[bool] = True

    @property
    def formats(self) -> tuple[str, ...]:  # type: ignore[override]
        """`.tensorflow()` of Deep Lake 4.7 fails on PNG columns, and on any whose length varies."""
        return ("deeplake", "deeplake_dense") if self.framework == "pytorch" else ("deeplake_dense",)

    @property
    def requires(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("deeplake",) if self.framework == "pytorch" else ("deeplake", "tensorflow")

    @property
    def extra(self) -> str:  # type: ignore[override]
        return ",".join(self.requires)

    def resolve(self, stored: Stored, request: Request) -> "DeepLake":
        if self.framework == "tensorflow" and self.num_workers:
            raise Unsupported("Deep Lake's TensorFlow dataset has no workers. Use loader.num_workers=0.")
        return self

    def footprint(self, stored: Stored, request: Request) -> Footprint:
        row_bytes = stored.row_bytes if stored.format == "deeplake" else max(stored.row_bytes, 4 * stored.shape[1])
        rows = self.shuffle_buffer_size if self.framework == "tensorflow" else request.batch_size * self.prefetch
        return Footprint(
            workers=self.num_workers,
            memory_bytes=max(1, self.num_workers) * min(rows, stored.shape[0]) * row_bytes,
            row_bytes=row_bytes,
        )

    @contextmanager
    def open(self, stored: Stored, request: Request) -> Iterator[Epochs]:
        dataset = open_dataset(stored.paths[0])
        label = f"obs{dataset.metadata['columns'].splitlines().index(stored.label)}" if stored.label else None
        yield (self._torch if self.framework == "pytorch" else self._tensorflow)(dataset, stored, request, label)

    def _torch(self, dataset: Any, stored: Stored, request: Request, label: str | None) -> Epochs:
        from torch.utils.data import DataLoader

        sampler = RandomBatches(stored.shape[0], request)
        workers = {"prefetch_factor": self.prefetch, "persistent_workers": True}
        loader = DataLoader(
            dataset.pytorch(),
            batch_sampler=sampler,  # type: ignore[arg-type]
            collate_fn=functools.partial(_collate, stored, label),
            num_workers=self.num_workers,
            **(workers if self.num_workers else {}),  # type: ignore[arg-type]
        )

        def batches(epoch: int) -> Iterator[Batch]:
            sampler.epoch = epoch
            return iter(loader)

        return batches

    def _tensorflow(self, dataset: Any, stored: Stored, request: Request, label: str | None) -> Epochs:
        tensorflow_on_the_host()
        first, stop = (rank * stored.shape[0] // request.world_size for rank in (request.rank, request.rank + 1))
        rows = (dataset[first:stop] if request.world_size > 1 else dataset).tensorflow()
        if request.shuffle:
            rows = rows.shuffle(self.shuffle_buffer_size, request.seed)
        batched = rows.batch(request.batch_size, request.drop_last).prefetch(self.prefetch)
        names = [column.name for column in dataset.schema.columns]
        return lambda epoch: (
            assemble(dict(zip(names, batch, strict=True)), stored, label) for batch in batched.as_numpy_iterator()
        )


def _collate(stored: Stored, label: str | None, items: list[Any]) -> Batch:
    names = ["row", *matrix_columns(stored), *([label] if label else [])]
    return assemble({name: [item[name] for item in items] for name in names}, stored, label)
