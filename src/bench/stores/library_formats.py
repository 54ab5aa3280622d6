"""What the stores in other libraries' own formats share: a file for their converters, and labels beside them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray

from bench.cells.matrix import Block, Rows
from bench.cells.source import Source
from bench.contracts import Stored
from bench.datasets.base import Outline
from bench.stores.contents import pieces
from bench.system.console import Advance
from bench.writers.anndata import Content, write_h5ad


def csr_pieces(source: Source, dtype: Any, advance: Advance) -> Iterator[tuple[Rows, Block]]:
    """All rows in order, as CSR with sorted, distinct columns."""
    for rows in pieces(source):
        block = sp.csr_matrix(source.take(rows)).astype(dtype, copy=False)
        block.sum_duplicates()
        yield rows, block
        advance(len(rows))


def csr_row_bytes(outline: Outline) -> int:
    """Estimate a row's size as CSR, in which each value of a dense one gains an index."""
    return outline.row_bytes if outline.sparse else 2 * outline.row_bytes


def row_bytes_with_h5ad(outline: Outline) -> int:
    """Estimate a row's size on disk while the copy from `as_one_h5ad` lies beside the store. Both hold CSR."""
    return 2 * csr_row_bytes(outline)


@contextmanager
def as_one_h5ad(source: Source, folder: Path, advance: Advance) -> Iterator[Path]:
    """A temporary copy of the source as one .h5ad file in float32 CSR, for a converter that takes nothing else."""
    path, dtype = folder / "input.h5ad", np.dtype(np.float32)
    blocks = (block for _, block in csr_pieces(source, dtype, advance))
    write_h5ad(path, Content(blocks, np.arange(source.shape[0]), {}, source.genes, dtype, source.values_per_row))
    yield path
    path.unlink()


def code_column(name: str) -> str:
    """The name under which a column of `obs` is kept as codes. The prefix avoids names that a format reserves."""
    return f"code_{name}"


def plain_column(name: str) -> str:
    """As `code_column`, for a library that puts the name into SQL or a path. It has none of the user's characters."""
    return code_column(name.encode().hex())


def write_labels(source: Source, columns: Sequence[str], folder: Path) -> Path:
    """Save the columns' codes in a file. The store must list it as its last path, where `read_labels` looks."""
    codes: dict[str, Any] = {code_column(name): source.column(name).codes for name in columns}
    np.savez(folder / "labels.npz", **codes)
    return folder / "labels.npz"


def read_labels(stored: Stored) -> NDArray[np.integer] | None:
    """Every row's label code, or None if no label was asked for."""
    if stored.label is None:
        return None
    with stored.paths[-1].open("rb") as file, np.load(file) as codes:
        return np.asarray(codes[code_column(stored.label)])
