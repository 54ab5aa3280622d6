"""Open an .h5ad, a .zarr folder or a zipped .zarr, read-only, as a group."""

import posixpath
import zipfile
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import h5py
import zarr

from bench.cells import filters  # noqa: F401 (registers blosc and zstd with HDF5)
from bench.cells.errors import InputError
from bench.cells.remote import ZARR_MARKERS, is_folder, is_remote, is_web, locate

type Node = Any  # A group or an array of h5py or zarr, whose interfaces agree in all that is used here.

_REMOTE_BLOCK_BYTES = 2**20
# The attributes that mark a zarr group as an annbatch collection.
COLLECTION_ATTRS = {"encoding-type": "annbatch-preshuffled", "encoding-version": "0.1.0"}
# The attribute that marks a `zarr_compact`, whose rows are shuffled. anndata drops it when it writes the file anew.
SHUFFLED_ATTR = "loaderbench-shuffled"
ROW_COLUMN = "source_row"  # The column of obs in which a shuffled store keeps each row's number in its source.

PYTHON_PIPELINE = {"codec_pipeline.path": "zarr.core.codec_pipeline.BatchedCodecPipeline"}
RECTILINEAR_CHUNKS = {"array.rectilinear_chunks": True}


class _WebStore(zarr.storage.FsspecStore):  # type: ignore[misc]
    """A group on a server without index pages lists no members, but gives those that are asked for by name."""

    async def list_dir(self, prefix: str) -> AsyncIterator[str]:
        if await self.fs._exists(f"{self.path}/{prefix}"):
            async for name in super().list_dir(prefix):
                yield name


def is_zarr_folder(path: Path) -> bool:
    return is_folder(path) and any((path / marker).is_file() for marker in ZARR_MARKERS)


def open_group(path: Path) -> Node:
    """The root group. An HDF5 file closes when the last of its nodes is released."""
    if is_remote(path):
        return _open_remote(path)
    if path.is_dir():
        return zarr.open_group(path, mode="r")
    if path.suffix != ".zip":
        return h5py.File(path, "r")
    with zipfile.ZipFile(path) as archive:
        markers = [name for name in archive.namelist() if posixpath.basename(name) in ZARR_MARKERS]
    # `zip -r` puts the store in a folder inside the archive. The root is the outermost folder with a marker.
    inside = min(map(posixpath.dirname, markers), key=len, default="")
    return zarr.open_group(zarr.storage.ZipStore(path, mode="r"), path=inside, mode="r")


def _open_remote(url: Path) -> Node:
    path: Any = locate(str(url))  # Anew, since a file system's connections do not survive a fork.
    if is_folder(path) and is_web(path):
        return zarr.open_group(_WebStore.from_url(str(path), read_only=True), mode="r")
    if is_folder(path):
        return zarr.open_group(str(path), mode="r", storage_options=dict(path.storage_options) or None)
    if path.suffix == ".zip":
        raise InputError(f"{path} is zipped, and cannot be read where it lies. Download it, and give its path.")
    if is_web(path):
        _check_ranges(path)
    # fsspec would read 50 MB ahead at each seek.
    return h5py.File(path.fs.open(path.path, "rb", block_size=_REMOTE_BLOCK_BYTES, cache_type="blockcache"), "r")


def _check_ranges(url: Any) -> None:
    """A server that ignores a range sends the whole file, so only its start is taken."""
    with url.fs.open(url.path, "rb", block_size=0, headers={"Range": "bytes=0-0"}) as stream:
        if len(stream.read(2)) > 1:
            raise InputError(f"The server of {url} does not send parts of a file. Download it, and give its path.")


def is_array(node: Node) -> bool:
    return isinstance(node, h5py.Dataset | zarr.Array)


def chunk_rows(array: Node) -> int:
    """The length of an array's chunks along its first axis. On a rectilinear grid it is that of the longest."""
    return int(max(array.read_chunk_sizes[0], default=1) if _is_rectilinear(array) else array.chunks[0])


def _is_rectilinear(array: Node) -> bool:
    is_version_3 = isinstance(array, zarr.Array) and array.metadata.zarr_format == 3
    return is_version_3 and not hasattr(array.metadata.chunk_grid, "chunk_shape")


def trips_zarrs(array: Node) -> bool:
    """zarrs 0.2 raises on Fortran's order, on a rectilinear grid, and on blosc after another compressor."""
    if not isinstance(array, zarr.Array):
        return False
    return len(array.compressors) > 1 or (array.ndim > 1 and array.order == "F") or _is_rectilinear(array)


def readable(array: Node) -> Node:
    """The array, opened anew with zarr's own pipeline if the process uses zarrs and the array would trip it."""
    if not trips_zarrs(array) or not zarr.config.get("codec_pipeline.path").startswith("zarrs."):
        return array
    with zarr.config.set(PYTHON_PIPELINE):
        return zarr.open_array(array.store, path=array.path, mode="r")


def text_attr(node: Node, name: str) -> str | None:
    """An attribute as text, even if it was stored as bytes, or None if it is absent."""
    value = node.attrs.get(name)
    return value.decode() if isinstance(value, bytes) else value
