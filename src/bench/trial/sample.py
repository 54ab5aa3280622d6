"""A capped sample of delivered values, for the audit.

Taking it only queues a few small copies on the consumer's stream. So it sees what a model would see at that point,
and nothing waits for the device until the values are read, after the trial.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bench.delivery.tensors import parts_of
from bench.metrics.record import Sampled

_ROWS_PER_BATCH = 64
_STRETCHES, _LEAST_STRETCH_VALUES = 8, 4096

type _Row = tuple[int, NDArray[np.integer], NDArray[Any]]  # Its position in the batch, its columns and its values.


class Sample:
    def __init__(self) -> None:
        self._taken: list[tuple[_Dense | _Sparse | _Whole, NDArray[np.int64], int]] = []

    def add(self, x: Tensor, rows: NDArray[np.int64]) -> int:
        """Copy rows from all over the batch, its first and last among them. Returns the host's bytes that they take."""
        kind = _Dense if x.layout == torch.strided else _Sparse if x.layout == torch.sparse_csr else _Whole
        copied = kind(x)
        self._taken.append((copied, rows, x.shape[1:].numel()))
        return copied.nbytes if x.is_cpu else 0

    def read(self) -> Sampled:
        numbers: list[int] = []
        where, values = [np.empty((2, 0), np.int64)], [np.empty(0, np.float32)]
        for copied, rows, _ in self._taken:
            for position, row_columns, row_values in copied.rows():
                if position < len(rows):  # The audit names a batch with too few row numbers by itself.
                    where.append(np.stack([np.full(len(row_columns), len(numbers)), row_columns]))
                    values.append(row_values.astype(np.float32))
                    numbers.append(rows[position])
        widths = np.array([width for *_, width in self._taken])
        return Sampled(np.array(numbers, np.int64), np.concatenate(where, axis=1), np.concatenate(values), widths)


class _Dense:
    """Evenly spaced rows. Slices pick them, since a tensor of positions would have to cross the bus first."""

    def __init__(self, x: Tensor) -> None:
        last = x.shape[0] - 1
        step = max(1, -(-last // (_ROWS_PER_BATCH - 1)))
        self._positions = [*range(0, last, step), last] if x.shape[0] else []
        self._copy = torch.cat([x[0:last:step], x[last:]])
        self.nbytes = self._copy.nbytes

    def rows(self) -> Iterator[_Row]:
        for position, item in zip(self._positions, self._copy.numpy(force=True), strict=True):
            columns = np.flatnonzero(item)
            yield position, columns, item.ravel()[columns]


class _Sparse:
    """Evenly spaced stretches of a CSR batch's values, and the rows that turn out to lie wholly within them.

    Only the device knows where each row starts, and asking would wait for it.
    """

    def __init__(self, x: Tensor) -> None:
        indices, values = x.col_indices(), x.values()
        per_row = len(values) / max(1, x.shape[0])
        self._length = max(_LEAST_STRETCH_VALUES, round(per_row * _ROWS_PER_BATCH / _STRETCHES))
        if self._length * _STRETCHES >= len(values):
            self._length, self._starts = len(values), [0]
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
            within = np.flatnonzero((edges[:-1] >= 0) & (edges[1:] <= self._length))
            count = min(len(within), _ROWS_PER_BATCH // len(self._starts))
            for position in within[np.linspace(0, len(within) - 1, count, dtype=int)].tolist():
                span = slice(edges[position], edges[position + 1])
                yield position, indices[stretch, span], values[stretch, span]


class _Whole:
    """COO and the other sparse layouts, in which a row's values may lie anywhere."""

    def __init__(self, x: Tensor) -> None:
        self._copy = x.clone()
        self.nbytes = sum(part.nbytes for part in parts_of(self._copy))

    def rows(self) -> Iterator[_Row]:
        return _Dense(self._copy.to_dense()).rows()
