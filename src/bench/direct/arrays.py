"""One-dimensional arrays on disk, from which spans of values are copied into a buffer.

An uncompressed HDF5 array is read through a memory map. Any other is read and decoded one chunk at a time.
"""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bench.direct.codecs import DECODERS, Bytes
from bench.direct.gather import UNWRITTEN, Spans, gather

type Array = Mapped | Decoded

# The `offsets` that `gather` gets for a single chunk: one that was decoded, and one that was never written.
_DECODED_OFFSETS = np.array([0])
_UNWRITTEN_OFFSETS = np.array([UNWRITTEN])
_MOST_READAHEAD_BYTES = 2**17  # Linux may cut a longer request short.


class Location(NamedTuple):
    """Where a chunk lies, and the codecs that decode it, in the order in which to apply them."""

    file: str
    offset: int
    size: int
    codecs: tuple[str, ...]


@dataclass(frozen=True)
class Mapped:
    """An array whose uncompressed chunks lie at the byte `offsets` in `raw`, the memory map of `file`."""

    file: str
    raw: NDArray[np.uint8]
    offsets: NDArray[np.int64]
    chunk_length: int
    fill: NDArray[Any]
    route: str = "mmap"

    def copy(self, spans: Spans, out: NDArray[Any], limit: int, cold: bool) -> bool:
        """Copy the spans to `out`. `gather` explains `limit` and the result.

        `cold` says that the values are probably not in the page cache, so the kernel is asked for them all first.
        """
        if cold:
            self._read_ahead(spans)
        return bool(gather(self.raw, self.offsets, 0, self.chunk_length, self.fill, *spans, out, limit))

    def _read_ahead(self, spans: Spans) -> None:
        span, chunk = _span_chunk_pairs(spans, self.chunk_length)
        written = self.offsets[chunk] != UNWRITTEN
        span, chunk = span[written], chunk[written]
        bounds_in_chunk = np.stack([spans.starts[span], spans.stops[span]]) - chunk * self.chunk_length
        begins, ends = self.offsets[chunk] + bounds_in_chunk.clip(0, self.chunk_length) * self.fill.itemsize
        with open(self.file, "rb", buffering=0) as file:  # noqa: PTH123
            _start_reads(file.fileno(), zip(begins.tolist(), (ends - begins).tolist(), strict=True))


@dataclass(frozen=True)
class Decoded:
    """An array whose chunks are read and decoded whole. `locate` gives None for a chunk that was never written."""

    locate: Callable[[int], Location | None]
    chunk_length: int
    fill: NDArray[Any]
    route: str

    def copy(self, spans: Spans, out: NDArray[Any], limit: int, cold: bool) -> bool:
        """Copy the spans to `out` as `Mapped.copy` does, decoding each chunk once."""

        def copy_from(content: Bytes, offsets: NDArray[np.int64], chunk: int, touching: slice) -> bool:
            raw = np.frombuffer(memoryview(content).toreadonly(), np.uint8)
            starts, stops, targets = spans.starts[touching], spans.stops[touching], spans.targets[touching]
            return bool(gather(raw, offsets, chunk, self.chunk_length, self.fill, starts, stops, targets, out, limit))

        unsorted = False
        written: list[tuple[Location, int, slice]] = []
        for chunk, touching in _spans_by_chunk(spans, self.chunk_length):
            if location := self.locate(chunk):
                written.append((location, chunk, touching))
            else:
                unsorted |= copy_from(b"", _UNWRITTEN_OFFSETS, chunk, touching)
        for name, group in groupby(written, key=lambda item: item[0].file):
            in_file = list(group)
            with open(name, "rb", buffering=0) as file:  # noqa: PTH123
                if cold:
                    _start_reads(file.fileno(), ((location.offset, location.size) for location, *_ in in_file))
                for location, chunk, touching in in_file:
                    unsorted |= copy_from(self._decode(file.fileno(), location), _DECODED_OFFSETS, chunk, touching)
        return unsorted

    def _decode(self, descriptor: int, location: Location) -> Bytes:
        content: Bytes = os.pread(descriptor, location.size, location.offset)
        size = self.chunk_length * self.fill.itemsize
        for codec in location.codecs:
            content = DECODERS[codec](content, size, self.fill.itemsize)
        if len(content) != size:
            raise ValueError(f"a chunk holds {len(content)} bytes, not {size}")
        return content


def fill_of(dtype: np.dtype[Any], value: Any) -> NDArray[Any] | None:
    """The value of unwritten chunks as an array of one item, or None for a dtype that numba cannot read."""
    if not dtype.isnative or dtype.itemsize > 8 or dtype == np.float16:
        return None
    fill = np.full(1, 0 if value is None else value, dtype.str)
    return fill.view(np.uint8) if dtype.kind == "b" else fill


def _span_chunk_pairs(spans: Spans, chunk_length: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Every pair of a span and a chunk that it has values in, as an array of span numbers and one of chunk numbers."""
    first_chunks = spans.starts // chunk_length
    last_chunks = (spans.stops - 1) // chunk_length
    counts = np.where(spans.stops > spans.starts, last_chunks + 1 - first_chunks, 0)
    span = np.repeat(np.arange(len(counts)), counts)
    first_pairs = np.cumsum(counts) - counts
    return span, np.arange(len(span)) + (first_chunks - first_pairs)[span]


def _spans_by_chunk(spans: Spans, chunk_length: int) -> Iterable[tuple[int, slice]]:
    """The number of each chunk that is needed, with the slice of the spans that have values in it."""
    span, chunk = _span_chunk_pairs(spans, chunk_length)
    chunks, first_pairs, counts = np.unique(chunk, return_index=True, return_counts=True)
    first_spans, last_spans = span[first_pairs], span[first_pairs + counts - 1]
    return zip(chunks.tolist(), map(slice, first_spans.tolist(), (last_spans + 1).tolist()), strict=True)


def _start_reads(descriptor: int, extents: Iterable[tuple[int, int]]) -> None:
    """Have the kernel start reading each (offset, size), since a disk is fast only with many reads in flight.

    Extents that follow each other are joined into one request.
    """
    if not hasattr(os, "posix_fadvise"):
        return
    start = stop = 0
    for offset, size in [*extents, (0, 0)]:  # The empty extent at the end sends off the last request.
        if offset != stop or stop - start + size > _MOST_READAHEAD_BYTES:
            if stop > start:
                os.posix_fadvise(descriptor, start, stop - start, os.POSIX_FADV_WILLNEED)
            start = offset
        stop = offset + size
