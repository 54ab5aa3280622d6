"""This project's own entry, `bench.direct.DirectLoader`."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import ClassVar, Self

from bench.contracts import Batch, Epochs, Footprint, Request, Stored, Unsupported
from bench.delivery.buffers import BATCHES_IN_FLIGHT, pinned_size
from bench.loaders import snippets
from bench.loaders.base import Loader
from bench.loaders.rows import numbering
from bench.schema import Positive


@dataclass(frozen=True)
class Direct(Loader):
    block_size: Positive | None = None
    buffer_size: Positive | None = None
    threads: Positive | None = None

    formats: ClassVar[tuple[str, ...]] = ("h5ad", "h5ad_compact", "zarr", "zarr_shuffled")
    requires: ClassVar[tuple[str, ...]] = ("numba", "numcodecs", "deflate", "h5py", "zarr")
    preload: ClassVar[tuple[str, ...]] = ("bench.direct",)

    def resolve(self, stored: Stored, request: Request) -> Self:
        if request.batch_size == 1 and stored.shape[0] % request.world_size and not request.drop_last:
            raise Unsupported("Batches of one row cannot be shared equally between these ranks. Add drop_last=true.")
        return replace(self, threads=self.threads or min(request.cpus, 16))

    def footprint(self, stored: Stored, request: Request) -> Footprint:
        buffer = self.buffer_size or min(16_384, 2**28 // stored.row_bytes)
        rows = min(max(buffer, request.batch_size), stored.shape[0])
        # One buffer is being filled, one is being delivered, and the consumer still holds the last batch of a third.
        if not request.pin_memory:
            return Footprint(memory_bytes=3 * rows * stored.row_bytes)
        held = math.ceil(BATCHES_IN_FLIGHT / max(1, rows // request.batch_size))
        return Footprint(memory_bytes=(2 + held) * pinned_size(rows * stored.row_bytes), row_bytes=0)

    def snippet(self, stored: Stored, request: Request) -> str:
        return snippets.direct(self, stored, request)

    @contextmanager
    def open(self, stored: Stored, request: Request) -> Iterator[Epochs]:
        from bench.direct.loader import DirectLoader, epochs_on_host

        loader = DirectLoader(
            stored.paths,
            request.batch_size,
            shuffle=request.shuffle,
            block_size=self.block_size,
            buffer_size=self.buffer_size,
            seed=request.seed,
            threads=self.threads,
            drop_last=request.drop_last,
            rank=request.rank,
            world_size=request.world_size,
        )
        on_host = epochs_on_host(loader, narrow=request.device != "cpu", pinned=request.pin_memory)
        number = numbering(stored)
        found = {"block_size": loader.block_size, "buffer_size": loader.buffer_size}
        (request.artifacts / "conditions.json").write_text(
            json.dumps(found | {"route": "+".join(sorted(set(loader.routes)))})
        )
        yield lambda epoch: (Batch(batch.x, *number(batch.rows)) for batch in on_host(epoch))
