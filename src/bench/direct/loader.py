"""`DirectLoader`: it checks the arguments, chooses the defaults, and keeps the position in an epoch."""

import math
import operator
import os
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
from bench.host import allowed_cpus

type AnyPath = str | os.PathLike[str]

_BUFFER_ROWS, _BUFFER_BYTES = 16_384, 2**28  # The default buffer is the smaller of these.
_SPARSE_VALUE_BYTES, _DENSE_VALUE_BYTES = 8, 4  # A float32, with or without its int32 index.
_CACHED_BYTES = 2**34  # Larger files are taken to be read from disk. All ranks must agree, so RAM has no say.
_DISK_READ_BYTES = 2**18  # The default block of such files is at least about this large.
_LEAST_BLOCKS_IN_BUFFER = 16
_MOST_THREADS = 16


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
        A file, folder or glob, or several. The files must have the same genes.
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
    ) -> None:
        self._follows_torch = world_size is None
        self._rank, world_size = _rank_and_world_size(rank, world_size)
        self.threads = _whole_number("threads", threads, default=min(len(allowed_cpus()), _MOST_THREADS))
        batch_size = _whole_number("batch_size", batch_size, default=1024)
        device = torch.device(device)
        on_gpu = device.type == "cuda"
        if on_gpu and not torch.cuda.is_available():
            raise ValueError(f'device="{device}" needs a GPU, and torch finds none. Pass device="cpu".')
        if dtype not in (torch.float32, torch.bfloat16):
            raise ValueError(f"dtype={dtype!r} should be torch.float32 or torch.bfloat16.")

        patterns = [paths] if isinstance(paths, str | os.PathLike) else paths
        self._collection = Collection([str(pattern) for pattern in patterns], layer, label)
        source = self._collection.source
        self.shape = source.shape
        self.routes = tuple(reader.route for reader in self._collection.readers)
        if categories is not None and source.labels is not None:
            source.labels = source.labels.set_categories([str(name) for name in categories])
        self.categories: tuple[str, ...] = () if source.labels is None else tuple(source.labels.categories)

        value_bytes = _SPARSE_VALUE_BYTES if source.sparse else _DENSE_VALUE_BYTES
        row_bytes = max(1, math.ceil(source.values_per_row * value_bytes))
        default_buffer_rows = max(1, min(_BUFFER_ROWS, _BUFFER_BYTES // row_bytes))
        buffer_rows = _whole_number("buffer_size", buffer_size, default=default_buffer_rows)
        block_rows = _whole_number("block_size", block_size, default=self._default_block_rows(buffer_rows, row_bytes))
        self.block_size = min(self.shape[0], block_rows)
        self.buffer_size = max(1, buffer_rows // batch_size) * batch_size
        self._plan = Plan(
            n_obs=self.shape[0],
            batch_size=batch_size,
            block_size=self.block_size,
            buffer_size=self.buffer_size,
            shuffle=shuffle,
            drop_last=drop_last,
            seed=_whole_number("seed", seed, default=0, least=0),
            world_size=world_size,
        )

        self._buffers = Buffers(source, narrow=on_gpu, pinned=on_gpu)
        self._device = device
        self._output = "dense" if dense and source.sparse else "native"
        self._dtype = dtype
        self._position = _Position(0, 0)

    @cached_property
    def _delivery(self) -> Delivery:
        """Made at the first pass, since a script may choose its GPU after it has made the loader."""
        return open_delivery(self._device, self._output, with_labels=True, dtype=self._dtype)

    def _default_block_rows(self, buffer_rows: int, row_bytes: int) -> int:
        """A power of two that is large enough to read efficiently, and small enough for a buffer to mix many blocks."""
        rows = max(reader.block_rows for reader in self._collection.readers)
        if self._collection.source.disk_bytes > _CACHED_BYTES:
            rows = max(rows, _DISK_READ_BYTES / row_bytes)
        rows = max(1, min(rows, buffer_rows / _LEAST_BLOCKS_IN_BUFFER))
        return int(2 ** round(math.log2(rows)))

    def __len__(self) -> int:
        """The batches in an epoch, which are equally many on all ranks."""
        return len(self._plan)

    def __iter__(self) -> Iterator[Batch]:
        """The batches of one epoch. Once a pass has given all its batches, the next pass is the next epoch."""
        if self._follows_torch and self._plan.world_size != _torch_world_size():
            raise ValueError("torch.distributed was set up after this loader was made. Make the loader after it.")
        self._collection.check_unchanged()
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
        return {"epoch": self._position.epoch, "batches": self._position.batches, **asdict(self._plan)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from a saved position."""
        for name, value in asdict(self._plan).items():
            if (saved := state.get(name)) != value:
                raise ValueError(f"The state was saved with {name}={saved}, not {value}. Resume with the same.")
        self._position = _Position(state["epoch"], _whole_number("batches", state["batches"], default=0, least=0))

    def __reduce__(self) -> NoReturn:
        raise TypeError("A DirectLoader cannot be pickled, as it maps its files. Make it in the process that uses it.")


def epochs_on_host(loader: DirectLoader, *, narrow: bool, pinned: bool) -> Callable[[int], Iterator[Batch]]:
    """A function that gives an epoch's batches on the host, so that the harness can deliver them like any loader's."""
    buffers = Buffers(loader._collection.source, narrow=narrow, pinned=pinned)

    def batches(epoch: int) -> Iterator[Batch]:
        loader._collection.check_unchanged()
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
