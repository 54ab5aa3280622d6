"""Slices of the stores that are AnnData."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from bench.cells.batch import Batch
from bench.cells.groups import open_group
from bench.cells.matrix import Matrix, by_part, stack
from bench.contracts import Stored
from bench.stores.base import Read


@contextmanager
def anndata_reader(stored: Stored) -> Iterator[Read]:
    """The `reader` of the .h5ad and zarr stores. A slice may span several files."""
    groups = [open_group(path) for path in stored.paths]
    matrices = [Matrix(group["X"], cache_indptr=True) for group in groups]
    lengths = [matrix.shape[0] for matrix in matrices]
    source_rows = None
    if stored.row_column:
        source_rows = np.concatenate([group["obs"][stored.row_column][...] for group in groups])

    def read(start: int, stop: int) -> Batch:
        positions = np.arange(start, stop)
        x = stack([matrices[part].take(rows) for part, rows in by_part(positions, lengths)])
        return Batch(x, positions if source_rows is None else source_rows[positions])

    yield read
