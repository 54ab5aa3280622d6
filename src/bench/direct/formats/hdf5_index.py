"""List the chunks of an HDF5 dataset.

HDF5 walks a dataset's index one small read at a time, which for an atlas takes minutes on a disk and hours in a bucket.
So the usual kind of index, a B-tree of version 1, is read here, a whole level at once. Any other is left to HDF5.
The layouts are those of the HDF5 File Format Specification 3.0, sections III.A.1, IV.A.1 and IV.A.2.i.
"""

import functools
import struct
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np
from numpy.typing import NDArray

from bench.direct.kernels.gather import Numbers
from bench.direct.storage.base import Staged
from bench.direct.storage.bucket import plain_storage

_LAYOUT_MESSAGE, _LAYOUT_VERSION, _CHUNKED = 8, 3, 2
_MOST_ENTRIES = 64  # In a node, unless the file was created with another limit.
_TREE_OF_CHUNKS = 1
_NODES_IN_TASK = 32
_NO_ADDRESS = -1
_DAMAGED = "its index of chunks is damaged"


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
