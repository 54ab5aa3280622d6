"""Which rows go into which batch. Nothing here depends on files or threads."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Fill:
    """One buffer's rows as they will be delivered, and the positions at which its batches start and end."""

    rows: NDArray[np.int64]
    edges: list[int]


@dataclass(frozen=True)
class Plan:
    """The order of the rows in each epoch.

    The dataset is cut into blocks of consecutive rows, and the blocks are put in a random order. Each rank gets one
    stretch of that order, and shuffles its rows one buffer at a time.
    """

    n_obs: int
    batch_size: int
    block_size: int
    buffer_size: int
    shuffle: bool
    drop_last: bool
    seed: int
    world_size: int

    def __post_init__(self) -> None:
        if self.n_obs // self.world_size < len(self):
            raise ValueError(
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
        n_blocks = -(-self.n_obs // self.block_size)
        blocks = np.arange(n_blocks, dtype=np.min_scalar_type(self.n_obs))
        if self.shuffle:
            np.random.default_rng([self.seed, epoch]).shuffle(blocks)
        # The dataset's last block is short by `gap` rows. Wherever it now stands, later places must jump that gap.
        gap = -self.n_obs % self.block_size
        gap_at = (int(blocks.argmax()) + 1) * self.block_size - gap

        edges = self._edges(rank)
        batches_in_buffer = max(1, self.buffer_size // self.batch_size)
        # The buffer in which `skip` falls is shuffled whole, so that its remaining batches come out the same.
        for first_batch in range(skip - skip % batches_in_buffer, len(self), batches_in_buffer):
            buffer_edges = edges[first_batch : first_batch + batches_in_buffer + 1]
            start, stop = buffer_edges[0], buffer_edges[-1]
            if self.block_size == 1:
                rows = blocks[start:stop].astype(np.int64)
            else:
                places = np.arange(start, stop)
                block, within = np.divmod(np.where(places >= gap_at, places + gap, places), self.block_size)
                rows = blocks[block].astype(np.int64) * self.block_size + within
                if self.shuffle:
                    np.random.default_rng([self.seed, epoch, rank, first_batch + 1]).shuffle(rows)
            kept_edges = buffer_edges[max(0, skip - first_batch) :]
            yield Fill(rows[kept_edges[0] - start :], (kept_edges - kept_edges[0]).tolist())

    def _edges(self, rank: int) -> NDArray[np.int64]:
        """Where this rank's batches start and end in the epoch's order."""
        start = rank * self.n_obs // self.world_size
        stop = (rank + 1) * self.n_obs // self.world_size
        edges = np.minimum(start + self.batch_size * np.arange(len(self) + 1), stop)
        # If another rank has one row more, and so one batch more, this one's last batch would be empty. Give it a row.
        if len(self) > 1 and edges[-2] == stop:
            edges[-2] -= 1
        return edges
