"""Dense rows in memory, with scVI's fields for each cell, through a torch DataLoader. Only their arrangement varies."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray

from bench.contracts import Batch, Epochs, Footprint, Request, Stored
from bench.io.anndata.frames import read_codes
from bench.io.anndata.groups import open_group
from bench.io.anndata.matrix import Matrix
from bench.loaders.base import Loader
from bench.loaders.rows import RandomBatches

type Arrangement = Literal["arrays", "struct_scalar", "struct_shaped", "matrix_by_item", "matrix_by_batch", "tensor"]

_FIELDS = ("library_mean", "library_var", "batch", "label")
_STEP_VALUES = 2**24


@dataclass(frozen=True)
class Memory(Loader):
    arrangement: Arrangement = "tensor"

    formats: ClassVar[tuple[str, ...]] = ("h5ad", "zarr")
    requires: ClassVar[tuple[str, ...]] = ("torch",)

    def footprint(self, stored: Stored, request: Request) -> Footprint:
        copies = 2 if self.arrangement == "arrays" else 1
        return Footprint(
            memory_bytes=copies * 4 * stored.shape[0] * (stored.shape[1] + len(_FIELDS)), row_bytes=4 * stored.shape[1]
        )

    @contextmanager
    def open(self, stored: Stored, request: Request) -> Iterator[Epochs]:
        import torch
        from torch.utils.data import DataLoader

        table, n_vars = _load(stored), stored.shape[1]
        sampler = RandomBatches(len(table), request)
        loader: Any
        if self.arrangement == "tensor":
            loader = DataLoader(_Items(_by_batch(torch.from_numpy(table), n_vars)), batch_size=None, sampler=sampler)  # type: ignore[arg-type]
        else:
            item, collate = _ARRANGEMENTS[self.arrangement](table, n_vars)
            loader = DataLoader(_Items(item), batch_sampler=sampler, collate_fn=_with_rows(collate))  # type: ignore[arg-type]
        del table

        def batches(epoch: int) -> Iterator[Batch]:
            sampler.epoch = epoch
            for (x, *fields, label), rows in loader:
                extras = dict(zip(_FIELDS, fields, strict=False))
                yield Batch(x, rows, label.reshape(-1).long() if stored.label else None, extras)

        yield batches


def _load(stored: Stored) -> NDArray[np.float32]:
    """One matrix: the genes, and then the fields. Each file is one of scVI's batches."""
    n_vars, first = stored.shape[1], 0
    table, step = np.zeros((stored.shape[0], n_vars + len(_FIELDS)), np.float32), max(1, _STEP_VALUES // n_vars)
    for batch, root in enumerate(map(open_group, stored.paths)):
        matrix = Matrix(root["X"])
        own = table[first : (first := first + matrix.shape[0])]
        for start in range(0, len(own), step):
            block = matrix.take(np.arange(start, min(start + step, len(own))))
            own[start : start + step, :n_vars] = block.toarray() if sp.issparse(block) else block
        library = np.log1p(np.abs(own[:, :n_vars].sum(axis=1)))
        own[:, n_vars:-1] = library.mean(), library.var(), batch
        own[:, -1] = read_codes(root, stored.label, stored.categories) if stored.label else -1
    return table


@dataclass(frozen=True)
class _Items:
    item: Any

    def __getitem__(self, index: Any) -> tuple[Any, Any]:
        return self.item(index), index


def _with_rows(collate: Any) -> Any:
    return lambda items: (collate([item for item, _ in items]), np.array([row for _, row in items]))


def _split(table: Any, n_vars: int) -> tuple[Any, ...]:
    return table[..., :n_vars], *(table[..., column : column + 1] for column in range(n_vars, n_vars + len(_FIELDS)))


def _by_batch(table: Any, n_vars: int) -> Any:
    return lambda rows: _split(table[rows], n_vars)


def _arrays(table: Any, n_vars: int) -> tuple[Any, Any]:
    from torch.utils.data import default_collate

    arrays = [np.ascontiguousarray(own) for own in _split(table, n_vars)]
    return lambda row: tuple(own[row] for own in arrays), default_collate


def _struct(field_shape: tuple[int, ...]) -> Any:
    def arrange(table: Any, n_vars: int) -> tuple[Any, Any]:
        import torch

        dtype = np.dtype([("x", "f4", (n_vars,)), *((name, "f4", field_shape) for name in _FIELDS)])

        def collate(items: list[Any]) -> list[Any]:
            records = np.array(items, dtype)
            return [torch.from_numpy(records[name]) for name in ("x", *_FIELDS)]

        return table.view(dtype)[:, 0].__getitem__, collate

    return arrange


def _matrix_by_item(table: Any, n_vars: int) -> tuple[Any, Any]:
    from torch.utils.data import default_collate

    return lambda row: _split(table[row], n_vars), default_collate


def _matrix_by_batch(table: Any, n_vars: int) -> tuple[Any, Any]:
    from torch.utils.data import default_collate

    return table.__getitem__, lambda items: _split(default_collate(items), n_vars)


_ARRANGEMENTS = {
    "arrays": _arrays,
    "struct_scalar": _struct(()),
    "struct_shaped": _struct((1,)),
    "matrix_by_item": _matrix_by_item,
    "matrix_by_batch": _matrix_by_batch,
}
