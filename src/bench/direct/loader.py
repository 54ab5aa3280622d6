"""`DirectLoader`: it checks the arguments, chooses the defaults, and keeps the position in an epoch."""

import operator
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from bench.contracts import Batch
from bench.delivery.blocking import Delivery
from bench.delivery.choose import open_delivery
from bench.direct.buffers import Buffers
from bench.direct.collection import Collection
from bench.direct.pipeline import read_batches
from bench.direct.plan import Plan
from bench.direct.sizes import MOST_THREADS, Layout, default_sizes, plain_buffer_rows, whole_batches
from bench.host import allowed_cpus

type AnyPath = str | os.PathLike[str]


@dataclass
class _Position:
    """An epoch, how many of its batches were delivered, and whether a pass over it has begun.

    Each pass gets a new one, so that an older pass that is still running cannot move the loader's position.
    """

    epoch: int
    batches: int
    begun: bool = False


class DirectLoader:
    """Batches from .h5ad and .zarr files, read where they lie.

    A batch has `x` (CSR for sparse data) and `labels` (int64, -1 where missing) as tensors on the device,
    and `rows`, its row numbers counted through the files, as a NumPy array. It is valid for as long as it is held.

    Parameters
    ----------
    paths
        A file, folder, glob or URL, or several. The files must have the same genes.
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
        The dtype of `x`: torch.float32 or torch.bfloat16.
    rank, world_size
        This process's share of each epoch. The defaults come from torch.distributed, if that is set up.
    direct_io
        Whether to read past the page cache. By default, files that are too large to stay in it are.

    Attributes
    ----------
    shape
        The number of rows in all the files, and of genes.
    categories
        The labels that are in use, as text.
    routes
        How each file is read: "mmap", "pread", "gzip", "blosc", "zstd", or the slower "general".
    """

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
    ) -> None:
        self._follows_torch = world_size is None
        self._rank, world_size = _rank_and_world_size(rank, world_size)
        self.threads = _whole_number("threads", threads, default=min(len(allowed_cpus()), MOST_THREADS))
        batch_size = _whole_number("batch_size", batch_size, default=1024)
        device = torch.device(device)
        on_gpu = device.type == "cuda"
        if on_gpu and not torch.cuda.is_available():
            raise ValueError(f'device="{device}" needs a GPU, and torch finds none. Pass device="cpu".')
        if dtype not in (torch.float32, torch.bfloat16):
            raise ValueError(f"dtype={dtype!r} should be torch.float32 or torch.bfloat16.")

        patterns = [paths] if isinstance(paths, str | os.PathLike) else paths
        self._collection = Collection([str(pattern) for pattern in patterns], layer, label, direct_io)
        source = self._collection.source
        self.shape = source.shape
        self.routes = self._collection.routes
        if categories is not None and source.labels is not None:
            source.labels = source.labels.set_categories([str(name) for name in categories])
        self.categories: tuple[str, ...] = () if source.labels is None else tuple(source.labels.categories)

        self._block_rows = None if block_size is None else _whole_number("block_size", block_size, default=1)
        self._buffer_rows = None if buffer_size is None else _whole_number("buffer_size", buffer_size, default=1)
        self._plan = Plan(
            n_obs=self.shape[0],
            batch_size=batch_size,
            block_size=1,
            buffer_size=batch_size,
            shuffle=shuffle,
            drop_last=drop_last,
            seed=_whole_number("seed", seed, default=0, least=0),
            world_size=world_size,
        )
        self._choose_sizes(self._collection.layout())

        self._buffers = Buffers(source, narrow=on_gpu, pinned=on_gpu)
        self._device = device
        self._output = "dense" if dense and source.sparse else "native"
        self._dtype = dtype
        self._position = _Position(0, 0)

    @cached_property
    def _delivery(self) -> Delivery:
        """Made at the first pass, since a script may choose its GPU after it has made the loader."""
        return open_delivery(self._device, self._output, with_labels=True, dtype=self._dtype)

    def _choose_sizes(self, layout: Layout) -> None:
        """Give the plan its block and its buffer: those that were asked for, or else the defaults for such files."""
        batch_size = self._plan.batch_size
        if self._block_rows is not None:
            buffer_rows = whole_batches(self._buffer_rows or plain_buffer_rows(layout.row_bytes), batch_size)
            self._use(replace(self._plan, block_size=min(self.shape[0], self._block_rows), buffer_size=buffer_rows))
            return
        sizes = default_sizes(layout, batch_size, self._plan.world_size, self._buffer_rows)
        file_rows = tuple(self._collection.source.lengths) if sizes.follow_chunks else ()
        self._use(replace(self._plan, block_size=sizes.block, buffer_size=sizes.buffer, file_rows=file_rows))
        if self._plan.shuffle and sizes.mixing_buffer > sizes.buffer:
            warnings.warn(
                f"These files are read in chunks of {layout.chunk_rows:,.0f} rows, so batches will mix poorly. "
                f"Pass buffer_size={min(sizes.mixing_buffer, self.shape[0] + batch_size)} if memory allows, "
                "or convert them once with `bench prepare store=zarr_compact`.",
                stacklevel=3,
            )

    def _use(self, plan: Plan) -> None:
        self._plan = plan
        self.block_size, self.buffer_size = plan.block_size, plan.buffer_size

    @property
    def direct_io(self) -> bool:
        """Whether files are read past the page cache. It turns False if their file system refuses that."""
        return self._collection.direct_io

    def __len__(self) -> int:
        """The batches in an epoch, which are equally many on all ranks."""
        return len(self._plan)

    def __iter__(self) -> Iterator[Batch]:
        """The batches of one epoch. Once a pass has given all its batches, the next pass is the next epoch."""
        if self._follows_torch and self._plan.world_size != _torch_world_size():
            raise ValueError("torch.distributed was set up after this loader was made. Make the loader after it.")
        self._collection.check_unchanged(remote_too=True)
        position = self._position
        if position.begun:  # The previous pass was left before its end, though perhaps after its last batch.
            gave_all = position.batches == len(self)
            position = _Position(position.epoch + 1 if gave_all else position.epoch, 0)
        self._position = replace(position, begun=True)
        return self._batches(self._position)

    def _batches(self, position: _Position) -> Iterator[Batch]:
        fills = self._plan.fills(position.epoch, self._rank, position.batches)
        with (
            closing(read_batches(self._collection, fills, self._buffers, self.threads)) as on_host,
            closing(self._delivery.deliver(on_host)) as delivered,
        ):
            for batch in delivered:
                position.batches += 1
                yield Batch(batch.x, batch.rows, batch.labels)
        position.epoch += 1
        position.batches = 0
        position.begun = False

    def set_epoch(self, epoch: int) -> None:
        """Choose the order of the next pass. A position that was loaded for this same epoch is kept."""
        if _whole_number("epoch", epoch, default=0, least=0) != self._position.epoch or self._position.begun:
            self._position = _Position(operator.index(epoch), 0)

    def state_dict(self) -> dict[str, Any]:
        """The position after the batch that was delivered last, in plain numbers. One rank's state serves them all."""
        state = {"epoch": self._position.epoch, "batches": self._position.batches, **asdict(self._plan)}
        if file_rows := state.pop("file_rows"):
            state["file_rows"] = list(file_rows)
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from a saved position. Sizes that were left to their defaults become the state's."""
        may_differ = {"block_size": not self._block_rows, "buffer_size": not self._buffer_rows, "file_rows": True}
        for name, value in asdict(self._plan).items():
            if not may_differ.get(name) and (saved := state.get(name)) != value:
                raise ValueError(f"The state was saved with {name}={saved}, not {value}. Resume with the same.")
        source, file_rows = self._collection.source, tuple(state.get("file_rows", ()))
        if file_rows and (source.sparse or file_rows != tuple(source.lengths)):
            raise ValueError("The state was saved with other files. Resume with the same.")
        block_size, buffer_size = int(state["block_size"]), int(state["buffer_size"])
        self._use(replace(self._plan, block_size=block_size, buffer_size=buffer_size, file_rows=file_rows))
        self._position = _Position(state["epoch"], _whole_number("batches", state["batches"], default=0, least=0))

    def __reduce__(self) -> NoReturn:
        raise TypeError("A DirectLoader cannot be pickled, as it maps its files. Make it in the process that uses it.")


def size_for_atlas(loader: DirectLoader, n_obs: float, *, shuffled: bool) -> None:
    """Give a loader over a sample the default sizes that it would have over `n_obs` such rows.

    `shuffled` says that its files are one shuffled store, which copies of a collection's parts no longer show.
    """
    layout = loader._collection.layout()
    loader._choose_sizes(replace(layout, n_obs=n_obs, shuffled=shuffled or layout.shuffled))


def epochs_on_host(loader: DirectLoader, *, narrow: bool, pinned: bool) -> Callable[[int], Iterator[Batch]]:
    """A function that gives an epoch's batches on the host, so that the harness can deliver them like any loader's."""
    buffers = Buffers(loader._collection.source, narrow=narrow, pinned=pinned)

    def batches(epoch: int) -> Iterator[Batch]:
        loader._collection.check_unchanged(remote_too=True)
        return read_batches(loader._collection, loader._plan.fills(epoch, loader._rank), buffers, loader.threads)

    return batches


def _torch_world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def _rank_and_world_size(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """Check both, and take from torch.distributed what was not given."""
    world_size = _whole_number("world_size", world_size, default=_torch_world_size())
    if rank is None and world_size > 1:
        if world_size != _torch_world_size():
            raise ValueError(f"world_size={world_size} needs a rank, as torch.distributed has no such group.")
        rank = dist.get_rank()
    rank = _whole_number("rank", rank, default=0, least=0)
    if rank >= world_size:
        raise ValueError(f"rank={rank} should be below world_size={world_size}.")
    return rank, world_size


def _whole_number(name: str, value: int | None, *, default: int, least: int = 1) -> int:
    """The argument as an int, or `default` if it is None. Raises unless it is a whole number of `least` or more."""
    if value is None:
        return default
    if not hasattr(value, "__index__") or value < least:
        raise ValueError(f"{name}={value!r} should be a whole number, {least} or more.")
    return operator.index(value)
