"""`HostLoader`: an epoch's batches on the host. `DirectLoader` and the harness each bring them to a device."""

import copy
import hashlib
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import asdict, fields, replace
from functools import cached_property, partial
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from bench.allocation import cpus_of_rank
from bench.cells.atlas import Atlas
from bench.cells.batch import Batch
from bench.cells.errors import InputError
from bench.cells.job import TOTAL, Columns, TrainingJob, names_of
from bench.cells.selection import Selection, check_column
from bench.cells.values import row_dtype
from bench.direct.fill.buffers import Buffers
from bench.direct.fill.collection import Collection
from bench.direct.fill.extras import Extras
from bench.direct.fill.kept import CACHE_CURE, Kept
from bench.direct.fill.pipeline import X, read_batches
from bench.direct.order.block_shuffle import BlockShuffle, Fill
from bench.direct.order.population import (
    Population,
    RowNumbers,
    checked_rows,
    checked_weights,
    population_of,
    split_rows,
)
from bench.direct.order.sampler import Batches, OwnBatches, Sampler
from bench.direct.order.sizes import MOST_THREADS
from bench.direct.sizing import Sizing, Whole
from bench.direct.state import STATE_VERSION, Position, cells_digest, check_same_order, file_digests

# Given the epoch, the rank, the batches to skip, and perhaps a position's `earlier`.
ReadEpoch: TypeAlias = Callable[..., Generator[Batch]]
Stages: TypeAlias = Sequence[Mapping[str, Any]]

_MOST_DECODINGS = 8
_STAGE_BIT = 48  # Each stage of an epoch has a shuffle of its own.


class HostLoader:
    """Opened files, the rows to draw from them, and their order. It has no position, and never changes.

    The arguments are those of `DirectLoader`, after its checks. With `sample_of`, the default sizes are those that
    the whole atlas would get, and so is `in_memory`. `memory_bytes` is this rank's share, if the caller knows it.

    Rows come and go as positions in the atlas. Only the order and the readers count them through the files.

    Attributes
    ----------
    selection
        The job's rows and extras, in the atlas `source`. It has the job's genes already.
    order
        The sizes of batches, blocks and buffers, the seed, and the number of ranks.
    """

    def __init__(
        self,
        source: Atlas,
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
        in_memory: bool | None = None,
        sample_of: Whole | None = None,
        memory_bytes: int | None = None,
    ) -> None:
        self._threads = threads
        self.source = source
        self.selection = Selection(source, job, extra_categories)
        self.selection.check()
        self.extras = Extras(self.selection)
        self._collections = _open_collections(self.selection, self.extras.may_round, direct_io)
        self._sizing = Sizing(self._collections, block_size, buffer_size, sample_of)
        self._own = None if batches is None else OwnBatches(batches, source.shape[0])
        self._weights, self._classes = checked_weights(weights, source.shape[0]), self.selection.classes
        self._groups = self.selection.groups
        self._whole: Self | None = None  # For a held-out part, the loader that it was split from.
        own_rows = checked_rows(rows, self.selection.mask, source.shape[0])
        scale = sample_of.n_obs / source.shape[0] if sample_of else 1
        self._select(own_rows, BlockShuffle(0, batch_size, 1, batch_size, shuffle, drop_last, seed, world_size))
        self._kept = Kept(in_memory, self._collections, self._population.rows, direct_io, scale, memory_bytes)

    def length(self, epoch: int) -> int:
        """The batches in an epoch, which are equally many on all ranks."""
        return self._own.length(epoch, self.order) if self._own else len(self._sampler)

    @property
    def threads(self) -> int:
        return self._threads or min(cpus_of_rank(self.order.world_size), MOST_THREADS)

    def may_be_uneven(self, left: int) -> bool:
        """Whether the ranks' batches may differ in length, in the step that has so many after it."""
        return self.order.world_size > 1 and (left < 2 or self._own is not None or self._groups is not None)

    @property
    def selection_digest(self) -> str:
        return self._population.digest

    @property
    def has_own_batches(self) -> bool:
        return self._own is not None

    @property
    def epochs_differ(self) -> bool:
        return self._own.vary if self._own else self.order.shuffle

    @property
    def rows(self) -> NDArray[np.int64]:
        """The numbers of the selected rows."""
        return self.source.from_files(self._population.row_numbers(np.arange(self._population.size)))

    @property
    def routes(self) -> tuple[str, ...]:
        return self._collections[X].routes

    @property
    def direct_io(self) -> bool:
        return self._collections[X].direct_io

    @property
    def in_memory(self) -> bool:
        """Whether rows are kept for later epochs. Raises if that was asked for, and they do not fit."""
        return self._kept.in_memory(self.order.world_size)

    @property
    def in_cache(self) -> bool:
        return self._kept.in_cache

    @property
    def kept_bytes(self) -> int:
        return self._kept.n_bytes if self.in_memory or self.in_cache else 0

    def slow_chunks_warning(self) -> str | None:
        """A warning if a good shuffle means decoding the same values many times in every epoch."""
        layout, order = self._sizing.layout(self._population), self.order
        csc_rows = max((part.n_obs for part in self.source.parts if part.layout == "csc"), default=0)
        unit = max(csc_rows, layout.chunk_rows * layout.compressed)
        times = min(unit / order.block_size, order.n_obs / order.buffer_size)
        if not order.shuffle or self._own or times < _MOST_DECODINGS or self.in_cache or self.in_memory:
            return None
        cause = "A CSC file must be read whole" if unit == csc_rows else f"These files have chunks of {unit:,.0f} rows"
        return f"{cause}, so a good shuffle decodes each about {times:,.0f} times in an epoch. {CACHE_CURE}"

    @property
    def has_sparse(self) -> bool:
        """Whether `x` or any of the extras is sparse."""
        return any(collection.source.sparse for collection in self._collections.values())

    def reader(self, *, narrow: bool, pinned_for: str | None) -> ReadEpoch:
        """A function that starts an epoch. It keeps its buffers from one epoch to the next.

        `narrow` leaves values and indices as narrow as they are stored. `pinned_for` names the GPU that reads them.
        """
        matrices = {}
        for path, own in self._collections.items():
            options = {"narrow_values": narrow, "narrow_indices": narrow}
            matrices[path] = own, Buffers(own.source, own.width, own.dtype, pinned_for=pinned_for, **options)
        return partial(self._batches, matrices)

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
        part._kept = self._kept.for_rows(self.source.in_files(np.asarray(rows)))
        if in_order:
            part._groups, part.order = None, replace(part.order, shuffle=False, world_size=1)
        return part._with_rows(np.sort(rows) if in_order else rows)

    def _with_rows(self, rows: ArrayLike) -> Self:
        part = copy.copy(self)
        part._select(np.asarray(rows, row_dtype(self.source.shape[0])), self.order)
        return part

    def for_ranks(self, world_size: int) -> Self:
        changed = copy.copy(self)
        changed._use(self._sizing.sized(replace(self.order, world_size=world_size), self._population))
        return changed

    def state(self, epoch: int, batches: int) -> dict[str, Any]:
        """A position, and all else that decides the batches from there on, in plain values."""
        state = {"version": STATE_VERSION, "epoch": epoch, "batches": batches, **_as_saved(self.order)}
        if self._blocks_digest:
            state["blocks"] = self._blocks_digest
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

    def resumed(self, state: Mapping[str, Any]) -> tuple[Self, Position]:
        """A copy that goes on from the loader whose `state` this is, and where it stands.

        With the same ranks and batch size it gives the same batches, and default sizes become the state's.
        """
        if self._whole and state.get("draws_as_whole"):
            return self._whole.for_ranks(self.order.world_size)._with_rows(self.rows).resumed(state)
        saved = self._as_saved_in(state)
        at = Position(
            state["epoch"], state["batches"], state.get("turn"), loaded=state, earlier=state.get("earlier", ())
        )
        if (saved.order.world_size, saved.order.batch_size) == (self.order.world_size, self.order.batch_size):
            return saved, at
        if self._own:  # The ranks take them in turn, so it goes back to the start of a turn.
            at.batches = at.batches * saved.order.world_size // self.order.world_size
        elif at.batches or at.earlier:
            at.earlier = [*at.earlier, _as_saved(saved.order) | {"left": max(0, len(saved._sampler) - at.batches)}]
            at.batches = len(self._sampler) - len(self._rest(at.shuffle, at.earlier))
        at.moved = at.batches - state["batches"]
        return self, at

    def _as_saved_in(self, state: Mapping[str, Any]) -> Self:
        """A copy with the state's order. Raises unless that is an order of the same cells."""
        if state.get("selection") != self.state(state["epoch"], state["batches"]).get("selection"):
            raise InputError("The state was saved with other rows, weights, groups or batches. Resume with the same.")
        check_same_order(state.get("files"), self.source)
        must_agree = ["n_obs", "shuffle", "drop_last", "seed"]
        if all(state.get(name) == getattr(self.order, name) for name in ("world_size", "batch_size")):
            asked = {"block_size": self._sizing.block_rows, "buffer_size": self._sizing.buffer_rows}
            must_agree += filter(asked.get, asked)
        for name in must_agree:
            if (saved := state.get(name)) != (value := getattr(self.order, name)):
                raise InputError(f"The state was saved with {name}={saved}, not {value}. Resume with the same.")
        if state["cells"] not in (None, self._cells_digest):
            raise InputError("The state was saved on other cells. Resume with the same files and layer.")
        order, changed = _as_order(state), copy.copy(self)
        if not self._collections[X].has_csc:
            order = replace(order, counts_csc_rows=None)
        is_lone_dense = len(self._collections) == 1 and not self.source.sparse
        if order.file_rows in ((), tuple(part.n_obs for part in self.source.parts) * is_lone_dense):
            changed._use(order)
            if changed._blocks_digest == state.get("blocks"):
                return changed
        raise InputError("The state was saved with other files or extras. Resume with the same.")

    def _rest(self, epoch: int, earlier: Stages) -> Sampler:
        """Of what these stages have left of an epoch, in today's order."""
        first, *later = *map(_as_order, earlier), self.order
        sampler = self._sampler_of(first, self._population)
        for number, (stage, order) in enumerate(zip(earlier, later, strict=True)):
            population, count = sampler.remaining(epoch + (number << _STAGE_BIT), stage["left"])
            sampler = self._sampler_of_some(replace(order, n_obs=0, file_rows=()), population, count)
        return sampler

    def _sampler_of_some(self, order: BlockShuffle, population: Population, count: int) -> Sampler:
        """All ranks need equally many batches. Of very few rows, that may take leaving out fewer than one for each."""
        for kept in range(count, 0, -1):
            is_whole = kept == count or population.weights is not None
            some = population if is_whole else population.only(np.arange(kept))
            with suppress(InputError):
                return self._sampler_of(replace(order, n_obs=kept), some)
        return Sampler(order, Population(0))

    def _sampler_of(self, order: BlockShuffle, population: Population) -> Sampler:
        return Sampler(order, population, self._sizing.block_edges(order, population))

    @property
    def _blocks_digest(self) -> str | None:
        edges = self._sampler.block_edges
        return None if edges is None else hashlib.sha256(edges.data).hexdigest()[:16]

    def _batches(
        self, matrices: Mapping[str, tuple[Collection, Buffers]], epoch: int, rank: int, skip: int, earlier: Stages = ()
    ) -> Generator[Batch]:
        self._kept.begin_pass(self.order.world_size)
        fills: Iterable[Fill]
        if self._own:
            listed = self._own.fills(epoch, self.order, rank, skip)
            fills, next_rows = (replace(fill, rows=self.source.in_files(fill.rows)) for fill in listed), None
        else:
            sampler = self._rest(epoch, earlier) if earlier else self._sampler
            epoch, skip = epoch + (len(earlier) << _STAGE_BIT), skip - len(self._sampler) + len(sampler)
            if skip >= len(sampler):
                return
            fills, next_rows = sampler.fills(epoch, rank, skip), sampler.next_rows(epoch)
        packs = self._sizing.packs(self.order)
        with closing(read_batches(matrices, fills, self.threads, self._kept, next_rows, packs=packs)) as batches:
            yield from map(self._finished, batches)

    def _finished(self, batch: Batch) -> Batch:
        batch.rows = self.source.from_files(batch.rows)
        return self.extras.added_to(batch)

    def _select(self, rows: RowNumbers | None, order: BlockShuffle) -> None:
        """Draw from exactly these rows, which may be one part of a split. Only the order's sizes are chosen anew."""
        atlas, file_rows = self.source, self.source.file_rows
        if file_rows is not None and rows is None:
            rows = np.arange(len(atlas), dtype=file_rows.dtype)
        if rows is not None and order.shuffle:  # Blocks are then rows that lie together.
            rows = np.sort(rows) if file_rows is None else rows[np.argsort(file_rows[rows], kind="stable")]
        self._population = population_of(len(atlas), rows, self._weights, self._classes, self._groups)
        if file_rows is not None:
            self._population = replace(self._population, rows=file_rows[rows])
        self._use(self._sizing.sized(replace(order, n_obs=self._population.size), self._population))

    def _use(self, order: BlockShuffle) -> None:
        self.order = order
        self._sampler = self._sampler_of(order, self._population)
        if not self._own and not len(self._sampler):
            each = f" for each of {order.world_size} ranks" if order.world_size > 1 else ""
            raise InputError(
                f"drop_last=True leaves no batch of {order.batch_size:,}{each} from these {order.n_obs:,} rows. "
                "Lower batch_size, or pass drop_last=False."
            )


def _as_saved(order: BlockShuffle) -> dict[str, Any]:
    given = {name: own for name, own in asdict(order).items() if own not in ((), None)}
    return {name: list(own) if isinstance(own, tuple) else own for name, own in given.items()}


def _as_order(saved: Mapping[str, Any]) -> BlockShuffle:
    values = {field.name: saved[field.name] for field in fields(BlockShuffle) if field.name in saved}
    values |= {name: tuple(saved.get(name, ())) for name in ("file_rows", "block_values")}
    return BlockShuffle(**values)


def _open_collections(selection: Selection, wide: Sequence[str], direct_io: bool | None) -> dict[str, Collection]:
    """`X`, and each of the extras that is a matrix on disk. Those that are `wide` are read as float64."""
    matrices: dict[str, Any] = {X: selection.source}
    matrices |= {path: matrix for path, matrix in selection.matrices.items() if not matrix.is_frame}
    n_values = sum(matrix.stored_per_row for matrix in matrices.values())
    collections = {}
    for path, matrix in matrices.items():
        collections[path] = Collection(
            matrix,
            direct_io,
            share=matrix.stored_per_row / n_values if n_values else 1,
            dtype=np.dtype(np.float64 if path in wide else np.float32),
            with_totals=path == X and TOTAL in selection.job.extras,
        )
    return collections
