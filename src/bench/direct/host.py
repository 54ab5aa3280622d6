"""`HostLoader`: an epoch's batches on the host. `DirectLoader` and the harness each bring them to a device."""

import copy
import warnings
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from bench.allocation import allowed_cpus
from bench.cells.anndata_source import AnnDataSource
from bench.cells.batch import Batch
from bench.cells.errors import InputError
from bench.cells.files import cells_digest, check_same_order, file_digests
from bench.cells.job import TrainingJob
from bench.cells.obsm import checked, needs_float64
from bench.cells.selection import Selection, check_column, class_codes
from bench.delivery.tensors import Array, Csr
from bench.direct.fill.buffers import Buffers
from bench.direct.fill.collection import Collection
from bench.direct.fill.pipeline import Feed, X, read_batches
from bench.direct.order.block_shuffle import BlockShuffle
from bench.direct.order.population import (
    RowNumbers,
    checked_rows,
    checked_weights,
    population_of,
    row_dtype,
)
from bench.direct.order.sampler import Sampler
from bench.direct.order.sizes import MOST_THREADS, Layout, default_sizes, plain_buffer_rows, whole_batches
from bench.direct.order.split import split_rows

type ReadEpoch = Callable[[int, int, int], Generator[Batch]]  # Given the epoch, the rank, and the batches to skip.


class Atlas(NamedTuple):
    """The dataset of which some files are a sample: its rows, and whether it is one shuffled store."""

    n_obs: float
    shuffled: bool


class HostLoader:
    """Opened files, the rows to draw from them, and their order. It has no position, and never changes.

    The arguments are those of `DirectLoader`, after its checks. With `sample_of`, the default sizes are those that
    the whole atlas would get.

    Attributes
    ----------
    selection
        The job's genes, rows and extras, and in its `source` the files.
    order
        The sizes of batches, blocks and buffers, the seed, and the number of ranks.
    wide
        The entries of `obsm` that come as float64, since float32 would round them.
    """

    def __init__(
        self,
        source: AnnDataSource,
        job: TrainingJob,
        batch_size: int,
        *,
        shuffle: bool,
        drop_last: bool,
        seed: int,
        world_size: int,
        block_size: int | None,
        buffer_size: int | None,
        threads: int | None,
        direct_io: bool | None,
        rows: ArrayLike | None = None,
        weights: ArrayLike | None = None,
        extra_categories: Mapping[str, Sequence[str]] | None = None,
        sample_of: Atlas | None = None,
    ) -> None:
        self.threads = threads or min(len(allowed_cpus()), MOST_THREADS)
        self._block_rows, self._buffer_rows, self._sample_of = block_size, buffer_size, sample_of
        self._source = source
        self.selection = Selection(source, job, extra_categories)
        self.selection.check()
        self._collections = _open_collections(source, self.selection, direct_io)
        obsm = {path: matrix for path, matrix in self.selection.matrices.items() if path.startswith("obsm/")}
        self.wide = frozenset(path for path, matrix in obsm.items() if needs_float64(matrix))
        self._frames = {path: matrix for path, matrix in obsm.items() if matrix.is_frame}
        self._may_round = {
            path: matrix
            for path, matrix in obsm.items()
            if not matrix.is_frame and not np.can_cast(matrix.dtype, np.float32)
        }
        self._weights, self._classes = checked_weights(weights, source.shape[0]), self.selection.classes
        self._whole: Self | None = None  # For a held-out part, the loader that it was split from.
        own_rows = checked_rows(rows, self.selection.mask, source.shape[0])
        if own_rows is not None and shuffle:
            own_rows.sort()  # Blocks are then rows that lie together.
        self._select(own_rows, BlockShuffle(0, batch_size, 1, batch_size, shuffle, drop_last, seed, world_size))

    def __len__(self) -> int:
        """The batches in an epoch, which are equally many on all ranks."""
        return len(self._sampler)

    @property
    def rows(self) -> NDArray[np.int64]:
        """The numbers of the selected rows."""
        return self._population.row_numbers(np.arange(self._population.size))

    @property
    def routes(self) -> tuple[str, ...]:
        return self._collections[X].routes

    @property
    def direct_io(self) -> bool:
        return self._collections[X].direct_io

    @property
    def has_sparse(self) -> bool:
        """Whether `x` or any of the extras is sparse."""
        return any(collection.source.sparse for collection in self._collections.values())

    def reader(self, *, narrow: bool, pinned_for: str | None) -> ReadEpoch:
        """A function that starts an epoch. It keeps its buffers from one epoch to the next.

        `narrow` leaves values and indices as narrow as they are stored. `pinned_for` names the GPU that reads them.
        """
        feeds = {}
        for path, collection in self._collections.items():
            options = {"narrow": narrow, "wide": path in self._may_round}
            feeds[path] = Feed(collection, Buffers(collection.source, collection.width, pinned_for, **options))
        return lambda epoch, rank, skip: self._batches(feeds, epoch, rank, skip)

    def check_unchanged(self) -> None:
        """Raise if a file has changed since it was opened. Call it before each epoch."""
        self._collections[X].check_unchanged(remote_too=True)

    def split(self, shares: Sequence[float], by: str | None, seed: int) -> list[Self]:
        if by is not None:
            check_column(self._source, by, "split")
        units = None if by is None else class_codes(self._source.column(by))
        parts: list[Self] = []
        for rows in split_rows(self.rows.astype(row_dtype(self._source.shape[0])), shares, units, seed):
            parts.append(self._part(rows, held_out=bool(parts)))
        return parts

    def _part(self, rows: RowNumbers, *, held_out: bool) -> Self:
        """A loader like this one for some of its rows. One that is `held_out` gives each of them once."""
        part = copy.copy(self)
        if held_out:
            part._weights, part._classes, part._whole = None, None, self._whole or self
        part._select(rows, replace(self.order, file_rows=(), drop_last=self.order.drop_last and not held_out))
        return part

    def for_ranks(self, world_size: int) -> Self:
        changed = copy.copy(self)
        changed._choose_sizes(replace(self.order, world_size=world_size))
        return changed

    def state(self) -> dict[str, Any]:
        """All that decides the batches besides the epoch, in plain values."""
        state = asdict(self.order)
        if file_rows := state.pop("file_rows"):
            state["file_rows"] = list(file_rows)
        if not self._population.is_plain:
            state["selection"] = self._population.digest
        if len(self._source.parts) > 1:
            state["files"] = file_digests(self._source)
        return state | {"cells": self._cells_digest}

    @cached_property
    def _cells_digest(self) -> str:
        return cells_digest(self._source)

    def resumed(self, state: Mapping[str, Any]) -> Self:
        """A copy that gives the batches of the loader whose `state` this is. Default sizes become the state's."""
        if self._whole and "cells" not in state:  # In the release that saved it, a held-out part drew as the whole did.
            rows = self.rows.astype(row_dtype(self._source.shape[0]))
            return self._whole.for_ranks(self.order.world_size)._part(rows, held_out=False).resumed(state)
        if state.get("selection") != self.state().get("selection"):
            raise InputError("The state was saved with other rows, weights or groups. Resume with the same.")
        check_same_order(state.get("files"), self._source)
        may_differ = {"block_size": not self._block_rows, "buffer_size": not self._buffer_rows, "file_rows": True}
        for name, value in asdict(self.order).items():
            if not may_differ.get(name) and (saved := state.get(name)) != value:
                raise InputError(f"The state was saved with {name}={saved}, not {value}. Resume with the same.")
        if state.get("cells", self._cells_digest) != self._cells_digest:
            raise InputError("The state was saved on other cells. Resume with the same files and layer.")
        file_rows = tuple(state.get("file_rows", ()))
        if file_rows and file_rows != self._file_rows:
            raise InputError("The state was saved with other files or extras. Resume with the same.")
        block_size, buffer_size = int(state["block_size"]), int(state["buffer_size"])
        changed = copy.copy(self)
        changed._use(replace(self.order, block_size=block_size, buffer_size=buffer_size, file_rows=file_rows))
        return changed

    def _batches(self, feeds: Mapping[str, Feed], epoch: int, rank: int, skip: int) -> Generator[Batch]:
        labels = self._source.labels
        with closing(read_batches(feeds, self._sampler.fills(epoch, rank, skip), self.threads)) as batches:
            for batch in batches:
                codes = None if labels is None else labels.codes[batch.rows].astype(np.int64)
                extras = {**self.selection.obs_at(batch.rows), **(batch.extras or {})}
                extras |= {path: frame.take(batch.rows) for path, frame in self._frames.items()}
                extras |= {path: self._checked(path, extras[path]) for path in self._may_round}
                yield Batch(batch.x, batch.rows, codes, extras)

    def _checked(self, path: str, array: Any) -> Array:
        """A batch's rows of an entry of `obsm`, which were read as float64."""
        if isinstance(array, Csr):
            return array._replace(values=self._checked(path, array.values))  # type: ignore[arg-type]
        return torch.from_numpy(checked(array.numpy(), self._may_round[path], path, wide=path in self.wide))

    def _select(self, rows: RowNumbers | None, order: BlockShuffle) -> None:
        """Draw from exactly these rows, which may be one part of a split. Only the order's sizes are chosen anew."""
        n_obs, groups = self._source.shape[0], self.selection.groups
        self._population = population_of(n_obs, rows, self._weights, self._classes, groups)
        self._choose_sizes(replace(order, n_obs=self._population.size))

    def _choose_sizes(self, order: BlockShuffle) -> None:
        """Give the order its block and its buffer: those that were asked for, or else the defaults for such files."""
        layout = self._layout()
        if self._block_rows is not None:
            buffer_rows = whole_batches(self._buffer_rows or plain_buffer_rows(layout.row_bytes), order.batch_size)
            self._use(replace(order, block_size=min(order.n_obs, self._block_rows), buffer_size=buffer_rows))
            return
        sizes = default_sizes(layout, order.batch_size, order.world_size, self._buffer_rows)
        file_rows = self._file_rows if sizes.follow_chunks else ()
        self._use(replace(order, block_size=sizes.block, buffer_size=sizes.buffer, file_rows=file_rows))
        if order.shuffle and sizes.mixing_buffer > sizes.buffer:
            warnings.warn(
                f"These files are read in chunks of {layout.chunk_rows:,.0f} rows, so batches will mix poorly. "
                f"Pass buffer_size={min(sizes.mixing_buffer, order.n_obs + order.batch_size)} if memory allows, "
                "or convert them once with `bench prepare store=zarr_compact`.",
                stacklevel=5,
            )

    def _layout(self) -> Layout:
        population = self._population
        layout = replace(
            self._collections[X].layout(),
            n_obs=population.size,
            row_bytes=sum(collection.layout().row_bytes for collection in self._collections.values()),
            share_beside_own_group=population.share_beside_own_group,
        )
        if atlas := self._sample_of:
            n_selected = atlas.n_obs * population.size / self._source.shape[0]
            return replace(layout, n_obs=n_selected, shuffled=atlas.shuffled or layout.shuffled)
        return layout

    @property
    def _file_rows(self) -> tuple[int, ...]:
        """The files' lengths, if blocks can follow their chunks: for all rows of a lone dense matrix."""
        can_follow = self._population.is_plain and len(self._collections) == 1 and not self._source.sparse
        return tuple(self._source.lengths) if can_follow else ()

    def _use(self, order: BlockShuffle) -> None:
        self.order, self._sampler = order, Sampler(order, self._population)
        if not len(self):
            each = f" for each of {order.world_size} ranks" if order.world_size > 1 else ""
            raise InputError(
                f"drop_last=True leaves no batch of {order.batch_size:,}{each} from these {order.n_obs:,} rows. "
                "Lower batch_size, or pass drop_last=False."
            )


def _open_collections(source: AnnDataSource, selection: Selection, direct_io: bool | None) -> dict[str, Collection]:
    """`X`, and each of the extras that is a matrix on disk."""
    matrices: dict[str, Any] = {X: source} | {path: own for path, own in selection.matrices.items() if not own.is_frame}
    row_bytes = sum(matrix.row_bytes for matrix in matrices.values())
    collections = {}
    for path, matrix in matrices.items():
        columns = selection.columns if path == X else selection.columns_of(path)
        collections[path] = Collection(matrix, columns, direct_io, share=matrix.row_bytes / row_bytes)
    return collections
