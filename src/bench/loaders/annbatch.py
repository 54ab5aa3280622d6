"""annbatch: reads whole chunks of sharded zarr with threads, and shuffles them in a buffer."""

import importlib.util
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np

from bench.contracts import Batch, Epochs, Footprint, Request, Stored, Unsupported
from bench.delivery.buffers import pinned_size
from bench.io.anndata.groups import is_array, open_group
from bench.loaders import snippets
from bench.loaders.base import Loader
from bench.loaders.rows import read_obs
from bench.loaders.workers import data_loader, default_workers
from bench.schema import Count, Positive

_BUFFER_ROWS = 16_384


@dataclass(frozen=True)
class Annbatch(Loader):
    chunk_size: Positive = 256
    preload_nchunks: Positive | None = None
    preload_to_gpu: bool | None = None
    use_torch_loader: bool = False
    num_workers: Count | None = None

    formats: ClassVar[tuple[str, ...]] = ("zarr_shuffled", "zarr")
    requires: ClassVar[tuple[str, ...]] = ("annbatch", "zarr", "zarrs")
    streams: ClassVar[bool] = True
    preload: ClassVar[tuple[str, ...]] = ("annbatch",)

    def resolve(self, stored: Stored, request: Request) -> Self:
        step = math.lcm(self.chunk_size, request.batch_size) // self.chunk_size
        wanted = min(_BUFFER_ROWS, request.memory_bytes // 8 // stored.row_bytes) // self.chunk_size
        nearest = max(1, round((self.preload_nchunks or wanted) / step)) * step
        if self.preload_nchunks not in (None, nearest):
            raise Unsupported(
                f"annbatch needs chunk_size x preload_nchunks ({self.chunk_size} x {self.preload_nchunks}) to be a "
                f"multiple of batch_size ({request.batch_size}). Try loader.preload_nchunks={nearest}."
            )
        workers = self.num_workers or 0
        if workers and not self.use_torch_loader:
            raise Unsupported("annbatch has workers only under a DataLoader. Add loader.use_torch_loader=true.")
        can_split = request.shuffle and request.drop_last
        if self.use_torch_loader and self.num_workers is None:
            workers = default_workers(request, 3 * nearest * self.chunk_size * stored.row_bytes)
            workers = workers if can_split else min(workers, 1)
        if workers > 1 and not can_split:
            raise Unsupported("annbatch needs shuffle=true and drop_last=true to use several workers.")
        can_preload = request.device != "cpu" and not workers and importlib.util.find_spec("cupy") is not None
        if self.preload_to_gpu and not can_preload:
            raise Unsupported("loader.preload_to_gpu needs a GPU, no workers, and CuPy (the extra cuda12 or cuda13).")
        to_gpu = can_preload if self.preload_to_gpu is None else self.preload_to_gpu
        return replace(self, preload_nchunks=nearest, preload_to_gpu=to_gpu, num_workers=workers)

    def footprint(self, stored: Stored, request: Request) -> Footprint:
        workers = self.num_workers or 0
        rows = min(self.chunk_size * (self.preload_nchunks or 1), stored.shape[0])
        # CuPy rounds pinned memory up as torch does.
        buffer = pinned_size(rows * stored.row_bytes) if self.preload_to_gpu else rows * stored.row_bytes
        queued = 2 * workers * min(request.batch_size, rows) * stored.row_bytes
        return Footprint(
            workers=workers,
            memory_bytes=max(1, workers) * 2 * buffer + queued,
            shared_bytes=queued,
            row_bytes=0 if self.preload_to_gpu else None,
        )

    def snippet(self, stored: Stored, request: Request) -> str:
        return snippets.annbatch(self, stored, request)

    @contextmanager
    def open(self, stored: Stored, request: Request) -> Iterator[Epochs]:
        from annbatch import Loader
        from anndata.io import sparse_dataset

        groups = [open_group(path) for path in stored.paths]
        loader = Loader(
            batch_sampler=self._sampler(stored.shape[0], request),
            return_index=not stored.row_column,
            preload_to_gpu=bool(self.preload_to_gpu),
            to="torch" if self.num_workers else None,  # Tensors leave a worker through shared memory.
        ).add_datasets(
            [group["X"] if is_array(group["X"]) else sparse_dataset(group["X"]) for group in groups],
            obs=[read_obs(group, stored) for group in groups] if stored.label or stored.row_column else None,
        )
        if self.use_torch_loader:
            # zarrs 0.2 deadlocks in a child that was forked after its threads started.
            loader = data_loader(loader, self.num_workers, multiprocessing_context="spawn")

        def batches(epoch: int) -> Iterator[Batch]:
            for batch in loader:
                rows = batch["obs"]["row"].to_numpy() if stored.row_column else batch["index"]
                yield Batch(batch["X"], rows, batch["obs"]["label"].to_numpy(np.int64) if stored.label else None)

        yield batches

    def _sampler(self, n_obs: int, request: Request) -> Any:
        from annbatch.samplers import RandomSampler, SequentialSampler

        # annbatch's DistributedSampler sets such a mask too, but leaves out the last n_obs % world_size rows.
        mask = slice(request.rank * n_obs // request.world_size, (request.rank + 1) * n_obs // request.world_size)
        if math.ceil((mask.stop - mask.start) / self.chunk_size) < max(1, self.num_workers or 0):
            raise Unsupported("There are fewer chunks than ranks and workers. Lower loader.chunk_size.")
        sizes = (self.chunk_size, self.preload_nchunks, request.batch_size)
        if not request.shuffle:
            return SequentialSampler(*sizes, drop_last=request.drop_last, mask=mask)
        rng = np.random.default_rng([request.seed, request.rank])
        return RandomSampler(*sizes, drop_last=request.drop_last, mask=mask, rng=rng)
