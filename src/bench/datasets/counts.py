"""Draw counts that cost a loader what real ones do."""

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray

N_CELL_LINES = 50
_TABLE = 2**20
_MARKER_SHARE = 2**14  # One molecule in 64 comes from a marker of the cell's line, so that a model can learn the label.
_MARKERS = 20
_DEPTH_SIGMA = 0.45


class Counts:
    """Each cell draws a log-normal number of molecules from genes whose frequencies follow a power law."""

    def __init__(self, n_vars: int, nnz_per_row: int, rng: np.random.Generator) -> None:
        self._n_vars = n_vars
        frequencies = rng.permutation((np.arange(n_vars) + 1 + nnz_per_row / 100) ** -1.1)
        frequencies /= frequencies.sum()
        # Drawing a gene is one look-up in a table that lists each as often as it is expressed.
        common = np.searchsorted(np.cumsum(frequencies), (np.arange(_TABLE) + 0.5) / _TABLE)
        markers = rng.integers(n_vars, size=(N_CELL_LINES, _MARKERS))[:, np.arange(_MARKER_SHARE) % _MARKERS]
        self._table = np.r_[rng.permutation(common), markers.ravel()].astype(np.min_scalar_type(n_vars))
        self._depth = _depth_for(frequencies, nnz_per_row)

    def draw(self, cell_lines: NDArray[np.int8], rng: np.random.Generator) -> sp.csr_matrix:
        n_rows = len(cell_lines)
        depths = np.ceil(self._depth * rng.lognormal(-(_DEPTH_SIGMA**2) / 2, _DEPTH_SIGMA, n_rows)).astype(np.int64)
        ends = np.cumsum(depths)
        picks = rng.integers(_TABLE, size=ends[-1], dtype=np.int32)
        marked = np.flatnonzero(picks < _MARKER_SHARE)
        picks[marked] += _TABLE + _MARKER_SHARE * cell_lines[np.searchsorted(ends, marked, "right")].astype(np.int32)

        # Sorting (row, gene) keys puts a gene's molecules side by side, and the length of each run is its count.
        offsets = np.arange(
            n_rows + 1, dtype=np.promote_types(np.int32, np.min_scalar_type(-n_rows * self._n_vars - 1))
        )
        offsets *= self._n_vars
        keys = np.repeat(offsets[:-1], depths) + self._table[picks]
        keys.sort()
        starts = np.flatnonzero(np.r_[True, keys[1:] != keys[:-1], True])
        counts, keys = np.diff(starts).astype(np.float32), keys[starts[:-1]]
        indptr = np.searchsorted(keys, offsets)
        genes = keys - np.repeat(offsets[:-1], np.diff(indptr))
        return sp.csr_matrix((counts, genes, indptr), shape=(n_rows, self._n_vars))


def _depth_for(frequencies: NDArray[np.float64], nnz_per_row: int) -> float:
    """The mean number of molecules at which a cell shows that many distinct genes."""
    depth = float(nnz_per_row)
    for _ in range(30):
        depth *= nnz_per_row / -np.expm1(-depth * frequencies).sum()
    return depth * 1.03  # Uneven depths find fewer genes than even ones.
