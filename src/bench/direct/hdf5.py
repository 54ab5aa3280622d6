"""Ask HDF5 once where a dataset's chunks lie, so that reading needs neither it nor its global lock."""

import functools
import math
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
from bench.io.anndata.filters import filter_numbers

_FILTERS = {1: "zlib", 2: "shuffle", 32001: "blosc", 32015: "zstd"}  # Codecs by HDF5's number for the filter.


def map_file(name: str) -> NDArray[np.uint8]:
    """The file's bytes, as a read-only memory map."""
    with Path(name).open("rb") as file:
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    if hasattr(os, "posix_fadvise"):  # Then rows are requested exactly. Reading around each would waste the disk.
        mapping.madvise(mmap.MADV_RANDOM)
    return np.frombuffer(mapping, np.uint8)


def bands(dataset: Any, mapped: Callable[[str], NDArray[np.uint8]]) -> list[Array] | None:
    """A flat array for each band (a column of chunks), or None if only HDF5 can read this dataset.

    `mapped` gives the memory map of a file, so that the arrays of one file can share it.
    """
    fill = fill_of(dataset.dtype, dataset.fillvalue)
    filters = filter_numbers(dataset)
    if fill is None or not set(filters) <= _FILTERS.keys() or not _has_plain_layout(dataset):
        return None
    name = dataset.file.filename
    chunk_shape = dataset.chunks or tuple(max(1, size) for size in dataset.shape)  # Contiguous data is one chunk.
    chunk_length = math.prod(chunk_shape)
    table = _chunk_table(dataset, chunk_shape)
    offsets, sizes = table[..., 0], table[..., 1]
    if (offsets + sizes).max(initial=0) > Path(name).stat().st_size:
        raise ValueError(f"{dataset.name} has chunks past the end of the file")
    if not filters:
        return [Mapped(name, mapped(name), band.copy(), chunk_length, fill) for band in offsets]

    codecs = [_FILTERS[number] for number in filters]

    def locate(band: NDArray[np.int64], chunk: int) -> Location | None:
        offset, size, skipped = band[chunk].tolist()  # A filter may leave a chunk as it is, if it cannot shrink it.
        applied = tuple(codec for bit, codec in enumerate(codecs) if not skipped & (1 << bit))
        return None if offset == UNWRITTEN else Location(name, offset, size, applied[::-1])

    route = codecs[-1].replace("zlib", "gzip")
    return [Decoded(functools.partial(locate, band), chunk_length, fill, route) for band in table]


def _has_plain_layout(dataset: Any) -> bool:
    """Whether the values lie in this file, at the offsets that HDF5 reports, and in the form that NumPy expects."""
    properties = dataset.id.get_create_plist()
    if properties.get_layout() not in (h5py.h5d.CONTIGUOUS, h5py.h5d.CHUNKED) or properties.get_external_count():
        return False
    if dataset.maxshape[0] is not None and None in dataset.maxshape:  # HDF5 2.0 misplaces such chunks.
        return False
    if dataset.file.userblock_size:  # Versions of HDF5 disagree on whether offsets include it.
        return False
    return bool(dataset.id.get_type() == h5py.h5t.py_create(dataset.dtype, logical=True))


def _chunk_table(dataset: Any, chunk_shape: tuple[int, ...]) -> NDArray[np.int64]:
    """`table[band, chunk]` holds a chunk's offset, its size, and a bit mask of the filters that it skipped."""
    grid = [-(-size // chunk) for size, chunk in zip(dataset.shape, chunk_shape, strict=True)]
    has_columns = len(grid) > 1
    n_bands = grid[1] if has_columns else 1
    table = np.full((n_bands, grid[0], 3), (UNWRITTEN, 0, 0), np.int64)

    def add_to_table(chunk: Any) -> None:
        band = chunk.chunk_offset[1] // chunk_shape[1] if has_columns else 0
        table[band, chunk.chunk_offset[0] // chunk_shape[0]] = chunk.byte_offset, chunk.size, chunk.filter_mask

    if dataset.chunks:
        dataset.id.chunk_iter(add_to_table)
    elif (offset := dataset.id.get_offset()) is not None:
        table[:] = offset, dataset.nbytes, 0
    return table
