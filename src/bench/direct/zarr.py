"""Where a zarr array's chunks lie: each in a file of its own, or in shards, whose indexes are read once."""

import functools
import math
import operator
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from numcodecs import CRC32C
from numpy.typing import NDArray

from bench.direct.arrays import Array, Decoded, Location, fill_of

_COMPRESSORS = {"blosc", "zstd", "gzip", "zlib"}
_ABSENT = 2**64 - 1  # In a shard's index, the offset of a chunk that was never written.
_INDEX_ENTRY_BYTES, _CHECKSUM_BYTES = 16, 4


def bands(array: Any) -> list[Array] | None:
    """A flat array for each band (a column of chunks), or None if only zarr can read this array."""
    fill = fill_of(array.dtype, array.fill_value)
    metadata = array.metadata.to_dict()
    sharding = None
    if metadata["zarr_format"] == 2:
        plain = not metadata["filters"] and (metadata["order"] == "C" or array.ndim == 1)
        codecs = [metadata["compressor"]["id"]] if metadata["compressor"] else []
    else:
        steps = metadata["codecs"]
        if _codec_names(steps) == ["sharding_indexed"]:
            sharding = steps[0]["configuration"]
            steps = sharding["codecs"]
        serializer, *codecs = _codec_names(steps)
        plain_index = sharding is None or _codec_names(sharding["index_codecs"]) == ["bytes", "crc32c"]
        plain = serializer == "bytes" and metadata["chunk_grid"]["name"] == "regular" and plain_index
    local = isinstance(array.store, zarr.storage.LocalStore)
    decodable = len(codecs) <= 1 and set(codecs) <= _COMPRESSORS
    if fill is None or not (plain and local and decodable):
        return None
    index_first = sharding is not None and sharding["index_location"] == "start"
    chunks = _Chunks(array, tuple(codecs), index_first)
    n_bands = -(-array.shape[1] // array.chunks[1]) if array.ndim > 1 else 1
    chunk_length = math.prod(array.chunks)
    route = codecs[0].replace("zlib", "gzip") if codecs else "pread"
    return [Decoded(functools.partial(chunks.locate, band), chunk_length, fill, route) for band in range(n_bands)]


def _codec_names(steps: Any) -> list[str]:
    """The name of each codec. A big-endian one is called "swapped", so that it matches none that is read here."""
    return ["swapped" if step.get("configuration", {}).get("endian") == "big" else step["name"] for step in steps]


class _Chunks:
    """Finds the chunks of one local array. `index_first` says that a shard has its index at its start, not its end."""

    def __init__(self, array: Any, codecs: tuple[str, ...], index_first: bool) -> None:
        self._folder = Path(array.store.root, array.path)
        self._file_name = array.metadata.encode_chunk_key
        self._ndim = array.ndim
        self._codecs = codecs
        self._index_first = index_first
        self._chunks_per_shard: tuple[int, ...] = ()  # In each dimension. Empty if the array is not sharded.
        if array.shards:
            self._chunks_per_shard = tuple(map(operator.floordiv, array.shards, array.chunks))
        self._shards: dict[tuple[int, ...], tuple[str, NDArray[np.uint64] | None]] = {}  # Each one's file and index.

    def locate(self, band: int, chunk: int) -> Location | None:
        """Where a chunk lies, or None if it was never written."""
        position = (chunk, band)[: self._ndim]
        if not self._chunks_per_shard:
            file = self._folder / self._file_name(position)
            size = self._size_of(file)
            return None if size is None else Location(str(file), 0, size, self._codecs)
        shard, within = zip(*map(divmod, position, self._chunks_per_shard), strict=True)
        if shard not in self._shards:
            file = self._folder / self._file_name(shard)
            self._shards[shard] = str(file), self._read_index(file)
        name, index = self._shards[shard]
        if index is None:
            return None
        offset, size = index[within].tolist()
        return None if offset == _ABSENT else Location(name, offset, size, self._codecs)

    def _size_of(self, file: Path) -> int | None:
        """The size of a chunk's or a shard's file, or None if it was never written."""
        try:
            return file.stat().st_size
        except FileNotFoundError:
            self._folder.stat()  # Raises if the whole array is gone, which must not read as zeros.
            return None

    def _read_index(self, shard: Path) -> NDArray[np.uint64] | None:
        """The offset and size of each chunk in a shard, or None if the shard was never written."""
        size = self._size_of(shard)
        if size is None:
            return None
        index_bytes = _INDEX_ENTRY_BYTES * math.prod(self._chunks_per_shard) + _CHECKSUM_BYTES
        with shard.open("rb") as file:
            file.seek(0 if self._index_first else max(0, size - index_bytes))
            checked = CRC32C(location="end").decode(file.read(index_bytes))
        index = np.frombuffer(checked, "<u8").reshape(*self._chunks_per_shard, 2)
        written = index[index[..., 0] != _ABSENT]
        if (written > size).any() or (written.sum(axis=1) > size).any():  # The sum alone could overflow.
            raise ValueError(f"{shard} has chunks past its end")
        return index
