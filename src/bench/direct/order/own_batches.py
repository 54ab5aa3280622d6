"""The batches that a user lists, as `batches=`."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from bench.cells.errors import InputError
from bench.direct.order.block_shuffle import BlockShuffle, Fill
from bench.direct.order.population import RowNumbers, row_dtype

Batches: TypeAlias = Iterable[ArrayLike] | Callable[[int], Iterable[ArrayLike]]


class Listed:
    """One epoch's batches, after their checks. `edges` says where each starts and ends in `rows`."""

    def __init__(self, batches: Iterable[ArrayLike], n_obs: int) -> None:
        if not isinstance(batches, Iterable):
            raise InputError(f"batches= should give a list of arrays of row numbers, not a {type(batches).__name__}.")
        arrays = [_checked(number, batch, n_obs) for number, batch in enumerate(batches)]
        if not arrays:
            raise InputError("batches= has no batch. List at least one.")
        self.rows, self.edges = np.concatenate(arrays), np.cumsum([0, *map(len, arrays)])

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.edges.tobytes() + self.rows.tobytes()).hexdigest()[:16]


class OwnBatches:
    """Deals the batches out to the ranks in turn. Of an `order` it uses the buffer, the ranks and `drop_last`."""

    def __init__(self, batches: Batches, n_obs: int) -> None:
        self._n_obs = n_obs
        self._function = batches if callable(batches) else None
        self._latest = None if callable(batches) else (0, Listed(batches, n_obs))

    @property
    def vary(self) -> bool:
        """Whether they depend on the epoch."""
        return self._function is not None

    def of(self, epoch: int) -> Listed:
        if self._function and (self._latest is None or self._latest[0] != epoch):
            self._latest = epoch, Listed(self._function(epoch), self._n_obs)
        assert self._latest is not None
        return self._latest[1]

    def length(self, epoch: int, order: BlockShuffle) -> int:
        """The number of batches of each rank."""
        count = len(self.of(epoch).edges) - 1
        each, left_over = divmod(count, order.world_size)
        if not each or (left_over and not order.drop_last):
            cure = f"List a multiple of {order.world_size}" + (", or pass drop_last=True." if each else ".")
            raise InputError(f"batches= has {count:,}, which {order.world_size} ranks cannot share equally. {cure}")
        return each

    def fills(self, epoch: int, order: BlockShuffle, rank: int, skip: int) -> Iterator[Fill]:
        """The buffers of a rank's epoch, without its first `skip` batches."""
        listed = self.of(epoch)
        numbers = rank + order.world_size * np.arange(skip, self.length(epoch, order))
        starts, stops = listed.edges[numbers], listed.edges[numbers + 1]
        edges, first = np.r_[0, np.cumsum(stops - starts)], 0
        while first < len(numbers):
            stop = max(first + 1, int(np.searchsorted(edges, edges[first] + order.buffer_size, side="right")) - 1)
            rows = np.concatenate([listed.rows[starts[own] : stops[own]] for own in range(first, stop)])
            yield Fill(rows.astype(np.int64), (edges[first : stop + 1] - edges[first]).tolist(), ends_batch=True)
            first = stop


def _checked(number: int, batch: ArrayLike, n_obs: int) -> RowNumbers:
    rows = np.asarray(batch)
    if not rows.size:
        raise InputError(f"Batch {number} of batches= is empty. Leave it out.")
    if rows.ndim != 1 or rows.dtype.kind not in "iu":
        raise InputError(
            f"Batch {number} of batches= should be an array of row numbers, not {rows.dtype} {rows.shape}."
        )
    for extreme in (rows.min(), rows.max()):
        if not 0 <= extreme < n_obs:
            raise InputError(f"Batch {number} has {extreme}, but the files' rows are numbered from 0 to {n_obs - 1}.")
    return rows.astype(row_dtype(n_obs))
