"""annbatch: reads whole chunks of sharded zarr with threads, and shuffles them in a buffer."""

import importlib.util
import inspect
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import zarr

from bench.cells.batch import Batch
from bench.cells.groups import open_group
from bench.cells.job import spelled
from bench.cells.remote import is_s3
from bench.config import Count, Positive
from bench.contracts import Chosen, Epochs, Footprint, Opened, Request, Stored, Unsupported
from bench.delivery.pool import pinned_size
from bench.loaders import snippets
from bench.loaders.base import Loader
from bench.loaders.bucket import allow_requests, default_concurrency, pool_size
from bench.loaders.frameworks import QUEUED_BATCHES, default_workers
from bench.loaders.rows import in_store_order, rank_range, read_obs

# The default buffer has this many rows, or fills an eighth of the memory if that is less.
_BUFFER_ROWS = 16_384
_BUFFERS_IN_MEMORY = 8
_ROW_NUMBER_BYTES = 8
_BUFFERS_FOR_A_WORKER = 3  # The room that a worker gets when their number is chosen.


# `snippet` prints this function, so it may use nothing from this project or from the rest of this file.
def build_loader(
    groups: list[Any],
    obs: list[Any] | None,
    *,
    batch_size: int,
    chunk_size: int,
    preload_nchunks: int,
    shuffle: bool,
    drop_last: bool,
    seed: list[int],
    mask: slice,
    return_index: bool,
    preload_to_gpu: bool,
    to: str | None,
    use_torch_loader: bool,
    num_workers: int,
    sampler: Any = None,
) -> Any:
    """An annbatch loader over these zarr groups, with a data frame in `obs` for each.

    Without a `sampler` it gives each row in `mask` once.
    """
    import annbatch
    import anndata
    import numpy as np
    import zarr
    from annbatch.samplers import RandomSampler, SequentialSampler

    sizes = (chunk_size, preload_nchunks, batch_size)
    if sampler is None and shuffle:
        sampler = RandomSampler(*sizes, drop_last=drop_last, mask=mask, rng=np.random.default_rng(seed))
    elif sampler is None:
        sampler = SequentialSampler(*sizes, drop_last=drop_last, mask=mask)
    nodes = [group["X"] for group in groups]
    matrices = [node if isinstance(node, zarr.Array) else anndata.io.sparse_dataset(node) for node in nodes]
    loader = annbatch.Loader(batch_sampler=sampler, return_index=return_index, preload_to_gpu=preload_to_gpu, to=to)
    loader.add_datasets(matrices, obs=obs)
    if not use_torch_loader:
        return loader

    from torch.utils.data import DataLoader

    return DataLoader(
        loader,
        batch_size=None,
        collate_fn=dict,  # The default would turn row numbers into tensors, which cost a shared-memory segment each.
        num_workers=num_workers,
        persistent_workers=num_workers > 0,
        # zarrs 0.2 deadlocks in a child that was forked after its threads started.
        multiprocessing_context="spawn" if num_workers else None,
    )


@dataclass(frozen=True)
class Annbatch(Loader):
    chunk_size: Positive = 256
    preload_nchunks: Positive | None = None
    preload_to_gpu: bool | None = None
    use_torch_loader: bool = False
    num_workers: Count | None = None
    direct_io: bool | None = None
    zarr_threads: Positive | None = None
    zarr_concurrency: Positive | None = None

    formats: ClassVar[tuple[str, ...]] = ("zarr_shuffled", "zarr", "zarr_compact")
    requires: ClassVar[tuple[str, ...]] = ("annbatch", "zarr", "zarrs")
    streams: ClassVar[bool] = True
    preload: ClassVar[tuple[str, ...]] = ("annbatch",)
    fresh_batches: ClassVar[bool] = True  # It gathers each batch from its buffer.

    def resolve(self, stored: Stored, request: Request) -> Self:
        n_chunks = self._choose_buffer_chunks(stored, request)
        workers = self._choose_workers(request, buffer_bytes=n_chunks * self.chunk_size * stored.row_bytes)
        can_preload = request.device != "cpu" and not workers and importlib.util.find_spec("cupy") is not None
        if self.preload_to_gpu and not can_preload:
            raise Unsupported("loader.preload_to_gpu needs a GPU, no workers, and CuPy (the extra cuda12 or cuda13).")
        if self.direct_io and stored.remote:
            raise Unsupported("loader.direct_io is for local files. Leave it out.")
        if workers and (self.direct_io or self.zarr_threads):
            raise Unsupported("loader.direct_io and loader.zarr_threads do not reach workers. Use num_workers=0.")
        to_gpu = can_preload if self.preload_to_gpu is None else self.preload_to_gpu
        concurrency = self.zarr_concurrency or default_concurrency(stored)
        return replace(
            self, preload_nchunks=n_chunks, preload_to_gpu=to_gpu, num_workers=workers, zarr_concurrency=concurrency
        )

    def footprint(self, stored: Stored, request: Request) -> Footprint:
        workers = self.num_workers or 0
        rows = min(self.chunk_size * (self.preload_nchunks or 1), stored.shape[0])
        # CuPy rounds pinned memory up as torch does.
        buffer = pinned_size(rows * stored.row_bytes) if self.preload_to_gpu else rows * stored.row_bytes
        numbers = _ROW_NUMBER_BYTES * self.chunk_size * (self.preload_nchunks or 1)  # However few rows there are.
        queued = QUEUED_BATCHES * workers * min(request.batch_size, rows) * stored.row_bytes
        return Footprint(
            workers=workers,
            memory_bytes=max(1, workers) * (2 * buffer + numbers) + queued,
            shared_bytes=queued,
            row_bytes=0 if self.preload_to_gpu else None,
        )

    def job_methods(self, stored: Stored, request: Request) -> Mapping[str, str]:
        job = request.job
        if job.group_by not in (None, job.balance):
            raise Unsupported(f"annbatch groups batches only by what it balances. Add balance={spelled(job.group_by)}.")
        if job.balance is None:
            return {}
        if (self.num_workers or 0) > 1:
            raise Unsupported("annbatch's class samplers take one worker at most. Use loader.num_workers=1.")
        sampler = "WeightedClassSampler" if job.group_by is None else "ClassSampler"
        return dict.fromkeys(("where", "balance", "group_by"), sampler)

    @contextmanager
    def open(self, stored: Stored, request: Request) -> Iterator[Epochs]:
        allow_requests(stored, self.zarr_concurrency)
        groups = [open_group(path) for path in stored.paths]
        obs = [read_obs(group, stored) for group in groups] if stored.label or stored.row_column else None
        sampler = None if request.job.balance is None else self._class_sampler(stored, request)
        block_rows = math.lcm(self.chunk_size, 1 if request.job.group_by is None else request.batch_size)

        def batches(epoch: int) -> Iterator[Batch]:
            for batch in loader:
                rows = batch["obs"]["row"].to_numpy() if stored.row_column else batch["index"]
                labels = batch["obs"]["label"].to_numpy(np.int64) if stored.label else None
                yield Batch(batch["X"], rows, labels)

        with zarr.config.set(self._zarr_settings()):
            loader = build_loader(groups, obs, sampler=sampler, **self._arguments(stored, request))
            yield Opened(batches, Chosen(block_rows=block_rows))

    def snippet(self, stored: Stored, request: Request) -> str:
        """A script with the source of `build_loader` in it, which needs nothing from this project."""
        obs = "None"
        if stored.label:
            obs = f'[anndata.io.read_elem(group["obs"])[[{stored.label!r}]] for group in groups]'
        arguments = self._arguments(stored, request) | {"to": "torch"}
        settings = {"codec_pipeline.path": "zarrs.ZarrsCodecPipeline", **self._zarr_settings()}
        s3_setup = self._s3_setup(stored)
        return f"""\
from typing import Any

import anndata
{"import fsspec\n" if s3_setup else ""}import zarr

zarr.config.set({settings!r})
{s3_setup}{snippets.assign_paths(stored)}


{inspect.getsource(build_loader)}

if __name__ == "__main__":
    groups = [zarr.open_group(path, mode="r") for path in paths]
    obs = {obs}
    loader = {snippets.call("build_loader", arguments, "groups", "obs", depth=1)}
    for batch in loader:
        x, labels = batch["X"].to({request.device!r}){".to_dense()" if request.dense else ""}, batch["obs"]"""

    def _s3_setup(self, stored: Stored) -> str:
        """The lines of the script that give s3fs as many connections as it had in a trial."""
        if not any(map(is_s3, stored.paths)):
            return ""
        lines = [
            's3 = fsspec.config.conf.setdefault("s3", {})',
            f's3.setdefault("config_kwargs", {{}})["max_pool_connections"] = {pool_size(self.zarr_concurrency or 1)}',
        ]
        return "".join(f"{line}\n" for line in lines)

    def _zarr_settings(self) -> dict[str, Any]:
        """zarrs takes the first two from zarr's config whenever an array is opened."""
        settings = {
            "codec_pipeline.direct_io": self.direct_io,
            "threading.max_workers": self.zarr_threads,
            "async.concurrency": self.zarr_concurrency,
        }
        return {key: value for key, value in settings.items() if value is not None}

    def _arguments(self, stored: Stored, request: Request) -> dict[str, Any]:
        """The keyword arguments of `build_loader`."""
        # annbatch's DistributedSampler sets such a mask too, but leaves out the last n_obs % world_size rows.
        mask = rank_range(stored.shape[0], request)
        workers = self.num_workers or 0
        if math.ceil((mask.stop - mask.start) / self.chunk_size) < max(1, workers):
            raise Unsupported("There are fewer chunks than ranks and workers. Lower loader.chunk_size.")
        return {
            "batch_size": request.batch_size,
            "chunk_size": self.chunk_size,
            "preload_nchunks": self.preload_nchunks,
            "shuffle": request.shuffle,
            "drop_last": request.drop_last,
            "seed": [request.seed, request.rank],
            "mask": mask,
            "return_index": not stored.row_column,
            "preload_to_gpu": bool(self.preload_to_gpu),
            "to": "torch" if workers else None,  # Tensors leave a worker through shared memory.
            "use_torch_loader": self.use_torch_loader,
            "num_workers": workers,
        }

    def _class_sampler(self, stored: Stored, request: Request) -> Any:
        """It draws whole chunks of one class. The rows outside `where` are a class that has no weight."""
        from annbatch.samplers import ClassSampler, WeightedClassSampler

        selection, is_grouped = request.selection, request.job.group_by is not None
        codes = selection.classes.astype(np.int32) + 1
        codes = in_store_order(stored, codes if selection.mask is None else codes * selection.mask)
        run_starts = np.flatnonzero(np.diff(codes, prepend=-1))
        shortest = np.diff(run_starts, append=len(codes))[codes[run_starts] > 0].min()
        if shortest < self.chunk_size:
            raise Unsupported(
                f"annbatch draws whole chunks of one class, and this store has a run of only {shortest} of "
                f"{spelled(request.job.balance)}. "
                f"Use loader.chunk_size={shortest}, or files sorted by it with store=zarr."
            )
        share, known = rank_range(selection.n_rows, request), np.arange(codes.max() + 1)
        return (ClassSampler if is_grouped else WeightedClassSampler)(
            self.chunk_size,
            self.preload_nchunks,
            request.batch_size,
            classes=pd.Categorical.from_codes(codes, known),
            class_weights=np.sign(known),
            num_samples=share.stop - share.start,
            drop_last=request.drop_last,
            rng=np.random.default_rng([request.seed, request.rank]),
        )

    def _choose_buffer_chunks(self, stored: Stored, request: Request) -> int:
        """The value of `preload_nchunks`. annbatch needs the buffer to hold a whole number of batches."""
        step = math.lcm(self.chunk_size, request.batch_size) // self.chunk_size
        default_rows = min(_BUFFER_ROWS, request.memory_bytes // _BUFFERS_IN_MEMORY // stored.row_bytes)
        wanted = self.preload_nchunks or default_rows // self.chunk_size
        nearest = max(1, round(wanted / step)) * step
        if self.preload_nchunks not in (None, nearest):
            raise Unsupported(
                f"annbatch needs chunk_size x preload_nchunks ({self.chunk_size} x {self.preload_nchunks}) to be a "
                f"multiple of batch_size ({request.batch_size}). Try loader.preload_nchunks={nearest}."
            )
        return nearest

    def _choose_workers(self, request: Request, buffer_bytes: int) -> int:
        workers = self.num_workers or 0
        if workers and not self.use_torch_loader:
            raise Unsupported("annbatch has workers only under a DataLoader. Add loader.use_torch_loader=true.")
        can_use_several = request.shuffle and request.drop_last
        if self.use_torch_loader and self.num_workers is None:
            workers = default_workers(request, _BUFFERS_FOR_A_WORKER * buffer_bytes)
            if not can_use_several or request.job.balance is not None:
                workers = min(workers, 1)
        if workers > 1 and not can_use_several:
            raise Unsupported("annbatch needs shuffle=true and drop_last=true to use several workers.")
        return workers
