"""One .h5ad with what cell-load asks of `obs`: categories without missing values, and a class of control cells."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar

import numpy as np
import pandas as pd

from bench.cells.selection import class_codes
from bench.cells.source import Source
from bench.contracts import Stored
from bench.datasets.base import Outline
from bench.stores.base import AnnDataStore, Read
from bench.stores.contents import csr_pieces, csr_row_bytes, plain_column, write_labels
from bench.system.console import Advance
from bench.writers.anndata import Content, write_h5ad

CONTROL = "control"  # A column that has this value in every row.


@dataclass(frozen=True)
class CellLoad(AnnDataStore):
    """It is one file, because cell-load draws each set of cells from a single one."""

    format: ClassVar[str] = "cell_load"
    requires: ClassVar[tuple[str, ...]] = ("h5py",)

    def row_bytes(self, outline: Outline) -> int:
        return csr_row_bytes(outline)

    def write(self, source: Source, columns: Sequence[str], folder: Path, advance: Advance) -> list[Path]:
        n_obs, dtype = source.shape[0], np.dtype(np.float32)
        obs = {CONTROL: pd.Categorical.from_codes(np.zeros(n_obs, np.int8), pd.Index([CONTROL], dtype=object))}
        obs |= {plain_column(name): pd.Categorical(class_codes(source.column(name))) for name in columns}
        blocks = (block for _, block in csr_pieces(source, dtype, advance))
        path = folder / "cells.h5ad"
        write_h5ad(path, Content(blocks, np.arange(n_obs), obs, source.genes, dtype, source.values_per_row))
        return [path, write_labels(source, columns, folder)]

    def reader(self, stored: Stored) -> AbstractContextManager[Read]:
        return super().reader(replace(stored, paths=stored.paths[:1]))
