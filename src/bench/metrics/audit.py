"""Check what a trial delivered against the source."""

from collections.abc import Sequence

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray
from scipy.special import rel_entr

from bench.cells.job import TOTAL, Columns, names_of, spelled
from bench.cells.selection import Selection
from bench.cells.source import Source
from bench.contracts import Invalid
from bench.datasets.cut import cut_columns
from bench.metrics.record import Record, Sampled

_TOTAL_TOLERANCE = 1e-6  # A sum of fractions depends on their order.
_LABELS_AT_ONCE = 2**22
# The thresholds by which `_look_like_other_rows` words a mismatch. They never decide whether there is one.
_DENSE_SHARE = 0.9
_OTHER_VALUES_SHARE = 0.5
_OTHER_GENES_SHARE = 0.25
_OTHER_GENES_PER_ROW = 2
# By Chernoff's bound, a fair sampler passes this with a chance under 2 * exp(-25), or 3e-11, for each class.
_MOST_SURPRISE = 25
_LEAST_ROWS_COMPARED = 64


def audit(
    records: Sequence[Record], selection: Selection, may_drop: int, block_rows: int = 1, *, values: bool = True
) -> dict[str, int]:
    """Raise `Invalid`, or count what was checked.

    An epoch may miss `may_drop` rows, for the sake of `drop_last`. Under `balance`, `block_rows` are drawn at once.
    Without `values`, only the width of `x` is checked.
    """
    source = selection.source
    for record in records:
        _check_row_numbers(record, source.shape[0])
        check_selected(record, selection)
        check_groups(record, selection)
    check_epochs = _check_epochs if selection.job.balance is None else _check_draws
    finished_epochs = check_epochs(records, selection, may_drop)
    check_balance(records, selection, block_rows)
    sampled_rows = 0
    for record in records:
        for name, sample in record.samples.items():
            if name == "x" and not values:
                _check_width(sample, len(selection.genes))
            elif name == "x":
                sampled_rows += _check_values(sample, source, selection.columns)
            elif name in source.extras:
                sampled_rows += _check_values(sample, source.extras[name], None)
        sampled_rows += sum(_check_extra(record, path, selection) for path in selection.job.extras)
    n_rows = sum(len(record.rows) for record in records)
    return {
        "rows_checked_for_repeats" if selection.job.balance is None else "rows_checked_for_balance": n_rows,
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


def _check_epochs(records: Sequence[Record], selection: Selection, may_drop: int) -> int:
    """No epoch may repeat a row, and none that all ranks finished may miss rows. Returns how many they finished."""
    finished = 0
    for epoch in range(max(record.epochs[-1] for record in records) + 1):
        rows_by_rank = [record.rows_of(epoch) for record in records]
        seen = np.zeros(selection.source.shape[0], bool)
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
            if (missed := selection.n_rows - distinct) > may_drop:
                example = (seen if selection.mask is None else seen | ~selection.mask).argmin()
                raise Invalid(f"Dropped rows: epoch {epoch} missed {missed:,}, such as row {example}.")
    return finished


def _check_draws(records: Sequence[Record], selection: Selection, may_drop: int) -> int:
    """As `_check_epochs`, where rows may repeat. An epoch must still draw as many as are selected."""
    finished = 0
    for epoch in range(max(record.epochs[-1] for record in records) + 1):
        drawn = sum(len(record.rows_of(epoch)) for record in records)
        is_finished = all(epoch in record.finished_epochs for record in records)
        if drawn > selection.n_rows or (is_finished and drawn < selection.n_rows - may_drop):
            raise Invalid(f"Wrong length: epoch {epoch} drew {drawn:,} rows, and {selection.n_rows:,} are selected.")
        finished += is_finished
    return finished


def _check_extra(record: Record, path: str, selection: Selection) -> int:
    """One of the job's extras must have been delivered, with the right values. Returns how many rows were compared."""
    sample = record.samples.get(path)
    if sample is None or len(sample.widths) < len(record.samples["x"].widths):
        raise Invalid(f"Missing extras: a batch came without {path}.")
    if path in selection.matrices:
        try:
            return _check_values(sample, selection.matrices[path], selection.columns_of(path))
        except Invalid as error:
            raise Invalid(f"Wrong extras, in {path}. {error}") from None
    if (sample.widths != 1).any():
        raise Invalid(f"Wrong extras: {path} came with {sample.widths.max()} values for each row, and not one.")
    got = np.zeros(len(sample.rows), np.float32)
    got[sample.where[0]] = sample.values
    if path == TOTAL:
        rows, order = np.unique(sample.rows, return_inverse=True)
        expected, tolerance = selection.source.totals(rows)[order].astype(np.float32), _TOTAL_TOLERANCE
    else:
        expected, tolerance = selection.obs_at(sample.rows)[path].astype(np.float32), 0
    if len(wrong := np.flatnonzero(~np.isclose(got, expected, rtol=tolerance, atol=0, equal_nan=True))):
        row, value, right = sample.rows[wrong[0]], got[wrong[0]], expected[wrong[0]]
        raise Invalid(f"Wrong extras: row {row} came with {value:g} as {path}, not {right:g}.")
    return len(got)


def _check_width(sample: Sampled, n_vars: int) -> None:
    wrong_widths = sample.widths[sample.widths != n_vars]
    if len(wrong_widths):
        raise Invalid(f"Wrong genes: a batch has {wrong_widths[0]} columns, and should have {n_vars}.")


def _check_values(sample: Sampled, source: Source, genes: NDArray[np.intp] | None) -> int:
    """The sampled rows must equal the source's, in these of its columns or in all. Returns how many were compared."""
    n_vars = source.shape[1] if genes is None else len(genes)
    _check_width(sample, n_vars)
    positions, columns = sample.where
    if ((columns < 0) | (columns >= n_vars)).any():
        raise Invalid(f"Wrong genes: a batch has values outside its {n_vars} columns.")
    rows, order = np.unique(sample.rows, return_inverse=True)
    expected = _canonical(sp.csr_matrix(cut_columns(source.take(rows), genes))[order])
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
    return (
        f"Wrong values {where}: column {column} is {got[0, column]:g}, not {expected[0, column]:g}. "
        "A loader that changes them on purpose must say so with `changes_values`."
    )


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


def check_selected(record: Record, selection: Selection) -> None:
    if selection.mask is None or not len(leaked := record.rows[~selection.mask[record.rows]]):
        return
    values = ", ".join(f"{name} {_value_of(selection, name, leaked[0])}" for name in selection.job.where)
    raise Invalid(f"Leaked rows: row {leaked[0]} is outside `where`, with {values}.")


def check_groups(record: Record, selection: Selection) -> None:
    name = selection.job.group_by
    if name is None or selection.groups is None:
        return
    firsts = np.repeat(np.cumsum(record.sizes) - record.sizes, record.sizes)
    groups = selection.groups[record.rows]
    if len(strays := np.flatnonzero(groups != groups[firsts])):
        one, other = (_value_of(selection, name, record.rows[place]) for place in (firsts[strays[0]], strays[0]))
        raise Invalid(f"Mixed groups: a batch holds both {one} and {other} of {spelled(name)}.")


def check_balance(records: Sequence[Record], selection: Selection, block_rows: int) -> None:
    """Each class must have had its equal share, as far as chance allows. A block of rows counts as one draw."""
    name, classes = selection.job.balance, selection.classes
    if name is None or classes is None:
        return
    _check_ranks_differ(records, selection.n_rows)
    selected = classes if selection.mask is None else classes[selection.mask]
    present = np.flatnonzero(np.bincount(selected))
    counts = sum(np.bincount(classes[record.rows], minlength=present[-1] + 1) for record in records)
    drawn = np.asarray(counts)[present]
    shares, fair = drawn / drawn.sum(), 1 / len(present)
    if selection.groups is not None:  # A batch's group was drawn once.
        block_rows = max(block_rows, *(int(record.sizes.max()) for record in records))
    surprise = drawn.sum() / block_rows * (rel_entr(shares, fair) + rel_entr(1 - shares, 1 - fair))
    worst = int(surprise.argmax())
    if surprise[worst] > _MOST_SURPRISE:
        value = _value_of(selection, name, int((classes == present[worst]).argmax()))
        raise Invalid(
            f"No balance: {value} of {spelled(name)} had {shares[worst]:.2%} of {drawn.sum():,} rows, "
            f"and not {fair:.2%}."
        )


def _check_ranks_differ(records: Sequence[Record], n_rows: int) -> None:
    """Repeats are allowed, so ranks that share a seed would otherwise pass."""
    length = min(len(record.rows) for record in records)
    if min(length, n_rows) < _LEAST_ROWS_COMPARED:
        return
    first = records[0].rows[:length]
    for rank, record in enumerate(records[1:], 1):
        if np.array_equal(record.rows[:length], first) and len(np.unique(first)) >= _LEAST_ROWS_COMPARED // 2:
            raise Invalid(f"Repeated rows: ranks 0 and {rank} drew the same {length:,} rows.")


def _value_of(selection: Selection, columns: Columns, row: int) -> str:
    values = (selection.column(name)[row] for name in names_of(columns))
    return " with ".join(repr(value) if isinstance(value, str) else "a missing value" for value in values)
