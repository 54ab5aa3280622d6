"""Two TileDB arrays: x, with an attribute for each matrix, and y, with the codes of the columns of obs."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import scipy.sparse as sp

from bench.cells.batch import Batch
from bench.cells.errors import InputError
from bench.cells.matrix import Block
from bench.cells.source import Source
from bench.config import Count, Positive
from bench.contracts import Stored
from bench.stores.base import Read, Store
from bench.stores.contents import pieces
from bench.system.console import Advance
from bench.writers.tiledb import COLUMNS, KeyedArray, context

_ROW_TILE = 1024
_MOST_TILE_CELLS = 2**22
_LEAST_INT64_SIZE = 2**30  # A dimension of this size or more gets 64-bit coordinates.


@dataclass(frozen=True)
class TileDB(Store):
    tiles: tuple[Positive, ...] | None = None
    key_dim: Count = 0
    sparse: bool | None = None

    format: ClassVar[str] = "tiledb"
    requires: ClassVar[tuple[str, ...]] = ("tiledb",)
    extra: ClassVar[str] = "tiledb"

    @property
    def details(self) -> dict[str, Any]:  # type: ignore[override]
        details: dict[str, Any] = {"x_key_dim": self.key_dim, "y_key_dim": 0}
        if self.sparse is not None:
            details["sparse"] = self.sparse
        return details

    def write(self, source: Source, columns: Sequence[str], folder: Path, advance: Advance) -> list[Path]:
        shape = (source.shape[0], *(source.item_shape or source.shape[1:]))
        tiles, ctx = self._tiles(shape), context()
        self._write_x(source, str(folder / "x"), shape, tiles, ctx, advance)
        _write_y(source, columns, str(folder / "y"), tiles[0], ctx)
        return [folder / "x", folder / "y"]

    @contextmanager
    def reader(self, stored: Stored) -> Iterator[Read]:
        x = KeyedArray(stored.paths[0], stored.details["x_key_dim"], context())

        def read(start: int, stop: int) -> Batch:
            first, *others = x.read(start, stop, list(x.dtypes))
            return Batch(first, np.arange(start, stop), extras=dict(zip(stored.extras, others, strict=True)))

        with x.array:
            yield read

    def _tiles(self, shape: tuple[int, ...]) -> list[int]:
        """Each dimension's tile extent: by default whole rows for a matrix, and 1,024 x 32 x 4 for 2-D items."""
        if self.tiles:
            tiles = list(self.tiles)
        elif len(shape) == 2:
            tiles = [min(_ROW_TILE, max(1, _MOST_TILE_CELLS // shape[1])), shape[1]]
        else:
            tiles = [_ROW_TILE, 32, *[4] * (len(shape) - 2)]
        if len(tiles) != len(shape) or self.key_dim >= len(shape):
            raise InputError(
                f"The data has {len(shape)} dimensions. "
                "store.tiles needs an extent for each, and store.key_dim one of them."
            )
        return [min(tile, size) for tile, size in zip(tiles, shape, strict=True)]

    def _write_x(
        self, source: Source, uri: str, shape: tuple[int, ...], tiles: list[int], ctx: Any, advance: Advance
    ) -> None:
        """Write the matrices. `shape` and `tiles` have the rows first, and the array has them at `key_dim`."""
        import tiledb

        sparse = source.sparse if self.sparse is None else self.sparse
        matrices = {"a0": source, **source.extras}
        dims = []
        for index, (size, tile) in enumerate(zip(shape, tiles, strict=True)):
            dtype = np.int64 if size >= _LEAST_INT64_SIZE else np.int32
            dims.append(tiledb.Dim(f"d{index}", (0, size - 1), tile, dtype=dtype))
        dims.insert(self.key_dim, dims.pop(0))
        # Promoting with uint8 turns booleans into numbers.
        attributes = [
            tiledb.Attr(name, np.result_type(matrix.dtype, np.uint8), filters=[tiledb.ZstdFilter()])
            for name, matrix in matrices.items()
        ]
        tiledb.Array.create(uri, tiledb.ArraySchema(tiledb.Domain(*dims), attributes, sparse=sparse), ctx=ctx)
        write_blocks = self._write_sparse if sparse else self._write_dense
        with tiledb.open(uri, "w", ctx=ctx) as x:
            for rows in pieces(source, multiple=tiles[0], dense=not sparse):
                blocks = {name: matrix.take(rows).astype(x.attr(name).dtype) for name, matrix in matrices.items()}
                write_blocks(x, int(rows[0]), blocks, shape[1:])
                advance(len(rows))

    def _write_dense(self, x: Any, start: int, blocks: dict[str, Block], item_shape: tuple[int, ...]) -> None:
        """Write each attribute's block of rows, from the row `start` on."""
        arrays = {}
        for name, block in blocks.items():
            items = (block.toarray() if sp.issparse(block) else block).reshape(-1, *item_shape)
            arrays[name] = np.ascontiguousarray(np.moveaxis(items, 0, self.key_dim))
        ranges = [slice(None)] * len(item_shape)
        ranges.insert(self.key_dim, slice(start, start + blocks["a0"].shape[0]))
        x[tuple(ranges)] = arrays

    def _write_sparse(self, x: Any, start: int, blocks: dict[str, Block], item_shape: tuple[int, ...]) -> None:
        """The same for a sparse array, in which a cell has a value for every attribute or for none."""
        matrices = {name: sp.csr_matrix(block) for name, block in blocks.items()}
        rows, columns = _cells_to_write(list(matrices.values()))
        coordinates = list(np.unravel_index(columns, item_shape))
        coordinates.insert(self.key_dim, start + rows.astype(np.int64))
        x[tuple(coordinates)] = {name: np.asarray(matrix[rows, columns]).ravel() for name, matrix in matrices.items()}


def _cells_to_write(matrices: Sequence[Block]) -> tuple[Any, Any]:
    """The rows and columns of the cells in which any of the matrices has a value, and of a few that hold zeros.

    TileDB-ML 0.10 fails on an empty row, so each of those gets its first cell. It takes the array's shape from the
    outermost cells, so the first row gets its first and last.
    """
    shape = matrices[0].shape
    occupied: Any = sum(
        sp.csr_matrix((np.ones(matrix.nnz, bool), matrix.indices, matrix.indptr), shape) for matrix in matrices
    )
    empty_rows = np.flatnonzero(np.diff(occupied.indptr) == 0)
    padding_rows = np.r_[0, 0, empty_rows]
    padding_columns = np.r_[0, shape[1] - 1, np.zeros_like(empty_rows)]
    padding = sp.csr_matrix((np.ones(len(padding_rows), bool), (padding_rows, padding_columns)), shape)
    rows, columns = (occupied + padding).nonzero()
    return rows, columns


def _write_y(source: Source, columns: Sequence[str], uri: str, row_tile: int, ctx: Any) -> None:
    """Write the codes of each column of `obs` as the attributes c0, c1 and so on, and its name as metadata."""
    import tiledb

    n_obs = source.shape[0]
    codes = {f"c{index}": source.column(name).codes.astype(np.int32) for index, name in enumerate(columns)}
    if not codes:
        codes = {"c0": np.zeros(n_obs, np.int32)}  # The loader reads y for its row numbers, even without a label.
    domain = tiledb.Domain(tiledb.Dim("d0", (0, n_obs - 1), row_tile, dtype=np.int64))
    attributes = [tiledb.Attr(name, np.int32, filters=[tiledb.ZstdFilter()]) for name in codes]
    tiledb.Array.create(uri, tiledb.ArraySchema(domain, attributes), ctx=ctx)
    with tiledb.open(uri, "w", ctx=ctx) as y:
        y[:] = codes
        y.meta[COLUMNS] = "\n".join(columns) + "\n"
