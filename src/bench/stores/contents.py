"""Cut a source into the files of a store, in its own order or shuffled, a buffer at a time."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from bench.console import Advance
from bench.datasets.source import Source
from bench.io.anndata.matrix import Block, Rows
from bench.io.anndata.write import Content

ROW_COLUMN = "source_row"
_FILE_ROWS = 2**21  # annbatch's advice for a collection. It also bounds the memory that a file's obs takes.
_BUFFER_BYTES = 2**29
_PIECE_BYTES = 2**25
_SHUFFLE_BLOCK_ROWS = 256


def in_order(source: Source, columns: Sequence[str], advance: Advance) -> Iterator[Content]:
    """One file for each of the source's, or several for a long one."""
    files = (
        _split(np.arange(start, min(start + _FILE_ROWS, stop)), _BUFFER_BYTES // 4 // source.row_bytes)
        for first, stop in pairwise(np.r_[0, np.cumsum(source.lengths)])
        for start in range(first, stop, _FILE_ROWS)
    )
    return _contents(source, files, columns, advance, keep_rows=False)


def shuffled(source: Source, columns: Sequence[str], advance: Advance) -> Iterator[Content]:
    """annbatch's method: fill a buffer with blocks from all over the source, and permute its rows."""
    rng = np.random.default_rng(0)
    n_obs, buffer_rows = source.shape[0], max(1, _BUFFER_BYTES // source.row_bytes)
    starts = rng.permutation(np.arange(0, n_obs, _SHUFFLE_BLOCK_ROWS))

    def files() -> Iterator[list[Rows]]:
        for own in _split(starts, _FILE_ROWS // _SHUFFLE_BLOCK_ROWS):
            rows = (own[:, None] + np.arange(_SHUFFLE_BLOCK_ROWS)).ravel()
            yield [rng.permutation(buffer) for buffer in _split(rows[rows < n_obs], buffer_rows)]

    return _contents(source, files(), columns, advance, keep_rows=True)


def pieces(source: Source, multiple: int = 1, *, dense: bool = False) -> Iterator[Rows]:
    """All rows in order, a multiple of so many at a time, and few enough to hold several copies of, even dense."""
    row_bytes = 8 * source.shape[1] * (1 + len(source.extras)) if dense else source.row_bytes
    step = max(1, _PIECE_BYTES // row_bytes // multiple) * multiple
    return (np.arange(start, min(start + step, source.shape[0])) for start in range(0, source.shape[0], step))


def _split(rows: Rows, most: int) -> list[Rows]:
    return np.array_split(rows, -(-len(rows) // max(1, most)))


def _contents(
    source: Source, files: Iterator[list[Rows]], names: Sequence[str], advance: Advance, *, keep_rows: bool
) -> Iterator[Content]:
    def blocks(buffers: list[Rows]) -> Iterator[Block]:
        for rows in buffers:
            ascending = np.sort(rows)
            held = source.take(ascending)
            for piece in _split(np.searchsorted(ascending, rows), _PIECE_BYTES // source.row_bytes):
                yield held[piece]
                advance(len(piece))
            del held

    whole = {name: source.column(name) for name in names}
    for buffers in files:
        rows = np.concatenate(buffers)
        columns = {name: column[rows] for name, column in whole.items()} | ({ROW_COLUMN: rows} if keep_rows else {})
        values_per_row = source.values_per_row if source.sparse else None
        yield Content(blocks(buffers), rows, columns, source.genes, source.dtype, values_per_row)
