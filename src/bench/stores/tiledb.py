"""Two TileDB arrays: x, with an attribute for each matrix, and y, with the codes of the columns of obs."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import scipy.sparse as sp

from bench.console import Advance
from bench.contracts import Batch, InputError, Stored
from bench.datasets.source import Outline, Source
from bench.io.anndata.matrix import Block
from bench.io.tiledb import COLUMNS, KeyedArray, context
from bench.schema import Count, Positive
from bench.stores.base import Read, Store
from bench.stores.contents import pieces

_ROW_TILE = 1024
_MOST_TILE_CELLS = 2**22


@dataclass(frozen=True)
class TileDB(Store):
    tiles: tuple[Positive, ...] | None = None
    key_dim: Count = 0
    sparse: bool | None = None

    format: ClassVar[str] = "tiledb"
    requires: ClassVar[tuple[str, ...]] = ("tiledb",)
    extra: ClassVar[str] = "tiledb"

    def row_bytes(self, outline: Outline) -> int:
        return outline.row_bytes

    @property
    def details(self) -> dict[str, Any]:  # type: ignore[override]
        return {"x_key_dim": self.key_dim, "y_key_dim": 0} | ({} if self.sparse is None else {"sparse": self.sparse})

    def write(self, source: Source, columns: Sequence[str], folder: Path, advance: Advance) -> list[Path]:
        import tiledb

        shape = (source.shape[0], *(source.item_shape or source.shape[1:]))
        tiles, sparse = self._tiles(shape), source.sparse if self.sparse is None else self.sparse
        sources, ctx, zstd = {"a0": source, **source.extras}, context(), [tiledb.ZstdFilter()]
        dims = [
            tiledb.Dim(f"d{index}", (0, size - 1), tiles[index], dtype=np.int64 if size >= 2**30 else np.int32)
            for index, size in enumerate(shape)
        ]
        dims.insert(self.key_dim, dims.pop(0))
        attributes = [
            tiledb.Attr(name, np.result_type(own.dtype, np.uint8), filters=zstd) for name, own in sources.items()
        ]
        tiledb.Array.create(
            str(folder / "x"), tiledb.ArraySchema(tiledb.Domain(*dims), attributes, sparse=sparse), ctx=ctx
        )
        with tiledb.open(str(folder / "x"), "w", ctx=ctx) as x:
            for rows in pieces(source, multiple=tiles[0], dense=not sparse):
                blocks = {name: own.take(rows).astype(x.attr(name).dtype) for name, own in sources.items()}
                (self._write_sparse if sparse else self._write_dense)(x, int(rows[0]), blocks, shape[1:])
                advance(len(rows))

        codes = {f"c{index}": source.column(name).codes.astype(np.int32) for index, name in enumerate(columns)}
        codes = codes or {"c0": np.zeros(shape[0], np.int32)}
        domain = tiledb.Domain(tiledb.Dim("d0", (0, shape[0] - 1), tiles[0], dtype=np.int64))
        tiledb.Array.create(
            str(folder / "y"),
            tiledb.ArraySchema(domain, [tiledb.Attr(name, np.int32, filters=zstd) for name in codes]),
            ctx=ctx,
        )
        with tiledb.open(str(folder / "y"), "w", ctx=ctx) as y:
            y[:] = codes
            y.meta[COLUMNS] = "\n".join(columns) + "\n"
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
        """By default 1,024 x 32 x 4 for items of two dimensions, and whole rows for a matrix."""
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
        return list(map(min, tiles, shape))

    def _write_dense(self, x: Any, start: int, blocks: dict[str, Block], item: tuple[int, ...]) -> None:
        arrays = {
            name: (block.toarray() if sp.issparse(block) else block).reshape(-1, *item)
            for name, block in blocks.items()
        }
        where = [slice(None)] * len(item)
        where.insert(self.key_dim, slice(start, start + len(arrays["a0"])))
        x[tuple(where)] = {
            name: np.ascontiguousarray(np.moveaxis(own, 0, self.key_dim)) for name, own in arrays.items()
        }

    def _write_sparse(self, x: Any, start: int, blocks: dict[str, Block], item: tuple[int, ...]) -> None:
        """With some zeros: TileDB-ML 0.10 fails on an empty row, and takes the shape from the outermost cells."""
        matrices = {name: sp.csr_matrix(block) for name, block in blocks.items()}
        cells: Any = sum(
            sp.csr_matrix((np.ones(own.nnz, bool), own.indices, own.indptr), own.shape) for own in matrices.values()
        )
        empty = np.flatnonzero(np.diff(cells.indptr) == 0)
        padding = (np.r_[0, 0, empty], np.r_[0, math.prod(item) - 1, 0 * empty])
        rows, columns = (
            cells + sp.csr_matrix((np.ones(len(padding[0]), bool), padding), matrices["a0"].shape)
        ).nonzero()
        where = list(np.unravel_index(columns, item))
        where.insert(self.key_dim, start + rows.astype(np.int64))
        x[tuple(where)] = {name: np.asarray(own[rows, columns]).ravel() for name, own in matrices.items()}
