"""A generated atlas: one .h5ad for each plate, of random counts that are as costly to load as real ones."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd
import scipy.sparse as sp
from numpy.typing import NDArray

from bench.cells.atlas import Atlas
from bench.cells.errors import InputError
from bench.cells.listing import digest
from bench.cells.matrix import Block
from bench.cells.source import INDEX_BYTES, Source
from bench.config import Count, Duration, Positive
from bench.datasets.base import OBS_BYTES_PER_ROW, Dataset, Outline
from bench.system.console import Advance
from bench.writers.anndata import ATLAS_CHUNK_VALUES, Content, write_h5ad
from bench.writers.cache import Cache, Recipe

_VERSION = 1  # Raise it when the same settings would give other rows.
_BLOCK_ROWS = 256
_DTYPE = np.dtype(np.float32)
N_CELL_LINES = 50
_COMMON_SLOTS = 2**20
_MARKER_SLOTS = 2**14  # One molecule in 64 comes from a marker of the cell's line, so that a model can learn the label.
_MARKERS_PER_LINE = 20
_POWER_LAW_EXPONENT = -1.1
_DEPTH_SIGMA = 0.45  # A cell's depth is its number of molecules.
_DEPTH_ITERATIONS = 30
_DEPTH_CORRECTION = 1.03  # Uneven depths find fewer genes than even ones.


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
        return Atlas(cache.ensure(self.recipe()).paths).with_label(self.label)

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
            self._write_plate(path, Content(blocks(lines), rows, columns, genes, _DTYPE, self._nnz))
        return paths

    def _write_plate(self, path: Path, content: Content) -> None:
        write_h5ad(path, content)


@dataclass(frozen=True)
class GeneratedGzip(Generated):
    """The same rows, compressed as an atlas ships them."""

    def outline(self) -> Outline:
        plain = super().outline()
        return replace(plain, description=f"{plain.description} in gzip", fingerprint=digest(plain.fingerprint, "gzip"))

    def _write_plate(self, path: Path, content: Content) -> None:
        write_h5ad(path, content, max(1, round(ATLAS_CHUNK_VALUES / self._nnz)), "gzip")


class Counts:
    """Each cell draws a log-normal number of molecules from genes whose frequencies follow a power law."""

    def __init__(self, n_vars: int, nnz_per_row: int, rng: np.random.Generator) -> None:
        self._n_vars = n_vars
        frequencies = rng.permutation((np.arange(n_vars) + 1 + nnz_per_row / 100) ** _POWER_LAW_EXPONENT)
        frequencies /= frequencies.sum()
        # Drawing a gene is one look-up in a table that lists each as often as it is expressed.
        # The table has the slots that all cells share, and then the marker slots of each cell line.
        common = np.searchsorted(np.cumsum(frequencies), (np.arange(_COMMON_SLOTS) + 0.5) / _COMMON_SLOTS)
        marker_genes = rng.integers(n_vars, size=(N_CELL_LINES, _MARKERS_PER_LINE))
        markers = marker_genes[:, np.arange(_MARKER_SLOTS) % _MARKERS_PER_LINE]
        self._table = np.r_[rng.permutation(common), markers.ravel()].astype(np.min_scalar_type(n_vars))
        self._depth = _depth_for(frequencies, nnz_per_row)

    def draw(self, cell_lines: NDArray[np.int8], rng: np.random.Generator) -> sp.csr_matrix:
        """One row of counts for each cell, given the number of its cell line."""
        n_rows = len(cell_lines)
        depths = np.ceil(self._depth * rng.lognormal(-(_DEPTH_SIGMA**2) / 2, _DEPTH_SIGMA, n_rows)).astype(np.int64)
        ends = np.cumsum(depths)
        slots = rng.integers(_COMMON_SLOTS, size=ends[-1], dtype=np.int32)
        marked = np.flatnonzero(slots < _MARKER_SLOTS)
        lines_of_marked = cell_lines[np.searchsorted(ends, marked, "right")].astype(np.int32)
        slots[marked] += _COMMON_SLOTS + _MARKER_SLOTS * lines_of_marked

        # Sorting (row, gene) keys puts a gene's molecules side by side, and the length of each run is its count.
        # The type of a negative number is signed, so this is int32 if that holds every key, and otherwise int64.
        key_dtype = np.promote_types(np.int32, np.min_scalar_type(-n_rows * self._n_vars - 1))
        offsets = np.arange(n_rows + 1, dtype=key_dtype)
        offsets *= self._n_vars
        keys = np.repeat(offsets[:-1], depths) + self._table[slots]
        keys.sort()
        run_edges = np.flatnonzero(np.r_[True, keys[1:] != keys[:-1], True])
        counts = np.diff(run_edges).astype(np.float32)
        keys = keys[run_edges[:-1]]
        indptr = np.searchsorted(keys, offsets)
        genes = keys - np.repeat(offsets[:-1], np.diff(indptr))
        return sp.csr_matrix((counts, genes, indptr), shape=(n_rows, self._n_vars))


def _depth_for(frequencies: NDArray[np.float64], nnz_per_row: int) -> float:
    """The mean number of molecules at which a cell shows `nnz_per_row` distinct genes."""
    depth = float(nnz_per_row)
    for _ in range(_DEPTH_ITERATIONS):
        distinct_genes = -np.expm1(-depth * frequencies).sum()
        depth *= nnz_per_row / distinct_genes
    return depth * _DEPTH_CORRECTION
