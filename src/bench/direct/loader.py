"""The loader's public face: its arguments, their defaults, and its place in an epoch."""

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

_BUFFER_ROWS, _BUFFER_BYTES = 16_384, 2**28
_CACHED_BYTES = 2**34  # Larger files are taken to be read from disk. All ranks must agree, so RAM has no say.
_DISK_READ_BYTES = 2**18
_LEAST_BLOCKS_IN_BUFFER = 16
_MOST_THREADS = 16


@dataclass
class _Position:
    """Each pass has its own, so that an older one that is still running cannot move the loader's."""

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
        The labels, as text, that the codes count through. By default those in the files, which the attribute lists.
    layer
        A layer, or "raw", in place of `X`.
    dense
        Make sparse batches dense, on the device.
    dtype
        That of `x`: torch.float32 or torch.bfloat16.
    rank, world_size
        This process's share of each epoch. The defaults come from torch.distributed, if that is set up.

    Attributes
    ----------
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
        world_size = _whole("world_size", world_size, _torch_world_size())
        if rank is None and world_size not in (1, _torch_world_size()):
            raise ValueError(f"world_size={world_size} needs a rank, as torch.distributed has no such group.")
        self._rank = _whole("rank", rank, dist.get_rank() if world_size > 1 and rank is None else 0, least=0)
        if self._rank >= world_size:
            raise ValueError(f"rank={self._rank} should be below world_size={world_size}.")
        self.threads = _whole("threads", threads, min(len(allowed_cpus()), _MOST_THREADS))
        batch_size, device = _whole("batch_size", batch_size, 1024), torch.device(device)
        if device.type == "cuda" and not torch.cuda.is_available():
            raise ValueError(f'device="{device}" needs a GPU, and torch finds none. Pass device="cpu".')
        if dtype not in (torch.float32, torch.bfloat16):
            raise ValueError(f"dtype={dtype!r} should be torch.float32 or torch.bfloat16.")

        patterns = [paths] if isinstance(paths, str | os.PathLike) else paths
        self._collection = Collection([str(pattern) for pattern in patterns], layer, label)
        source = self._collection.source
        self.shape, self.routes = source.shape, tuple(reader.route for reader in self._collection.readers)
        if categories is not None and source.labels is not None:
            source.labels = source.labels.set_categories([str(name) for name in categories])
        self.categories: tuple[str, ...] = () if source.labels is None else tuple(source.labels.categories)

        row_bytes = max(1, math.ceil(source.values_per_row * (8 if source.sparse else 4)))
        buffer_rows = _whole("buffer_size", buffer_size, max(1, min(_BUFFER_ROWS, _BUFFER_BYTES // row_bytes)))
        self.block_size = min(self.shape[0], _whole("block_size", block_size, self._block_rows(buffer_rows, row_bytes)))
        self.buffer_size = max(1, buffer_rows // batch_size) * batch_size
        seed = _whole("seed", seed, 0, least=0)
        self._plan = Plan(
            self.shape[0], batch_size, self.block_size, self.buffer_size, shuffle, drop_last, seed, world_size
        )

        on_gpu = device.type == "cuda"
        self._buffers = Buffers(source, narrow=on_gpu, pinned=on_gpu)
        self._device, self._dense, self._dtype = device, dense and source.sparse, dtype
        self._position = _Position(0, 0)

    @cached_property
    def _delivery(self) -> Delivery:
        """Made at the first pass, since a script may choose its GPU after it has made the loader."""
        return open_delivery(self._device, "dense" if self._dense else "native", with_labels=True, dtype=self._dtype)

    def _block_rows(self, buffer_rows: int, row_bytes: int) -> int:
        rows = max(reader.block_rows for reader in self._collection.readers)
        if self._collection.source.disk_bytes > _CACHED_BYTES:
            rows = max(rows, _DISK_READ_BYTES / row_bytes)
        return int(2 ** round(math.log2(max(1, min(rows, buffer_rows / _LEAST_BLOCKS_IN_BUFFER)))))

    def __len__(self) -> int:
        """The batches in an epoch, which are equally many on all ranks."""
        return len(self._plan)

    def __iter__(self) -> Iterator[Batch]:
        """One epoch. After a pass that gave all its batches, it is the following one."""
        if self._follows_torch and self._plan.world_size != _torch_world_size():
            raise ValueError("torch.distributed was set up after this loader was made. Make the loader after it.")
        self._collection.check_unchanged()
        last = self._position
        if last.begun:
            last = _Position(last.epoch + (last.batches == len(self)), 0)
        self._position = replace(last, begun=True)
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
        position.epoch, position.batches, position.begun = position.epoch + 1, 0, False

    def set_epoch(self, epoch: int) -> None:
        """Choose the order of the next pass. A position that was loaded for this same epoch is kept."""
        if _whole("epoch", epoch, 0, least=0) != self._position.epoch or self._position.begun:
            self._position = _Position(operator.index(epoch), 0)

    def state_dict(self) -> dict[str, Any]:
        """The position after the latest pass's latest batch, in plain numbers. It serves every rank."""
        return {"epoch": self._position.epoch, "batches": self._position.batches, **asdict(self._plan)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from a saved position."""
        for name, own in asdict(self._plan).items():
            if (saved := state.get(name)) != own:
                raise ValueError(f"The state was saved with {name}={saved}, not {own}. Resume with the same.")
        self._position = _Position(state["epoch"], _whole("batches", state["batches"], 0, least=0))

    def __reduce__(self) -> NoReturn:
        raise TypeError("A DirectLoader cannot be pickled, as it maps its files. Make it in the process that uses it.")


def epochs_on_host(loader: DirectLoader, *, narrow: bool, pinned: bool) -> Callable[[int], Iterator[Batch]]:
    """For the harness: each epoch's batches before their delivery, so that it can deliver them like any loader's."""
    buffers = Buffers(loader._collection.source, narrow=narrow, pinned=pinned)

    def batches(epoch: int) -> Iterator[Batch]:
        loader._collection.check_unchanged()
        return read_batches(loader._collection, loader._plan.fills(epoch, loader._rank), buffers, loader.threads)

    return batches


def _torch_world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def _whole(name: str, value: int | None, default: int, least: int = 1) -> int:
    if value is None:
        return default
    if not hasattr(value, "__index__") or value < least:
        raise ValueError(f"{name}={value!r} should be a whole number, {least} or more.")
    return operator.index(value)
