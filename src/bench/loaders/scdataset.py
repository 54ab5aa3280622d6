"""scDataset: fetches several batches' worth of random blocks at once, from whatever collection it is given."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Literal, Self

import anndata

from bench.contracts import Batch, Epochs, Footprint, Request, Stored, Unsupported
from bench.io.anndata.groups import open_group
from bench.io.anndata.matrix import Block, Matrix, Rows, by_part, stack
from bench.loaders.base import Loader
from bench.loaders.rows import Numbering, numbering
from bench.loaders.workers import QUEUED_BATCHES, data_loader, default_workers
from bench.schema import Count, Positive

_FETCH_FACTOR = 16


@dataclass(frozen=True)
class ScDataset(Loader):
    block_size: Positive = 16
    fetch_factor: Positive | None = None
    num_workers: Count | None = None
    prefetch_factor: Positive | None = None
    fetch: Literal["runs", "anncollection"] = "runs"

    formats: ClassVar[tuple[str, ...]] = ("h5ad", "h5ad_compact", "zarr", "zarr_shuffled", "zarr_compact")
    requires: ClassVar[tuple[str, ...]] = ("scdataset", "anndata", "h5py")
    streams: ClassVar[bool] = True
    preload: ClassVar[tuple[str, ...]] = ("scdataset",)

    def resolve(self, stored: Stored, request: Request) -> Self:
        if self.fetch == "anncollection" and ("h5ad" not in stored.format or stored.remote):
            raise Unsupported("loader.fetch=anncollection reads local .h5ad files. Use store=h5ad.")
        batches_per_rank = stored.shape[0] // request.world_size // request.batch_size
        default_factor = max(1, min(_FETCH_FACTOR, batches_per_rank))
        fetch_factor = self.fetch_factor or default_factor
        if fetch_factor * request.batch_size * (request.world_size - 1) >= stored.shape[0]:
            raise Unsupported(
                "scDataset deals whole fetches to ranks, and has too few. "
                f"Try loader.fetch_factor={default_factor}, or a smaller batch_size."
            )
        # One more than a fetch lets a worker start on its next fetch while the last is consumed.
        loader = replace(self, fetch_factor=fetch_factor, prefetch_factor=self.prefetch_factor or fetch_factor + 1)
        if self.num_workers is not None:
            return loader
        worker_bytes = replace(loader, num_workers=1).footprint(stored, request).memory_bytes
        return replace(loader, num_workers=default_workers(request, worker_bytes))

    def footprint(self, stored: Stored, request: Request) -> Footprint:
        workers, n_obs = self.num_workers or 0, stored.shape[0]
        fetched_rows = min(max(1, workers) * (self.fetch_factor or 1) * request.batch_size, n_obs)
        queued_rows = min(workers * (self.prefetch_factor or QUEUED_BATCHES) * request.batch_size, n_obs)
        return Footprint(
            workers=workers,
            memory_bytes=(2 * fetched_rows + queued_rows) * stored.row_bytes,
            shared_bytes=queued_rows * stored.row_bytes,
        )

    @contextmanager
    def open(self, stored: Stored, request: Request) -> Iterator[Epochs]:
        from scdataset import BlockShuffling, Streaming, scDataset

        dataset = scDataset(
            _RunReader(stored) if self.fetch == "runs" else _AnnCollectionReader(stored),
            BlockShuffling(self.block_size) if request.shuffle else Streaming(),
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
        yield lambda epoch: (Batch(*fields) for fields in loader)


class _RunReader:
    """The collection that scDataset fetches from. It reads each run of consecutive rows as one slice.

    Files open on first use, in the worker: they do not pickle, and zarrs must not have run before a fork.
    """

    def __init__(self, stored: Stored) -> None:
        self.stored = stored

    def __len__(self) -> int:
        return self.stored.shape[0]

    def __getitem__(self, positions: Rows) -> tuple[Block, Rows, Rows | None]:
        """One fetch: its matrix, row numbers and labels. scDataset sorts the positions, so labels are taken here."""
        return self._read(positions), *self._rows_and_labels(positions)

    def _read(self, positions: Rows) -> Block:
        lengths = [matrix.shape[0] for matrix in self._matrices]
        return stack([self._matrices[part].take(rows) for part, rows in by_part(positions, lengths)])

    @cached_property
    def _matrices(self) -> list[Matrix]:
        return [Matrix(open_group(path)["X"], cache_indptr=True) for path in self.stored.paths]

    @cached_property
    def _rows_and_labels(self) -> Numbering:
        return numbering(self.stored)


class _AnnCollectionReader(_RunReader):
    """The collection of scDataset's tutorials: an AnnCollection of backed files, which reads row by row."""

    def _read(self, positions: Rows) -> Block:
        return self._collection[positions].X

    @cached_property
    def _collection(self) -> Any:
        files = [anndata.read_h5ad(path, backed="r") for path in self.stored.paths]
        return anndata.experimental.AnnCollection(files, join_obs=None, harmonize_dtypes=False, indices_strict=False)


def _batch_of_fetch(fetched: tuple[Any, ...], positions: Rows) -> tuple[Any, ...]:
    """Take one batch's rows from each field of a fetch."""
    return tuple(None if field is None else field[positions] for field in fetched)


def _as_tensors(fields: tuple[Any, ...]) -> tuple[Any, ...]:
    """Make the matrix a tensor, which leaves a worker through shared memory. SciPy's is pickled through a pipe."""
    from bench.delivery.tensors import as_tensor

    return as_tensor(fields[0]), *fields[1:]
