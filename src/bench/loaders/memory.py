"""Dense rows in memory, with scVI's fields for each cell, through a torch DataLoader. Only their arrangement varies."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Literal

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray

from bench.cells.batch import Batch
from bench.cells.columns import read_codes
from bench.cells.groups import open_group
from bench.cells.matrix import Matrix
from bench.contracts import Epochs, Footprint, Request, Stored
from bench.datasets.cut import count_genes, cut_columns
from bench.loaders.base import Loader
from bench.loaders.rows import BY_SAMPLER, FLOAT32_BYTES, JobBatches, chosen_genes

type Arrangement = Literal["arrays", "struct_scalar", "struct_shaped", "matrix_by_item", "matrix_by_batch", "tensor"]
type GetItem = Callable[[Any], Any]
type Collate = Callable[[list[Any]], Any]

_FIELDS = ("library_mean", "library_var", "batch", "label")
_VALUES_IN_A_READ = 2**24


@dataclass(frozen=True)
class Memory(Loader):
    arrangement: Arrangement = "tensor"

    formats: ClassVar[tuple[str, ...]] = ("h5ad", "zarr")
    requires: ClassVar[tuple[str, ...]] = ("torch",)

    def holds_dataset(self) -> bool:
        return True

    def footprint(self, stored: Stored, request: Request) -> Footprint:
        copies = 2 if self.arrangement == "arrays" else 1
        n_vars = count_genes(request.job, stored.shape[1])
        table_bytes = FLOAT32_BYTES * stored.shape[0] * (n_vars + len(_FIELDS))
        return Footprint(memory_bytes=copies * table_bytes, row_bytes=FLOAT32_BYTES * n_vars)

    def job_methods(self, stored: Stored, request: Request) -> Mapping[str, str]:
        return BY_SAMPLER | {"genes": "cut when loading"}

    @contextmanager
    def open(self, stored: Stored, request: Request) -> Iterator[Epochs]:
        sampler = JobBatches(stored.shape[0], request)
        table = _load(stored, chosen_genes(request))
        loader = self._data_loader(table, table.shape[1] - len(_FIELDS), sampler)

        def batches(epoch: int) -> Iterator[Batch]:
            sampler.epoch = epoch
            for (x, *fields, label), rows in loader:
                extras = dict(zip(_FIELDS[:-1], fields, strict=True))
                yield Batch(x, rows, label.reshape(-1).long() if stored.label else None, extras)

        yield batches

    def _data_loader(self, table: NDArray[np.float32], n_vars: int, sampler: Any) -> Any:
        """A DataLoader whose batches are pairs: the genes followed by each field, and the row numbers."""
        import torch
        from torch.utils.data import DataLoader

        dataset: Any
        if self.arrangement == "tensor":
            tensor = torch.from_numpy(table)
            dataset = _NumberedItems(lambda rows: _split(tensor[rows], n_vars))
            return DataLoader(dataset, batch_size=None, sampler=sampler)
        get_item, collate = _ROW_BY_ROW[self.arrangement](table, n_vars)
        dataset = _NumberedItems(get_item)
        return DataLoader(dataset, batch_sampler=sampler, collate_fn=partial(_collate_numbered, collate))


def _load(stored: Stored, genes: NDArray[np.intp] | None) -> NDArray[np.float32]:
    """The whole dataset as one table: a column for each gene, and then `_FIELDS`. Each file is one scVI batch."""
    n_obs, n_vars = stored.shape[0], stored.shape[1] if genes is None else len(genes)
    table = np.zeros((n_obs, n_vars + len(_FIELDS)), np.float32)
    step = max(1, _VALUES_IN_A_READ // stored.shape[1])
    first_row = 0
    for file_number, path in enumerate(stored.paths):
        root = open_group(path)
        matrix = Matrix(root["X"])
        part = table[first_row : first_row + matrix.shape[0]]
        first_row += len(part)
        for start in range(0, len(part), step):
            block = cut_columns(matrix.take(np.arange(start, min(start + step, len(part)))), genes)
            part[start : start + step, :n_vars] = block.toarray() if sp.issparse(block) else block
        log_library_size = np.log1p(np.abs(part[:, :n_vars].sum(axis=1)))
        part[:, n_vars:-1] = log_library_size.mean(), log_library_size.var(), file_number
        part[:, -1] = read_codes(root, stored.label, stored.categories) if stored.label else -1
    return table


@dataclass(frozen=True)
class _NumberedItems:
    """A map-style dataset that gives each item together with its index."""

    get_item: GetItem

    def __getitem__(self, index: Any) -> tuple[Any, Any]:
        return self.get_item(index), index


def _collate_numbered(collate: Collate, pairs: list[tuple[Any, int]]) -> tuple[Any, NDArray[np.int64]]:
    return collate([item for item, _ in pairs]), np.array([row for _, row in pairs])


def _split(table: Any, n_vars: int) -> tuple[Any, ...]:
    """Views of the genes and of each field, for one row of the table or for several."""
    fields = [table[..., column : column + 1] for column in range(n_vars, n_vars + len(_FIELDS))]
    return table[..., :n_vars], *fields


def _arrays(table: Any, n_vars: int) -> tuple[GetItem, Collate]:
    """One array for the genes, and one for each field."""
    from torch.utils.data import default_collate

    arrays = [np.ascontiguousarray(view) for view in _split(table, n_vars)]
    return lambda row: tuple(array[row] for array in arrays), default_collate


def _struct(table: Any, n_vars: int, field_shape: tuple[int, ...]) -> tuple[GetItem, Collate]:
    """One structured array, with a record for each row."""
    import torch

    dtype = np.dtype([("x", "f4", (n_vars,)), *((name, "f4", field_shape) for name in _FIELDS)])
    records = table.view(dtype)[:, 0]

    def collate(items: list[Any]) -> list[Any]:
        batch = np.array(items, dtype)
        return [torch.from_numpy(batch[name]) for name in ("x", *_FIELDS)]

    return records.__getitem__, collate


def _matrix_by_item(table: Any, n_vars: int) -> tuple[GetItem, Collate]:
    """One matrix, whose rows are cut into fields before they are collated."""
    from torch.utils.data import default_collate

    return lambda row: _split(table[row], n_vars), default_collate


def _matrix_by_batch(table: Any, n_vars: int) -> tuple[GetItem, Collate]:
    """One matrix, whose rows are cut into fields after they are collated."""
    from torch.utils.data import default_collate

    return table.__getitem__, lambda items: _split(default_collate(items), n_vars)


# The arrangements that fetch one row at a time. Each says how to get a row, and how to make a batch of rows.
_ROW_BY_ROW: dict[str, Callable[[Any, int], tuple[GetItem, Collate]]] = {
    "arrays": _arrays,
    "struct_scalar": partial(_struct, field_shape=()),
    "struct_shaped": partial(_struct, field_shape=(1,)),
    "matrix_by_item": _matrix_by_item,
    "matrix_by_batch": _matrix_by_batch,
}
