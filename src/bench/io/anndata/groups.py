"""Open an .h5ad, a .zarr folder or a zipped .zarr, read-only, as a group."""

import posixpath
import zipfile
from pathlib import Path
from typing import Any

import h5py
import zarr

from bench.contracts import InputError
from bench.io.anndata import filters  # noqa: F401 (registers blosc and zstd with HDF5)
from bench.io.remote import is_remote, locate

type Node = Any  # A group or an array of h5py or zarr, whose interfaces agree in all that is used here.

_REMOTE_BLOCK_BYTES = 2**20
ZARR_MARKERS = ("zarr.json", ".zgroup")
# The attributes that mark a zarr group as an annbatch collection.
COLLECTION_ATTRS = {"encoding-type": "annbatch-preshuffled", "encoding-version": "0.1.0"}
# The attribute that marks a `zarr_compact`, whose rows are shuffled. anndata drops it when it writes the file anew.
SHUFFLED_ATTR = "loaderbench-shuffled"
ROW_COLUMN = "source_row"  # The column of obs in which a shuffled store keeps each row's number in its source.

# The Rust pipeline is several times faster on local disks, and hands back to Python what it cannot read.
zarr.config.set({"codec_pipeline.path": "zarrs.ZarrsCodecPipeline"})


def is_zarr_folder(path: Path) -> bool:
    return any((path / marker).is_file() for marker in ZARR_MARKERS)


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
    if path.is_dir():
        return zarr.open_group(str(path), mode="r")
    if path.suffix == ".zip":
        raise InputError(f"{path} is zipped, and cannot be read where it lies. Download it, and give its path.")
    # fsspec would read 50 MB ahead at each seek.
    return h5py.File(path.fs.open(path.path, "rb", block_size=_REMOTE_BLOCK_BYTES, cache_type="blockcache"), "r")


def is_array(node: Node) -> bool:
    return isinstance(node, h5py.Dataset | zarr.Array)


def text_attr(node: Node, name: str) -> str | None:
    """An attribute as text, even if it was stored as bytes, or None if it is absent."""
    value = node.attrs.get(name)
    return value.decode() if isinstance(value, bytes) else value
