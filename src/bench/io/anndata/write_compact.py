"""Write the data frames of a zarr AnnData from a stream of rows, holding a shard of each column."""

from collections.abc import Mapping
from typing import Any

import anndata
import numpy as np
import zarr

from bench.cells.frame import TEXT, Kind, Values
from bench.cells.groups import Node
from bench.cells.zarr_files import PYTHON_PIPELINE
from bench.io.anndata.write import Appender, create_sharded, mark

_CODEC = zarr.codecs.BloscCodec(cname="lz4hc", clevel=2, shuffle="shuffle")
CHUNK_VALUES = 2**16  # Decoded, a chunk stays in a core's own cache.
_SHARD_ROWS = 2**19  # For arrays with one item for each row.
_NULLABLE = {"O": "nullable-string-array", "b": "nullable-boolean", "i": "nullable-integer", "u": "nullable-integer"}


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
                self._masks[name] = column_writer(frame, f"{path}/mask", np.dtype(bool))
                path += "/values"
            self._values[name] = column_writer(frame, path, kind.dtype)

    def append(self, columns: Mapping[str | None, Values]) -> None:
        for name, (values, missing) in columns.items():
            self._values[name].append(values)
            if name in self._masks:
                self._masks[name].append(missing)

    def close(self) -> None:
        for array in (*self._values.values(), *self._masks.values()):
            array.flush()


def column_writer(group: Node, name: str, dtype: np.dtype[Any]) -> Appender:
    """For a new array with an item for each row."""
    stored_as, encoding = (str, "string-array") if dtype == TEXT else (dtype, "array")
    sizes = {"chunk": CHUNK_VALUES, "chunks_per_shard": max(1, _SHARD_ROWS // CHUNK_VALUES)}
    with zarr.config.set(PYTHON_PIPELINE):
        array = create_sharded(group, name, (), stored_as, **sizes, codec=_CODEC)
    mark(array, encoding)
    return Appender(array)
