"""What an ideal sampler gives for a request, and what reading in order gives. `mixing` is judged between the two."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from bench.cells.matrix import Rows
from bench.cells.selection import Selection

_LEAST_REFERENCES = 256  # Few batches would make a noisy reference, so it repeats them.


class Ideal(ABC):
    """The rows that a batch may hold lie on a line of `length` places, in the order in which they were collected."""

    length: int
    judges_repeats = True  # Whether rows that share a batch in two epochs are a fault, and not the job's doing.

    @abstractmethod
    def places(self, batch: Rows) -> Rows:
        """Where on its line each row of a batch lies."""

    @abstractmethod
    def references(self, batches: Sequence[Rows]) -> tuple[list[Rows], list[Rows]]:
        """Batches like these: first as the ideal sampler would give them, and then as the line's order would."""


class Permutation(Ideal):
    """All rows, once each. If the source was shuffled, `before_shuffling` has each row's number then."""

    def __init__(self, n_obs: int, before_shuffling: Rows | None = None) -> None:
        self.length, self._before_shuffling = n_obs, before_shuffling

    def places(self, batch: Rows) -> Rows:
        return batch if self._before_shuffling is None else self._before_shuffling[batch]

    def references(self, batches: Sequence[Rows]) -> tuple[list[Rows], list[Rows]]:
        rng, n_obs = np.random.default_rng(0), self.length
        sizes = np.array([len(batch) for batch in _repeated(batches)])
        at_random = [rng.choice(n_obs, (size,), replace=False, shuffle=False) for size in sizes]
        # A short batch in file order is the last one, and the others start at multiples of the batch size.
        batch_size = sizes.max()
        full_starts = batch_size * rng.integers(n_obs // batch_size, size=len(sizes))
        starts = np.where(sizes == batch_size, full_starts, n_obs - sizes)
        in_order = [np.arange(start, start + size) for start, size in zip(starts, sizes, strict=True)]
        if self._before_shuffling is not None:
            row_at = np.argsort(self._before_shuffling)
            in_order = [row_at[places] for places in in_order]
        return at_random, in_order


class Selected(Ideal):
    """The rows of `where`, with a line for each value of `group_by`. Under `balance`, a row is as long as its weight.

    A line is then as long as an epoch's draws from it, and reading in order gives those draws sorted.
    """

    def __init__(self, selection: Selection) -> None:
        source = selection.source
        self.length = selection.n_rows
        self.judges_repeats = selection.classes is None and selection.groups is None
        self._groups = np.zeros(source.shape[0], np.int8) if selection.groups is None else selection.groups
        rows = np.arange(self.length) if selection.mask is None else np.flatnonzero(selection.mask)
        if source.rows_before_shuffling is not None:
            rows = rows[np.argsort(source.rows_before_shuffling[rows])]
        self._rows = rows = rows[np.argsort(self._groups[rows], kind="stable")]
        self._index_of = np.zeros(source.shape[0], np.int64)
        self._index_of[rows] = np.arange(len(rows))

        self._with_replacement = selection.classes is not None
        weights = np.ones(len(rows))
        if selection.classes is not None:
            classes = selection.classes[rows]
            weights /= np.bincount(classes)[classes]
        self._edges = np.r_[0, np.cumsum(weights * len(rows) / weights.sum())]  # The groups' lines, end to end.
        self._group_edges = self._edges[np.r_[0, np.cumsum(np.bincount(self._groups[rows]))]]

    def places(self, batch: Rows) -> Rows:
        start, stop = self._line_of(batch)
        index = self._index_of[batch]
        middles = (self._edges[index] + self._edges[index + 1]) / 2
        return np.asarray((middles - start) / (stop - start) * self.length, np.int64)

    def references(self, batches: Sequence[Rows]) -> tuple[list[Rows], list[Rows]]:
        rng = np.random.default_rng(0)
        at_random, in_order = [], []
        for batch in _repeated(batches):
            start, stop = self._line_of(batch)
            if self._with_replacement:
                at_random.append(self._rows_at(rng.uniform(start, stop, len(batch))))
            else:
                at_random.append(self._rows_at(start + 0.5 + rng.choice(round(stop - start), len(batch), False)))
            stretch = min(len(batch), stop - start)
            first = start + stretch * rng.integers(int((stop - start) / stretch))
            in_order.append(self._rows_at(first + stretch * (np.arange(len(batch)) + 0.5) / len(batch)))
        return at_random, in_order

    def _line_of(self, batch: Rows) -> tuple[float, float]:
        group = int(self._groups[batch[0]])
        return self._group_edges[group], self._group_edges[group + 1]

    def _rows_at(self, points: np.ndarray) -> Rows:
        return np.asarray(self._rows[np.searchsorted(self._edges[1:-1], points, side="right")])


def ideal_for(selection: Selection) -> Ideal:
    if selection.job.chooses_rows:
        return Selected(selection)
    return Permutation(selection.source.shape[0], selection.source.rows_before_shuffling)


def _repeated(batches: Sequence[Rows]) -> list[Rows]:
    return list(batches) * math.ceil(_LEAST_REFERENCES / len(batches))
