"""What a batch carries besides the matrices that threads read: labels, columns of `obs`, and data frames."""

from typing import Any

import numpy as np
import torch

from bench.cells.batch import Batch
from bench.cells.obsm import checked, needs_float64
from bench.cells.selection import Selection
from bench.delivery.tensors import Array, Csr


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
        obsm = {path: matrix for path, matrix in selection.matrices.items() if path.startswith("obsm/")}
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
        return Batch(batch.x, batch.rows, codes, extras)

    def _checked(self, path: str, array: Any) -> Array:
        values = (array.values if isinstance(array, Csr) else array).numpy()
        tensor = torch.from_numpy(checked(values, self._selection.matrices[path], path, wide=path in self.wide))
        return Csr(array.indptr, array.indices, tensor, array.shape) if isinstance(array, Csr) else tensor
