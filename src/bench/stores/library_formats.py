"""What the stores in other libraries' own formats share: a file for their converters, and labels beside them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray

from bench.console import Advance
from bench.contracts import Stored
from bench.datasets.source import Source
from bench.io.anndata.matrix import Block, Rows
from bench.io.anndata.write import Content, write_h5ad
from bench.stores.contents import pieces


def csr_pieces(source: Source, dtype: Any, advance: Advance) -> Iterator[tuple[Rows, Block]]:
    """All rows in order, as CSR with sorted, distinct columns."""
    for rows in pieces(source):
        block = sp.csr_matrix(source.take(rows)).astype(dtype, copy=False)
        block.sum_duplicates()
        yield rows, block
        advance(len(rows))


@contextmanager
def as_one_h5ad(source: Source, folder: Path, advance: Advance) -> Iterator[Path]:
    """A passing copy in float32 CSR, for a converter that takes nothing else."""
    path, dtype = folder / "input.h5ad", np.dtype(np.float32)
    blocks = (block for _, block in csr_pieces(source, dtype, advance))
    write_h5ad(path, Content(blocks, np.arange(source.shape[0]), {}, source.genes, dtype, source.values_per_row))
    yield path
    path.unlink()


def code_column(name: str) -> str:
    """Where a column of `obs` is kept as codes. The prefix keeps it clear of the names that a format reserves."""
    return f"code_{name}"


def write_labels(source: Source, columns: Sequence[str], folder: Path) -> Path:
    """The last of the store's paths."""
    codes: dict[str, Any] = {code_column(name): source.column(name).codes for name in columns}
    np.savez(folder / "labels.npz", **codes)
    return folder / "labels.npz"


def read_labels(stored: Stored) -> NDArray[np.integer] | None:
    if stored.label is None:
        return None
    with np.load(stored.paths[-1]) as codes:
        return np.asarray(codes[code_column(stored.label)])
