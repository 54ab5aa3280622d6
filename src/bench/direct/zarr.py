"""Where a zarr array's chunks lie: each in a file of its own, or in shards, whose indexes are read once."""

import functools
import math
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from numcodecs import CRC32C
from numpy.typing import NDArray

from bench.direct.arrays import Array, Decoded, Location, fill_of

_COMPRESSORS = {"blosc", "zstd", "gzip", "zlib"}
_ABSENT = 2**64 - 1


def bands(array: Any) -> list[Array] | None:
    """A flat array for each column of chunks, or None if only zarr can read this array."""
    fill, metadata, sharding = fill_of(array.dtype, array.fill_value), array.metadata.to_dict(), None
    if metadata["zarr_format"] == 2:
        plain = not metadata["filters"] and (metadata["order"] == "C" or array.ndim == 1)
        codecs = [metadata["compressor"]["id"]] if metadata["compressor"] else []
    else:
        steps = metadata["codecs"]
        if _names(steps) == ["sharding_indexed"]:
            sharding = steps[0]["configuration"]
            steps = sharding["codecs"]
        first, *codecs = _names(steps)
        plain = first == "bytes" and metadata["chunk_grid"]["name"] == "regular"
        plain &= sharding is None or _names(sharding["index_codecs"]) == ["bytes", "crc32c"]
    local = isinstance(array.store, zarr.storage.LocalStore)
    if fill is None or not (plain and local) or len(codecs) > 1 or not set(codecs) <= _COMPRESSORS:
        return None
    chunks = _Chunks(array, tuple(codecs), index_first=bool(sharding and sharding["index_location"] == "start"))
    count = -(-array.shape[1] // array.chunks[1]) if array.ndim > 1 else 1
    route = codecs[0].replace("zlib", "gzip") if codecs else "pread"
    return [
        Decoded(functools.partial(chunks.locate, band), math.prod(array.chunks), fill, route) for band in range(count)
    ]


def _names(steps: Any) -> list[str]:
    return ["swapped" if step.get("configuration", {}).get("endian") == "big" else step["name"] for step in steps]


class _Chunks:
    def __init__(self, array: Any, codecs: tuple[str, ...], index_first: bool) -> None:
        self._folder, self._key = Path(array.store.root, array.path), array.metadata.encode_chunk_key
        self._ndim, self._codecs, self._index_first = array.ndim, codecs, index_first
        self._per_shard = array.shards and tuple(a // b for a, b in zip(array.shards, array.chunks, strict=True))
        self._shards: dict[tuple[int, ...], tuple[str, NDArray[np.uint64] | None]] = {}

    def locate(self, band: int, chunk: int) -> Location | None:
        position = (chunk, band)[: self._ndim]
        if not self._per_shard:
            file = self._folder / self._key(position)
            try:
                return Location(str(file), 0, file.stat().st_size, self._codecs)
            except FileNotFoundError:
                self._folder.stat()  # An array that is gone must not read as zeros.
                return None
        shard, within = zip(*map(divmod, position, self._per_shard), strict=True)
        if shard not in self._shards:
            file = self._folder / self._key(shard)
            self._shards[shard] = str(file), self._read_index(file)
        name, index = self._shards[shard]
        offset, size = (_ABSENT, 0) if index is None else index[within].tolist()
        return None if offset == _ABSENT else Location(name, offset, size, self._codecs)

    def _read_index(self, shard: Path) -> NDArray[np.uint64] | None:
        """The offset and size of each chunk."""
        try:
            size, length = shard.stat().st_size, 16 * math.prod(self._per_shard) + 4
        except FileNotFoundError:
            self._folder.stat()
            return None
        with shard.open("rb") as file:
            file.seek(0 if self._index_first else max(0, size - length))
            index = np.frombuffer(CRC32C(location="end").decode(file.read(length)), "<u8").reshape(*self._per_shard, 2)
        written = index[index[..., 0] != _ABSENT]
        if (written > size).any() or (written.sum(axis=1) > size).any():
            raise ValueError(f"{shard} has chunks past its end")
        return index
