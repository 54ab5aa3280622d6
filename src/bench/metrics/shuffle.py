"""How well batches are shuffled, from their row numbers alone. docs/methodology.md defines the figures."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from bench.metrics.record import Record

type Rows = NDArray[np.int64]

_MOST_BATCHES = 256
_LEAST_REGIONS = 256


def shuffle_metrics(records: Sequence[Record], n_obs: int, labels: NDArray[np.integer] | None) -> dict[str, float]:
    batches = [batch for record in records for batch in _some_batches(record.rows, record.sizes)]
    rng = np.random.default_rng(0)
    size = max(map(len, batches))
    # Few batches would make a noisy reference, so it repeats their sizes.
    sizes = np.resize([len(batch) for batch in batches], len(batches) * -(-_MOST_BATCHES // len(batches)))
    at_random = [rng.choice(n_obs, count, replace=False, shuffle=False) for count in sizes]
    # A short batch in file order is the last one, and the others start at multiples of the batch size.
    starts = np.where(sizes == size, size * rng.integers(n_obs // size, size=len(sizes)), n_obs - sizes)
    in_order = [np.arange(start, start + count) for start, count in zip(starts, sizes, strict=True)]

    metrics = {}
    # Fine regions tell long blocks from short ones, and coarse ones tell scattered blocks from neighbours.
    finest = min(n_obs, max(size, _LEAST_REGIONS))
    scales = [finest // 4**level for level in range(16) if finest // 4**level >= 2] or [1]
    seen, best, worst = (
        np.mean([_entropy([rows * regions // n_obs for rows in own]) for regions in scales])
        for own in (batches, at_random, in_order)
    )
    if best - worst > 0.1:  # Otherwise a batch is one row, or nearly all of them, and order makes no difference.
        metrics["mixing"] = float(np.clip((seen - worst) / (best - worst), 0, 1))
    if labels is not None:
        metrics["label_entropy_bits"] = _entropy([labels[rows] for rows in batches])
        metrics["label_entropy_random_bits"] = _entropy([labels[rows] for rows in at_random])
    repeats = [share for record in records if (share := _epoch_repeat(record, n_obs)) is not None]
    if repeats:
        metrics["epoch_repeat"] = float(np.mean(repeats))
    return metrics


def _some_batches(rows: Rows, sizes: Rows) -> list[Rows]:
    ends, filled = np.cumsum(sizes), np.flatnonzero(sizes)
    chosen = np.random.default_rng(0).permutation(filled)[:_MOST_BATCHES]
    return [rows[ends[batch] - sizes[batch] : ends[batch]] for batch in chosen]


def _entropy(batches: Sequence[NDArray[np.integer]]) -> float:
    """The mean Shannon entropy, in bits, of the values in a batch."""
    shares = (np.unique(values, return_counts=True)[1] / len(values) for values in batches)
    return float(np.mean([(share * np.log2(1 / share)).sum() for share in shares]))


def _epoch_repeat(record: Record, n_obs: int) -> float | None:
    """Of the pairs of rows that share a batch in one epoch, the share beyond chance that did in the epoch before."""
    earlier = next((int(epoch) for epoch in record.finished_epochs if epoch < record.epochs[-1]), None)
    if earlier is None:
        return None
    sizes = record.sizes[record.batches_of(earlier)]
    if len(sizes) < 2 or sizes.max() < 2:
        return None
    batch_of = np.full(n_obs, -1, np.int32)
    batch_of[record.rows_of(earlier)] = np.repeat(np.arange(len(sizes), dtype=np.int32), sizes)
    again = pairs = 0
    for rows in _some_batches(record.rows_of(earlier + 1), record.sizes[record.batches_of(earlier + 1)]):
        before = batch_of[rows]
        before = before[before >= 0]
        again += _pairs(np.unique(before, return_counts=True)[1])
        pairs += _pairs(np.array([len(before)]))
    chance = _pairs(sizes) / _pairs(sizes.sum(keepdims=True))
    return float(np.clip((again / pairs - chance) / (1 - chance), 0, 1)) if pairs else None


def _pairs(counts: NDArray[np.integer]) -> int:
    return int((counts * (counts - 1) // 2).sum())
