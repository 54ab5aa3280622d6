"""TileDB arrays as rows, wherever their key dimension lies. tiledb is imported only when it is used."""

import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import numpy as np
import scipy.sparse as sp

from bench.io.anndata.matrix import Block

COLUMNS = "loaderbench_columns"  # In the metadata of a store's y: the column of obs that each attribute holds.


def context(settings: Mapping[str, object] | None = None) -> Any:
    """TileDB reads AWS's keys from the environment by itself, but not its endpoint."""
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
    """Shaped as TileDB-ML shapes it: by the written part of its domain, with the key dimension first."""

    def __init__(self, path: Path, key_dim: int, ctx: Any) -> None:
        import tiledb

        self.array, self.key_dim = tiledb.open(str(path), ctx=ctx), key_dim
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
        """These rows of each attribute, flattened."""
        ranges = [slice(first, first + size - 1) for first, size in zip(self.origin[1:], self.shape[1:], strict=True)]
        ranges.insert(self.key_dim, slice(self.origin[0] + start, self.origin[0] + stop - 1))
        found = self.array.query(attrs=attributes).multi_index[tuple(ranges)]
        shape = (stop - start, math.prod(self.shape[1:]))
        if not self.sparse:
            return [np.moveaxis(found[name], self.key_dim, 0).reshape(shape) for name in attributes]
        rows, *others = (found[dim].astype(np.int64) - first for dim, first in zip(self.dims, self.origin, strict=True))
        columns = np.ravel_multi_index(others, self.shape[1:])
        return [sp.csr_matrix((found[name], (rows - start, columns)), shape) for name in attributes]
