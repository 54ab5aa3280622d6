"""This project's own entry, `bench.direct.DirectLoader`."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import ClassVar, Self

from bench.contracts import Batch, Epochs, Footprint, Request, Stored, Unsupported
from bench.loaders import snippets
from bench.loaders.rows import numbering
from bench.schema import Positive


@dataclass(frozen=True)
class Direct:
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
        return Footprint(memory_bytes=3 * rows * stored.row_bytes)

    def snippet(self, stored: Stored, request: Request) -> str:
        return snippets.direct(self, stored, request)

    @contextmanager
    def open(self, stored: Stored, request: Request) -> Iterator[Epochs]:
        from bench.direct import DirectLoader

        loader = DirectLoader(
            stored.paths,
            request.batch_size,
            shuffle=request.shuffle,
            block_size=self.block_size,
            buffer_size=self.buffer_size,
            seed=request.seed,
            device=request.device,
            threads=self.threads,
            drop_last=request.drop_last,
            rank=request.rank,
            world_size=request.world_size,
        )
        # Labels are looked up here, as on a GPU the harness would have to wait for the loader's to come back.
        number = numbering(stored)
        found = {"block_size": loader.block_size, "buffer_size": loader.buffer_size}
        (request.artifacts / "conditions.json").write_text(
            json.dumps(found | {"route": "+".join(sorted(set(loader.routes)))})
        )

        def batches(epoch: int) -> Iterator[Batch]:
            loader.set_epoch(epoch)
            return (Batch(batch.x, *number(batch.rows)) for batch in loader)

        yield batches
