"""Flat arrays on disk that copy spans of themselves into a buffer: mapped if they are plain, else chunk by chunk."""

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

_AT_START, _NOWHERE = np.array([0]), np.array([UNWRITTEN])


class Location(NamedTuple):
    """Where a chunk lies, and the codecs that undo it, in order."""

    file: str
    offset: int
    size: int
    codecs: tuple[str, ...]


@dataclass(frozen=True)
class Mapped:
    """Uncompressed chunks at `offsets` in a file whose map is `raw`."""

    file: str
    raw: NDArray[np.uint8]
    offsets: NDArray[np.int64]
    chunk_length: int
    fill: NDArray[Any]
    route: str = "mmap"

    def copy(self, spans: Spans, out: NDArray[Any], limit: int, cold: bool) -> bool:
        """See `gather`. `cold` is whether to expect that the disk must be read."""
        if cold:
            span, chunk = _pieces(spans, self.chunk_length)
            span, chunk = (own[self.offsets[chunk] != UNWRITTEN] for own in (span, chunk))
            ends = np.stack([spans.starts[span], spans.stops[span]]) - chunk * self.chunk_length
            begins, stops = self.offsets[chunk] + ends.clip(0, self.chunk_length) * self.fill.itemsize
            with open(self.file, "rb", buffering=0) as file:  # noqa: PTH123
                _request(file.fileno(), zip(begins.tolist(), (stops - begins).tolist(), strict=True))
        return bool(gather(self.raw, self.offsets, 0, self.chunk_length, self.fill, *spans, out, limit))


@dataclass(frozen=True)
class Decoded:
    """Chunks that are read whole. `locate` gives None for one that was never written."""

    locate: Callable[[int], Location | None]
    chunk_length: int
    fill: NDArray[Any]
    route: str

    def copy(self, spans: Spans, out: NDArray[Any], limit: int, cold: bool) -> bool:
        span, chunk = _pieces(spans, self.chunk_length)
        chunks, firsts, counts = np.unique(chunk, return_index=True, return_counts=True)
        owners = map(slice, span[firsts].tolist(), (span[firsts + counts - 1] + 1).tolist())
        wanted = [(self.locate(number), number, own) for number, own in zip(chunks.tolist(), owners, strict=True)]

        def scatter(content: Bytes, offsets: NDArray[np.int64], number: int, own: slice) -> bool:
            raw = np.frombuffer(memoryview(content).toreadonly(), np.uint8)
            starts, stops, targets = spans.starts[own], spans.stops[own], spans.targets[own]
            return bool(gather(raw, offsets, number, self.chunk_length, self.fill, starts, stops, targets, out, limit))

        written = [(location, number, own) for location, number, own in wanted if location]
        unsorted = False
        for name, group in groupby(written, key=lambda item: item[0].file):
            together = list(group)
            with open(name, "rb", buffering=0) as file:  # noqa: PTH123
                if cold:
                    _request(file.fileno(), ((location.offset, location.size) for location, *_ in together))
                for location, number, own in together:
                    unsorted |= scatter(self._decode(file.fileno(), location), _AT_START, number, own)
        for absent, number, own in wanted:
            if absent is None:
                unsorted |= scatter(b"", _NOWHERE, number, own)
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
    """The `fill` of an array, or None for a dtype that numba lacks."""
    if not dtype.isnative or dtype.itemsize > 8 or dtype == np.float16:
        return None
    fill = np.full(1, 0 if value is None else value, dtype.str)
    return fill.view(np.uint8) if dtype.kind == "b" else fill


def _pieces(spans: Spans, chunk_length: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Every pair of a span and a chunk that it has values in."""
    firsts = spans.starts // chunk_length
    counts = ((spans.stops - 1) // chunk_length + 1 - firsts) * (spans.stops > spans.starts)
    span = np.repeat(np.arange(len(counts)), counts)
    return span, np.arange(len(span)) + (firsts - np.cumsum(counts) + counts)[span]


def _request(descriptor: int, extents: Iterable[tuple[int, int]]) -> None:
    """Have the kernel start all these reads, as a disk is fast only with many in flight."""
    if not hasattr(os, "posix_fadvise"):
        return
    start = stop = 0
    for offset, size in [*extents, (0, 0)]:
        if offset != stop or stop - start + size > 2**17:  # Linux may cut a longer request short.
            if stop > start:
                os.posix_fadvise(descriptor, start, stop - start, os.POSIX_FADV_WILLNEED)
            start = offset
        stop = offset + size
