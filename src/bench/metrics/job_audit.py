"""Check that a trial's rows are those of its training job: the selection, the groups and the classes' shares."""

from collections.abc import Sequence

import numpy as np
from scipy.special import rel_entr

from bench.cells.job import Columns, names_of, spelled
from bench.cells.selection import Selection
from bench.contracts import Invalid
from bench.metrics.record import Record

# By Chernoff's bound, a fair sampler passes this with a chance under 2 * exp(-25), or 3e-11, for each class.
_MOST_SURPRISE = 25
_LEAST_ROWS_COMPARED = 64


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
