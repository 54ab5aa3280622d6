"""Turn the rows that threads read into tensors, and add what else a batch carries: labels, `obs`, and data frames."""

from functools import partial
from typing import Any

import numpy as np
import torch

from bench.cells.batch import Batch
from bench.cells.obsm import checked, needs_float64
from bench.cells.selection import Selection
from bench.delivery.tensors import Array, Csr
from bench.direct.fill.pipeline import SparseRows


class Extras:
    """Completes the batches of a selection.

    Attributes
    ----------
    may_round
        The entries of `obsm` that are stored wider than float32. They are read as float64, and then checked.
    wide
        Those that also stay float64.
    """

    def __init__(self, selection: Selection) -> None:
        self._selection = selection
        obsm = {path: matrix for path, matrix in selection.matrices.items() if not path.startswith("layers/")}
        self._frames = {path: matrix for path, matrix in obsm.items() if matrix.is_frame}
        self.may_round = [
            path for path, matrix in obsm.items() if not matrix.is_frame and not np.can_cast(matrix.dtype, np.float32)
        ]
        self.wide = frozenset(path for path, matrix in obsm.items() if needs_float64(matrix))

    def added_to(self, batch: Batch) -> Batch:
        labels = self._selection.source.labels
        codes = None if labels is None else labels.codes[batch.rows].astype(np.int64)
        extras = {**self._selection.obs_at(batch.rows), **(batch.extras or {})}
        extras |= {path: frame.take(batch.rows) for path, frame in self._frames.items()}
        extras |= {path: self._checked(path, extras[path]) for path in self.may_round}
        return Batch(_as_tensors(batch.x), batch.rows, codes, {path: _as_tensors(own) for path, own in extras.items()})

    def _checked(self, path: str, rows: Any) -> Any:
        check = partial(checked, matrix=self._selection.matrices[path], key=path, wide=path in self.wide)
        return rows._replace(data=check(rows.data)) if isinstance(rows, SparseRows) else check(rows)


def _as_tensors(rows: Any) -> Array:
    if not isinstance(rows, SparseRows):
        return torch.from_numpy(rows)
    return Csr(torch.from_numpy(rows.indptr), torch.from_numpy(rows.indices), torch.from_numpy(rows.data), rows.shape)
