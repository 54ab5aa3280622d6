"""`DirectLoader`: it checks the arguments, keeps the position in an epoch, and brings the batches to a device."""

import copy
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NoReturn, Self, TypeAlias

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike

from bench.cells.atlas import Atlas
from bench.cells.batch import Batch
from bench.cells.errors import InputError
from bench.cells.opening import Paths
from bench.cells.part import Join
from bench.cells.selection import continuous_label_warning
from bench.delivery.choose import open_delivery
from bench.delivery.pool import is_collecting
from bench.delivery.transfer import Delivery
from bench.direct.arguments import (
    atlas_of,
    categories_of_extras,
    columns_of,
    rank_and_world_size,
    training_job,
    whole_number,
)
from bench.direct.host import HostLoader, ReadEpoch
from bench.direct.order.population import checked_rows
from bench.direct.order.sampler import Batches
from bench.direct.state import Passes, Position, upgrade
from bench.direct.trainers import announced_pass, check_ranks_agree, has_other_ranks, is_called_from

Transform: TypeAlias = Callable[[Batch], Any]

_FOR_TRANSFORMERS = "bench.direct.trainers.transformers.DirectTrainer"


class DirectLoader:
    """Batches from .h5ad and .zarr files, read where they lie.

    A batch has `x` (CSR for sparse data), `labels` (int64, -1 where missing) and `extras` as tensors on the device,
    and `rows`, its cells' positions in `obs`, as a NumPy array. It is valid for as long as it is held.

    Parameters
    ----------
    paths
        An `Atlas`, or what one is made from: a file, folder, glob, URL or backed AnnData, or several.
    block_size
        Consecutive rows that are read together. 1 is a true permutation. The default follows the files.
    buffer_size
        Rows that are read and shuffled together, rounded down to whole batches, and at least one.
    label
        A column of `obs`.
    categories
        The labels as text. A batch's `labels` are positions in this list. By default it holds those in the files.
    extra_categories
        The same for extras from `obs`, by their paths. A value that is not in its list gets the code -1.
    dense
        Make sparse batches dense, on the device.
    dtype
        The dtype of `x`, and of layers and `obsm` among the extras: torch.float32 or torch.bfloat16.
    rank, world_size
        This process's share of each epoch. The defaults come from torch.distributed, once that is set up.
    direct_io
        Whether to read past the page cache. By default, files that are too large to stay in it are.
    in_memory
        Whether to keep the rows as they are read, so that later epochs read no file. It never changes the batches.
        By default they are kept if that is quicker and they fit in half of the job's memory, once for all the ranks
        of a host. If the `Atlas` has a `cache`, they are kept there, unless this is True.
    genes, join, layer
        As for an `Atlas`. If one is given, `genes` chooses among its genes.
    where, rows
        The rows to keep: values for columns of `obs`, as in {"donor": ["a", "b"]}, and row numbers or a mask.
    extras
        What else to deliver, such as ["obs/age", "obsm/X_pca", "layers/spliced", "mod/protein"], and "total":
        the sum of each row over all the genes of its file.
    balance, weights
        Columns of `obs` whose classes are drawn equally often, and a weight for each row of `obs`.
        With either, an epoch draws as many rows as are selected, with replacement.
    group_by
        A column of `obs`, or several. Each batch holds one of their values or combinations.
    batches
        The user's own batches: a list of arrays of row numbers, or a function from the epoch to such a list.
    transform
        A function of each batch on the device. The loader yields what it returns.

    Attributes
    ----------
    shape
        The number of selected rows, and of genes.
    categories, extra_categories
        What the codes of `labels` stand for, and those of each categorical extra.
    extra_columns
        The names of the columns of each extra that is a data frame.
    routes
        How each file is read: "mmap", "pread", a codec's name such as "gzip", "csc", or the slower "general".
    sampler
        Has the `set_epoch` that Lightning calls.
    host
        Gives the same batches on the host.
    """

    batch_sampler = None  # Lightning 2.6 asks for it of any validation loader that has a `sampler`.

    def __init__(
        self,
        paths: Atlas | Paths,
        batch_size: int = 1024,
        *,
        shuffle: bool = True,
        block_size: int | None = None,
        buffer_size: int | None = None,
        seed: int = 0,
        label: str | None = None,
        layer: str | Sequence[str] | None = None,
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
        balance: str | Sequence[str] | None = None,
        weights: ArrayLike | None = None,
        group_by: str | Sequence[str] | None = None,
        transform: Transform | None = None,
        extra_categories: Mapping[str, Sequence[str]] | None = None,
        batches: Batches | None = None,
        in_memory: bool | None = None,
    ) -> None:
        self._given_rank, self._follows_torch = rank, world_size is None
        self._rank, world_size = rank_and_world_size(rank, world_size)
        batch_size = whole_number("batch_size", batch_size, default=1024)
        seed = whole_number("seed", seed, default=0, least=0)
        threads = whole_number("threads", threads, default=None)
        block_size = whole_number("block_size", block_size, default=None)
        buffer_size = whole_number("buffer_size", buffer_size, default=None)
        self._device, self._dtype, self.transform = torch.device(device), dtype, transform
        if self._device.type == "cuda" and not torch.cuda.is_available():
            raise InputError(f'device="{device}" needs a GPU, and torch finds none. Pass device="cpu".')
        if dtype not in (torch.float32, torch.bfloat16):
            raise InputError(f"dtype={dtype!r} should be torch.float32 or torch.bfloat16.")
        if in_memory not in (None, True, False):
            raise InputError(f"in_memory={in_memory!r} should be True, False or None.")
        if not shuffle and (balance is not None or weights is not None):
            raise InputError("balance= and weights= draw rows at random, so they need shuffle=True.")
        choices = {"where": where or None, "rows": rows, "balance": balance, "weights": weights, "group_by": group_by}
        choices["block_size"] = block_size
        if batches is not None and (given := [name for name, value in choices.items() if value is not None]):
            raise InputError(f"batches= alone decides the rows. Leave out {given[0]}=.")
        job = training_job(where, extras, balance, group_by)

        self._source = source = atlas_of(paths, genes, join, layer, label, categories)
        if categories is None and (warning := continuous_label_warning(source)):
            warnings.warn(warning, stacklevel=2)
        self.host = HostLoader(
            source,
            job,
            batch_size,
            shuffle=shuffle,
            drop_last=drop_last,
            seed=seed,
            world_size=world_size,
            block_size=block_size,
            buffer_size=buffer_size,
            threads=threads,
            direct_io=direct_io,
            rows=rows,
            weights=weights,
            batches=batches,
            in_memory=None if in_memory is None else bool(in_memory),
            extra_categories=categories_of_extras(extra_categories or {}, job.extras),
        )
        if in_memory:
            _ = self.host.in_memory  # Raises if the rows cannot fit.
        if warning := self.host.slow_chunks_warning():
            warnings.warn(warning, stacklevel=2)
        self.categories: tuple[str, ...] = () if source.labels is None else tuple(source.labels.categories)
        self.extra_categories = self.host.selection.extra_categories
        self.extra_columns = {path: own.genes for path, own in self.host.selection.matrices.items() if own.is_frame}
        self.routes = self.host.routes
        self.sampler = Passes()
        if batches is not None and not callable(batches):
            self.host.length(0)  # Raises if the ranks cannot share them.
        self._output = "dense" if dense and self.host.has_sparse else "native"

    @property
    def shape(self) -> tuple[int, int]:
        return self.host.order.n_obs, self._source.shape[1]

    @property
    def block_size(self) -> int:
        return self.host.order.block_size

    @property
    def buffer_size(self) -> int:
        return self.host.order.buffer_size

    @property
    def threads(self) -> int:
        return self.host.threads

    @property
    def direct_io(self) -> bool:
        """Whether files are read past the page cache. It turns False if their file system refuses that."""
        return self.host.direct_io

    @property
    def in_memory(self) -> bool:
        """Whether rows are kept in memory for later epochs. It turns False if memory runs short."""
        self._follow_torch()
        return self.host.in_memory

    @property
    def in_cache(self) -> bool:
        """Whether rows are kept in the atlas's cache. It turns False if that has no room, or is removed."""
        return self.host.in_cache

    @property
    def kept_bytes(self) -> int:
        """About how much memory or cache the kept rows will take, with those of the other parts of a split."""
        self._follow_torch()
        return self.host.kept_bytes

    @property
    def var_names(self) -> pd.Index:
        """The genes of a batch's columns."""
        return self._source.var_names

    @property
    def obs(self) -> pd.DataFrame:
        """A line for every cell that the loader was given, selected or not. `obs.iloc[batch.rows]` are a batch's."""
        return self._source.obs

    @cached_property
    def atlas(self) -> Atlas:
        """Only the selected cells, in the order in which `each_once(in_order=True)` gives them."""
        return self._source[np.sort(self.rows)]

    @property
    def rows(self) -> np.ndarray:
        """The numbers of the selected rows."""
        return self.host.rows

    def split(self, *shares: float, by: str | Sequence[str] | None = None, seed: int = 0) -> list[Self]:
        """Loaders like this one, with about these shares of its rows. No two have the same values in the columns `by`.

        Only the first keeps `balance`, `weights` and `drop_last`. The others give each of their rows once.
        """
        return list(map(self._with, self.host.split(shares, columns_of("by", by), seed)))

    def each_once(self, rows: ArrayLike | None = None, *, in_order: bool = False) -> Self:
        """A loader like this one that gives each of its rows once, or each of these rows of `obs`.

        `in_order`, they come in the order of `obs`, and all of them on every rank, as predictions need them.
        """
        numbers = checked_rows(rows, None, self._source.shape[0])
        loader = self._with(self.host.each_once(self.rows if numbers is None else numbers, in_order=in_order))
        if in_order:
            loader._rank, loader._follows_torch = 0, False
        return loader

    def _with(self, host: HostLoader) -> Self:
        loader = copy.copy(self)
        loader.host, loader.sampler = host, Passes()
        vars(loader).pop("atlas", None)
        return loader

    def __len__(self) -> int:
        """The batches in the epoch of the pass that is under way, or else of the next. All ranks have equally many."""
        self._follow_torch()
        position = self.sampler.position
        return self.host.length(position.epoch + position.is_left)

    def __getitem__(self, index: object) -> NoReturn:
        raise InputError(
            "A DirectLoader is no Dataset, since it makes batches itself. Loop over it in place of a DataLoader. "
            f"Under transformers, use {_FOR_TRANSFORMERS}."
        )

    @property
    def dataset(self) -> NoReturn:
        """transformers' `Trainer` asks for it at the start. It could train, but not resume."""
        if is_called_from("transformers.trainer") and not is_called_from("bench.direct.trainers.transformers"):
            raise InputError(f"Trainer would not save this loader's position. Pass it to {_FOR_TRANSFORMERS}.")
        raise AttributeError("A DirectLoader has no dataset. Its cells are in loader.atlas.")

    def __iter__(self) -> Iterator[Any]:
        """The batches of one epoch. Each pass is the next epoch, unless `set_epoch` or a state has chosen one."""
        if torch.utils.data.get_worker_info() is not None:
            raise InputError(
                "In a DataLoader's worker, every epoch would be the same, and every worker would give every cell. "
                "Set num_workers=0, since DirectLoader has threads of its own."
            )
        self._follow_torch()
        if self.host.order.world_size > 1 and is_called_from("accelerate.data_loader"):
            raise InputError("Accelerate would share out each rank's rows again. Use the loader without a DataLoader.")
        return self._batches(self.sampler.start_pass())

    def set_epoch(self, epoch: int) -> None:
        """Choose the order of the next pass. A position that was loaded for this same epoch is kept."""
        self.sampler.choose(whole_number("epoch", epoch, default=0, least=0))

    def state_dict(self) -> dict[str, Any]:
        """The position after the batch that was delivered last, in plain values. One rank's state serves them all."""
        position = self.sampler.position
        more: dict[str, Any] = {} if position.turn is None else {"turn": position.turn}
        more |= {"earlier": copy.deepcopy(position.earlier)} if position.earlier else {}
        return self.host.state(position.epoch, position.batches) | more

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from a saved position, on any number of ranks and with any batch size."""
        self._follow_torch()
        state = upgrade(state)
        batches = whole_number("batches", state["batches"], default=0, least=0)
        host, position = self.host.resumed({**state, "batches": batches})
        self._use(host)
        self.sampler.load(position)

    def __getstate__(self) -> dict[str, Any]:
        """A copy, in this process or another, has its own position, buffers and streams."""
        state = {name: value for name, value in vars(self).items() if name not in ("_delivery", "_read_epoch")}
        return state | {"sampler": copy.deepcopy(self.sampler)}

    def _batches(self, position: Position) -> Iterator[Any]:
        if position.begun:  # Another pass was made at the same position, and has taken it.
            position = self.sampler.start_pass()
        if position.follows_short_pass and self.host.order.world_size > 1 and self.host.epochs_differ:
            raise InputError(
                "The last pass was left early, so other ranks may be in another epoch. "
                "Call loader.set_epoch(epoch) on every rank before each pass."
            )
        host, process = self.host, os.getpid()
        if self._follows_torch and has_other_ranks():
            seed = host.order.seed if host.order.shuffle and not host.has_own_batches else None
            check_ranks_agree((self._source.paths, self.shape, host.order.batch_size), seed, host.selection_digest)
        position.length = length = host.length(position.epoch)
        epoch = position.epoch if host.has_own_batches else position.shuffle
        on_host = self._read_epoch(epoch, self._rank, position.batches, position.earlier)
        delivered = self._delivery.deliver(on_host)
        try:
            with announced_pass() as announced:
                for on_device in delivered:
                    position.batches += 1
                    announced.end_of_dataloader = position.batches == length
                    announced.is_uneven = host.may_be_uneven(length - position.batches)
                    batch = Batch(on_device.x, on_device.rows, on_device.labels, on_device.extras or None)
                    yield batch if self.transform is None else self.transform(batch)
                    if os.getpid() != process:
                        raise InputError("This pass began before a fork, which left its threads behind. Begin another.")
        finally:
            position.is_left = True
            delivered.close()
            if not is_collecting():  # Or delivery's thread may still be within it.
                on_host.close()
        position.become(position.following())

    def _follow_torch(self) -> None:
        """Take this process's share anew if the ranks have changed. Lightning sets them up after the loader is made."""
        if not self._follows_torch:
            return
        self._rank, world_size = rank_and_world_size(self._given_rank, None)
        if world_size != self.host.order.world_size:
            loaded = self.sampler.start_pass().loaded
            self._use(self.host.for_ranks(world_size))
            if loaded:
                self.load_state_dict(loaded)

    def _use(self, host: HostLoader) -> None:
        self.host = host
        vars(self).pop("_read_epoch", None)

    @cached_property
    def _delivery(self) -> Delivery:
        """Made at the first pass, since a script may choose its GPU after it has made the loader."""
        return open_delivery(
            self._device, self._output, with_labels=True, dtype=self._dtype, exact=self.host.extras.wide
        )

    @cached_property
    def _read_epoch(self) -> ReadEpoch:
        on_gpu = self._device.type == "cuda"
        return self.host.reader(narrow=on_gpu, pinned_for=str(self._delivery.device.torch_device) if on_gpu else None)
