"""Check what a trial delivered against the source."""

from collections.abc import Sequence

import numpy as np
import scipy.sparse as sp

from bench.contracts import Invalid
from bench.datasets.source import Source
from bench.metrics.record import Record, Sampled

_LABELS_AT_ONCE = 2**22
# The thresholds by which `_look_like_other_rows` words a mismatch. They never decide whether there is one.
_DENSE_SHARE = 0.9
_OTHER_VALUES_SHARE = 0.5
_OTHER_GENES_SHARE = 0.25
_OTHER_GENES_PER_ROW = 2


def audit(records: Sequence[Record], source: Source, may_drop: int) -> dict[str, int]:
    """Raise `Invalid`, or count what was checked. An epoch may miss `may_drop` rows, for the sake of `drop_last`."""
    for record in records:
        _check_row_numbers(record, source.shape[0])
    finished_epochs = _check_epochs(records, source.shape[0], may_drop)
    sources = {"x": source, **source.extras}
    sampled_rows = 0
    for record in records:
        for name, sample in record.samples.items():
            if name in sources:
                sampled_rows += _check_values(sample, sources[name])
    return {
        "rows_checked_for_repeats": sum(len(record.rows) for record in records),
        "epochs_checked_for_gaps": finished_epochs,
        "rows_checked_for_values": sampled_rows,
        "labels_checked": sum(_check_labels(record, source) for record in records),
    }


def _check_row_numbers(record: Record, n_obs: int) -> None:
    """Each row must have come with one number, and that must lie in the source."""
    miscounted = np.flatnonzero(record.sizes != record.numbered)
    if len(miscounted):
        batch = miscounted[0]
        raise Invalid(f"Wrong row numbers: a batch of {record.sizes[batch]} rows came with {record.numbered[batch]}.")
    for extreme in (record.rows.min(initial=0), record.rows.max(initial=0)):
        if not 0 <= extreme < n_obs:
            raise Invalid(f"Wrong row numbers: {extreme} is outside the source's {n_obs:,} rows.")


def _check_epochs(records: Sequence[Record], n_obs: int, may_drop: int) -> int:
    """No epoch may repeat a row, and none that all ranks finished may miss rows. Returns how many they finished."""
    finished = 0
    for epoch in range(max(record.epochs[-1] for record in records) + 1):
        rows_by_rank = [record.rows_of(epoch) for record in records]
        seen = np.zeros(n_obs, bool)
        for rank, rows in enumerate(rows_by_rank):
            if rank > 0 and seen[rows].any():
                raise Invalid(f"Repeated rows: row {rows[seen[rows]][0]} went to two ranks in epoch {epoch}.")
            seen[rows] = True
        distinct = np.count_nonzero(seen)
        delivered = sum(map(len, rows_by_rank))
        if distinct < delivered:
            raise Invalid(f"Repeated rows: {delivered - distinct:,} of {delivered:,} came again within epoch {epoch}.")
        if all(epoch in record.finished_epochs for record in records):
            finished += 1
            if n_obs - distinct > may_drop:
                raise Invalid(f"Dropped rows: epoch {epoch} missed {n_obs - distinct:,}, such as row {seen.argmin()}.")
    return finished


def _check_values(sample: Sampled, source: Source) -> int:
    """The sampled rows must equal the source's. Returns how many were compared."""
    n_vars = source.shape[1]
    wrong_widths = sample.widths[sample.widths != n_vars]
    if len(wrong_widths):
        raise Invalid(f"Wrong genes: a batch has {wrong_widths[0]} columns and the source has {n_vars}.")
    positions, columns = sample.where
    if ((columns < 0) | (columns >= n_vars)).any():
        raise Invalid(f"Wrong genes: a batch has values outside its {n_vars} columns.")
    rows, order = np.unique(sample.rows, return_inverse=True)
    expected = _canonical(sp.csr_matrix(source.take(rows))[order])
    got = _canonical(sp.csr_matrix((sample.values, (positions, columns)), shape=expected.shape))
    wrong = np.flatnonzero(np.diff((got != expected).indptr))
    if len(wrong):
        where = f"in {len(wrong)} of {len(order)} sampled rows, such as row {sample.rows[wrong[0]]}"
        raise Invalid(_describe_mismatch(got[wrong], expected[wrong], where))
    return len(order)


def _describe_mismatch(got: sp.csr_matrix, expected: sp.csr_matrix, where: str) -> str:
    """A message with the likeliest cause, given only the rows that differ."""
    if all(np.array_equal(np.sort(got[row].data), np.sort(expected[row].data)) for row in range(got.shape[0])):
        return f"Swapped genes: the right values stand in the wrong columns {where}."
    if _look_like_other_rows(got, expected):
        return f"Wrong row numbers: the values are not those of the rows named, {where}."
    column = (got[0] != expected[0]).indices[0]
    return f"Wrong values {where}: column {column} is {got[0, column]:g}, not {expected[0, column]:g}."


def _look_like_other_rows(got: sp.csr_matrix, expected: sp.csr_matrix) -> bool:
    """Whether the rows differ as much as two cells do: in which genes they show, or, without zeros, in most values."""
    n_rows, n_vars = expected.shape
    if expected.nnz > _DENSE_SHARE * n_rows * n_vars:
        return bool((got != expected).nnz > _OTHER_VALUES_SHARE * expected.nnz)
    other_genes = ((got != 0) != (expected != 0)).nnz
    return bool(other_genes > max(_OTHER_GENES_SHARE * expected.nnz, _OTHER_GENES_PER_ROW * n_rows))


def _canonical(matrix: sp.csr_matrix) -> sp.csr_matrix:
    """The matrix in a form that can be compared: rounded to float32, and without stored zeros.

    NaN does not equal itself, so it is replaced by a float64 that no float32 equals.
    """
    matrix = matrix.astype(np.float32)
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    matrix = matrix.astype(np.float64)
    matrix.data[np.isnan(matrix.data)] = np.finfo(np.float64).max
    return matrix


def _check_labels(record: Record, source: Source) -> int:
    """Any labels that were delivered must be the source's. Returns how many were compared."""
    if source.labels is None or not len(record.labels):
        return 0
    if len(record.labels) != len(record.rows):
        raise Invalid(f"Wrong labels: {len(record.rows):,} rows came with {len(record.labels):,}.")
    for start in range(0, len(record.rows), _LABELS_AT_ONCE):
        rows = record.rows[start : start + _LABELS_AT_ONCE]
        labels = record.labels[start : start + _LABELS_AT_ONCE]
        expected = source.labels.codes[rows]
        wrong = np.flatnonzero(labels != expected)
        if len(wrong):
            first = wrong[0]
            raise Invalid(f"Wrong labels: row {rows[first]} came with code {labels[first]}, not {expected[first]}.")
    return len(record.labels)
