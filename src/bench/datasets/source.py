"""A dataset's description, `Outline`, and its rows, `Source`: what stores are written from and batches must match."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from bench.contracts import InputError
from bench.io.anndata.matrix import Block, Rows

INDEX_BYTES = 4  # The column index that goes with each value of a sparse row.
LEAST_ROW_BYTES = 8  # No row counts as smaller, even if it is empty.
OBS_BYTES_PER_ROW = 64  # An allowance for a row's name and labels, when the size of a file is estimated.


@dataclass(frozen=True)
class Whole:
    """The dataset of which some rows are a sample.

    `formats` are those in which it could be read where it lies. With `store_settings`, a store of such a format is
    compressed as it is, so that a copy of the sample is as hard to read.
    """

    n_obs: int
    formats: tuple[str, ...]
    store_settings: Mapping[str, Any]


@dataclass(frozen=True)
class Outline:
    """What planning needs to know of a dataset.

    `formats` are those in which it can be read where it lies. `columns` are those of `obs` that its stores carry:
    the label, and all cheap categoricals, so that a change of label seldom means another conversion.
    If its files' genes differ, a loader that can `join` them reads it where it lies in `joined_formats`.
    `cut` names the genes and cells that are left, if it was cut down before it was stored.
    """

    description: str
    fingerprint: str
    shape: tuple[int, int]
    n_files: int
    sparse: bool
    row_bytes: int
    formats: tuple[str, ...]
    label: str | None
    columns: tuple[str, ...]
    item_shape: tuple[int, ...] = ()
    extras: tuple[str, ...] = ()
    images: bool = False
    remote: bool = False
    details: Mapping[str, Any] = field(default_factory=dict)
    whole: Whole | None = None
    join: str | None = None
    joined_formats: tuple[str, ...] = ()
    cut: str | None = None


class Source(ABC):
    """Rows of a matrix. Where an item has more dimensions than one, `item_shape`, its row holds it flattened.

    `lengths` is the number of rows in each file. `extras` are further sources with the same rows.
    `paths` and `disk_bytes` are what a loader reads in place.
    If this project shuffled the files, `rows_before_shuffling` has each row's earlier number, to judge mixing by.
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

    def matrix(self, key: str) -> "Source":
        """A layer or an entry of `obsm` with the same rows, such as "obsm/X_pca". By default there is none."""
        raise InputError(f"Only AnnData files have layers and obsm. Leave {key} out of extras.")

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
