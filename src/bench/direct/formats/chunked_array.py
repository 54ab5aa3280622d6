"""One-dimensional arrays in chunks, from which spans of values are copied into a buffer."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple, Protocol, TypeAlias

import numba
import numpy as np
from numpy.typing import NDArray

from bench.direct.formats.codecs import CODECS, Bytes, inflate_start
from bench.direct.kernels.gather import UNWRITTEN, Numbers, Segments, Spans, cut_at_chunks
from bench.direct.kernels.sending import COMPILED, Destination, decode_and_send, send
from bench.direct.storage.base import Extents, Raw, ReadStep, Use

Fetch: TypeAlias = Callable[[Extents, Use], Iterator[ReadStep]]  # As `Storage.steps`.

_MOST_TAIL_SHARE = 0.25  # For more of a chunk than this, it is quicker to decode all of it.
_HEADER_BYTES = 2**12


class Chunks(Protocol):
    """Knows where an array's chunks lie. Each file holds `per_file` consecutive ones."""

    @property
    def per_file(self) -> int: ...

    def expect(self, chunks: Numbers) -> None:
        """Get ready to locate any chunk of the files that hold these."""

    def locate(self, chunks: Numbers) -> Extents:
        """Where these chunks lie, which are all in one file."""

    def decoders(self, chunk: int) -> tuple[str, ...]:
        """The codecs that decode a chunk, in the order in which to apply them."""


@dataclass(frozen=True)
class Array:
    """A flat array. Of uncompressed chunks only the needed bytes are read, and others are read and decoded whole.

    `fill` holds the value of unwritten chunks, in the stored dtype. `codec` is the compressor, if there is one.
    `sole_codec` names the one through which every chunk was written, if they went through nothing else. With a checksum
    after it, that is such as "blosc+crc32c".
    """

    chunks: Chunks
    chunk_length: int
    fill: NDArray[Any]
    codec: str | None
    sole_codec: str | None

    def steps(
        self, spans: Spans, to: Destination, fetch: Fetch, next_starts: Numbers | None = None
    ) -> Iterator[ReadStep]:
        """The steps that copy these spans. `Room` explains `next_starts`."""
        segments = cut_at_chunks(*spans, self.chunk_length)
        file_edges = _group_edges(segments, self.chunks.per_file)
        self.chunks.expect(segments["chunk"][file_edges[:-1]])
        from_file = partial(self._decoding, next_starts) if self.codec else self._copying
        for first, stop in pairwise(file_edges.tolist()):
            yield from fetch(*from_file(segments[first:stop], to))

    def _copying(self, segments: Segments, to: Destination) -> tuple[Extents, Use]:
        """The bytes of these segments, which lie uncompressed in one file, and the function that copies them."""
        file, offsets, sizes = self.chunks.locate(segments["chunk"])

        def use(which: slice, raw: Raw, positions: Numbers) -> None:
            send(raw, positions, segments[which], self.fill, to)

        return Extents(file, *_needed_bytes(segments, offsets, sizes, self._chunk_bytes, self.fill.itemsize)), use

    def _decoding(self, next_starts: Numbers | None, segments: Segments, to: Destination) -> tuple[Extents, Use]:
        """The chunks of these segments, which lie in one file, and the function that decodes and copies them."""
        edges = _group_edges(segments, 1)
        chunks = segments["chunk"][edges[:-1]]
        extents = self.chunks.locate(chunks)
        in_chunk = _positions_in_chunks(segments, edges, extents.starts, self.fill.itemsize)
        tail_bytes = self._tail_bytes(segments[edges[1:] - 1], extents, next_starts)
        most_stored = 2 * tail_bytes + _HEADER_BYTES  # deflate takes up to 15 bits for a byte.
        extents = extents._replace(sizes=np.where(tail_bytes, np.minimum(extents.sizes, most_stored), extents.sizes))

        def use_compiled(which: slice, raw: Raw, positions: Numbers) -> None:
            sizes, lengths = extents.sizes[which], tail_bytes[which]
            tails = b"".join(
                inflate_start(raw.data[positions[own] : positions[own] + sizes[own]], lengths[own])
                for own in lengths.nonzero()[0]
            )
            stored = raw, positions, sizes, self._chunk_bytes, np.frombuffer(tails, np.uint8), lengths
            wanted = edges[which.start :], in_chunk, segments
            decode_and_send(COMPILED[str(self.sole_codec)], *stored, *wanted, self.fill, to)

        def use(which: slice, raw: Raw, positions: Numbers) -> None:
            for index, position in enumerate(positions.tolist(), which.start):
                content = raw
                if position != UNWRITTEN:
                    content = self._decode(raw.data[position : position + extents.sizes[index]], chunks[index])
                own = slice(edges[index], edges[index + 1])
                send(content, in_chunk[own], segments[own], self.fill, to)

        return extents, use_compiled if self.sole_codec in COMPILED else use

    def _tail_bytes(self, last_segments: Segments, extents: Extents, next_starts: Numbers | None) -> Numbers:
        """For each chunk of which only the end of a row is wanted, and can be decoded alone, its size. Otherwise 0.

        That skips its checksum, so another read of this epoch must decode it whole: that of a row which starts in it.
        """
        if next_starts is None or self.sole_codec not in COMPILED.keys() & {"zlib", "gzip"}:
            return np.zeros(len(last_segments), np.int64)
        needed = last_segments["count"] * last_segments["continues"] * self.fill.itemsize
        is_checked = next_starts[last_segments["span"]] // self.chunk_length == last_segments["chunk"]
        is_short = needed <= _MOST_TAIL_SHARE * self._chunk_bytes
        return np.where(is_checked & is_short & (extents.starts != UNWRITTEN), needed, 0)

    def _decode(self, content: Bytes, chunk: int) -> NDArray[np.uint8]:
        for codec in self.chunks.decoders(chunk):
            content = CODECS[codec].decode(content, self._chunk_bytes, self.fill.itemsize)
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


@numba.njit(cache=True)  # type: ignore[untyped-decorator]
def _group_edges(segments: Segments, chunks_in_group: int) -> Numbers:
    """The first segment of each group of consecutive chunks that has any, and then the number of segments."""
    edges = np.empty(len(segments) + 1, np.int64)
    n_groups = next_group_starts = 0
    for index in range(len(segments)):
        if segments[index]["chunk"] >= next_group_starts:
            next_group_starts = (segments[index]["chunk"] // chunks_in_group + 1) * chunks_in_group
            edges[n_groups] = index
            n_groups += 1
    edges[n_groups] = len(segments)
    return edges[: n_groups + 1]


@numba.njit(cache=True)  # type: ignore[untyped-decorator]
def _needed_bytes(
    segments: Segments, offsets: Numbers, sizes: Numbers, chunk_bytes: int, itemsize: int
) -> tuple[Numbers, Numbers]:
    """Where each segment lies in its file, and its size, given the offset and size of its uncompressed chunk."""
    starts = offsets.copy()
    for index in range(len(segments)):
        if offsets[index] != UNWRITTEN:
            if sizes[index] != chunk_bytes:
                raise ValueError("an uncompressed chunk has the wrong size")
            starts[index] += segments[index]["start"] * itemsize
    return starts, segments["count"] * itemsize


@numba.njit(cache=True)  # type: ignore[untyped-decorator]
def _positions_in_chunks(segments: Segments, edges: Numbers, offsets: Numbers, itemsize: int) -> Numbers:
    """The byte at which each segment starts in its decoded chunk, or `UNWRITTEN`. `edges` group them by chunk."""
    positions: Numbers = segments["start"] * itemsize
    for index, offset in enumerate(offsets):
        if offset == UNWRITTEN:
            positions[edges[index] : edges[index + 1]] = UNWRITTEN
    return positions
