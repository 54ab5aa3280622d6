"""A dataset's rows: what a loader reads, what stores are written from, and what batches must match."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from bench.cells.errors import InputError
from bench.cells.matrix import Block, Rows, row_sums

INDEX_BYTES = 4  # The column index that goes with each value of a sparse row.
LEAST_ROW_BYTES = 8  # No row counts as smaller, even if it is empty.
SAMPLE_PLACES, _SAMPLE_LENGTH = 16, 64


class Source(ABC):
    """Rows of a matrix. Where an item has more dimensions than one, `item_shape`, its row holds it flattened.

    `lengths` is the number of rows in each file. `extras` are further sources with the same rows.
    `paths` and `disk_bytes` are what a loader reads in place.
    If this project shuffled the files, `rows_before_shuffling` has each row's earlier number, to judge mixing by.
    `absent_genes` are those that a layer lacks, although `raw` has them. `is_frame` marks a data frame of `obsm`.
    """

    shape: tuple[int, int]
    sparse: bool
    dtype: np.dtype[Any]
    values_per_row: float
    label: str | None
    lengths: Sequence[int]
    genes: Sequence[str]
    paths: tuple[Path, ...]
    disk_bytes: int
    item_shape: tuple[int, ...] = ()
    extras: Mapping[str, "Source"] = {}
    images: bool = False
    rows_before_shuffling: Rows | None = None
    absent_genes: frozenset[str] = frozenset()
    is_frame: bool = False

    @abstractmethod
    def take(self, rows: Rows) -> Block:
        """The given rows, which are sorted and distinct."""

    @abstractmethod
    def column(self, name: str) -> pd.Categorical:
        """A column of `obs` for all rows, as a categorical of text."""

    @property
    def obs_columns(self) -> Sequence[str]:
        """The names that `column` takes. By default there is only the label."""
        return () if self.label is None else (self.label,)

    def numbers(self, name: str) -> NDArray[Any] | None:
        """A column of `obs` for all rows, or None if it holds categories or text, as by default it does."""
        return None

    def totals(self, rows: Rows) -> NDArray[np.float64]:
        """The sum of each of these rows, which are sorted and distinct."""
        return row_sums(self.take(rows))

    def holds_numbers(self, name: str) -> bool:
        """Whether the names that `column` gives are those of numbers, in any of the files. By default they are text."""
        return False

    def matrix(self, key: str) -> "Source":
        """A layer or an entry of `obsm` with the same rows, such as "obsm/X_pca". By default there is none."""
        raise InputError(f"Only AnnData files have layers and obsm. Leave {key} out of extras.")

    def sample(self, length: int) -> Block:
        """So many rows from each of `SAMPLE_PLACES` places, as `take` gives them."""
        n_obs = self.shape[0]
        rows = np.unique(np.arange(SAMPLE_PLACES)[:, None] * n_obs // SAMPLE_PLACES + np.arange(length))
        return self.take(rows[rows < n_obs])

    def sampled_values_per_row(self) -> float:
        """Of sparse rows, from some in each of a few places."""
        sample = self.sample(_SAMPLE_LENGTH)
        return float(sample.nnz / sample.shape[0])

    @cached_property
    def labels(self) -> pd.Categorical | None:
        """The column that `label` names, if any."""
        return None if self.label is None else self.column(self.label)

    @property
    def row_bytes(self) -> int:
        """The mean size of a row in memory, with its extras."""
        value_bytes = self.dtype.itemsize + (INDEX_BYTES if self.sparse else 0)
        x_bytes = max(LEAST_ROW_BYTES, math.ceil(self.values_per_row * value_bytes))
        return x_bytes + sum(extra.row_bytes for extra in self.extras.values())
