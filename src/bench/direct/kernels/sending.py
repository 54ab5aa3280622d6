"""Send stored values to a `Destination`, each kind of which holds the last arguments of a compiled loop.

Small chunks decode in less time than it takes two threads to hand over the GIL, so a loop in Python would halve the
rate. `decode_and_send` therefore calls the C libraries that numcodecs and deflate are built with. Should a build hide
its functions, its codecs are not in `COMPILED`, and their chunks go through Python like any others.
"""

import ctypes
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, NamedTuple, TypeAlias

import deflate._deflate
import llvmlite.binding
import numba
import numcodecs.blosc
import numpy as np
from numba.extending import overload
from numpy.typing import NDArray

from bench.direct.kernels.cutting import find_genes, pick_columns, pick_values
from bench.direct.kernels.gather import UNWRITTEN, Numbers, Segments, Spans, cut_at_chunks, gather

try:
    from google_crc32c import _crc32c as google_crc32c  # It comes with zarr, and only zarr's files need it.
except ImportError:
    google_crc32c = None

_NO_FLAG, NO_TOTALS = np.zeros(1, bool), np.zeros(0)
_BLOSC, _ZLIB, _GZIP, _CHECKED_BLOSC = range(4)
_CHECKSUM_BYTES = 4
_HEADER_BYTES = 16
_STORED_SIZE_AT = 12  # In blosc's header, as a little-endian uint32.
_ADDRESS = _SIZE = numba.uintp

_hidden: set[ModuleType | None] = set()


class Copy(NamedTuple):
    out: NDArray[Any]
    limit: int = 0
    unsorted: NDArray[np.bool_] = _NO_FLAG
    totals: NDArray[np.float64] = NO_TOTALS
    used_soon: bool = False


class FindGenes(NamedTuple):
    is_wanted: NDArray[np.uint8]
    new_columns: NDArray[np.int32]
    origins: NDArray[Any]
    columns: NDArray[Any]
    counts: NDArray[np.int64]


class PickValues(NamedTuple):
    origins: NDArray[Any]
    values: NDArray[Any]
    counts: NDArray[np.int64]
    totals: NDArray[np.float64]


class PickColumns(NamedTuple):
    wanted: NDArray[np.int64]
    new_columns: NDArray[np.int64]
    out: NDArray[Any]
    totals: NDArray[np.float64]


Destination: TypeAlias = Copy | FindGenes | PickValues | PickColumns

_LOOPS = {Copy: gather, FindGenes: find_genes, PickValues: pick_values, PickColumns: pick_columns}


def send(
    raw: NDArray[np.uint8], positions: NDArray[np.int64], segments: Segments, fill: NDArray[Any], to: Destination
) -> None:
    """Run the destination's loop on these segments. `gather` explains the other arguments."""
    _LOOPS[type(to)](raw, positions, segments, fill, *to)


@overload(send, strict=False)  # type: ignore[untyped-decorator]
def _send_in_compiled_code(raw: Any, positions: Any, segments: Any, fill: Any, to: Any) -> Any:
    loop = _LOOPS[to.instance_class]
    # numba 0.68 unpacks only plain tuples, which a slice is.
    return lambda raw, positions, segments, fill, to: loop(raw, positions, segments, fill, *to[:])


def send_from(values: NDArray[Any], spans: Spans, to: Destination) -> None:
    """Send spans of an array in memory, which counts as one chunk. So the spans may come in any order."""
    segments = cut_at_chunks(*spans, max(1, len(values)))
    raw = np.frombuffer(values.data.toreadonly(), np.uint8)
    send(raw, segments["start"] * values.itemsize, segments, np.zeros(1, values.dtype), to)


@dataclass(frozen=True)
class Room:
    """Where one thread puts its rows, and what the compiled loops note meanwhile. `find_genes` explains `origins`.

    `totals` has an item for each row, or none if they are not wanted. `next_starts` has for each row where among its
    file's values a later one starts that this epoch is sure to read, if that is known.
    """

    values: NDArray[Any]
    indices: NDArray[Any]
    totals: NDArray[np.float64]
    origins: NDArray[Any] | None = None
    used_soon: bool = False
    next_starts: Numbers | None = None
    unsorted: NDArray[np.bool_] = field(default_factory=lambda: np.zeros(1, bool))
    counts: NDArray[np.int64] = field(default_factory=lambda: np.zeros(2, np.int64))


def _c_function(module: ModuleType | None, name: str, signature: Any) -> Any:
    function = module and getattr(ctypes.CDLL(module.__file__), name, None)
    if function is None:
        _hidden.add(module)
    # The loop is compiled with them all, but calls only those that were found.
    address = ctypes.cast(function or ctypes.CDLL(None).abort, ctypes.c_void_p).value
    llvmlite.binding.add_symbol(f"loaderbench_{name}", address)
    return numba.types.ExternalFunction(f"loaderbench_{name}", signature)


# Takes the chunk, the memory for it, that memory's size, and a number of threads.
_blosc = _c_function(numcodecs.blosc, "blosc_decompress_ctx", numba.intc(_ADDRESS, _ADDRESS, _SIZE, numba.intc))
_new_inflater = _c_function(deflate._deflate, "libdeflate_alloc_decompressor", _ADDRESS())
_free_inflater = _c_function(deflate._deflate, "libdeflate_free_decompressor", numba.void(_ADDRESS))
# These take an inflater, the chunk and its size, the memory and its size, and a null that asks for exactly that many.
_INFLATE = numba.intc(_ADDRESS, _ADDRESS, _SIZE, _ADDRESS, _SIZE, _ADDRESS)
_zlib = _c_function(deflate._deflate, "libdeflate_zlib_decompress", _INFLATE)
_gzip = _c_function(deflate._deflate, "libdeflate_gzip_decompress", _INFLATE)
_crc32c = _c_function(google_crc32c, "crc32c_value", numba.uint32(_ADDRESS, _SIZE))

COMPILED = {} if numcodecs.blosc in _hidden else {"blosc": _BLOSC}
COMPILED |= {} if _hidden & {numcodecs.blosc, google_crc32c} else {"blosc+crc32c": _CHECKED_BLOSC}
COMPILED |= {} if deflate._deflate in _hidden else {"zlib": _ZLIB, "gzip": _GZIP}


@numba.njit(nogil=True, cache=True)  # type: ignore[untyped-decorator]
def _decode(codec: int, chunk: NDArray[np.uint8], decoded: NDArray[np.uint8]) -> None:
    if codec in (_BLOSC, _CHECKED_BLOSC):
        length = len(chunk) - _CHECKSUM_BYTES * (codec == _CHECKED_BLOSC)
        # c-blosc trusts the size in its header, and would read past the chunk.
        if length < _HEADER_BYTES or chunk[_STORED_SIZE_AT:_HEADER_BYTES].view(np.uint32)[0] > length:
            raise ValueError("a blosc chunk has a wrong header")
        if _blosc(chunk.ctypes.data, decoded.ctypes.data, len(decoded), 1) != len(decoded):
            raise ValueError("a blosc chunk is damaged")
        # Afterwards, since decoding has brought the chunk into the CPU's cache.
        if length < len(chunk) and _crc32c(chunk.ctypes.data, length) != chunk[length:].view(np.uint32)[0]:
            raise ValueError("a chunk does not match its checksum")
        return
    inflater = _new_inflater()
    if not inflater:
        raise MemoryError
    if codec == _ZLIB:
        failure = _zlib(inflater, chunk.ctypes.data, len(chunk), decoded.ctypes.data, len(decoded), 0)
    else:
        failure = _gzip(inflater, chunk.ctypes.data, len(chunk), decoded.ctypes.data, len(decoded), 0)
    _free_inflater(inflater)
    if failure:
        raise ValueError("a gzip chunk is damaged")


@numba.njit(nogil=True, cache=True)  # type: ignore[untyped-decorator]
def decode_and_send(
    codec: int,
    raw: NDArray[np.uint8],
    positions: Numbers,
    sizes: Numbers,
    chunk_bytes: int,
    tails: NDArray[np.uint8],
    tail_bytes: Numbers,
    edges: Numbers,
    in_chunk: Numbers,
    segments: Segments,
    fill: NDArray[Any],
    to: Destination,
) -> None:
    """Decode the chunks at `positions` in `raw`, and `send` from each.

    Of a chunk that has `tail_bytes`, only so many are needed, and they are the next in `tails`.
    Chunk `i` has the segments from `edges[i]` to `edges[i + 1]`, whose values begin at the bytes `in_chunk`.
    """
    decoded = np.empty(chunk_bytes, np.uint8)
    for index, position in enumerate(positions):
        if tail_bytes[index]:
            decoded[: tail_bytes[index]] = tails[: tail_bytes[index]]
            tails = tails[tail_bytes[index] :]
        elif position != UNWRITTEN:
            _decode(codec, raw[position : position + sizes[index]], decoded)
        own = slice(edges[index], edges[index + 1])
        send(decoded, in_chunk[own], segments[own], fill, to)
