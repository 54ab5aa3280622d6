"""Open an .h5ad, a .zarr folder or a zipped .zarr, read-only, as a group."""

import zipfile
from pathlib import Path
from typing import Any

import h5py
import hdf5plugin  # noqa: F401 (registers the blosc, zstd and lz4 filters)
import zarr

type Node = Any  # A group or an array of h5py or zarr, whose interfaces agree in all that is used here.

ZARR_MARKERS = ("zarr.json", ".zgroup")
COLLECTION_ATTRS = {"encoding-type": "annbatch-preshuffled", "encoding-version": "0.1.0"}

# The Rust pipeline is several times faster on local disks, and hands back to Python what it cannot read.
zarr.config.set({"codec_pipeline.path": "zarrs.ZarrsCodecPipeline"})


def is_zarr_folder(path: Path) -> bool:
    return any((path / marker).is_file() for marker in ZARR_MARKERS)


def open_group(path: Path) -> Node:
    """The root group. An HDF5 file closes when the last of its nodes is released."""
    if path.is_dir():
        return zarr.open_group(path, mode="r")
    if path.suffix != ".zip":
        return h5py.File(path, "r")
    with zipfile.ZipFile(path) as archive:
        markers = [name for name in archive.namelist() if name.rpartition("/")[2] in ZARR_MARKERS]
    # `zip -r` puts the store in a folder inside the archive.
    inside = min((name.rpartition("/")[0] for name in markers), key=len, default="")
    return zarr.open_group(zarr.storage.ZipStore(path, mode="r"), path=inside, mode="r")


def is_array(node: Node) -> bool:
    return isinstance(node, h5py.Dataset | zarr.Array)


def text_attr(node: Node, name: str) -> str | None:
    value = node.attrs.get(name)
    return value.decode() if isinstance(value, bytes) else value
