"""One-dimensional arrays in chunks, from which spans of values are copied into a buffer."""

import threading
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from bench.direct.codecs import DECODERS, Bytes
from bench.direct.gather import UNWRITTEN, Segments, Spans, cut_at_chunks, gather
from bench.direct.storage import Numbers, Storage


class Access(NamedTuple):
    """How a thread gets at stored bytes. Many may wait for the `storage`, but each needs one of the `cpus` to work."""

    storage: Storage
    cpus: threading.Semaphore


class Chunks(Protocol):
    """Knows where an array's chunks lie. Each file holds `per_file` consecutive ones."""

    @property
    def per_file(self) -> int: ...

    def locate(self, chunks: Numbers) -> tuple[str, Numbers, Numbers]:
        """The one file that holds these chunks, and their offsets, which may be `UNWRITTEN`, and their sizes."""

    def decoders(self, chunk: int) -> tuple[str, ...]:
        """The codecs that decode a chunk, in the order in which to apply them."""


@dataclass(frozen=True)
class Array:
    """A flat array. Of uncompressed chunks only the needed bytes are read, and others are read and decoded whole.

    `fill` holds the value of unwritten chunks, in the stored dtype. `codec` is the compressor, if there is one.
    """

    chunks: Chunks
    chunk_length: int
    fill: NDArray[Any]
    codec: str | None

    def copy(self, spans: Spans, out: NDArray[Any], limit: int, access: Access) -> bool:
        """Copy the spans to `out`. `gather` explains `limit` and the result."""
        segments = cut_at_chunks(*spans, self.chunk_length)
        copy_from_file = self._decode_and_copy if self.codec else self._copy_as_stored
        unsorted = False
        for first, stop in pairwise(_run_edges(segments["chunk"] // self.chunks.per_file)):
            unsorted |= copy_from_file(segments[first:stop], out, limit, access)
        return unsorted

    def _copy_as_stored(self, segments: Segments, out: NDArray[Any], limit: int, access: Access) -> bool:
        file, offsets, sizes = self.chunks.locate(segments["chunk"])
        written = offsets != UNWRITTEN
        if (sizes[written] != self._chunk_bytes).any():
            raise ValueError(f"a chunk does not hold {self._chunk_bytes} bytes")
        starts = offsets + written * segments["start"] * self.fill.itemsize
        unsorted = False
        for which, raw, positions in access.storage.fetch(file, starts, segments["count"] * self.fill.itemsize):
            with access.cpus:
                unsorted |= gather(raw, positions, segments[which], self.fill, out, limit)
        return unsorted

    def _decode_and_copy(self, segments: Segments, out: NDArray[Any], limit: int, access: Access) -> bool:
        edges = _run_edges(segments["chunk"])
        chunks = segments["chunk"][edges[:-1]]
        file, offsets, sizes = self.chunks.locate(chunks)
        in_chunk = segments["start"] * self.fill.itemsize
        unsorted = False
        for which, raw, positions in access.storage.fetch(file, offsets, sizes):
            with access.cpus:
                for index, position in enumerate(positions.tolist(), which.start):
                    own = slice(edges[index], edges[index + 1])
                    if position == UNWRITTEN:
                        in_chunk[own] = UNWRITTEN
                        content = raw
                    else:
                        content = self._decode(raw.data[position : position + sizes[index]], chunks[index])
                    unsorted |= gather(content, in_chunk[own], segments[own], self.fill, out, limit)
        return unsorted

    def _decode(self, content: Bytes, chunk: int) -> NDArray[np.uint8]:
        for codec in self.chunks.decoders(chunk):
            content = DECODERS[codec](content, self._chunk_bytes, self.fill.itemsize)
        if len(content) != self._chunk_bytes:
            raise ValueError(f"a chunk holds {len(content)} bytes, not {self._chunk_bytes}")
        return np.frombuffer(memoryview(content).toreadonly(), np.uint8)

    @property
    def _chunk_bytes(self) -> int:
        return self.chunk_length * self.fill.itemsize


class Bands(NamedTuple):
    """A stored array as a flat one for each band, which is a column of chunks, and its size as stored."""

    arrays: list[Array]
    stored_bytes: int


def fill_of(dtype: np.dtype[Any], value: Any) -> NDArray[Any] | None:
    """The value of unwritten chunks as an array of one item, or None for a dtype that numba cannot read."""
    if not dtype.isnative or dtype.itemsize > 8 or dtype == np.float16:
        return None
    fill = np.full(1, 0 if value is None else value, dtype.str)
    return fill.view(np.uint8) if dtype.kind == "b" else fill


def _run_edges(ascending: Numbers) -> list[int]:
    """The positions at which each run of equal numbers starts, and that at which the last one stops."""
    if not len(ascending):
        return []
    if ascending[0] == ascending[-1]:
        return [0, len(ascending)]
    return [0, *(np.flatnonzero(ascending[1:] != ascending[:-1]) + 1).tolist(), len(ascending)]
