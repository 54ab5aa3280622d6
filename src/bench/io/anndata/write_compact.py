"""Write the elements of a zarr AnnData from a stream of rows, small and quick to decode, holding a shard of each."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import anndata
import numpy as np
import zarr

from bench.cells.frame import TEXT, Kind, Values
from bench.cells.groups import PYTHON_PIPELINE, Node
from bench.io.anndata.write import Appender, MatrixWriter, create_sharded, mark

# LZ4HC is decoded as LZ4 is, and takes a seventh less room. A delta filter would save a little more, but is no part of
# zarr's specification, so that only Python could read the store.
_CODEC = zarr.codecs.BloscCodec(cname="lz4hc", clevel=2, shuffle="shuffle")
_CHUNK_VALUES = 2**16  # Decoded, a chunk stays in a core's own cache.
_SHARD_VALUES = 2**25
_SHARD_ROWS = 2**19  # For arrays with one item for each row.
_NULLABLE = {"O": "nullable-string-array", "b": "nullable-boolean", "i": "nullable-integer", "u": "nullable-integer"}


def matrix_writer(root: Node, key: str, shape: tuple[int, int], dtype: np.dtype[Any], sparse: bool) -> MatrixWriter:
    """For a new matrix at `key`, which is CSR if `sparse`."""
    csr = None
    if sparse:
        group = root.create_group(key, attributes={"shape": list(shape)})
        csr = np.min_scalar_type(shape[1]), _column(group, "indptr", np.dtype(np.int64))
    return MatrixWriter(root, key, shape, dtype, partial(_create, root, shard_values=_SHARD_VALUES), csr)


class FrameWriter:
    """Appends rows to a new data frame at `key`. `kinds` has the type of each column, and under None of the index."""

    def __init__(self, root: Node, key: str, kinds: Mapping[str | None, Kind], index_name: str) -> None:
        names = [name for name in kinds if name is not None]
        while index_name in names:
            index_name += "_"
        frame = root.create_group(key, attributes={"_index": index_name, "column-order": names})
        mark(frame, "dataframe")
        self._values: dict[str | None, Appender] = {}
        self._masks: dict[str | None, Appender] = {}
        for name, kind in kinds.items():
            path = index_name if name is None else name
            if kind.categories is not None:
                group = frame.create_group(path, attributes={"ordered": kind.ordered})
                mark(group, "categorical")
                anndata.io.write_elem(group, "categories", kind.categories.to_numpy())
                path += "/codes"
            elif kind.nullable:
                mark(frame.create_group(path), _NULLABLE[kind.dtype.kind])
                self._masks[name] = _column(frame, f"{path}/mask", np.dtype(bool))
                path += "/values"
            self._values[name] = _column(frame, path, kind.dtype)

    def append(self, columns: Mapping[str | None, Values]) -> None:
        for name, (values, missing) in columns.items():
            self._values[name].append(values)
            if name in self._masks:
                self._masks[name].append(missing)

    def close(self) -> None:
        for array in (*self._values.values(), *self._masks.values()):
            array.flush()


def _column(group: Node, name: str, dtype: np.dtype[Any]) -> Appender:
    return Appender(_create(group, name, (), dtype, _SHARD_ROWS))


def _create(group: Node, name: str, item: tuple[int, ...], dtype: np.dtype[Any], shard_values: int) -> Node:
    chunk = max(1, _CHUNK_VALUES // math.prod(item))
    per_shard = max(1, shard_values // (chunk * math.prod(item)))
    stored_as, encoding = (str, "string-array") if dtype == TEXT else (dtype, "array")
    # zarrs 0.2 would put a shard's chunks in the order in which its threads finish them. In their own order, a block
    # of rows is one read.
    with zarr.config.set(PYTHON_PIPELINE):
        array = create_sharded(group, name, item, stored_as, chunk=chunk, chunks_per_shard=per_shard, codec=_CODEC)
    mark(array, encoding)
    return array
