"""The shuffle in two steps: blocks of rows in a random order, and then the rows within each buffer."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from bench.cells.errors import InputError

Numbers: TypeAlias = NDArray[np.int64]


@dataclass(frozen=True)
class Fill:
    """One buffer's rows as they will be delivered, and the positions at which its batches start and end.

    Without `ends_batch`, its last batch goes on in the next buffer.
    """

    rows: Numbers
    edges: list[int]
    ends_batch: bool


@dataclass(frozen=True)
class BlockShuffle:
    """The order of the rows in each epoch.

    The dataset is cut into blocks of consecutive rows, and the blocks are put in a random order. Each rank gets one
    stretch of that order, and shuffles its rows one buffer at a time.

    A buffer holds whole batches. Blocks are equally long, unless `block_values` has for each file how many of its
    values make one. They then follow its chunks, `block_size` is their mean, and the methods are given their edges.

    A saved state may have `file_rows`, the files' lengths. Blocks then start anew in each, and buffers hold whole ones.
    With `counts_csc_rows`, its blocks go by the true lengths of a CSC file's rows, and not by their mean.
    """

    n_obs: int
    batch_size: int
    block_size: int
    buffer_size: int
    shuffle: bool
    drop_last: bool
    seed: int
    world_size: int
    file_rows: tuple[int, ...] = ()
    block_values: tuple[int, ...] = ()
    counts_csc_rows: bool | None = None

    def __post_init__(self) -> None:
        if self.n_obs // self.world_size < len(self):
            raise InputError(
                f"{self.world_size} ranks cannot have equally many batches of {self.n_obs} rows. Pass drop_last=True."
            )

    def __len__(self) -> int:
        """The number of batches, which is the same on all ranks."""
        rows_in_a_step = self.batch_size * self.world_size
        return self.n_obs // rows_in_a_step if self.drop_last else -(-self.n_obs // rows_in_a_step)

    def blocks(self, count: int, rng: np.random.Generator | None, edges: Numbers | None) -> "Blocks":
        """The blocks of so many rows, in a random order if there is an `rng`."""
        if self.file_rows:
            stops = np.cumsum(self.file_rows)
            starts = [np.arange(start, stop, self.block_size) for start, stop in pairwise([0, *stops])]
            edges = np.concatenate([*starts, stops[-1:]])
        return EvenBlocks(count, self.block_size, rng) if edges is None else UnevenBlocks(edges, rng)

    def fills(self, epoch: int, rank: int, skip: int = 0, block_edges: Numbers | None = None) -> Iterator[Fill]:
        """The buffers of a rank's epoch, without its first `skip` batches."""
        if skip >= len(self):
            return
        rng = np.random.default_rng([self.seed, epoch]) if self.shuffle else None
        blocks = self.blocks(self.n_obs, rng, block_edges)
        batch_edges = self.batch_edges(rank)
        for start, stop in pairwise(self._buffer_edges(batch_edges, blocks).tolist()):
            first_kept = max(start, int(batch_edges[skip]))
            if first_kept >= stop:
                continue
            # The buffer in which `skip` falls is shuffled whole, so that its remaining batches come out the same.
            rows = blocks.rows_at(np.arange(start, stop))
            if self.shuffle and (self.block_size > 1 or block_edges is not None):
                first_batch = int(np.searchsorted(batch_edges, start))
                np.random.default_rng([self.seed, epoch, rank, first_batch + 1]).shuffle(rows)
            after_first, at_stop = np.searchsorted(batch_edges, [first_kept + 1, stop]).tolist()
            edges = [0, *(batch_edges[after_first:at_stop] - first_kept).tolist(), stop - first_kept]
            yield Fill(rows[first_kept - start :], edges, ends_batch=bool(batch_edges[at_stop] == stop))

    def dropped(self, epoch: int, block_edges: Numbers | None) -> Numbers:
        """The rows that `drop_last` leaves out of an epoch."""
        if not self.drop_last:
            return np.zeros(0, np.int64)
        stops = np.arange(1, self.world_size + 1) * self.n_obs // self.world_size
        places = [np.arange(self.batch_edges(rank)[-1], stop) for rank, stop in enumerate(stops)]
        rng = np.random.default_rng([self.seed, epoch]) if self.shuffle else None
        return self.blocks(self.n_obs, rng, block_edges).rows_at(np.concatenate(places))

    def batch_edges(self, rank: int) -> Numbers:
        """Where this rank's batches start and end in the epoch's order."""
        start = rank * self.n_obs // self.world_size
        stop = (rank + 1) * self.n_obs // self.world_size
        edges = np.minimum(start + self.batch_size * np.arange(len(self) + 1), stop)
        # If another rank has one row more, and so one batch more, this one's last batch would be empty. Give it a row.
        if len(self) > 1 and edges[-2] == stop:
            edges[-2] -= 1
        return edges

    def _buffer_edges(self, batch_edges: Numbers, blocks: "Blocks") -> Numbers:
        """Where this rank's buffers start and end in the epoch's order."""
        if self.file_rows and isinstance(blocks, UnevenBlocks):
            starts = blocks.places[:: max(1, self.buffer_size // self.block_size)]
        else:
            starts = batch_edges[:: max(1, self.buffer_size // self.batch_size)]
        first, last = batch_edges[0], batch_edges[-1]
        return np.concatenate([[first], starts[(first < starts) & (starts < last)], [last]])


class EvenBlocks:
    """An epoch's blocks, one after the other. A row's place is its position in that order.

    The last block of the rows is short by a gap. So only the blocks' order is kept, and where that one stands in it.
    """

    def __init__(self, count: int, block_size: int, rng: np.random.Generator | None) -> None:
        self._block_size, self._gap = block_size, -count % block_size
        self._blocks = _in_any_order(-(-count // block_size), rng)
        self._gap_place = (int(self._blocks.argmax()) + 1) * block_size - self._gap

    def rows_at(self, places: Numbers) -> Numbers:
        if self._block_size == 1:
            return self._blocks[places].astype(np.int64)
        positions, within = np.divmod(places + self._gap * (places >= self._gap_place), self._block_size)
        rows: Numbers = self._blocks[positions].astype(np.int64) * self._block_size + within
        return rows


class UnevenBlocks:
    """As `EvenBlocks`, for those between these edges. `places` has where each starts, and then where the last ends."""

    def __init__(self, edges: Numbers, rng: np.random.Generator | None) -> None:
        blocks = _in_any_order(len(edges) - 1, rng)
        self.places = np.r_[0, np.cumsum(np.diff(edges)[blocks])]
        self._shifts = edges[blocks] - self.places[:-1]

    def rows_at(self, places: Numbers) -> Numbers:
        rows: Numbers = places + self._shifts[np.searchsorted(self.places, places, side="right") - 1]
        return rows


Blocks: TypeAlias = EvenBlocks | UnevenBlocks


def _in_any_order(count: int, rng: np.random.Generator | None) -> NDArray[np.unsignedinteger]:
    numbers = np.arange(count, dtype=np.min_scalar_type(count))
    if rng is not None:
        rng.shuffle(numbers)
    return numbers
