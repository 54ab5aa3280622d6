"""How well batches are shuffled, from their row numbers alone. docs/methodology.md defines the figures."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from bench.cells.matrix import Rows
from bench.cells.selection import Selection
from bench.metrics.record import Record

_LEAST_REFERENCES = 256  # Few batches would make a noisy reference, so it repeats them.

_MOST_BATCHES = 256
_LEAST_REGIONS = 256
_COARSENING = 4  # Each scale has this many times fewer regions than the one before.
_LEAST_RANGE_BITS = 0.1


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


def shuffle_metrics(records: Sequence[Record], ideal: Ideal, labels: NDArray[np.integer] | None) -> dict[str, float]:
    """`mixing`, the label entropies and `epoch_repeat`, where they apply. `labels` has a code for each source row."""
    batches = [batch for record in records for batch in _sample_batches(record.rows, record.sizes)]
    metrics = {}
    if (mixed := mixing(batches, ideal)) is not None:
        metrics["mixing"] = mixed
    if labels is not None:
        at_random, _ = ideal.references(batches)
        metrics["label_entropy_bits"] = _entropy([labels[rows] for rows in batches])
        metrics["label_entropy_random_bits"] = _entropy([labels[rows] for rows in at_random])
    repeats = [_epoch_repeat(record) for record in records if ideal.judges_repeats]
    if known_repeats := [share for share in repeats if share is not None]:
        metrics["epoch_repeat"] = float(np.mean(known_repeats))
    return metrics


def mixing(batches: Sequence[Rows], ideal: Ideal) -> float | None:
    """From 0 for file order to 1 for the ideal sampler. None if a batch is one row, or nearly all of them."""
    region_counts = _region_counts(ideal.length, batch_size=max(map(len, batches)))
    seen, best, worst = (
        _region_entropy(list(map(ideal.places, own)), region_counts, ideal.length)
        for own in (batches, *ideal.references(batches))
    )
    return float(np.clip((seen - worst) / (best - worst), 0, 1)) if best - worst > _LEAST_RANGE_BITS else None


def _sample_batches(rows: Rows, sizes: Rows) -> list[Rows]:
    """The row numbers of up to `_MOST_BATCHES` random batches that are not empty."""
    ends = np.cumsum(sizes)
    chosen = np.random.default_rng(0).permutation(np.flatnonzero(sizes))[:_MOST_BATCHES]
    return [rows[ends[batch] - sizes[batch] : ends[batch]] for batch in chosen]


def _region_counts(n_obs: int, batch_size: int) -> list[int]:
    """The numbers of equal regions to cut the source into, from the finest scale to the coarsest.

    Fine regions tell long blocks from short ones, and coarse ones tell scattered blocks from neighbours.
    """
    counts = [min(n_obs, max(batch_size, _LEAST_REGIONS))]
    while counts[-1] // _COARSENING >= 2:
        counts.append(counts[-1] // _COARSENING)
    return counts


def _region_entropy(batches: Sequence[Rows], region_counts: Sequence[int], n_obs: int) -> float:
    """The entropy of the regions that a batch's rows come from, averaged over the batches and the scales."""
    entropies = []
    for n_regions in region_counts:
        entropies.append(_entropy([rows * n_regions // n_obs for rows in batches]))
    return float(np.mean(entropies))


def _entropy(batches: Sequence[NDArray[np.integer]]) -> float:
    """The mean Shannon entropy, in bits, of the values in a batch."""
    entropies = []
    for values in batches:
        _, counts = np.unique(values, return_counts=True)
        shares = counts / len(values)
        entropies.append((shares * np.log2(1 / shares)).sum())
    return float(np.mean(entropies))


def _epoch_repeat(record: Record) -> float | None:
    """How far an epoch repeats the batches of the one before: 0 for new batches, 1 for the same, None if unknown.

    Of the pairs of rows that share a batch, it is the share beyond chance that also did in the epoch before.
    """
    earlier = next((int(epoch) for epoch in record.finished_epochs if epoch < record.epochs[-1]), None)
    if earlier is None:
        return None
    sizes = record.sizes[record.batches_of(earlier)]
    if len(sizes) < 2 or sizes.max() < 2:
        return None
    earlier_batch_of = np.full(record.rows.max() + 1, -1, np.int32)
    earlier_batch_of[record.rows_of(earlier)] = np.repeat(np.arange(len(sizes), dtype=np.int32), sizes)
    repeated_pairs = all_pairs = 0
    for rows in _sample_batches(record.rows_of(earlier + 1), record.sizes[record.batches_of(earlier + 1)]):
        earlier_batches = earlier_batch_of[rows]
        earlier_batches = earlier_batches[earlier_batches >= 0]
        _, counts = np.unique(earlier_batches, return_counts=True)
        repeated_pairs += _pairs_within(counts)
        all_pairs += math.comb(len(earlier_batches), 2)
    if not all_pairs:
        return None
    chance = _pairs_within(sizes) / math.comb(sizes.sum(), 2)
    return float(np.clip((repeated_pairs / all_pairs - chance) / (1 - chance), 0, 1))


def _pairs_within(group_sizes: NDArray[np.integer]) -> int:
    """The number of pairs whose two members are in the same group."""
    return int((group_sizes * (group_sizes - 1) // 2).sum())
