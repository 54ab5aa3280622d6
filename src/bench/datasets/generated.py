"""A generated atlas: one .h5ad for each plate."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd

from bench.cells.anndata_source import AnnDataSource
from bench.cells.errors import InputError
from bench.cells.listing import digest
from bench.cells.matrix import Block
from bench.cells.part import inspect
from bench.cells.source import INDEX_BYTES, Source
from bench.config import Count, Duration, Positive
from bench.datasets.base import Dataset
from bench.datasets.counts import N_CELL_LINES, Counts
from bench.datasets.outline import OBS_BYTES_PER_ROW, Outline
from bench.system.console import Advance
from bench.writers.anndata import Content, write_h5ad
from bench.writers.cache import Cache, Recipe

_VERSION = 1  # Raise it when the same settings would give other rows.
_BLOCK_ROWS = 256
_DTYPE = np.dtype(np.float32)


@dataclass(frozen=True)
class Generated(Dataset):
    """Random sparse counts for `n_obs` cells and `n_vars` genes, in `n_files` plates."""

    n_obs: Positive
    n_vars: Positive
    nnz_per_row: Positive = 1400
    n_files: Positive = 4
    seed: Count = 0
    label: Literal["cell_line", "plate"] | None = "cell_line"
    default_seconds: Duration = 30

    def __post_init__(self) -> None:
        if self.n_files > self.n_obs:
            raise InputError(f"dataset.n_obs={self.n_obs} cannot fill {self.n_files} files. Lower dataset.n_files.")

    @property
    def _nnz(self) -> int:
        """The mean number of non-zeros in a row, which is at most a quarter of the genes."""
        return max(1, min(self.nnz_per_row, self.n_vars // 4))

    def outline(self) -> Outline:
        return Outline(
            description=f"generated {self.n_obs:,} x {self.n_vars:,}",
            fingerprint=digest(_VERSION, self.n_obs, self.n_vars, self._nnz, self.n_files, self.seed),
            can_grow=True,
            shape=(self.n_obs, self.n_vars),
            n_files=self.n_files,
            sparse=True,
            row_bytes=(_DTYPE.itemsize + INDEX_BYTES) * self._nnz,
            formats=("h5ad",),
            label=self.label,
            columns=("cell_line", "plate"),
        )

    def recipe(self) -> Recipe:
        outline = self.outline()
        size = self.n_obs * (outline.row_bytes + OBS_BYTES_PER_ROW)
        return Recipe(f"generated-{outline.fingerprint}", outline.description, size, self.n_obs, self._write)

    def source(self, cache: Cache) -> Source:
        return _source(cache.ensure(self.recipe()).paths, self.label)

    def _write(self, folder: Path, advance: Advance) -> list[Path]:
        rng = np.random.default_rng(self.seed)
        counts = Counts(self.n_vars, self._nnz, rng)
        genes = [f"gene{index}" for index in range(self.n_vars)]
        plates = pd.Index([f"plate{index + 1:02}" for index in range(self.n_files)], dtype=object)
        line_names = pd.Index([f"line{index:02}" for index in range(N_CELL_LINES)], dtype=object)
        bounds = np.arange(self.n_files + 1) * self.n_obs // self.n_files

        def blocks(lines: Block) -> Iterator[Block]:
            for start in range(0, len(lines), _BLOCK_ROWS):
                block = counts.draw(lines[start : start + _BLOCK_ROWS], rng)
                yield block
                advance(block.shape[0])

        paths = [folder / f"{plate}.h5ad" for plate in plates]
        for plate, path in enumerate(paths):
            rows = np.arange(bounds[plate], bounds[plate + 1])
            # Plates hold the lines in different shares, so that poor shuffling shows in the labels.
            shares = rng.dirichlet(np.full(N_CELL_LINES, 0.5))
            lines = rng.choice(N_CELL_LINES, len(rows), p=shares).astype(np.int8)
            columns = {
                "plate": pd.Categorical.from_codes(np.full(len(rows), plate), plates),
                "cell_line": pd.Categorical.from_codes(lines, line_names),
            }
            write_h5ad(path, Content(blocks(lines), rows, columns, genes, _DTYPE, self._nnz))
        return paths


@functools.lru_cache(maxsize=4)
def _source(paths: tuple[Path, ...], label: str | None) -> Source:
    return AnnDataSource([inspect(path, None, label) for path in paths], label)
