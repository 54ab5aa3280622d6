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
    """An epoch puts blocks in a random order, gives each rank a stretch of that, and shuffles it a buffer at a time."""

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
        """A rank's epoch, without its first `skip` batches."""
        blocks = np.arange(-(-self.n_obs // self.block_size), dtype=np.min_scalar_type(self.n_obs))
        if self.shuffle:
            np.random.default_rng([self.seed, epoch]).shuffle(blocks)
        gap = -self.n_obs % self.block_size  # The dataset's last block lacks so many rows, wherever it now stands.
        gap_at = (int(blocks.argmax()) + 1) * self.block_size - gap

        edges, step = self._edges(rank), max(1, self.buffer_size // self.batch_size)
        for first in range(skip - skip % step if skip < len(self) else skip, len(self), step):
            own = edges[first : first + step + 1]
            if self.block_size == 1:
                rows = blocks[own[0] : own[-1]].astype(np.int64)
            else:
                places = np.arange(own[0], own[-1])
                block, within = np.divmod(places + gap * (places >= gap_at), self.block_size)
                rows = blocks[block].astype(np.int64) * self.block_size + within
                if self.shuffle:
                    np.random.default_rng([self.seed, epoch, rank, first + 1]).shuffle(rows)
            kept = own[max(0, skip - first) :]
            yield Fill(rows[kept[0] - own[0] :], (kept - kept[0]).tolist())

    def _edges(self, rank: int) -> NDArray[np.int64]:
        """Where this rank's batches start and end in the epoch's order."""
        start, stop = (own * self.n_obs // self.world_size for own in (rank, rank + 1))
        edges = np.minimum(start + self.batch_size * np.arange(len(self) + 1), stop)
        if len(self) > 1 and edges[-2] == stop:  # Another rank has one row more, and so one batch more.
            edges[-2] -= 1
        return edges
