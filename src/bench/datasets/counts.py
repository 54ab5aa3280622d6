"""Draw random gene counts that are as costly to load as real ones."""

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray

N_CELL_LINES = 50
_COMMON_SLOTS = 2**20
_MARKER_SLOTS = 2**14  # One molecule in 64 comes from a marker of the cell's line, so that a model can learn the label.
_MARKERS_PER_LINE = 20
_POWER_LAW_EXPONENT = -1.1
_DEPTH_SIGMA = 0.45  # A cell's depth is its number of molecules.
_DEPTH_ITERATIONS = 30
_DEPTH_CORRECTION = 1.03  # Uneven depths find fewer genes than even ones.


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
