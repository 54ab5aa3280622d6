"""Batches of row numbers, for the libraries that read any rows they are given and leave the choice to their user."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bench.cells.errors import InputError
from bench.cells.matrix import Rows
from bench.contracts import Request, Unsupported
from bench.loaders.rows import random_batches

BY_SAMPLER = dict.fromkeys(("where", "balance", "group_by"), "a sampler of row numbers")


@dataclass
class JobBatches:
    """The job's batches, drawn row by row. As a DataLoader's sampler, it gives those of `epoch`.

    `weights` has one for each row, and stands in for those that `balance` would give.
    """

    n_obs: int
    request: Request
    weights: NDArray[Any] | None = None
    epoch: int = 0

    def __iter__(self) -> Iterator[Rows]:
        return self.of(self.epoch)

    def of(self, epoch: int) -> Iterator[Rows]:
        if not self.request.job.chooses_rows:
            yield from random_batches(self.n_obs, self.request, epoch)
            return
        for fill in self._sampler.fills(epoch, self.request.rank):
            yield fill.rows

    @cached_property
    def _sampler(self) -> Any:
        """That of `DirectLoader`, with blocks of one row and buffers of one batch."""
        from bench.direct.order.block_shuffle import BlockShuffle
        from bench.direct.order.population import checked_rows, population_of
        from bench.direct.order.sampler import Sampler

        request, selection = self.request, self.request.selection
        rows = checked_rows(None, selection.mask, self.n_obs)
        classes = selection.classes if self.weights is None else None
        population = population_of(self.n_obs, rows, self.weights, classes, selection.groups)
        sizes = population.size, request.batch_size, 1, request.batch_size
        try:
            shuffle = BlockShuffle(*sizes, request.shuffle, request.drop_last, request.seed, request.world_size)
            return Sampler(shuffle, population)
        except InputError as error:
            raise Unsupported("These ranks cannot have equally many batches. Add drop_last=true.") from error


def read_with_repeats(read: Any, ascending: Rows) -> Any:
    """Call a function that takes only distinct rows, for rows that `balance` may have drawn more than once."""
    is_new = np.r_[True, ascending[1:] != ascending[:-1]]
    return read(ascending) if is_new.all() else read(ascending[is_new])[np.cumsum(is_new) - 1]
