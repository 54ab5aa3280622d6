"""Slices of the stores that are AnnData."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from bench.contracts import Batch, Stored
from bench.io.anndata.groups import open_group
from bench.io.anndata.matrix import Matrix, by_part, stack
from bench.stores.base import Read


@contextmanager
def anndata_reader(stored: Stored) -> Iterator[Read]:
    groups = [open_group(path) for path in stored.paths]
    matrices = [Matrix(group["X"], cache_indptr=True) for group in groups]
    lengths = [matrix.shape[0] for matrix in matrices]
    numbers = np.concatenate([group["obs"][stored.row_column][...] for group in groups]) if stored.row_column else None

    def read(start: int, stop: int) -> Batch:
        rows = np.arange(start, stop)
        x = stack([matrices[part].take(own) for part, own in by_part(rows, lengths)])
        return Batch(x, rows if numbers is None else numbers[rows])

    yield read
