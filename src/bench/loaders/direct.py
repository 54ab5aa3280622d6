"""This project's own entry, `bench.direct.DirectLoader`."""

import json
import math
import shutil
import socket
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Self

import zarr
from filelock import FileLock

from bench.cells.batch import Batch
from bench.cells.cache import cache_root
from bench.cells.job import TOTAL, TrainingJob
from bench.cells.listing import digest
from bench.cells.zarr_files import PYTHON_PIPELINE
from bench.config import Positive
from bench.contracts import Chosen, Epochs, Footprint, Opened, Request, Stored, Unsupported
from bench.delivery.pool import BATCHES_IN_FLIGHT, pinned_size
from bench.direct.order.sizes import MOST_THREADS, Layout, default_sizes, plain_buffer_rows
from bench.loaders import snippets
from bench.loaders.base import Loader
from bench.loaders.rows import numbering

_SHUFFLED = ("zarr_shuffled", "zarr_compact")


@dataclass(frozen=True)
class Direct(Loader):
    block_size: Positive | None = None
    buffer_size: Positive | None = None
    threads: Positive | None = None
    direct_io: bool | None = None
    in_memory: bool | None = None
    cache: str | None = None

    formats: ClassVar[tuple[str, ...]] = ("h5ad", "h5ad_compact", "zarr", "zarr_shuffled", "zarr_compact")
    requires: ClassVar[tuple[str, ...]] = ("numba", "numcodecs", "deflate", "h5py", "zarr")
    streams: ClassVar[bool] = True
    opens_atlas: ClassVar[bool] = True
    preload: ClassVar[tuple[str, ...]] = ("bench.direct.host",)
    own_choices: ClassVar[tuple[str, ...]] = ("block_size", "buffer_size", "threads", "direct_io", "in_memory")

    def resolve(self, stored: Stored, request: Request) -> Self:
        if request.batch_size == 1 and stored.shape[0] % request.world_size and not request.drop_last:
            raise Unsupported("Batches of one row cannot be shared equally between these ranks. Add drop_last=true.")
        direct_io = True if self.direct_io is None and request.out_of_core else self.direct_io
        in_memory = False if self.in_memory is None and request.from_disk else self.in_memory
        threads = self.threads or min(request.cpus, MOST_THREADS)
        return replace(self, threads=threads, direct_io=direct_io, in_memory=in_memory)

    def holds_dataset(self) -> bool:
        return bool(self.in_memory)

    def footprint(self, stored: Stored, request: Request) -> Footprint:
        buffer = self.buffer_size or plain_buffer_rows(stored.row_bytes)
        if self.block_size is None:
            layout = Layout(_atlas_rows(stored, request), stored.row_bytes, remote=stored.remote)
            buffer = default_sizes(layout, request.batch_size, request.world_size, self.buffer_size).buffer
        rows = min(max(buffer, request.batch_size), stored.shape[0])
        # One buffer is being filled, one is being delivered, and the consumer still holds the last batch of a third.
        if not request.pin_memory:
            return Footprint(memory_bytes=3 * rows * stored.row_bytes)
        buffers_in_flight = math.ceil(BATCHES_IN_FLIGHT / max(1, rows // request.batch_size))
        return Footprint(memory_bytes=(2 + buffers_in_flight) * pinned_size(rows * stored.row_bytes), row_bytes=0)

    def job_methods(self, stored: Stored, request: Request) -> Mapping[str, str]:
        return dict.fromkeys((*request.job.parts, TOTAL), "DirectLoader")

    @contextmanager
    def open(self, stored: Stored, request: Request) -> Iterator[Epochs]:
        with _empty_folder(self.cache, request) if self.cache else nullcontext() as cache:
            yield from self._opened(stored, request, cache)

    def _opened(self, stored: Stored, request: Request, cache: Path | None) -> Iterator[Epochs]:
        from bench.cells.atlas import Atlas
        from bench.direct.host import HostLoader
        from bench.direct.sizing import Whole

        selection = request.selection
        # A converted store has only some columns of obs, so there these extras are looked up by row.
        job = request.job if stored.in_place else _without_obs(request.job)
        if job.where and not stored.in_place:
            job = replace(job, where=selection.where_by_name)
        with zarr.config.set(PYTHON_PIPELINE):  # As in a user's script, where the harness has not chosen zarrs.
            atlas = Atlas(stored.paths, **stored.atlas, cache=cache)
            atlas = atlas[:, slice(None) if job.genes is None else selection.genes]
            loader = HostLoader(
                atlas.with_label(stored.label, stored.categories),
                replace(job, genes=None),
                **self._arguments(request),
                world_size=request.world_size,
                memory_bytes=request.memory_bytes,
                sample_of=Whole(_atlas_rows(stored, request), shuffled=stored.format in _SHUFFLED),
            )
        read_epoch = loader.reader(
            narrow=request.device != "cpu", pinned_for=request.device if request.pin_memory else None
        )
        source_rows = numbering(replace(stored, label=None)) if stored.row_column else None

        def batches(epoch: int) -> Iterator[Batch]:
            for batch in read_epoch(epoch, request.rank, 0):
                rows = batch.rows if source_rows is None else source_rows(batch.rows)[0]
                looked_up = {} if stored.in_place or not request.job.extras else selection.obs_at(rows)
                yield Batch(batch.x, rows, batch.labels, {**(batch.extras or {}), **looked_up})

        chosen = Chosen(in_memory=loader.in_memory, in_cache=loader.in_cache)
        yield Opened(batches, chosen)
        if loader.in_memory:
            (request.artifacts / "metrics.json").write_text(json.dumps({"kept_mb": loader.kept_bytes / 1e6}))
        chosen.in_memory, chosen.block_rows = loader.in_memory, loader.order.block_size
        chosen.route = "+".join(sorted({*loader.routes, *["cache"] * loader.in_cache}))
        chosen.settings = {
            "block_size": loader.order.block_size,
            "buffer_size": loader.order.buffer_size,
            "direct_io": loader.direct_io,
            "in_memory": loader.in_memory,
        }

    def snippet(self, stored: Stored, request: Request) -> str:
        """A script that uses `DirectLoader` itself, which takes its rank from torch.distributed."""
        arguments = {name: value for name, value in self._arguments(request).items() if value is not None}
        arguments |= {part: getattr(request.job, part) for part in request.job.parts if part != "genes"}
        arguments |= {"label": stored.label, "device": request.device} | ({"dense": True} if request.dense else {})
        of_atlas = dict(stored.atlas) | ({"cache": self.cache} if self.cache else {})
        has_atlas, imported = bool(of_atlas), "Atlas, DirectLoader" if of_atlas else "DirectLoader"
        listed = (
            [f"genes={snippets.listed(of_atlas.pop('genes'), request, 'vocabulary')}"] if "genes" in of_atlas else []
        )
        genes = [] if request.job.genes is None else [f"genes={snippets.listed(request.selection.genes, request)}"]
        atlas = f"atlas = {snippets.call('Atlas', of_atlas, 'paths', *listed)}\n" if has_atlas else ""
        return f"""\
{"from pathlib import Path\n\n" if genes or listed else ""}from bench.direct import {imported}

{snippets.assign_paths(stored)}
{atlas}loader = {snippets.call("DirectLoader", arguments, "atlas" if atlas else "paths", *genes)}
for batch in loader:
    x, labels, extras = batch.x, batch.labels, batch.extras"""

    def job_snippet(self, stored: Stored, request: Request) -> str | None:
        has_all_obs = stored.in_place or stored.format == "zarr_compact"
        return self.snippet(stored, request) if has_all_obs or request.job == _without_obs(request.job) else None

    def _arguments(self, request: Request) -> dict[str, Any]:
        """The arguments of `DirectLoader` that a trial and the printed script share."""
        return {
            "batch_size": request.batch_size,
            "shuffle": request.shuffle,
            "drop_last": request.drop_last,
            "seed": request.seed,
            "block_size": self.block_size,
            "buffer_size": self.buffer_size,
            "threads": self.threads,
            "direct_io": self.direct_io,
            "in_memory": self.in_memory,
        }


@contextmanager
def _empty_folder(cache: str, request: Request) -> Iterator[Path]:
    """Each trial fills a cache of its own. With that of an earlier one, its first epoch would cost too little."""
    import torch.distributed

    folder = cache_root(cache) / f"trial-{digest(request.artifacts.parent.resolve())}"
    meet_ranks = torch.distributed.barrier if request.world_size > 1 else lambda: None
    with nullcontext() if request.rank else _held(folder):
        meet_ranks()
        yield folder
        meet_ranks()


@contextmanager
def _held(folder: Path) -> Iterator[None]:
    """Keep a trial's folder for a while, and remove those of this host's trials that were killed."""
    lock_name = f"held-on-{socket.gethostname()}"  # Not every file system shows a lock to other hosts.
    for left in folder.parent.glob(f"trial-*/{lock_name}"):
        with suppress(OSError), FileLock(left, timeout=0):
            shutil.rmtree(left.parent, ignore_errors=True)
    shutil.rmtree(folder, ignore_errors=True)
    with ExitStack() as stack:
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        with suppress(OSError):  # `Atlas` will say what is wrong with the folder.
            stack.enter_context(FileLock(folder / lock_name))
        yield


def _without_obs(job: TrainingJob) -> TrainingJob:
    return replace(job, extras=tuple(path for path in job.extras if path not in job.from_obs))


def _atlas_rows(stored: Stored, request: Request) -> float:
    """The number of rows that the store stands for."""
    n_obs = stored.whole_rows or stored.shape[0]
    fits = n_obs * stored.row_bytes <= request.memory_bytes
    return math.inf if request.out_of_core and fits else n_obs
