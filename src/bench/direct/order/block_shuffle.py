"""The shuffle in two steps: blocks of rows in a random order, and then the rows within each buffer."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from bench.cells.errors import InputError

type Numbers = NDArray[np.int64]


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

    A buffer holds whole batches, and blocks run on from one file into the next. But if `file_rows` gives the files'
    lengths, a buffer holds whole blocks, and blocks start anew in each file. They can then follow the files' chunks.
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

    def __post_init__(self) -> None:
        if self.n_obs // self.world_size < len(self):
            raise InputError(
                f"{self.world_size} ranks cannot have equally many batches of {self.n_obs} rows. Pass drop_last=True."
            )

    def __len__(self) -> int:
        """The number of batches, which is the same on all ranks."""
        rows_in_a_step = self.batch_size * self.world_size
        return self.n_obs // rows_in_a_step if self.drop_last else -(-self.n_obs // rows_in_a_step)

    def fills(self, epoch: int, rank: int, skip: int = 0) -> Iterator[Fill]:
        """The buffers of a rank's epoch, without its first `skip` batches."""
        if skip >= len(self):
            return
        rng = np.random.default_rng([self.seed, epoch]) if self.shuffle else None
        blocks = Blocks(self.file_rows or (self.n_obs,), self.block_size, rng)
        batch_edges = self.batch_edges(rank)
        for start, stop in pairwise(self._buffer_edges(batch_edges, blocks).tolist()):
            first_kept = max(start, int(batch_edges[skip]))
            if first_kept >= stop:
                continue
            # The buffer in which `skip` falls is shuffled whole, so that its remaining batches come out the same.
            rows = blocks.rows_at(np.arange(start, stop))
            if self.shuffle and self.block_size > 1:
                first_batch = int(np.searchsorted(batch_edges, start))
                np.random.default_rng([self.seed, epoch, rank, first_batch + 1]).shuffle(rows)
            after_first, at_stop = np.searchsorted(batch_edges, [first_kept + 1, stop]).tolist()
            edges = [0, *(batch_edges[after_first:at_stop] - first_kept).tolist(), stop - first_kept]
            yield Fill(rows[first_kept - start :], edges, ends_batch=bool(batch_edges[at_stop] == stop))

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
        if self.file_rows:
            starts = blocks.block_starts(step=max(1, self.buffer_size // self.block_size))
        else:
            starts = batch_edges[:: max(1, self.buffer_size // self.batch_size)]
        first, last = batch_edges[0], batch_edges[-1]
        return np.concatenate([[first], starts[(first < starts) & (starts < last)], [last]])


class Blocks:
    """An epoch's blocks, one after the other. A row's place is its position in that order.

    Each part is cut into blocks, and its last block is short by a gap. Rows and places are computed as if the gaps
    were filled, and then corrected, so that nothing but a small number is kept for each block.
    """

    def __init__(self, part_rows: tuple[int, ...], block_size: int, rng: np.random.Generator | None) -> None:
        gaps = -np.array(part_rows) % block_size
        self._block_size = block_size
        self._last_blocks = np.cumsum(part_rows + gaps) // block_size - 1
        self._gaps_before_part = np.cumsum(gaps) - gaps
        self._blocks = np.arange(self._last_blocks[-1] + 1, dtype=np.min_scalar_type(sum(part_rows)))
        if rng is not None:
            rng.shuffle(self._blocks)

        is_short = np.zeros(len(self._blocks), bool)
        is_short[self._last_blocks[gaps > 0]] = True
        self._short_at = np.flatnonzero(is_short[self._blocks]) if gaps.any() else np.zeros(0, np.int64)
        gaps_in_order = gaps[np.searchsorted(self._last_blocks, self._blocks[self._short_at])]
        self._gaps_so_far = np.concatenate([[0], np.cumsum(gaps_in_order)])
        self._gap_places = (self._short_at + 1) * block_size - self._gaps_so_far[1:]

    def rows_at(self, places: Numbers) -> Numbers:
        """The rows at these places."""
        if self._block_size == 1:
            return self._blocks[places].astype(np.int64)
        places = places + self._gaps_so_far[np.searchsorted(self._gap_places, places, side="right")]
        positions, within = np.divmod(places, self._block_size)
        blocks = self._blocks[positions].astype(np.int64)
        gaps_before = self._gaps_before_part[np.searchsorted(self._last_blocks, blocks)]
        rows: Numbers = blocks * self._block_size + within - gaps_before
        return rows

    def block_starts(self, step: int) -> Numbers:
        """The place at which every `step`-th block starts."""
        positions = np.arange(0, len(self._blocks), step)
        starts: Numbers = positions * self._block_size - self._gaps_so_far[np.searchsorted(self._short_at, positions)]
        return starts
