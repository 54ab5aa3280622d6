"""Read a store with no loader: whole, or in slices of `batch_size` rows."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np

from bench.contracts import Batch, Epochs, Footprint, Request, Stored
from bench.schema import Amount
from bench.stores.prepare import Data
from bench.workloads.stand_in import StoreAsLoader


@dataclass(frozen=True)
class Read:
    pattern: Literal["full", "sequential", "random"] = "sequential"
    warmup_seconds: Amount = 0.5

    model: ClassVar[None] = None
    reads_store: ClassVar[bool] = True

    def as_loader(self, data: Data) -> "_Slices":
        return _Slices(data, self.pattern)


@dataclass(frozen=True)
class _Slices(StoreAsLoader):
    pattern: str

    streams: ClassVar[bool] = True

    def footprint(self, stored: Stored, request: Request) -> Footprint:
        return Footprint(memory_bytes=3 * stored.shape[0] * stored.row_bytes * (self.pattern == "full"))

    @contextmanager
    def open(self, stored: Stored, request: Request) -> Iterator[Epochs]:
        n_obs = stored.shape[0]
        size = -(-n_obs // request.world_size) if self.pattern == "full" else request.batch_size
        with self.data.store.reader(stored) as read:

            def batches(epoch: int) -> Iterator[Batch]:
                starts = np.arange(0, n_obs, size)
                if self.pattern == "random":
                    np.random.default_rng([request.seed, epoch]).shuffle(starts)
                for start in starts[request.rank :: request.world_size].tolist():
                    yield read(start, min(start + size, n_obs))

            yield batches
