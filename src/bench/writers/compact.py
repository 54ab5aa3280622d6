"""Write the data frames and matrices of a `zarr_compact` from a stream of rows: narrow, and compressed on all cores.

zarr makes the arrays, and this writes their shards. zarr 3.4 takes longer over each chunk than compressing it does, and
zarrs 0.2 puts a shard's chunks in the order in which its threads finish them, so that a block is no longer one read.
"""

import math
import shutil
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Executor
from itertools import chain
from pathlib import Path
from typing import Any

import anndata
import numpy as np
import zarr
from numcodecs import CRC32C, blosc
from numpy.typing import NDArray

from bench.cells.frame import TEXT, Kind, Values
from bench.cells.groups import Node
from bench.cells.zarr_files import PYTHON_PIPELINE
from bench.writers.anndata import Appender, create_sharded, mark

_CODEC = zarr.codecs.BloscCodec(cname="lz4hc", clevel=2, shuffle="shuffle")
_CHECKSUM = zarr.codecs.Crc32cCodec()  # blosc has none of its own.
CHUNK_VALUES = 2**16  # Decoded, a chunk stays in a core's own cache.
_SHARD_ROWS = 2**19  # For arrays with one item for each row.
_NULLABLE = {"O": "nullable-string-array", "b": "nullable-boolean", "i": "nullable-integer", "u": "nullable-integer"}
# LZ4HC is decoded as LZ4 is. It saves a fifth of the counts' room, but only 7% of the indices', at 4 times the cost.
# A delta filter would save a little more, but is no part of zarr's specification, so that only Python could read it.
_FOR_VALUES, _FOR_INDICES = ("lz4hc", 2), ("lz4", 9)
_SHARD_VALUES = 2**25
_CHUNKS_IN_TASK = 8
_NARROWEST_FIRST = ("uint8", "int8", "uint16", "int16", "uint32", "int32", "float32")  # SciPy has no float16.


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
        array = create_sharded(group, name, (), stored_as, **sizes, codec=(_CODEC, _CHECKSUM))
    mark(array, encoding)
    return Appender(array)


class NarrowMatrixWriter:
    """Appends rows to a new matrix at `key`, in the narrowest dtype that holds them. They are values of `dtype`."""

    def __init__(
        self, root: Node, key: str, shape: tuple[int, int], dtype: np.dtype[Any], pool: Executor, *, sparse: bool
    ) -> None:
        self._root, self._widest, self._pool, self._sparse = root, dtype, pool, sparse
        self._key = f"{key}/data" if sparse else key
        self._item: tuple[int, ...] = () if sparse else shape[1:]
        self._values = self._new_values(narrowest_dtype(dtype, []))
        if sparse:
            group = root[key]
            group.attrs["shape"] = list(shape)
            mark(group, "csr_matrix")
            self._indices = _Shards(root, f"{key}/indices", (), np.min_scalar_type(shape[1]), _FOR_INDICES, pool)
            self._indptr, self._n_values = column_writer(group, "indptr", np.dtype(np.int64)), 0
            self._indptr.append(np.zeros(1, np.int64))

    def append(self, block: Any) -> None:
        values = block.data if self._sparse else block
        if not self._values.append(values):
            self._widen(values)
        if self._sparse:
            self._indices.append(block.indices)
            self._indptr.append(block.indptr[1:].astype(np.int64) + self._n_values)
            self._n_values += len(values)

    def close(self) -> None:
        self._values.close()
        if self._sparse:
            self._indices.close()
            self._indptr.flush()

    def _widen(self, values: NDArray[Any]) -> None:
        """Write anew what has been written, in a dtype that holds these values too. It is seldom much."""
        self._values.close()
        narrow_folder = self._values.folder.rename(self._values.folder.with_name(f"{self._values.folder.name}.narrow"))
        narrow = zarr.open_array(narrow_folder, mode="r")

        def all_values() -> Iterator[NDArray[Any]]:
            step = narrow.shards[0]
            return chain((narrow[start : start + step] for start in range(0, narrow.shape[0], step)), [values])

        self._values = self._new_values(narrowest_dtype(self._widest, all_values()))
        for own in all_values():
            self._values.append(own.astype(self._values.dtype))
        shutil.rmtree(narrow_folder)

    def _new_values(self, dtype: np.dtype[Any]) -> "_Shards":
        return _Shards(self._root, self._key, self._item, dtype, _FOR_VALUES, self._pool)


def narrowest_dtype(widest: np.dtype[Any], arrays: Iterable[NDArray[Any]]) -> np.dtype[Any]:
    """`widest` is known to hold them all."""
    candidates = [np.dtype(name) for name in _NARROWEST_FIRST if np.dtype(name).itemsize <= widest.itemsize]
    for values in arrays:
        if values.size and candidates:
            candidates = _lossless(values, candidates)
    return candidates[0] if candidates else widest


class _Shards:
    """A new array that grows by items of this shape. `codec` is blosc's compressor and its level."""

    def __init__(
        self, root: Node, key: str, item: tuple[int, ...], dtype: np.dtype[Any], codec: tuple[str, int], pool: Executor
    ) -> None:
        self.dtype, self._codec, self._pool = dtype, codec, pool
        self._chunk = max(1, CHUNK_VALUES // math.prod(item))
        self._per_shard = max(1, _SHARD_VALUES // (self._chunk * math.prod(item)))
        blosc_codec = zarr.codecs.BloscCodec(cname=codec[0], clevel=codec[1], shuffle="shuffle")
        self._array = create_sharded(
            root, key, item, dtype, chunk=self._chunk, chunks_per_shard=self._per_shard, codec=(blosc_codec, _CHECKSUM)
        )
        mark(self._array, "array")
        self.folder = Path(root.store.root, self._array.path)
        self._held = np.zeros((0, *item), dtype)  # What does not fill a chunk yet.
        self._n_items = self._n_shards = 0
        self._shard: list[bytes] = []

    def append(self, values: NDArray[Any]) -> bool:
        """Returns False, and appends nothing, if the dtype does not hold these values."""
        fill_up = -len(self._held) % self._chunk
        whole = max(0, len(values) - fill_up) // self._chunk * self._chunk
        head, tail = self._narrowed(values[:fill_up]), self._narrowed(values[fill_up + whole :])
        step, middle = _CHUNKS_IN_TASK * self._chunk, values[fill_up : fill_up + whole]
        tasks = list(self._pool.map(self._compress, (middle[start : start + step] for start in range(0, whole, step))))
        if head is None or tail is None or None in tasks:
            return False
        self._n_items += len(values)
        self._held = np.concatenate([self._held, head])
        if len(self._held) == self._chunk:
            tasks.insert(0, self._compress(self._held))
            self._held = tail
        else:
            self._held = np.concatenate([self._held, tail])
        self._add([chunk for task in tasks for chunk in task or ()])
        return True

    def close(self) -> None:
        if len(self._held):
            padding = np.zeros((self._chunk - len(self._held), *self._held.shape[1:]), self.dtype)
            self._add(self._compress(np.concatenate([self._held, padding])) or [])
        if self._shard:
            self._write_shard()
        self._array.resize((self._n_items, *self._held.shape[1:]))

    def _narrowed(self, values: NDArray[Any]) -> NDArray[Any] | None:
        with np.errstate(all="ignore"):
            narrow = values.astype(self.dtype, order="C")
            is_same = values.dtype == self.dtype or (
                np.array_equal(narrow.astype(values.dtype), values, equal_nan=True)
                if self.dtype.kind == "f"
                else np.array_equal(narrow, values)
            )
        return narrow if is_same else None

    def _compress(self, values: NDArray[Any]) -> list[bytes] | None:
        if (narrow := self._narrowed(values)) is None:
            return None
        name, level = self._codec
        chunks = (narrow[start : start + self._chunk] for start in range(0, len(narrow), self._chunk))
        compressed = (blosc.compress(chunk, name.encode(), level, blosc.SHUFFLE) for chunk in chunks)
        return [bytes(CRC32C(location="end").encode(chunk)) for chunk in compressed]

    def _add(self, chunks: list[bytes]) -> None:
        for chunk in chunks:
            self._shard.append(chunk)
            if len(self._shard) == self._per_shard:
                self._write_shard()

    def _write_shard(self) -> None:
        """Its chunks, and then an index with the offset and the size of each. An absent chunk has all bits set."""
        sizes = np.array(list(map(len, self._shard)))
        index = np.full((self._per_shard, 2), -1, "<i8")
        index[: len(sizes)] = np.c_[np.cumsum(sizes) - sizes, sizes]
        path = self.folder / self._array.metadata.encode_chunk_key((self._n_shards, *[0] * (self._held.ndim - 1)))
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            file.writelines([*self._shard, CRC32C(location="end").encode(index.tobytes())])
        self._shard, self._n_shards = [], self._n_shards + 1


def _lossless(values: NDArray[Any], dtypes: list[np.dtype[Any]]) -> list[np.dtype[Any]]:
    """Those of `dtypes` that hold every one of the values exactly."""
    low, high = values.min().item(), values.max().item()
    are_integers = values.dtype.kind != "f" or np.array_equal(np.trunc(values), values)

    def holds(dtype: np.dtype[Any]) -> bool:
        if dtype.kind != "f":
            return bool(are_integers and np.iinfo(dtype).min <= low and high <= np.iinfo(dtype).max)
        if dtype == values.dtype:
            return True
        with np.errstate(all="ignore"):
            return np.array_equal(values.astype(dtype).astype(values.dtype), values, equal_nan=True)

    return [dtype for dtype in dtypes if holds(dtype)]
