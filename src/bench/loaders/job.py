"""Do the parts of a training job that a loader has no way of its own for, on the clock, as its user would."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray

from bench.cells.batch import Batch, checked_epoch
from bench.cells.job import TOTAL
from bench.cells.matrix import Rows, row_sums
from bench.contracts import AFTER_READING, Epochs, Opened, Request, Stored, Unsupported, chosen_by
from bench.datasets.cut import cut_columns

_BY_ROW = "looked up by row"


def harness_methods(own: Mapping[str, str], request: Request) -> dict[str, str]:
    """How the parts of the job that are not among a loader's `own` are done. Raises for those that cannot be."""
    job = request.job
    left = [part for part in job.parts if part not in own]
    for part in ("balance", "group_by"):
        if part in left:
            raise Unsupported(f"This loader has no sampler for {part}. Leave it out, or use loader=direct.")
    if "extras" in left and job.matrices:
        raise Unsupported(f"This loader reads one matrix. Leave {job.matrices[0]} out of extras, or use loader=direct.")
    if TOTAL in job.extras and TOTAL not in own and {"genes", "extras"} & own.keys() & {*job.parts}:
        raise Unsupported("This loader gives no totals with genes or matrices. Leave total out, or use loader=direct.")
    if "where" in left and request.drop_last:
        raise Unsupported(
            "This loader's batches are cut to `where` after reading, so none is full. "
            "Use drop_last=false, or cut_store=true."
        )
    return {part: _BY_ROW if part == "extras" else AFTER_READING for part in left}


@dataclass(frozen=True)
class WithJob:
    """Opens a loader, and does these `parts` of the job to each of its batches."""

    open_loader: Callable[[Stored, Request], AbstractContextManager[Epochs]]
    parts: tuple[str, ...]

    @contextmanager
    def __call__(self, stored: Stored, request: Request) -> Iterator[Epochs]:
        from bench.delivery.tensors import as_numpy

        selection = request.selection
        columns = selection.columns if "genes" in self.parts else None
        mask = selection.mask if "where" in self.parts else None

        def finished(batches: Iterable[Batch]) -> Iterator[Batch]:
            for batch in batches:
                x, rows, labels, extras = batch.x, as_numpy(batch.rows), batch.labels, dict(batch.extras or {})
                if mask is not None:
                    kept = np.flatnonzero(mask[rows])
                    if not len(kept):
                        continue
                    x, rows = cut(x, rows=kept), rows[kept]
                    labels = None if labels is None else as_numpy(labels)[kept]
                    extras = {name: cut(array, rows=kept) for name, array in extras.items()}
                if "extras" in self.parts:
                    extras |= selection.obs_at(rows)
                    if TOTAL in request.job.extras:
                        extras[TOTAL] = _totals(x)
                yield Batch(cut(x, columns=columns), rows, labels, extras)

        with self.open_loader(stored, request) as epochs:
            yield Opened(lambda epoch: finished(checked_epoch(epochs, epoch)), chosen_by(epochs))


def cut(x: Any, *, rows: Rows | None = None, columns: NDArray[np.intp] | None = None) -> Any:
    """Some rows and columns of any library's array. None stands for all. On a GPU, a sparse one becomes dense."""
    if rows is None and columns is None:
        return x
    if not (sp.issparse(x) or isinstance(x, np.ndarray)):
        x = _indexable(x)
    if rows is not None:
        x = x[rows]
    if columns is None:
        return x
    return cut_columns(x, columns) if sp.issparse(x) or isinstance(x, np.ndarray) else x[:, columns]


def _totals(x: Any) -> Any:
    if sp.issparse(x) or isinstance(x, np.ndarray):
        return row_sums(x).astype(np.float32)
    x = _indexable(x)
    return _totals(x) if sp.issparse(x) else x.double().sum(1).float()


def _indexable(x: Any) -> Any:
    """A dense tensor, or SciPy's view of a sparse one on the host. torch cannot index CSR."""
    import torch

    from bench.delivery.tensors import as_csr, as_tensor

    tensor = as_tensor(x)
    if tensor.layout == torch.strided or not tensor.is_cpu:
        return tensor.to_dense()
    indptr, indices, values, shape = as_csr(tensor)
    return sp.csr_matrix((values.numpy(), indices.numpy(), indptr.numpy()), shape=tuple(shape))
