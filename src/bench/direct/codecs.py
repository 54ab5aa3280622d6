"""From a stored chunk to its bytes, through libraries that release the GIL."""

import struct
from collections.abc import Callable

import deflate
import numpy as np
from numcodecs import blosc, zstd

type Bytes = bytes | bytearray
type Decode = Callable[[Bytes, int, int], Bytes]  # Given a chunk, the size that it will have, and that of one value.


def _blosc(chunk: Bytes, size: int, itemsize: int) -> Bytes:
    decoded, stored = struct.unpack_from("<I4xI", chunk, 4)
    if decoded != size or stored > len(chunk):  # c-blosc trusts its header, and would read past the chunk.
        raise ValueError("a blosc chunk has a wrong header")
    return bytes(blosc.decompress(chunk))


def _zstd(chunk: Bytes, size: int, itemsize: int) -> Bytes:
    try:
        return bytes(zstd.decompress(chunk))
    except MemoryError:
        raise ValueError("a zstd chunk has a wrong header") from None


def _unshuffle(chunk: Bytes, size: int, itemsize: int) -> Bytes:
    return np.stack(list(np.frombuffer(chunk, np.uint8).reshape(itemsize, -1)), axis=1).tobytes()


DECODERS: dict[str, Decode] = {
    "zlib": lambda chunk, size, _: deflate.zlib_decompress(chunk, size),
    "gzip": lambda chunk, size, _: deflate.gzip_decompress(chunk, size),
    "zstd": _zstd,
    "blosc": _blosc,
    "shuffle": _unshuffle,
}
