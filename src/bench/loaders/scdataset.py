"""scDataset: fetches several batches' worth of random blocks at once, from whatever collection it is given."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, ClassVar, Literal, Self

import anndata
import numpy as np

from bench.cells.batch import Batch
from bench.cells.groups import open_group
from bench.cells.matrix import Block, Matrix, Rows, by_part, stack
from bench.config import Count, Positive
from bench.contracts import AFTER_READING, Chosen, Epochs, Footprint, Opened, Request, Stored, Unsupported
from bench.datasets.cut import cut_columns
from bench.loaders.base import Loader
from bench.loaders.bucket import allow_requests, default_concurrency
from bench.loaders.frameworks import QUEUED_BATCHES, data_loader, default_workers, with_default_workers
from bench.loaders.rows import Numbering, chosen_genes, in_store_order, numbering, read_with_repeats, stored_matrices

# The advice of scDataset 0.3.0, since larger fetches spread the cost of reading. Its quick start goes up to 256 batches
# of 64 rows, and its examples ask for 16 batches or more from files. Its `suggest_parameters` also stops at 256, and
# keeps two fetches for each worker within a fifth of the memory.
_FETCH_ROWS = 16_384
_LEAST_FETCH_FACTOR, _MOST_FETCH_FACTOR = 16, 256
_FETCHES_IN_MEMORY = 10


@dataclass(frozen=True)
class ScDataset(Loader):
    block_size: Positive = 16
    fetch_factor: Positive | None = None
    num_workers: Count | None = None
    prefetch_factor: Positive | None = None
    fetch: Literal["runs", "anncollection"] = "runs"
    zarr_concurrency: Positive | None = None

    formats: ClassVar[tuple[str, ...]] = ("h5ad", "h5ad_compact", "zarr", "zarr_shuffled", "zarr_compact")
    requires: ClassVar[tuple[str, ...]] = ("scdataset", "anndata", "h5py")
    streams: ClassVar[bool] = True
    preload: ClassVar[tuple[str, ...]] = ("scdataset",)

    def resolve(self, stored: Stored, request: Request) -> Self:
        if self.fetch == "anncollection" and ("h5ad" not in stored.format or stored.remote):
            raise Unsupported("loader.fetch=anncollection reads local .h5ad files. Use store=h5ad.")
        default_factor = self._default_fetch_factor(stored, request)
        fetch_factor = self.fetch_factor or default_factor
        if fetch_factor * request.batch_size * (request.world_size - 1) >= stored.shape[0]:
            raise Unsupported(
                "scDataset deals whole fetches to ranks, and has too few. "
                f"Try loader.fetch_factor={default_factor}, or a smaller batch_size."
            )
        # One more than a fetch lets a worker start on its next fetch while the last is consumed.
        loader = replace(self, fetch_factor=fetch_factor, prefetch_factor=self.prefetch_factor or fetch_factor + 1)
        if "zarr" in stored.format:
            loader = replace(loader, zarr_concurrency=self.zarr_concurrency or default_concurrency(stored))
        return with_default_workers(loader, stored, request)

    def footprint(self, stored: Stored, request: Request) -> Footprint:
        workers, n_obs = self.num_workers or 0, stored.shape[0]
        fetched_rows = min(max(1, workers) * (self.fetch_factor or 1) * request.batch_size, n_obs)
        queued_rows = min(workers * (self.prefetch_factor or QUEUED_BATCHES) * request.batch_size, n_obs)
        return Footprint(
            workers=workers,
            memory_bytes=(2 * fetched_rows + queued_rows) * stored.row_bytes,
            shared_bytes=queued_rows * stored.row_bytes,
        )

    def job_methods(self, stored: Stored, request: Request) -> Mapping[str, str]:
        own = {"genes": AFTER_READING, "where": "the strategy's indices", "balance": "ClassBalancedSampling"}
        return own | {"extras": "the collection's fields"} if request.job.matrices else own

    @contextmanager
    def open(self, stored: Stored, request: Request) -> Iterator[Epochs]:
        from scdataset import scDataset

        allow_requests(stored, self.zarr_concurrency)
        reader = _RunReader if self.fetch == "runs" else _AnnCollectionReader
        dataset = scDataset(
            reader(stored, chosen_genes(request), stored_matrices(request)),
            self._strategy(stored, request),
            batch_size=request.batch_size,
            fetch_factor=self.fetch_factor,
            drop_last=request.drop_last,
            batch_callback=_batch_of_fetch,
            batch_transform=_as_tensors if self.num_workers else None,
            rank=request.rank,
            world_size=request.world_size,
            seed=request.seed,
        )
        loader = data_loader(dataset, self.num_workers, prefetch_factor=self.prefetch_factor)

        def batches(epoch: int) -> Iterator[Batch]:
            for rows, labels, x, *matrices in loader:
                extras = dict(zip(request.job.matrices, matrices, strict=True))
                yield Batch(x, rows, labels, extras and extras | request.selection.obs_at(rows))

        yield Opened(batches, Chosen(block_rows=self.block_size))

    def _default_fetch_factor(self, stored: Stored, request: Request) -> int:
        """Each rank must get a fetch. It exceeds the least that is advised only as far as each worker gets one too."""
        workers = default_workers(request, bytes_each=1) if self.num_workers is None else self.num_workers
        batches_per_rank = stored.shape[0] // request.world_size // request.batch_size
        advised = min(_FETCH_ROWS // request.batch_size, _MOST_FETCH_FACTOR, batches_per_rank // max(1, workers))
        if request.job.where and request.world_size > 1:
            advised = _LEAST_FETCH_FACTOR  # How many rows the ranks will share is not known yet.
        # Workers whose number is left open are fitted to the memory afterwards.
        fetch_bytes = request.memory_bytes // _FETCHES_IN_MEMORY // (self.num_workers or 1)
        fitting = fetch_bytes // max(1, request.batch_size * stored.row_bytes)
        return max(1, min(max(advised, _LEAST_FETCH_FACTOR), fitting, batches_per_rank))

    def _strategy(self, stored: Stored, request: Request) -> Any:
        from scdataset import BlockShuffling, ClassBalancedSampling, Streaming

        selection = request.selection
        indices = np.flatnonzero(in_store_order(stored, selection.mask)) if request.job.where else None
        if request.job.balance is None:
            return BlockShuffling(self.block_size, indices) if request.shuffle else Streaming(indices)
        classes = in_store_order(stored, selection.classes)
        return ClassBalancedSampling(classes if indices is None else classes[indices], self.block_size, indices)


class _RunReader:
    """The collection that scDataset fetches from. It reads each run of consecutive rows as one slice.

    Files open on first use, in the worker: they do not pickle, and zarrs must not have run before a fork.
    """

    def __init__(self, stored: Stored, genes: Rows | None, extras: tuple[str, ...]) -> None:
        self.stored, self.genes, self.keys = stored, genes, ("X", *extras)

    def __len__(self) -> int:
        return self.stored.shape[0]

    def __getitem__(self, positions: Rows) -> tuple[Any, ...]:
        """One fetch: its row numbers, labels and matrices. scDataset sorts the positions, so labels are taken here."""
        blocks = [read_with_repeats(partial(self._read_and_cut, key), positions) for key in self.keys]
        return *self._rows_and_labels(positions), *blocks

    def _read_and_cut(self, key: str, positions: Rows) -> Block:
        return cut_columns(self._read(key, positions), None if key.startswith("obsm/") else self.genes)

    def _read(self, key: str, positions: Rows) -> Block:
        matrices = self._matrices[key]
        lengths = [matrix.shape[0] for matrix in matrices]
        return stack([matrices[part].take(rows) for part, rows in by_part(positions, lengths)])

    @cached_property
    def _matrices(self) -> dict[str, list[Matrix]]:
        groups = [open_group(path) for path in self.stored.paths]
        return {key: [Matrix(group[key], cache_indptr=True) for group in groups] for key in self.keys}

    @cached_property
    def _rows_and_labels(self) -> Numbering:
        return numbering(self.stored)


class _AnnCollectionReader(_RunReader):
    """The collection of scDataset's tutorials: an AnnCollection of backed files, which reads row by row."""

    def _read(self, key: str, positions: Rows) -> Block:
        view, (group, _, name) = self._collection[positions], key.partition("/")
        return getattr(view, group)[name] if name else view.X

    @cached_property
    def _collection(self) -> Any:
        files = [anndata.read_h5ad(path, backed="r") for path in self.stored.paths]
        return anndata.experimental.AnnCollection(files, join_obs=None, harmonize_dtypes=False, indices_strict=False)


def _batch_of_fetch(fetched: tuple[Any, ...], positions: Rows) -> tuple[Any, ...]:
    """Take one batch's rows from each field of a fetch."""
    return tuple(None if field is None else field[positions] for field in fetched)


def _as_tensors(fields: tuple[Any, ...]) -> tuple[Any, ...]:
    """Make each matrix a tensor, which leaves a worker through shared memory. SciPy's is pickled through a pipe."""
    from bench.delivery.tensors import as_tensor

    return *fields[:2], *map(as_tensor, fields[2:])
