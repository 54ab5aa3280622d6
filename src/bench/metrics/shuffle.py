"""How well batches are shuffled, from their row numbers alone. docs/methodology.md defines the figures."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from bench.metrics.ideal import Ideal
from bench.metrics.record import Record

type Rows = NDArray[np.int64]

_MOST_BATCHES = 256
_LEAST_REGIONS = 256
_COARSENING = 4  # Each scale has this many times fewer regions than the one before.
_LEAST_RANGE_BITS = 0.1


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
