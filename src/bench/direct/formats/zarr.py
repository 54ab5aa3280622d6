"""Where a zarr array's chunks lie: each in a file of its own, or in shards, whose indexes are read once."""

import functools
import math
import operator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from numcodecs import CRC32C

from bench.cells.listing import file_sizes
from bench.direct.formats.chunked_array import Array, Bands, fill_of
from bench.direct.formats.codecs import CODECS, COMPRESSORS
from bench.direct.kernels.gather import UNWRITTEN, Numbers
from bench.direct.storage.base import Extents, Staged
from bench.direct.storage.uncached import plain_storage

_INDEX_ENTRY_BYTES, _CHECKSUM_BYTES = 16, 4


def bands(array: Any, path: Path) -> Bands | None:
    """The array of the store at `path`, or None if only zarr can read it."""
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
    zipped = isinstance(array.store, zarr.storage.ZipStore)
    decodable = set(codecs[:1]) <= COMPRESSORS and codecs[1:] in ([], ["crc32c"])
    if fill is None or zipped or not (plain and decodable):
        return None
    # A chunk that is not listed is taken to be unwritten. So the list must be whole, which a web server's need not be.
    sizes = file_sizes(path / array.path)
    if sizes is None or not sizes.keys() & {"zarr.json", ".zarray"}:
        return None
    files = _Files(
        array, path / array.path, sizes, index_first=bool(sharding and sharding["index_location"] == "start")
    )
    n_bands = -(-array.shape[1] // array.chunks[1]) if array.ndim > 1 else 1
    codec = CODECS[codecs[0]].route if codecs else None
    located = [_Chunks(files, band, tuple(reversed(codecs))) for band in range(n_bands)]
    arrays = [Array(chunks, math.prod(array.chunks), fill, codec, "+".join(codecs) or None) for chunks in located]
    return Bands(arrays, sum(sizes.values()))


def _codec_names(steps: Any) -> list[str]:
    """The name of each codec. A big-endian one is called "swapped", so that it matches none that is read here."""
    return ["swapped" if step.get("configuration", {}).get("endian") == "big" else step["name"] for step in steps]


class _Files:
    """The files of one array. `index_first` says that a shard has its index at its start, not its end.

    `sizes` has each file that was written, by its key. `chunks_in_file` is the rows and columns of chunks in one.
    """

    def __init__(self, array: Any, folder: Path, sizes: dict[str, int], index_first: bool) -> None:
        self._folder = folder
        self._key_of = array.metadata.encode_chunk_key
        self._ndim = array.ndim
        self._sharded = bool(array.shards)
        self._index_first = index_first
        self._indexes: dict[str, Numbers] = {}
        self._sizes = sizes
        self.chunks_in_file = (*map(operator.floordiv, array.shards or array.chunks, array.chunks), 1)[:2]

    def read_indexes(self, places: list[tuple[int, int]]) -> None:
        """Read together those indexes that are not known yet, of the shards at these places in the grid of files."""
        keys = [self._key_of(place[: self._ndim]) for place in places] if self._sharded else []
        if missing := [key for key in keys if key in self._sizes and key not in self._indexes]:
            storage = plain_storage(self._folder)  # Not kept, since it holds its files open.
            with ThreadPoolExecutor(storage.in_flight) as pool:
                indexes = pool.map(functools.partial(self._read_index, storage), missing)
                self._indexes |= dict(zip(missing, indexes, strict=True))

    def index(self, row: int, column: int) -> tuple[str, Numbers]:
        """The file at this place in the grid of files, and an offset and a size for each row and column of chunks."""
        key = self._key_of((row, column)[: self._ndim])
        file = f"{self._folder}/{key}"
        if key not in self._sizes:
            return file, np.full((*self.chunks_in_file, 2), UNWRITTEN)
        return file, self._indexes[key] if self._sharded else np.array([[[0, self._sizes[key]]]])

    def _read_index(self, storage: Staged, key: str) -> Numbers:
        file, size = f"{self._folder}/{key}", self._sizes[key]
        index_bytes = _INDEX_ENTRY_BYTES * math.prod(self.chunks_in_file) + _CHECKSUM_BYTES
        start = 0 if self._index_first else max(0, size - index_bytes)
        checked = CRC32C(location="end").decode(storage.read(file, [start], index_bytes))
        # An absent chunk has all bits set, which as a signed number is `UNWRITTEN`.
        index = np.frombuffer(checked, "<i8").reshape(*self.chunks_in_file, 2)
        offsets, sizes = index[index[..., 0] != UNWRITTEN].T
        if (offsets < 0).any() or (sizes < 0).any() or (offsets > size - sizes).any():
            raise ValueError(f"{file} has chunks past its end")
        return index


@dataclass(frozen=True)
class _Chunks:
    """The chunks of one band."""

    files: _Files
    band: int
    codecs: tuple[str, ...]

    @property
    def per_file(self) -> int:
        return int(self.files.chunks_in_file[0])

    def expect(self, chunks: Numbers) -> None:
        column = self.band // self.files.chunks_in_file[1]
        self.files.read_indexes([(chunk // self.per_file, column) for chunk in chunks.tolist()])

    def locate(self, chunks: Numbers) -> Extents:
        column, band_in_file = divmod(self.band, self.files.chunks_in_file[1])
        file, index = self.files.index(int(chunks[0]) // self.per_file, column)
        offsets, sizes = index[chunks % self.per_file, band_in_file].T.copy()
        return Extents(file, offsets, sizes)

    def decoders(self, chunk: int) -> tuple[str, ...]:
        return self.codecs
