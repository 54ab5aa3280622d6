"""The truth that stores are written from and batches are checked against."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bench.io.anndata.matrix import Block, Rows


@dataclass(frozen=True)
class Outline:
    """What planning needs to know of a dataset.

    `formats` are those in which it can be read where it lies. `columns` are those of `obs` that its stores carry:
    the label, and all cheap categoricals, so that a change of label seldom means another conversion.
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


class Source(ABC):
    """Rows of a matrix. Where an item has more dimensions than one, `item_shape`, its row holds it flattened.

    `extras` are further sources with the same rows. `paths` and `disk_bytes` are what a loader reads in place.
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

    @abstractmethod
    def take(self, rows: Rows) -> Block:
        """The given rows, which are sorted and distinct."""

    @abstractmethod
    def column(self, name: str) -> pd.Categorical:
        """A column of `obs` for all rows, as a categorical of text."""

    @cached_property
    def labels(self) -> pd.Categorical | None:
        return None if self.label is None else self.column(self.label)

    @property
    def row_bytes(self) -> int:
        own = math.ceil(self.values_per_row * (self.dtype.itemsize + 4 * self.sparse))
        return max(8, own) + sum(extra.row_bytes for extra in self.extras.values())
