"""A capped sample of delivered values, taken off the clock for the audit."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from bench.measure.record import Sampled

_ROWS_PER_BATCH = 64


class Sample:
    def __init__(self) -> None:
        self._rows: list[int] = []
        self._widths: list[int] = []
        self._where = [np.empty((2, 0), np.int64)]
        self._values = [np.empty(0, np.float32)]

    def add(self, x: torch.Tensor, rows: NDArray[np.int64]) -> None:
        """Take rows from all over the batch, its first and last among them."""
        if x.layout != torch.sparse_csr:
            x = x.to_dense().reshape(x.shape[0], x.shape[1:].numel())
        self._widths.append(x.shape[1])
        count = min(x.shape[0], len(rows))
        for position in np.linspace(0, count - 1, min(count, _ROWS_PER_BATCH), dtype=int).tolist():
            if x.layout == torch.sparse_csr:
                span = slice(*x.crow_indices()[position : position + 2].tolist())
                columns, values = _on_host(x.col_indices()[span]), _on_host(x.values()[span])
            else:
                row = _on_host(x[position])
                columns = np.flatnonzero(row)
                values = row[columns]
            self._where.append(np.stack([np.full(len(columns), len(self._rows)), columns]))
            self._values.append(values.astype(np.float32))
            self._rows.append(rows[position])

    def taken(self) -> Sampled:
        where, values = np.concatenate(self._where, axis=1), np.concatenate(self._values)
        return Sampled(np.array(self._rows, np.int64), where, values, np.array(self._widths))


def _on_host(tensor: torch.Tensor) -> NDArray[Any]:
    return tensor.numpy(force=True)
