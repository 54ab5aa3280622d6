"""A dataset cut down to a job's genes and cells, from which `cut_store=true` writes its store."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse as sp
from numpy.typing import NDArray

from bench.cells.atlas import Atlas
from bench.cells.job import TrainingJob
from bench.cells.listing import digest
from bench.cells.matrix import Block, Rows, stack
from bench.cells.selection import Selection
from bench.cells.source import INDEX_BYTES, Source
from bench.datasets.base import Dataset, Outline
from bench.writers.cache import Cache, Recipe

_MOST_UNCUT_BYTES = 2**27  # Cut rows may be a hundredth of the size, so a piece of them is read in smaller ones.
_FLOAT32_BYTES = 4


@dataclass(frozen=True)
class Cut(Dataset):
    """`job` has only `genes` and `where`. Planning does not read `obs`, so the outline's sizes are upper bounds."""

    dataset: Dataset
    job: TrainingJob

    @property
    def uncut(self) -> Dataset:
        return self.dataset

    @property
    def default_seconds(self) -> float:  # type: ignore[override]
        return self.uncut.default_seconds

    def outline(self) -> Outline:
        return self.outline_from(self.uncut.outline())

    def outline_from(self, uncut: Outline) -> Outline:
        n_vars = count_genes(self.job, uncut.shape[1])
        value_bytes = _FLOAT32_BYTES + (INDEX_BYTES if uncut.sparse else 0)
        return replace(
            uncut,
            description=f"{uncut.description}, cut by {' and '.join(self.job.parts)},",
            shape=(uncut.shape[0], n_vars),
            row_bytes=min(uncut.row_bytes, n_vars * value_bytes),
            formats=(),
            atlas_formats=(),
            whole=uncut.whole and replace(uncut.whole, formats=()),
            cut=digest(self.job.genes, self.job.where),
        )

    def recipe(self) -> Recipe | None:
        return self.uncut.recipe()

    def would_find(self, path: Path) -> bool:
        return self.uncut.would_find(path)

    def source(self, cache: Cache) -> Source:
        selection = Selection(self.uncut.source(cache), self.job)
        selection.check()
        rows = np.arange(selection.n_rows) if selection.mask is None else np.flatnonzero(selection.mask)
        if isinstance(selection.source, Atlas):
            return selection.source[rows, slice(None) if selection.columns is None else selection.columns]
        return CutSource(selection.source, rows, selection.columns)


class CutSource(Source):
    """The ascending `rows` of a source that is no `Atlas`, and its `columns` in their order, or all of them."""

    def __init__(self, uncut: Source, rows: Rows, columns: NDArray[np.intp] | None) -> None:
        self.uncut, self.rows, self.columns = uncut, rows, columns
        self.genes = uncut.genes if columns is None else tuple(uncut.genes[column] for column in columns)
        self.shape = (len(rows), len(self.genes))
        self.sparse, self.dtype, self.label = uncut.sparse, uncut.dtype, uncut.label
        in_files = np.diff(np.searchsorted(rows, np.cumsum([0, *uncut.lengths])))
        self.lengths = in_files[in_files > 0].tolist()
        self.paths, self.disk_bytes = (), 0  # It is never read in place.
        self.values_per_row = self.sampled_values_per_row() if self.sparse else self.shape[1]

    @property
    def obs_columns(self) -> Sequence[str]:
        return self.uncut.obs_columns

    def take(self, rows: Rows) -> Block:
        step = max(1, _MOST_UNCUT_BYTES // self.uncut.row_bytes)
        pieces = (self.uncut.take(self.rows[rows[start : start + step]]) for start in range(0, len(rows), step))
        return stack([cut_columns(piece, self.columns) for piece in pieces])

    def column(self, name: str) -> pd.Categorical:
        return self.uncut.column(name)[self.rows]

    def numbers(self, name: str) -> NDArray[Any] | None:
        numbers = self.uncut.numbers(name)
        return None if numbers is None else numbers[self.rows]

    def holds_numbers(self, name: str) -> bool:
        return self.uncut.holds_numbers(name)


def count_genes(job: TrainingJob, n_vars: int) -> int:
    """The columns of a job's batches, in a dataset that has `n_vars`."""
    if job.genes is None:
        return n_vars
    return job.genes if isinstance(job.genes, int) else len(job.genes)


def cut_columns(block: Block, columns: NDArray[np.intp] | None) -> Block:
    """These columns of a NumPy or SciPy matrix, or all of them. torch needs a sparse row's columns in order."""
    if columns is None:
        return block
    if not sp.issparse(block):
        return np.take(block, columns, axis=1)
    cut = block[:, columns]
    cut.sort_indices()
    return cut
