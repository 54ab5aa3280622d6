"""The codecs that are decoded here, through libraries that release the GIL. To add one, add it to `CODECS`."""

import struct
import zlib
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import deflate
import numpy as np
from numcodecs import blosc, zstd

Bytes: TypeAlias = bytes | bytearray | memoryview
Decode: TypeAlias = Callable[[Bytes, int, int], Bytes]  # Takes a chunk, its decoded size, and the size of one value.


def _blosc(chunk: Bytes, size: int, itemsize: int) -> Bytes:
    decoded_size, stored_size = struct.unpack_from("<4xI4xI", chunk)
    if decoded_size != size or stored_size > len(chunk):  # c-blosc trusts its header, and would read past the chunk.
        raise ValueError("a blosc chunk has a wrong header")
    return bytes(blosc.decompress(chunk))


def _zstd(chunk: Bytes, size: int, itemsize: int) -> Bytes:
    try:
        return bytes(zstd.decompress(chunk))
    except MemoryError:
        raise ValueError("a zstd chunk has a wrong header") from None


def _crc32c(chunk: Bytes, size: int, itemsize: int) -> Bytes:
    from numcodecs import CRC32C  # An early numcodecs lacks it, and only zarr 3's files need it.

    return memoryview(CRC32C(location="end").decode(bytes(chunk)))


def inflate_start(chunk: Bytes, size: int) -> bytes:
    """The first bytes of a zlib or gzip chunk. libdeflate is three times as quick, but decodes only whole ones."""
    start = zlib.decompressobj(32 + zlib.MAX_WBITS).decompress(chunk, size)  # The 32 accepts either header.
    if len(start) != size:
        raise ValueError("a gzip chunk is damaged")
    return start


def _unshuffle(chunk: Bytes, size: int, itemsize: int) -> Bytes:
    """Undo HDF5's shuffle filter, which stores the first bytes of all values, then the second bytes, and so on."""
    return np.stack(list(np.frombuffer(chunk, np.uint8).reshape(itemsize, -1)), axis=1).tobytes()


class Codec(NamedTuple):
    """`route` is its name in `loader.routes`, or None if it does not compress. `hdf5_filter` is its number in HDF5."""

    decode: Decode
    route: str | None
    hdf5_filter: int | None = None


# By the name that zarr's metadata has for each.
CODECS = {
    "zlib": Codec(lambda chunk, size, _: deflate.zlib_decompress(chunk, size), "gzip", hdf5_filter=1),
    "gzip": Codec(lambda chunk, size, _: deflate.gzip_decompress(chunk, size), "gzip"),
    "zstd": Codec(_zstd, "zstd", hdf5_filter=32015),
    "blosc": Codec(_blosc, "blosc", hdf5_filter=32001),
    "crc32c": Codec(_crc32c, None),
    "shuffle": Codec(_unshuffle, None, hdf5_filter=2),
}
COMPRESSORS = frozenset(name for name, codec in CODECS.items() if codec.route)
# By their numbers in blosc.
BLOSC_COMPRESSORS = ("blosclz", "lz4", "lz4hc", "snappy", "zlib", "zstd")
