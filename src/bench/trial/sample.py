"""A capped sample of delivered values, for the audit.

Taking it only queues a few small copies on the consumer's stream. So it sees what a model would see at that point,
and nothing waits for the device until the values are read, after the trial.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bench.delivery.tensors import parts_of
from bench.metrics.record import Sampled

_ROWS_PER_BATCH = 64
_STRETCHES, _LEAST_STRETCH_VALUES = 8, 4096

type _Row = tuple[int, NDArray[np.integer], NDArray[Any]]  # Its position in the batch, its columns and its values.


class _Taken(NamedTuple):
    """What was copied from one batch, the batch's row numbers, and its number of columns."""

    copy: "_Dense | _Sparse | _Whole"
    rows: NDArray[np.int64]
    width: int


class Sample:
    """Collects some rows from each batch that it is given, for one of a loader's arrays."""

    def __init__(self) -> None:
        self._taken: list[_Taken] = []

    def add(self, x: Tensor, rows: NDArray[np.int64]) -> int:
        """Copy rows from all over the batch, its first and last among them. Returns the host's bytes that they take."""
        copy: _Dense | _Sparse | _Whole
        if x.layout == torch.strided:
            copy = _Dense(x)
        elif x.layout == torch.sparse_csr:
            copy = _Sparse(x)
        else:
            copy = _Whole(x)
        self._taken.append(_Taken(copy, rows, width=x.shape[1:].numel()))
        return copy.nbytes if x.is_cpu else 0

    def read(self) -> Sampled:
        """Bring all that was copied to the host. This waits for the device."""
        numbers: list[int] = []
        where = [np.empty((2, 0), np.int64)]
        values = [np.empty(0, np.float32)]
        for taken in self._taken:
            for position, row_columns, row_values in taken.copy.rows():
                if position < len(taken.rows):  # The audit names a batch with too few row numbers by itself.
                    where.append(np.stack([np.full(len(row_columns), len(numbers)), row_columns]))
                    values.append(row_values.astype(np.float32))
                    numbers.append(taken.rows[position])
        widths = np.array([taken.width for taken in self._taken])
        return Sampled(np.array(numbers, np.int64), np.concatenate(where, axis=1), np.concatenate(values), widths)


class _Dense:
    """A copy of evenly spaced rows. Slices pick them, since a tensor of positions would have to cross the bus first."""

    def __init__(self, x: Tensor) -> None:
        last = x.shape[0] - 1
        step = max(1, math.ceil(last / (_ROWS_PER_BATCH - 1)))
        self._positions = [*range(0, last, step), last] if x.shape[0] else []
        self._copy = torch.cat([x[0:last:step], x[last:]])
        self.nbytes = self._copy.nbytes

    def rows(self) -> Iterator[_Row]:
        for position, item in zip(self._positions, self._copy.numpy(force=True), strict=True):
            columns = np.flatnonzero(item)
            yield position, columns, item.ravel()[columns]


class _Sparse:
    """A copy of evenly spaced stretches of a CSR batch's values. Its rows are those that lie wholly within one.

    Rows cannot be chosen beforehand: only the device knows where each starts, and asking would wait for it.
    """

    def __init__(self, x: Tensor) -> None:
        indices, values = x.col_indices(), x.values()
        values_per_row = len(values) / max(1, x.shape[0])
        self._length = max(_LEAST_STRETCH_VALUES, round(values_per_row * _ROWS_PER_BATCH / _STRETCHES))
        if self._length * _STRETCHES >= len(values):  # The batch is small, so one stretch takes all of it.
            self._length = len(values)
            self._starts = [0]
        else:
            self._starts = np.linspace(0, len(values) - self._length, _STRETCHES, dtype=int).tolist()
        self._indptr = x.crow_indices().clone()
        self._indices = torch.stack([indices[start : start + self._length] for start in self._starts])
        self._values = torch.stack([values[start : start + self._length] for start in self._starts])
        self.nbytes = self._indptr.nbytes + self._indices.nbytes + self._values.nbytes

    def rows(self) -> Iterator[_Row]:
        indptr, indices, values = (part.numpy(force=True) for part in (self._indptr, self._indices, self._values))
        for stretch, start in enumerate(self._starts):
            edges = indptr - start
            whole_rows = np.flatnonzero((edges[:-1] >= 0) & (edges[1:] <= self._length))
            count = min(len(whole_rows), _ROWS_PER_BATCH // len(self._starts))
            evenly_spaced = np.linspace(0, len(whole_rows) - 1, count, dtype=int)
            for position in whole_rows[evenly_spaced].tolist():
                span = slice(edges[position], edges[position + 1])
                yield position, indices[stretch, span], values[stretch, span]


class _Whole:
    """A copy of a whole batch, for COO and the other sparse layouts in which a row's values may lie anywhere."""

    def __init__(self, x: Tensor) -> None:
        self._copy = x.clone()
        self.nbytes = sum(part.nbytes for part in parts_of(self._copy))

    def rows(self) -> Iterator[_Row]:
        return _Dense(self._copy.to_dense()).rows()
