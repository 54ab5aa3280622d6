"""TileDB arrays as rows, wherever their key dimension lies. tiledb is imported only when it is used."""

import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import numpy as np
import scipy.sparse as sp

from bench.cells.matrix import Block

COLUMNS = "loaderbench_columns"  # In the metadata of a store's y: the column of obs that each attribute holds.


def context(settings: Mapping[str, object] | None = None) -> Any:
    """A TileDB context with these settings and `AWS_ENDPOINT_URL`. TileDB finds AWS's keys by itself, but not that."""
    import tiledb

    config = {"vfs.s3.connect_max_tries": 2, **(settings or {})}
    if endpoint := os.environ.get("AWS_ENDPOINT_URL"):
        url = urlsplit(endpoint)
        config |= {
            "vfs.s3.endpoint_override": url.netloc,
            "vfs.s3.scheme": url.scheme,
            "vfs.s3.use_virtual_addressing": "false",
        }
    return tiledb.Ctx({key: str(value) for key, value in config.items()})


class KeyedArray:
    """An open TileDB array whose dimension `key_dim` numbers the rows.

    It is shaped as TileDB-ML shapes it: by the written part of its domain, with the key dimension first.
    `dims`, `origin` and `shape` give each dimension's name, first coordinate and length, in that order of dimensions.
    """

    def __init__(self, path: Path, key_dim: int, ctx: Any) -> None:
        import tiledb

        self.array = tiledb.open(str(path), ctx=ctx)
        self.key_dim = key_dim
        if not 0 <= key_dim < self.array.ndim:
            raise ValueError(f"it has {self.array.ndim} dimensions, and so none with the number {key_dim}")
        order = [key_dim, *(index for index in range(self.array.ndim) if index != key_dim)]
        domain = self.array.nonempty_domain()
        self.dims = [self.array.dim(index).name for index in order]
        self.origin = [int(domain[index][0]) for index in order]
        self.shape = tuple(int(domain[index][1]) - int(domain[index][0]) + 1 for index in order)
        self.dtypes = {self.array.attr(index).name: self.array.attr(index).dtype for index in range(self.array.nattr)}
        self.sparse = bool(self.array.schema.sparse)

    def read(self, start: int, stop: int, attributes: list[str]) -> list[Block]:
        """For each attribute, the rows from `start` to `stop`, each flattened to one dimension."""
        # TileDB's ranges include their end.
        ranges = [slice(first, first + size - 1) for first, size in zip(self.origin[1:], self.shape[1:], strict=True)]
        ranges.insert(self.key_dim, slice(self.origin[0] + start, self.origin[0] + stop - 1))
        found = self.array.query(attrs=attributes).multi_index[tuple(ranges)]
        shape = (stop - start, math.prod(self.shape[1:]))
        if not self.sparse:
            return [np.moveaxis(found[name], self.key_dim, 0).reshape(shape) for name in attributes]
        coordinates = [found[dim].astype(np.int64) - first for dim, first in zip(self.dims, self.origin, strict=True)]
        rows = coordinates[0] - start
        columns = np.ravel_multi_index(coordinates[1:], self.shape[1:])
        return [sp.csr_matrix((found[name], (rows, columns)), shape) for name in attributes]
