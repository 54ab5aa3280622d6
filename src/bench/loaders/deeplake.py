"""Deep Lake: a map-style dataset for PyTorch, and a generator of rows in order for TensorFlow."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from bench.cells.batch import Batch
from bench.config import Count, Positive
from bench.contracts import Epochs, Footprint, Request, Stored, Unsupported
from bench.loaders.base import Loader
from bench.loaders.frameworks import Framework, tensorflow_on_the_host, worker_arguments
from bench.loaders.rows import RandomBatches, dense_row_bytes, rank_range
from bench.stores.deeplake import assemble, matrix_columns, open_dataset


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

    def resolve(self, stored: Stored, request: Request) -> Self:
        if self.framework == "tensorflow" and self.num_workers:
            raise Unsupported("Deep Lake's TensorFlow dataset has no workers. Use loader.num_workers=0.")
        return self

    def footprint(self, stored: Stored, request: Request) -> Footprint:
        row_bytes = stored.row_bytes if stored.format == "deeplake" else max(stored.row_bytes, dense_row_bytes(stored))
        rows = self.shuffle_buffer_size if self.framework == "tensorflow" else request.batch_size * self.prefetch
        return Footprint(
            workers=self.num_workers,
            memory_bytes=max(1, self.num_workers) * min(rows, stored.shape[0]) * row_bytes,
            row_bytes=row_bytes,
        )

    @contextmanager
    def open(self, stored: Stored, request: Request) -> Iterator[Epochs]:
        dataset = open_dataset(stored.paths[0])
        label_column = None
        if stored.label:
            # The store calls its columns obs0, obs1 and so on, and lists their real names in its metadata.
            label_column = f"obs{dataset.metadata['columns'].splitlines().index(stored.label)}"
        if self.framework == "pytorch":
            yield self._torch_epochs(dataset, stored, request, label_column)
        else:
            yield self._tensorflow_epochs(dataset, stored, request, label_column)

    def _torch_epochs(self, dataset: Any, stored: Stored, request: Request, label_column: str | None) -> Epochs:
        from torch.utils.data import DataLoader

        sampler = RandomBatches(stored.shape[0], request)
        loader = DataLoader(
            dataset.pytorch(),
            batch_sampler=sampler,  # type: ignore[arg-type]
            collate_fn=functools.partial(_collate, stored, label_column),
            **worker_arguments(self.num_workers, prefetch_factor=self.prefetch),
        )

        def batches(epoch: int) -> Iterator[Batch]:
            sampler.epoch = epoch
            return iter(loader)

        return batches

    def _tensorflow_epochs(self, dataset: Any, stored: Stored, request: Request, label_column: str | None) -> Epochs:
        tensorflow_on_the_host()
        shard = dataset[rank_range(stored.shape[0], request)] if request.world_size > 1 else dataset
        rows = shard.tensorflow()
        if request.shuffle:
            rows = rows.shuffle(self.shuffle_buffer_size, request.seed)
        batched = rows.batch(request.batch_size, request.drop_last).prefetch(self.prefetch)
        names = [column.name for column in dataset.schema.columns]

        def batches(epoch: int) -> Iterator[Batch]:
            for batch in batched.as_numpy_iterator():
                yield assemble(dict(zip(names, batch, strict=True)), stored, label_column)

        return batches


def _collate(stored: Stored, label_column: str | None, items: list[Any]) -> Batch:
    names = ["row", *matrix_columns(stored)]
    if label_column:
        names.append(label_column)
    columns = {name: [item[name] for item in items] for name in names}
    return assemble(columns, stored, label_column)
