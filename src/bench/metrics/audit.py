"""Check what a trial delivered against the source."""

from collections.abc import Sequence

import numpy as np
import scipy.sparse as sp

from bench.contracts import Invalid
from bench.datasets.source import Source
from bench.metrics.record import Record, Sampled

_STRIDE = 2**22


def audit(records: Sequence[Record], source: Source, may_drop: int) -> dict[str, int]:
    """Raise `Invalid`, or count what was checked. An epoch may miss `may_drop` rows, for the sake of `drop_last`."""
    for record in records:
        _check_numbers(record, source.shape[0])
    finished = _check_epochs(records, source.shape[0], may_drop)
    truths = {"x": source, **source.extras}
    values = sum(
        _check_values(own, truths[name]) for record in records for name, own in record.samples.items() if name in truths
    )
    return {
        "rows_checked_for_repeats": sum(len(record.rows) for record in records),
        "epochs_checked_for_gaps": finished,
        "rows_checked_for_values": values,
        "labels_checked": sum(_check_labels(record, source) for record in records),
    }


def _check_numbers(record: Record, n_obs: int) -> None:
    for batch in np.flatnonzero(record.sizes != record.numbered)[:1]:
        raise Invalid(f"Wrong row numbers: a batch of {record.sizes[batch]} rows came with {record.numbered[batch]}.")
    for extreme in (record.rows.min(initial=0), record.rows.max(initial=0)):
        if not 0 <= extreme < n_obs:
            raise Invalid(f"Wrong row numbers: {extreme} is outside the source's {n_obs:,} rows.")


def _check_epochs(records: Sequence[Record], n_obs: int, may_drop: int) -> int:
    finished = 0
    for epoch in range(max(record.epochs[-1] for record in records) + 1):
        shards = [record.rows_of(epoch) for record in records]
        seen = np.zeros(n_obs, bool)
        for rank, rows in enumerate(shards):
            if rank and seen[rows].any():
                raise Invalid(f"Repeated rows: row {rows[seen[rows]][0]} went to two ranks in epoch {epoch}.")
            seen[rows] = True
        distinct, delivered = np.count_nonzero(seen), sum(map(len, shards))
        if distinct < delivered:
            raise Invalid(f"Repeated rows: {delivered - distinct:,} of {delivered:,} came again within epoch {epoch}.")
        if all(epoch in record.finished_epochs for record in records):
            finished += 1
            if n_obs - distinct > may_drop:
                raise Invalid(f"Dropped rows: epoch {epoch} missed {n_obs - distinct:,}, such as row {seen.argmin()}.")
    return finished


def _check_values(sample: Sampled, source: Source) -> int:
    n_vars = source.shape[1]
    for width in sample.widths[sample.widths != n_vars][:1]:
        raise Invalid(f"Wrong genes: a batch has {width} columns and the source has {n_vars}.")
    if ((sample.where[1] < 0) | (sample.where[1] >= n_vars)).any():
        raise Invalid(f"Wrong genes: a batch has values outside its {n_vars} columns.")
    rows, order = np.unique(sample.rows, return_inverse=True)
    expected = _canonical(sp.csr_matrix(source.take(rows))[order])
    got = _canonical(sp.csr_matrix((sample.values, tuple(sample.where)), shape=expected.shape))
    wrong = np.flatnonzero(np.diff((got != expected).indptr))
    if not len(wrong):
        return len(order)

    first = wrong[0]
    where = f"in {len(wrong)} of {len(order)} sampled rows, such as row {sample.rows[first]}"
    if all(np.array_equal(np.sort(got[row].data), np.sort(expected[row].data)) for row in wrong):
        raise Invalid(f"Swapped genes: the right values stand in the wrong columns {where}.")
    # Another cell shows other genes. In a matrix without zeros, it shows other values throughout.
    got, expected = got[wrong], expected[wrong]
    if expected.nnz > 0.9 * len(wrong) * n_vars:
        other_cells = (got != expected).nnz > 0.5 * expected.nnz
    else:
        other_cells = ((got != 0) != (expected != 0)).nnz > max(0.25 * expected.nnz, 2 * len(wrong))
    if other_cells:
        raise Invalid(f"Wrong row numbers: the values are not those of the rows named, {where}.")
    column = (got[0] != expected[0]).indices[0]
    raise Invalid(f"Wrong values {where}: column {column} is {got[0, column]:g}, not {expected[0, column]:g}.")


def _canonical(matrix: sp.csr_matrix) -> sp.csr_matrix:
    """As float32 without stored zeros, then widened, so that NaN can be a number that no float32 equals."""
    matrix = matrix.astype(np.float32)
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    matrix = matrix.astype(np.float64)
    matrix.data[np.isnan(matrix.data)] = np.finfo(np.float64).max
    return matrix


def _check_labels(record: Record, source: Source) -> int:
    if source.labels is None or not len(record.labels):
        return 0
    if len(record.labels) != len(record.rows):
        raise Invalid(f"Wrong labels: {len(record.rows):,} rows came with {len(record.labels):,}.")
    for start in range(0, len(record.rows), _STRIDE):
        rows, labels = record.rows[start : start + _STRIDE], record.labels[start : start + _STRIDE]
        expected = source.labels.codes[rows]
        for index in np.flatnonzero(labels != expected)[:1]:
            raise Invalid(f"Wrong labels: row {rows[index]} came with code {labels[index]}, not {expected[index]}.")
    return len(record.labels)
