"""`DirectLoader`: it checks the arguments, chooses the defaults, and keeps the position in an epoch."""

import copy
import os
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike

from bench.allocation import allowed_cpus
from bench.cells.anndata_source import AnnDataSource, Join
from bench.cells.batch import Batch
from bench.cells.files import check_same_order, file_digests, open_source
from bench.cells.frame import Frame
from bench.cells.selection import Selection, check_column, class_codes, continuous_label_warning
from bench.delivery.blocking import Delivery
from bench.delivery.choose import open_delivery
from bench.direct.arguments import rank_and_world_size, torch_world_size, training_job, whole_number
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
    split_rows,
)
from bench.direct.order.position import Passes, Position
from bench.direct.order.sampler import Sampler
from bench.direct.order.sizes import MOST_THREADS, Layout, default_sizes, plain_buffer_rows, whole_batches

type AnyPath = str | os.PathLike[str]
type Transform = Callable[[Batch], Any]


class DirectLoader:
    """Batches from .h5ad and .zarr files, read where they lie.

    A batch has `x` (CSR for sparse data), `labels` (int64, -1 where missing) and `extras` as tensors on the device,
    and `rows`, its row numbers counted through the files, as a NumPy array. It is valid for as long as it is held.

    Parameters
    ----------
    paths
        A file, folder, glob or URL, or several.
    block_size
        Consecutive rows that are read together. 1 is a true permutation. The default follows the files.
    buffer_size
        Rows that are read and shuffled together, rounded down to whole batches, and at least one.
    label
        A column of `obs`.
    categories
        The labels as text. A batch's `labels` are positions in this list. By default it holds those in the files.
    layer
        A layer, or "raw", in place of `X`.
    dense
        Make sparse batches dense, on the device.
    dtype
        The dtype of `x`, and of layers and `obsm` among the extras: torch.float32 or torch.bfloat16.
    rank, world_size
        This process's share of each epoch. The defaults come from torch.distributed, once that is set up.
    direct_io
        Whether to read past the page cache. By default, files that are too large to stay in it are.
    genes
        The genes to deliver by name, in the order of the columns.
    join
        For files whose genes differ: "inner" for the shared ones, or "outer" for all. `genes` implies "inner".
    where, rows
        The rows to keep: values for columns of `obs`, as in {"donor": ["a", "b"]}, and row numbers or a mask.
    extras
        What else to deliver, such as ["obs/age", "obsm/X_pca", "layers/spliced"].
    balance, weights
        A column of `obs` whose classes are drawn equally often, and a weight for each row of the files.
        With either, an epoch draws as many rows as are selected, with replacement.
    group_by
        A column of `obs`. Each batch holds one of its values.
    transform
        A function of each batch on the device. The loader yields what it returns.

    Attributes
    ----------
    shape
        The number of selected rows, and of genes.
    categories, extra_categories
        What the codes of `labels` stand for, and those of each categorical extra.
    routes
        How each file is read: "mmap", "pread", "gzip", "blosc", "zstd", or the slower "general".
    sampler
        Has the `set_epoch` that Lightning calls.
    """

    batch_sampler = None  # Lightning 2.6 asks for it of any validation loader that has a `sampler`.

    def __init__(
        self,
        paths: AnyPath | Iterable[AnyPath],
        batch_size: int = 1024,
        *,
        shuffle: bool = True,
        block_size: int | None = None,
        buffer_size: int | None = None,
        seed: int = 0,
        label: str | None = None,
        layer: str | None = None,
        device: str | torch.device = "cpu",
        threads: int | None = None,
        drop_last: bool = False,
        dense: bool = False,
        dtype: torch.dtype = torch.float32,
        categories: Sequence[str] | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        direct_io: bool | None = None,
        genes: Iterable[str] | None = None,
        join: Join = None,
        where: Mapping[str, Any] | None = None,
        rows: ArrayLike | None = None,
        extras: Iterable[str] = (),
        balance: str | None = None,
        weights: ArrayLike | None = None,
        group_by: str | None = None,
        transform: Transform | None = None,
    ) -> None:
        self._given_rank, self._follows_torch = rank, world_size is None
        self._rank, world_size = rank_and_world_size(rank, world_size)
        self.threads = whole_number("threads", threads, default=min(len(allowed_cpus()), MOST_THREADS))
        batch_size = whole_number("batch_size", batch_size, default=1024)
        seed = whole_number("seed", seed, default=0, least=0)
        self._block_rows = None if block_size is None else whole_number("block_size", block_size, default=1)
        self._buffer_rows = None if buffer_size is None else whole_number("buffer_size", buffer_size, default=1)
        self._device, self._dtype, self.transform = torch.device(device), dtype, transform
        if self._device.type == "cuda" and not torch.cuda.is_available():
            raise ValueError(f'device="{device}" needs a GPU, and torch finds none. Pass device="cpu".')
        if dtype not in (torch.float32, torch.bfloat16):
            raise ValueError(f"dtype={dtype!r} should be torch.float32 or torch.bfloat16.")
        if join not in (None, "inner", "outer"):
            raise ValueError(f'join={join!r} should be "inner" or "outer".')
        if not shuffle and (balance is not None or weights is not None):
            raise ValueError("balance= and weights= draw rows at random, so they need shuffle=True.")
        job = training_job(genes, where, extras, balance, group_by)

        patterns = list(map(str, [paths] if isinstance(paths, str | os.PathLike) else paths))
        self._source = source = open_source(patterns, layer, label, join or (None if genes is None else "inner"))
        self._selection = selection = Selection(source, job)
        selection.check()
        if categories is not None and source.labels is not None:
            source.labels = source.labels.set_categories([str(name) for name in categories])
        elif warning := continuous_label_warning(source):
            warnings.warn(warning, stacklevel=2)
        self.categories: tuple[str, ...] = () if source.labels is None else tuple(source.labels.categories)
        self.extra_categories = selection.extra_categories

        self._collections = _open_collections(source, selection, direct_io)
        self.routes = self._collections[X].routes
        any_sparse = any(collection.source.sparse for collection in self._collections.values())
        self._output = "dense" if dense and any_sparse else "native"
        self._weights = checked_weights(weights, source.shape[0])
        own_rows = checked_rows(rows, selection.mask, source.shape[0])
        if own_rows is not None and shuffle:
            own_rows.sort()  # Blocks are then rows that lie together.
        self._select(own_rows, BlockShuffle(0, batch_size, 1, batch_size, shuffle, drop_last, seed, world_size))

    def _select(self, rows: RowNumbers | None, plan: BlockShuffle) -> None:
        """Draw from these rows, from the first epoch on. Only the plan's sizes are chosen anew."""
        selection = self._selection
        self._population = population_of(
            self._source.shape[0], rows, self._weights, selection.classes, selection.groups
        )
        self.shape = (self._population.size, len(selection.genes))
        self.sampler = Passes()
        self._choose_sizes(replace(plan, n_obs=self._population.size), self._layout())

    def _layout(self) -> Layout:
        layout, population = self._collections[X].layout(), self._population
        row_bytes = sum(collection.layout().row_bytes for collection in self._collections.values())
        beside = population.share_beside_own_group
        return replace(layout, n_obs=population.size, row_bytes=row_bytes, share_beside_own_group=beside)

    def _choose_sizes(self, plan: BlockShuffle, layout: Layout) -> None:
        """Give the plan its block and its buffer: those that were asked for, or else the defaults for such files."""
        if self._block_rows is not None:
            buffer_rows = whole_batches(self._buffer_rows or plain_buffer_rows(layout.row_bytes), plan.batch_size)
            self._use(replace(plan, block_size=min(plan.n_obs, self._block_rows), buffer_size=buffer_rows))
            return
        sizes = default_sizes(layout, plan.batch_size, plan.world_size, self._buffer_rows)
        file_rows = self._file_rows if sizes.follow_chunks else ()
        self._use(replace(plan, block_size=sizes.block, buffer_size=sizes.buffer, file_rows=file_rows))
        if plan.shuffle and sizes.mixing_buffer > sizes.buffer:
            warnings.warn(
                f"These files are read in chunks of {layout.chunk_rows:,.0f} rows, so batches will mix poorly. "
                f"Pass buffer_size={min(sizes.mixing_buffer, plan.n_obs + plan.batch_size)} if memory allows, "
                "or convert them once with `bench prepare store=zarr_compact`.",
                stacklevel=4,
            )

    @property
    def _file_rows(self) -> tuple[int, ...]:
        """The files' lengths, if blocks can follow their chunks: for all rows of a lone dense matrix."""
        can_follow = self._population.is_plain and len(self._collections) == 1 and not self._source.sparse
        return tuple(self._source.lengths) if can_follow else ()

    def _use(self, plan: BlockShuffle) -> None:
        self._plan, self._batch_rows = plan, Sampler(plan, self._population)
        self.block_size, self.buffer_size = plan.block_size, plan.buffer_size

    def _follow_torch(self) -> None:
        """Take this process's share anew if the ranks have changed. Lightning sets them up after the loader is made."""
        if not self._follows_torch or self._plan.world_size == torch_world_size():
            return
        position = self.sampler.position
        if position.batches and not position.begun:
            raise ValueError(f"The state was saved with world_size={self._plan.world_size}. Resume with the same.")
        self._rank, world_size = rank_and_world_size(self._given_rank, None)
        self.sampler.position = self.sampler.start_pass(len(self._batch_rows))
        self._choose_sizes(replace(self._plan, world_size=world_size), self._layout())

    @cached_property
    def _delivery(self) -> Delivery:
        """Made at the first pass, since a script may choose its GPU after it has made the loader."""
        return open_delivery(self._device, self._output, with_labels=True, dtype=self._dtype)

    @cached_property
    def _feeds(self) -> dict[str, Feed]:
        on_gpu = self._device.type == "cuda"
        gpu = str(self._delivery.device.torch_device) if on_gpu else None
        return _feeds_of(self._collections, narrow=on_gpu, pinned_for=gpu)

    @property
    def direct_io(self) -> bool:
        """Whether files are read past the page cache. It turns False if their file system refuses that."""
        return self._collections[X].direct_io

    @property
    def var_names(self) -> pd.Index:
        """The genes of a batch's columns."""
        return pd.Index(self._selection.genes)

    @cached_property
    def obs(self) -> pd.DataFrame:
        """All of `obs`, with a line for each row of the files, selected or not. It is read when it is first used."""
        return Frame(self._source.paths, self._source.lengths, "obs").to_pandas()

    @property
    def rows(self) -> np.ndarray:
        """The numbers of the selected rows."""
        return self._population.row_numbers(np.arange(self._population.size))

    def split(self, *shares: float, by: str | None = None, seed: int = 0) -> list[Self]:
        """Loaders like this one, with about these shares of its rows. No two have the same value in the column `by`."""
        if by is not None:
            check_column(self._source, by, "split")
        units = None if by is None else class_codes(self._source.column(by))
        parts = []
        for rows in split_rows(self.rows.astype(row_dtype(self._source.shape[0])), shares, units, seed):
            parts.append(copy.copy(self))
            parts[-1]._select(rows, replace(self._plan, file_rows=()))
        return parts

    def __len__(self) -> int:
        """The batches in an epoch, which are equally many on all ranks."""
        self._follow_torch()
        return len(self._batch_rows)

    def __iter__(self) -> Iterator[Any]:
        """The batches of one epoch. Once a pass has given all its batches, the next pass is the next epoch."""
        self._collections[X].check_unchanged(remote_too=True)
        return self._batches(self.sampler.start_pass(len(self)))

    def _batches(self, position: Position) -> Iterator[Any]:
        position.begun, process = True, os.getpid()
        with (
            closing(self._on_host(self._feeds, position.epoch, position.batches)) as on_host,
            closing(self._delivery.deliver(on_host)) as delivered,
        ):
            for on_device in delivered:
                position.batches += 1
                batch = Batch(on_device.x, on_device.rows, on_device.labels, on_device.extras or None)
                yield batch if self.transform is None else self.transform(batch)
                if os.getpid() != process:
                    raise RuntimeError("This pass began before a fork, which leaves its threads behind. Begin another.")
        position.epoch += 1
        position.batches = 0
        position.begun = False

    def _on_host(self, feeds: Mapping[str, Feed], epoch: int, skip: int) -> Generator[Batch]:
        labels = self._source.labels
        fills = self._batch_rows.fills(epoch, self._rank, skip)
        with closing(read_batches(feeds, fills, self.threads)) as batches:
            for batch in batches:
                codes = None if labels is None else labels.codes[batch.rows].astype(np.int64)
                yield Batch(batch.x, batch.rows, codes, {**self._selection.obs_at(batch.rows), **(batch.extras or {})})

    def set_epoch(self, epoch: int) -> None:
        """Choose the order of the next pass. A position that was loaded for this same epoch is kept."""
        self.sampler.choose(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The position after the batch that was delivered last, in plain values. One rank's state serves them all."""
        position = self.sampler.position
        state = {"epoch": position.epoch, "batches": position.batches, **asdict(self._plan)}
        if file_rows := state.pop("file_rows"):
            state["file_rows"] = list(file_rows)
        if not self._population.is_plain:
            state["selection"] = self._population.digest
        if len(self._source.parts) > 1:
            state["files"] = file_digests(self._source)
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from a saved position. Sizes that were left to their defaults become the state's."""
        self._follow_torch()
        if state.get("selection") != self.state_dict().get("selection"):
            raise ValueError("The state was saved with other rows, weights or groups. Resume with the same.")
        check_same_order(state.get("files"), self._source)
        may_differ = {"block_size": not self._block_rows, "buffer_size": not self._buffer_rows, "file_rows": True}
        for name, value in asdict(self._plan).items():
            if not may_differ.get(name) and (saved := state.get(name)) != value:
                raise ValueError(f"The state was saved with {name}={saved}, not {value}. Resume with the same.")
        file_rows = tuple(state.get("file_rows", ()))
        if file_rows and file_rows != self._file_rows:
            raise ValueError("The state was saved with other files or extras. Resume with the same.")
        block_size, buffer_size = int(state["block_size"]), int(state["buffer_size"])
        self._use(replace(self._plan, block_size=block_size, buffer_size=buffer_size, file_rows=file_rows))
        self.sampler.position = Position(state["epoch"], whole_number("batches", state["batches"], default=0, least=0))

    def __getstate__(self) -> dict[str, Any]:
        """A copy, in this process or another, has its own position, buffers and streams."""
        state = {name: value for name, value in vars(self).items() if name not in ("_delivery", "_feeds")}
        return state | {"sampler": copy.deepcopy(self.sampler)}


def size_for_atlas(loader: DirectLoader, n_obs: float, *, shuffled: bool) -> None:
    """Give a loader over a sample the default sizes that it would have over `n_obs` such rows.

    `shuffled` says that its files are one shuffled store, which copies of a collection's parts no longer show.
    """
    layout = loader._layout()
    n_selected = n_obs * layout.n_obs / loader._source.shape[0]
    loader._choose_sizes(loader._plan, replace(layout, n_obs=n_selected, shuffled=shuffled or layout.shuffled))


def epochs_on_host(loader: DirectLoader, *, narrow: bool, pinned_for: str | None) -> Callable[[int], Iterator[Batch]]:
    """A function that gives an epoch's batches on the host, so that the harness can deliver them like any loader's."""
    feeds = _feeds_of(loader._collections, narrow=narrow, pinned_for=pinned_for)

    def batches(epoch: int) -> Iterator[Batch]:
        loader._collections[X].check_unchanged(remote_too=True)
        return loader._on_host(feeds, epoch, skip=0)

    return batches


def _open_collections(source: AnnDataSource, selection: Selection, direct_io: bool | None) -> dict[str, Collection]:
    """`X`, and each of the extras that is a matrix."""
    matrices: dict[str, Any] = {X: source, **selection.matrices}
    row_bytes = sum(matrix.row_bytes for matrix in matrices.values())
    collections = {}
    for path, matrix in matrices.items():
        columns = selection.columns if path == X else selection.columns_of(path)
        collections[path] = Collection(matrix, columns, direct_io, share=matrix.row_bytes / row_bytes)
    return collections


def _feeds_of(collections: Mapping[str, Collection], *, narrow: bool, pinned_for: str | None) -> dict[str, Feed]:
    return {
        path: Feed(collection, Buffers(collection.source, collection.width, narrow=narrow, pinned_for=pinned_for))
        for path, collection in collections.items()
    }
