"""Ask HDF5 once where a dataset's chunks lie, so that reading needs neither it nor its global lock."""

import functools
import mmap
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from bench.direct.arrays import Array, Decoded, Location, Mapped, fill_of
from bench.direct.gather import UNWRITTEN

_FILTERS = {1: "zlib", 2: "shuffle", 32001: "blosc", 32015: "zstd"}


def map_file(name: str) -> NDArray[np.uint8]:
    with Path(name).open("rb") as file:
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    if hasattr(os, "posix_fadvise"):  # Then rows are requested exactly. Reading around each would waste the disk.
        mapping.madvise(mmap.MADV_RANDOM)
    return np.frombuffer(mapping, np.uint8)


def bands(dataset: Any, mapped: Callable[[str], NDArray[np.uint8]]) -> list[Array] | None:
    """A flat array for each column of chunks, or None if only HDF5 can read this dataset."""
    layout, fill = dataset.id.get_create_plist(), fill_of(dataset.dtype, dataset.fillvalue)
    filters = [layout.get_filter(index)[0] for index in range(layout.get_nfilters())]
    if (
        fill is None
        or not set(filters) <= _FILTERS.keys()
        or layout.get_layout() not in (h5py.h5d.CONTIGUOUS, h5py.h5d.CHUNKED)
        or layout.get_external_count()
        or (dataset.maxshape[0] is not None and None in dataset.maxshape)  # HDF5 2.0 misplaces such chunks.
        or dataset.file.userblock_size  # Versions of HDF5 disagree on whether offsets include it.
        or dataset.id.get_type() != h5py.h5t.py_create(dataset.dtype, logical=True)
    ):
        return None
    name, chunk_shape = dataset.file.filename, dataset.chunks or tuple(max(1, size) for size in dataset.shape)
    chunk_length, table = int(np.prod(chunk_shape)), _chunk_table(dataset, chunk_shape)
    if (table[..., 0] + table[..., 1]).max(initial=0) > Path(name).stat().st_size:
        raise ValueError(f"{dataset.name} has chunks past the end of the file")
    if not filters:
        return [Mapped(name, mapped(name), band[:, 0].copy(), chunk_length, fill) for band in table]

    codecs = [_FILTERS[number] for number in filters]

    def locate(band: NDArray[np.int64], chunk: int) -> Location | None:
        offset, size, skipped = band[chunk].tolist()  # A filter may leave a chunk as it is, if it cannot shrink it.
        applied = tuple(codec for bit, codec in enumerate(codecs) if not skipped >> bit & 1)
        return None if offset == UNWRITTEN else Location(name, offset, size, applied[::-1])

    route = codecs[-1].replace("zlib", "gzip")
    return [Decoded(functools.partial(locate, band), chunk_length, fill, route) for band in table]


def _chunk_table(dataset: Any, chunk_shape: tuple[int, ...]) -> NDArray[np.int64]:
    """By band and chunk: its offset, its size, and the mask of the filters that it skipped."""
    grid = [-(-size // chunk) for size, chunk in zip(dataset.shape, chunk_shape, strict=True)]
    table = np.full((grid[1] if len(grid) > 1 else 1, grid[0], 3), (UNWRITTEN, 0, 0), np.int64)

    def note(chunk: Any) -> None:
        band = chunk.chunk_offset[1] // chunk_shape[1] if len(grid) > 1 else 0
        table[band, chunk.chunk_offset[0] // chunk_shape[0]] = chunk.byte_offset, chunk.size, chunk.filter_mask

    if dataset.chunks:
        dataset.id.chunk_iter(note)
    elif (offset := dataset.id.get_offset()) is not None:
        table[:] = offset, dataset.nbytes, 0
    return table
