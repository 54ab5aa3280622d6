"""Decode blosc chunks and copy from them in one compiled loop.

Small chunks decode in less time than it takes two threads to hand over the GIL, so a loop in Python would halve the
rate. This one calls the c-blosc that numcodecs is built with. Should a build of numcodecs hide that function,
`AVAILABLE` is False, and the chunks go through Python like those of any other codec.
"""

import ctypes
from typing import Any

import llvmlite.binding
import numba
import numcodecs.blosc
import numpy as np
from numpy.typing import NDArray

from bench.direct.kernels.destinations import Destination, send
from bench.direct.kernels.gather import UNWRITTEN, Numbers, Segments

_HEADER_BYTES = 16
_STORED_SIZE_AT = 12  # In the header, as a little-endian uint32.

_function = getattr(ctypes.CDLL(numcodecs.blosc.__file__), "blosc_decompress_ctx", None)
AVAILABLE = _function is not None
if _function is not None:
    llvmlite.binding.add_symbol("loaderbench_blosc_decompress", ctypes.cast(_function, ctypes.c_void_p).value)
# Takes the addresses of the chunk and of the memory for it, that memory's size, and a number of threads.
_decompress = numba.types.ExternalFunction(
    "loaderbench_blosc_decompress", numba.intc(numba.uintp, numba.uintp, numba.uintp, numba.intc)
)


@numba.njit(nogil=True, cache=True)  # type: ignore[untyped-decorator]
def decode_and_send(
    raw: NDArray[np.uint8],
    positions: Numbers,
    sizes: Numbers,
    chunk_bytes: int,
    edges: Numbers,
    in_chunk: Numbers,
    segments: Segments,
    fill: NDArray[Any],
    to: Destination,
) -> None:
    """Decode the chunks at `positions` in `raw`, and `send` from each.

    Chunk `i` has the segments from `edges[i]` to `edges[i + 1]`, whose values begin at the bytes `in_chunk`.
    """
    decoded = np.empty(chunk_bytes, np.uint8)
    for index, position in enumerate(positions):
        if position != UNWRITTEN:
            chunk = raw[position : position + sizes[index]]
            # c-blosc trusts the size in its header, and would read past the chunk.
            if len(chunk) < _HEADER_BYTES or chunk[_STORED_SIZE_AT:_HEADER_BYTES].view(np.uint32)[0] > len(chunk):
                raise ValueError("a blosc chunk has a wrong header")
            if _decompress(chunk.ctypes.data, decoded.ctypes.data, chunk_bytes, 1) != chunk_bytes:
                raise ValueError("a blosc chunk is damaged")
        own = slice(edges[index], edges[index + 1])
        send(decoded, in_chunk[own], segments[own], fill, to)
