"""`HostLoader`: an epoch's batches on the host. `DirectLoader` and the harness each bring them to a device."""

import copy
import warnings
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from bench.allocation import allowed_cpus
from bench.cells.anndata_source import AnnDataSource
from bench.cells.batch import Batch
from bench.cells.errors import InputError
from bench.cells.files import cells_digest, check_same_order, file_digests
from bench.cells.job import TOTAL, Columns, TrainingJob, names_of
from bench.cells.selection import Selection, check_column
from bench.direct.fill.buffers import Buffers
from bench.direct.fill.collection import Collection
from bench.direct.fill.extras import Extras
from bench.direct.fill.pipeline import Feed, X, read_batches
from bench.direct.order.block_shuffle import BlockShuffle
from bench.direct.order.own_batches import Batches, OwnBatches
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
        The job's genes, rows and extras, in the files of `source`.
    order
        The sizes of batches, blocks and buffers, the seed, and the number of ranks.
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
        batches: Batches | None = None,
        sample_of: Atlas | None = None,
    ) -> None:
        self.threads = threads or min(len(allowed_cpus()), MOST_THREADS)
        self._block_rows, self._buffer_rows, self._sample_of = block_size, buffer_size, sample_of
        self.source = source
        self.selection = Selection(source, job, extra_categories)
        self.selection.check()
        self._collections = _open_collections(source, self.selection, direct_io)
        self.extras = Extras(self.selection)
        self._own = None if batches is None else OwnBatches(batches, source.shape[0])
        self._weights, self._classes = checked_weights(weights, source.shape[0]), self.selection.classes
        self._groups = self.selection.groups
        self._whole: Self | None = None  # For a held-out part, the loader that it was split from.
        own_rows = checked_rows(rows, self.selection.mask, source.shape[0])
        if own_rows is not None and shuffle:
            own_rows.sort()  # Blocks are then rows that lie together.
        self._select(own_rows, BlockShuffle(0, batch_size, 1, batch_size, shuffle, drop_last, seed, world_size))

    def length(self, epoch: int) -> int:
        """The batches in an epoch, which are equally many on all ranks."""
        return self._own.length(epoch, self.order) if self._own else len(self._sampler)

    @property
    def has_own_batches(self) -> bool:
        return self._own is not None

    @property
    def epochs_differ(self) -> bool:
        return self._own.vary if self._own else self.order.shuffle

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
            wide = path in self.extras.may_round
            buffers = Buffers(collection.source, collection.width, pinned_for, narrow=narrow, wide=wide)
            feeds[path] = Feed(collection, buffers, with_totals=path == X and TOTAL in self.selection.job.extras)
        return lambda epoch, rank, skip: self._batches(feeds, epoch, rank, skip)

    def check_unchanged(self) -> None:
        """Raise if a file has changed since it was opened. Call it before each epoch."""
        self._collections[X].check_unchanged(remote_too=True)

    def split(self, shares: Sequence[float], by: Columns | None, seed: int) -> list[Self]:
        if self._own:
            raise InputError(
                "A loader with batches= cannot be split. Make one for each part, with that part's batches."
            )
        for name in names_of(by):
            check_column(self.source, name, "split")
        units = None if by is None else self.selection.combinations(by)
        first, *held_out = split_rows(self.rows.astype(row_dtype(self.source.shape[0])), shares, units, seed)
        return [self._with_rows(first), *(self.each_once(rows, in_order=False) for rows in held_out)]

    def each_once(self, rows: ArrayLike, *, in_order: bool) -> Self:
        """A loader like this one that gives each of these rows once. `in_order`, it gives them all, on any rank."""
        part = copy.copy(self)
        part._weights, part._classes, part._own, part._whole = None, None, None, self._whole or self
        part.order = replace(self.order, drop_last=False)
        if in_order:
            part._groups, part.order = None, replace(part.order, shuffle=False, world_size=1)
        return part._with_rows(np.sort(rows) if in_order else rows)

    def _with_rows(self, rows: ArrayLike) -> Self:
        part = copy.copy(self)
        part._select(np.asarray(rows, row_dtype(self.source.shape[0])), replace(self.order, file_rows=()))
        return part

    def for_ranks(self, world_size: int) -> Self:
        changed = copy.copy(self)
        changed._choose_sizes(replace(self.order, world_size=world_size))
        return changed

    def state(self, epoch: int, batches: int) -> dict[str, Any]:
        """A position, and all else that decides the batches from there on, in plain values."""
        state = {"epoch": epoch, "batches": batches, **asdict(self.order)}
        if file_rows := state.pop("file_rows"):
            state["file_rows"] = list(file_rows)
        if self._own:  # A function is not asked for an epoch that has not begun, and may never.
            state["selection"] = self._own.of(epoch).digest if batches or not self._own.vary else "batches"
        elif not self._population.is_plain:
            state["selection"] = self._population.digest
        if len(self.source.parts) > 1:
            state["files"] = file_digests(self.source)
        return state | {"cells": self._cells_digest}

    @cached_property
    def _cells_digest(self) -> str:
        return cells_digest(self.source)

    def resumed(self, state: Mapping[str, Any]) -> Self:
        """A copy that gives the batches of the loader whose `state` this is. Default sizes become the state's."""
        if self._whole and "cells" not in state:  # In the release that saved it, a held-out part drew as the whole did.
            return self._whole.for_ranks(self.order.world_size)._with_rows(self.rows).resumed(state)
        if state.get("selection") != self.state(state["epoch"], state["batches"]).get("selection"):
            raise InputError("The state was saved with other rows, weights, groups or batches. Resume with the same.")
        check_same_order(state.get("files"), self.source)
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
        fills = self._own.fills(epoch, self.order, rank, skip) if self._own else self._sampler.fills(epoch, rank, skip)
        with closing(read_batches(feeds, fills, self.threads)) as batches:
            yield from map(self.extras.added_to, batches)

    def _select(self, rows: RowNumbers | None, order: BlockShuffle) -> None:
        """Draw from exactly these rows, which may be one part of a split. Only the order's sizes are chosen anew."""
        self._population = population_of(self.source.shape[0], rows, self._weights, self._classes, self._groups)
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
        if order.shuffle and not self._own and sizes.mixing_buffer > sizes.buffer:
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
            n_selected = atlas.n_obs * population.size / self.source.shape[0]
            return replace(layout, n_obs=n_selected, shuffled=atlas.shuffled or layout.shuffled)
        return layout

    @property
    def _file_rows(self) -> tuple[int, ...]:
        """The files' lengths, if blocks can follow their chunks: for all rows of a lone dense matrix."""
        can_follow = (
            self._population.is_plain and not self._own and len(self._collections) == 1 and not self.source.sparse
        )
        return tuple(self.source.lengths) if can_follow else ()

    def _use(self, order: BlockShuffle) -> None:
        self.order, self._sampler = order, Sampler(order, self._population)
        if not self._own and not len(self._sampler):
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
