"""Learn once where an HDF5 dataset's chunks lie, so that reading needs neither HDF5 nor its global lock.

HDF5 walks a dataset's index one small read at a time, which for an atlas takes minutes on a disk and hours in a bucket.
So the usual kind of index, a B-tree of version 1, is read here, a whole level at once. Any other is left to HDF5.
The layouts are those of the HDF5 File Format Specification 3.0, sections III.A.1, IV.A.1 and IV.A.2.i.
"""

import ctypes
import functools
import math
import struct
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np
from numcodecs import blosc
from numpy.typing import NDArray

from bench.cells.groups import filter_numbers
from bench.cells.remote import is_remote
from bench.direct.formats.chunked_array import Array, Bands, fill_of
from bench.direct.formats.codecs import BLOSC_COMPRESSORS, CODECS, COMPRESSORS
from bench.direct.kernels.gather import UNWRITTEN, Numbers
from bench.direct.storage.base import Extents, Staged
from bench.direct.storage.uncached import plain_storage

_FILTERS = {codec.hdf5_filter: name for name, codec in CODECS.items()}
_KNOWN_PIPELINES = {(), *((name,) for name in COMPRESSORS), *(("shuffle", name) for name in COMPRESSORS)}
_LAYOUT_MESSAGE, _LAYOUT_VERSION, _CHUNKED = 8, 3, 2
_MOST_ENTRIES = 64  # In a node, unless the file was created with another limit.
_TREE_OF_CHUNKS = 1
_NODES_IN_TASK = 32
_NO_ADDRESS = -1
_DAMAGED = "its index of chunks is damaged"


@dataclass(frozen=True)
class _Chunks:
    """The chunks of one band. A filter may leave a chunk as it is, and `skipped` has a bit for each that did."""

    file: str
    offsets: Numbers
    sizes: Numbers
    skipped: NDArray[np.uint8]
    codecs: tuple[str, ...]

    @property
    def per_file(self) -> int:
        return max(1, len(self.offsets))

    def expect(self, chunks: Numbers) -> None:
        """There is nothing to do, since all chunks were listed when the file was opened."""

    def locate(self, chunks: Numbers) -> Extents:
        return Extents(self.file, self.offsets[chunks], self.sizes[chunks])

    def decoders(self, chunk: int) -> tuple[str, ...]:
        skipped = int(self.skipped[chunk])
        return tuple(codec for bit, codec in enumerate(self.codecs) if not skipped & (1 << bit))[::-1]


def bands(dataset: Any, path: Path) -> Bands | None:
    """The dataset of the file at `path`, or None if only HDF5 can read it."""
    fill = fill_of(dataset.dtype, _fill_value(dataset))
    codecs = tuple(_FILTERS.get(number, "unknown") for number in filter_numbers(dataset))
    if fill is None or codecs not in _KNOWN_PIPELINES or not _has_plain_layout(dataset):
        return None
    if "blosc" in codecs and _blosc_compressor(dataset) not in blosc.list_compressors():
        return None
    if not is_remote(path):
        path = Path(dataset.file.filename)  # An external link leads to another file.
    chunk_shape = dataset.chunks or tuple(max(1, size) for size in dataset.shape)  # Contiguous data is one chunk.
    chunk_length = math.prod(chunk_shape)
    n_chunks, *n_bands = (-(-size // chunk) for size, chunk in zip(dataset.shape, chunk_shape, strict=True))
    grid = (math.prod(n_bands), n_chunks)

    # An atlas has millions of chunks, so a size is kept for each only if they differ.
    offsets = np.full(grid, UNWRITTEN, np.int64)
    sizes = np.zeros(grid, np.int64) if codecs else np.broadcast_to(chunk_length * fill.itemsize, grid)
    skipped = np.zeros(grid, np.uint8)
    stored_bytes, file_bytes = 0, dataset.file.id.get_filesize()
    n_listed = 0
    for listed in list_chunks(dataset, path):
        if (listed.offsets < 0).any() or (listed.offsets > file_bytes - listed.sizes).any():
            raise ValueError(f"{dataset.name} has chunks past the end of the file")
        if (
            (listed.corners < 0).any()
            or (listed.corners >= dataset.shape).any()
            or (listed.corners % chunk_shape).any()
        ):
            raise ValueError(f"{dataset.name} has chunks that lie off its grid")
        coordinates = listed.corners // chunk_shape
        at = (coordinates[:, 1] if n_bands else 0, coordinates[:, 0])
        offsets[at] = listed.offsets
        n_listed += len(listed.offsets)
        if codecs:
            sizes[at], skipped[at] = listed.sizes, listed.skipped
        stored_bytes += int(listed.sizes.sum())
    if n_listed > np.count_nonzero(offsets != UNWRITTEN):
        raise ValueError(f"{dataset.name} lists a chunk twice")

    codec = CODECS[codecs[-1]].route if codecs else None
    sole_codec = codecs[0] if len(codecs) == 1 and not skipped.any() else None
    located = [_Chunks(str(path), *band, codecs) for band in zip(offsets, sizes, skipped, strict=True)]
    return Bands([Array(chunks, chunk_length, fill, codec, sole_codec) for chunks in located], stored_bytes)


def _blosc_compressor(dataset: Any) -> str | None:
    """hdf5plugin has some that numcodecs lacks. Its number is the filter's seventh value, and by default 0."""
    _, values, _ = dataset.id.get_create_plist().get_filter_by_id(CODECS["blosc"].hdf5_filter)
    return dict(enumerate(BLOSC_COMPRESSORS)).get(values[6] if len(values) > 6 else 0)


def _has_plain_layout(dataset: Any) -> bool:
    """Whether the values lie in this file, at the offsets that HDF5 reports, and in the form that NumPy expects."""
    properties = dataset.id.get_create_plist()
    if properties.get_layout() not in (h5py.h5d.CONTIGUOUS, h5py.h5d.CHUNKED) or properties.get_external_count():
        return False
    if dataset.maxshape[0] is not None and None in dataset.maxshape:  # HDF5 2.0 misplaces such chunks.
        return False
    if properties.get_nfilters() and not _filters_every_chunk(properties):
        return False
    if dataset.file.userblock_size:  # Versions of HDF5 disagree on whether offsets include it.
        return False
    return bool(dataset.id.get_type() == h5py.h5t.py_create(dataset.dtype, logical=True))


def _fill_value(dataset: Any) -> Any:
    """What h5py reads from an unwritten chunk. Where HDF5 fills nothing in, that is the 0 that h5py began with."""
    properties = dataset.id.get_create_plist()
    is_undefined = properties.fill_value_defined() == h5py.h5d.FILL_VALUE_UNDEFINED
    return 0 if is_undefined or properties.get_fill_time() == h5py.h5d.FILL_TIME_NEVER else dataset.fillvalue


def _filters_every_chunk(properties: Any) -> bool:
    """False if an option leaves partial chunks unfiltered, or if HDF5 does not say."""
    # h5py 3.16 does not wrap this function, but its module leads to the library that has it.
    get_options = getattr(ctypes.PyDLL(h5py.h5p.__file__), "H5Pget_chunk_opts", None)
    options = ctypes.c_uint()
    with h5py.h5p.phil:  # h5py's lock around every call to HDF5.
        is_known = get_options is not None and get_options(ctypes.c_int64(properties.id), ctypes.byref(options)) >= 0
    return is_known and not options.value


class Listed(NamedTuple):
    """Some chunks. `corners` holds the coordinates of each one's first value, and `skipped` its mask of filters."""

    corners: Numbers
    offsets: Numbers
    sizes: Numbers
    skipped: Numbers


def list_chunks(dataset: Any, path: Path) -> Iterator[Listed]:
    """All the chunks that were written, some at a time. Contiguous data is one chunk."""
    if not dataset.chunks:
        if (offset := dataset.id.get_offset()) is not None:
            yield _listed([(offset, dataset.nbytes, 0, *[0] * dataset.ndim)])
        return
    storage = plain_storage(path)
    root = _tree_address(dataset, storage, str(path))
    if root is None:
        found: list[tuple[int, ...]] = []
        dataset.id.chunk_iter(lambda at: found.append((at.byte_offset, at.size, at.filter_mask, *at.chunk_offset)))
        if found:
            yield _listed(found)
    elif root != _NO_ADDRESS:
        yield from _walk(root, dataset.ndim, storage, str(path))


def _listed(chunks: list[tuple[int, ...]]) -> Listed:
    table = np.array(chunks, np.uint64).astype(np.int64)
    return Listed(table[:, 3:], table[:, 0], table[:, 1], table[:, 2])


def _tree_address(dataset: Any, storage: Staged, file: str) -> int | None:
    """Where the root of the dataset's B-tree lies, or None if its index is not one that is read here."""
    properties = dataset.file.id.get_create_plist()
    superblock_version = storage.read(file, [0], 9)[8]
    # Only superblocks of version 0 are sure to have nodes of the default size.
    if properties.get_sizes() != (8, 8) or superblock_version != 0:
        return None
    header = h5py.h5g.get_objinfo(dataset.id).objno[0]
    version, size = struct.unpack("<B7xI4x", storage.read(file, [header], 16))
    if version != 1:
        return None
    messages = storage.read(file, [header + 16], size)
    while messages:
        kind, length = struct.unpack_from("<HH4x", messages)
        content, messages = messages[8 : 8 + length], messages[8 + length :]
        if kind == _LAYOUT_MESSAGE and tuple(content[:2]) == (_LAYOUT_VERSION, _CHUNKED):
            return int(struct.unpack_from("<3xq", content)[0])
    return None


def _walk(root: int, ndim: int, storage: Staged, file: str) -> Iterator[Listed]:
    """The entries of a tree's leaves. Each entry of a higher node leads to a node of the level below."""
    entry = np.dtype([("size", "<u4"), ("skipped", "<u4"), ("corner", "<i8", ndim + 1), ("address", "<i8")])
    head = [("signature", "S4"), ("kind", "u1"), ("level", "u1"), ("used", "<u2"), ("siblings", "<i8", 2)]
    node = np.dtype([*head, ("entries", entry, _MOST_ENTRIES)])

    def entries_at(level: int, addresses: Numbers) -> NDArray[np.void]:
        nodes = np.frombuffer(storage.read(file, addresses, node.itemsize), node)
        is_node = (nodes["signature"] == b"TREE") & (nodes["kind"] == _TREE_OF_CHUNKS) & (nodes["level"] == level)
        if not is_node.all() or (nodes["used"] > _MOST_ENTRIES).any():
            raise ValueError(_DAMAGED)
        return nodes["entries"][np.arange(_MOST_ENTRIES) < nodes["used"][:, None]]

    top_level = int(np.frombuffer(storage.read(file, [root], node.itemsize), node)["level"][0])
    addresses = np.array([root])
    with ThreadPoolExecutor(storage.in_flight) as pool:
        for level in range(top_level, -1, -1):
            n_tasks = max(min(len(addresses), storage.in_flight), len(addresses) // _NODES_IN_TASK)
            found = pool.map(functools.partial(entries_at, level), np.array_split(addresses, n_tasks))
            if level:
                addresses = np.concatenate([entries["address"] for entries in found])
                # Nodes that lead to the same ones would multiply with each level.
                if not len(addresses) or addresses.min() < 0 or len(np.unique(addresses)) < len(addresses):
                    raise ValueError(_DAMAGED)
        for entries in found:
            if entries["corner"][:, ndim].any():  # The place within a value, which is always 0.
                raise ValueError(_DAMAGED)
            sizes, skipped = entries["size"].astype(np.int64), entries["skipped"].astype(np.int64)
            yield Listed(entries["corner"][:, :ndim], entries["address"], sizes, skipped)
