"""Read a source for a store, a buffer at a time: in its own order, shuffled, or to survey its values first.

The stores in other libraries' own formats also get a file for their converters here, and the labels beside them.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray

from bench.cells.groups import ROW_COLUMN
from bench.cells.matrix import Block, Rows
from bench.cells.source import Source
from bench.contracts import Stored
from bench.datasets.base import Outline
from bench.system.console import Advance
from bench.writers.anndata import Content, write_h5ad
from bench.writers.compact import narrowest_dtype

_FILE_ROWS = 2**21  # annbatch's advice for a collection. It also bounds the memory that a file's obs takes.
_BUFFER_BYTES = 2**29  # Rows that are read, and shuffled, together.
_PIECE_BYTES = 2**25  # Rows that are handed to a writer at once.
_SHUFFLE_BLOCK_ROWS = 256
_LEAST_BLOCKS_IN_BUFFER = 128
_MOST_BUFFER_ROWS = 2**18  # For short rows, whose names and labels take more memory than they do.
_WIDEST_VALUE_BYTES = 8

type Buffers = list[Rows]  # The rows of one file, in the order in which they are written, cut into buffers.


def in_order(source: Source, columns: Sequence[str], advance: Advance) -> Iterator[Content]:
    """The content of each file of a store in the source's order. A long file of the source becomes several."""
    buffer_rows = _BUFFER_BYTES // 4 // source.row_bytes  # Nothing is shuffled, so a small buffer will do.

    def files() -> Iterator[Buffers]:
        for first, stop in pairwise(np.r_[0, np.cumsum(source.lengths)]):
            for start in range(first, stop, _FILE_ROWS):
                yield _split(np.arange(start, min(start + _FILE_ROWS, stop)), buffer_rows)

    return _contents(source, files(), columns, advance, keep_rows=False)


def shuffled(source: Source, columns: Sequence[str], advance: Advance) -> Iterator[Content]:
    """The content of each file of a shuffled store."""
    buffer_rows = max(1, _BUFFER_BYTES // source.row_bytes)
    files = _shuffled_files(source.shape[0], buffer_rows, _SHUFFLE_BLOCK_ROWS)
    return _contents(source, files, columns, advance, keep_rows=True)


def shuffled_buffers(n_obs: int, row_bytes: int) -> Iterator[Rows]:
    """The rows of a shuffled store that is one file, a buffer at a time. Even the widest rows are well mixed."""
    buffer_rows = max(1, min(_BUFFER_BYTES // row_bytes, _MOST_BUFFER_ROWS))
    block_rows = max(1, min(_SHUFFLE_BLOCK_ROWS, buffer_rows // _LEAST_BLOCKS_IN_BUFFER))
    return chain.from_iterable(_shuffled_files(n_obs, buffer_rows, block_rows))


@dataclass(frozen=True)
class Survey:
    """`dtype` is the narrowest that loses nothing, and `row_lengths` counts each row's stored values."""

    dtype: np.dtype[Any]
    row_lengths: NDArray[np.int32]


def survey(source: Source) -> Survey:
    """Read the whole source, and find the narrowest type for its values and the length of each row."""
    lengths = np.full(source.shape[0], source.shape[1], np.int32)

    def values() -> Iterator[NDArray[Any]]:
        for rows in pieces(source):
            block = source.take(rows)
            if source.sparse:
                lengths[rows] = np.diff(block.indptr)
            yield block.data if source.sparse else block

    return Survey(narrowest_dtype(source.dtype, values()), lengths)


def read_in_order_of(source: Source, rows: Rows) -> Iterator[Block]:
    """One buffer's rows in the order given, in pieces that a writer can hold."""
    ascending = np.sort(rows)  # A source gives rows only in order.
    buffer = source.take(ascending)
    for piece in _split(np.searchsorted(ascending, rows), piece_rows(source)):
        yield buffer[piece]


def piece_rows(source: Source) -> int:
    return max(1, _PIECE_BYTES // source.row_bytes)


def pieces(source: Source, multiple: int = 1, *, dense: bool = False) -> Iterator[Rows]:
    """All row numbers in order, in pieces that are small enough to hold several copies of.

    The length of each piece but the last is a multiple of `multiple`. Pass `dense` if the rows will be made dense.
    """
    n_obs, n_vars = source.shape
    row_bytes = _WIDEST_VALUE_BYTES * n_vars * (1 + len(source.extras)) if dense else source.row_bytes
    step = max(1, _PIECE_BYTES // row_bytes // multiple) * multiple
    for start in range(0, n_obs, step):
        yield np.arange(start, min(start + step, n_obs))


def _shuffled_files(n_obs: int, buffer_rows: int, block_rows: int) -> Iterator[Buffers]:
    """annbatch's method: fill a buffer with blocks from all over the source, and permute its rows."""
    rng = np.random.default_rng(0)
    block_starts = rng.permutation(np.arange(0, n_obs, block_rows))
    for starts in _split(block_starts, _FILE_ROWS // block_rows):
        rows = (starts[:, None] + np.arange(block_rows)).ravel()
        rows = rows[rows < n_obs]  # The source's last block may be short.
        yield [rng.permutation(buffer) for buffer in _split(rows, buffer_rows)]


def _split(rows: Rows, most: int) -> list[Rows]:
    """Cut into parts of nearly equal length, none longer than `most`."""
    return np.array_split(rows, math.ceil(len(rows) / max(1, most)))


def _contents(
    source: Source, files: Iterator[Buffers], names: Sequence[str], advance: Advance, *, keep_rows: bool
) -> Iterator[Content]:
    """Each file's rows, and its part of the columns `names`. `keep_rows` adds their numbers as `ROW_COLUMN`."""

    def blocks(buffers: Buffers) -> Iterator[Block]:
        for rows in buffers:
            for block in read_in_order_of(source, rows):
                yield block
                advance(block.shape[0])

    whole_columns = {name: source.column(name) for name in names}
    for buffers in files:
        rows = np.concatenate(buffers)
        columns = {name: column[rows] for name, column in whole_columns.items()}
        if keep_rows:
            columns[ROW_COLUMN] = rows
        values_per_row = source.values_per_row if source.sparse else None
        yield Content(blocks(buffers), rows, columns, source.genes, source.dtype, values_per_row)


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
