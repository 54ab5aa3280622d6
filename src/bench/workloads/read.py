"""Read a store with no loader: whole, or in slices of `batch_size` rows."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

import numpy as np

from bench.cells.batch import Batch
from bench.config import Amount
from bench.contracts import Epochs, Footprint, Request, Stored
from bench.stores.prepare import Data
from bench.workloads.base import StoreWorkload


@dataclass(frozen=True)
class Read(StoreWorkload):
    pattern: Literal["full", "sequential", "random"] = "sequential"
    warmup_seconds: Amount = 0.5

    def footprint(self, stored: Stored, request: Request) -> Footprint:
        if self.pattern != "full":
            return Footprint()
        return Footprint(memory_bytes=3 * stored.shape[0] * stored.row_bytes)

    @contextmanager
    def open(self, data: Data, stored: Stored, request: Request) -> Iterator[Epochs]:
        n_obs = stored.shape[0]
        size = math.ceil(n_obs / request.world_size) if self.pattern == "full" else request.batch_size
        with data.store.reader(stored) as read:

            def batches(epoch: int) -> Iterator[Batch]:
                starts = np.arange(0, n_obs, size)
                if self.pattern == "random":
                    np.random.default_rng([request.seed, epoch]).shuffle(starts)
                for start in starts[request.rank :: request.world_size].tolist():
                    yield read(start, min(start + size, n_obs))

            yield batches
