"""Open an .h5ad, a .zarr folder or a zipped .zarr, read-only, as a group, with the filters that HDF5 needs."""

import functools
import importlib
import importlib.metadata
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, TypeAlias

import anndata
import h5py
from packaging.version import Version

from bench.cells.errors import InputError
from bench.cells.remote import HDF5_SUFFIXES, ZARR_MARKERS, is_folder, is_remote, is_web, locate

try:
    import hdf5plugin  # Importing it registers blosc and zstd. A machine without a network may lack it.
except ImportError:
    hdf5plugin = None

H5adCompressor: TypeAlias = Literal["none", "gzip", "lzf", "lz4", "zstd"]
Node: TypeAlias = Any  # A group or an array of h5py or zarr, whose interfaces agree in all that is used here.

# anndata 0.10 has it only under `experimental`.
read_elem = (anndata.io if hasattr(anndata, "io") else anndata.experimental).read_elem

_LEAST_ZARR = "3.1.4"
_REMOTE_BLOCK_BYTES = 2**20
# The attributes that mark a zarr group as an annbatch collection.
COLLECTION_ATTRS = {"encoding-type": "annbatch-preshuffled", "encoding-version": "0.1.0"}
# The attribute that marks a `zarr_compact`, whose rows are shuffled. anndata drops it when it writes the file anew.
SHUFFLED_ATTR = "loaderbench-shuffled"
ROW_COLUMN = "source_row"  # The column of obs in which a shuffled store keeps each row's number in its source.


def is_zarr_folder(path: Path) -> bool:
    return is_folder(path) and any((path / marker).is_file() for marker in ZARR_MARKERS)


def may_be_zarr(path: Path) -> bool:
    """This makes no request, so a URL goes by its ending."""
    return path.suffix not in HDF5_SUFFIXES if is_remote(path) else path.is_dir() or path.suffix == ".zip"


@functools.cache
def has_zarr() -> bool:
    """Whether one is installed that is new enough."""
    installed = next(iter(importlib.metadata.distributions(name="zarr")), None)
    return installed is not None and Version(installed.version) >= Version(_LEAST_ZARR)


def zarr_files() -> Any:
    """The module `zarr_files`, for a caller that has a zarr file or array."""
    return importlib.import_module("bench.cells.zarr_files")


def open_group(path: Path) -> Node:
    """The root group. An HDF5 file closes when the last of its nodes is released."""
    # A URL is located anew, since a file system's connections do not survive a fork.
    located: Any = locate(str(path)) if is_remote(path) else path
    is_a_folder = is_folder(located)
    if is_remote(path) and path.suffix == ".zip" and not is_a_folder:
        raise InputError(f"{path} is zipped, and cannot be read where it lies. Download it, and give its path.")
    if is_a_folder or path.suffix == ".zip":
        if not has_zarr():
            raise InputError(
                f"{path} is a zarr, which needs zarr {_LEAST_ZARR} or later. "
                "Run `pip install --upgrade zarr anndata`, or save the file as .h5ad, which needs neither upgrade."
            )
        return zarr_files().open_root(located)
    if not is_remote(path):
        return h5py.File(path, "r")
    if is_web(path):
        _check_ranges(located)
    # fsspec would read 50 MB ahead at each seek.
    return h5py.File(located.fs.open(located.path, "rb", block_size=_REMOTE_BLOCK_BYTES, cache_type="blockcache"), "r")


def _check_ranges(url: Any) -> None:
    """A server that ignores a range sends the whole file, so only its start is taken."""
    with url.fs.open(url.path, "rb", block_size=0, headers={"Range": "bytes=0-0"}) as stream:
        if len(stream.read(2)) > 1:
            raise InputError(f"The server of {url} does not send parts of a file. Download it, and give its path.")


def is_array(node: Node) -> bool:
    return isinstance(node, h5py.Dataset) or is_zarr_array(node)


def is_zarr_array(node: Node) -> bool:
    return hasattr(node, "async_array")


def chunk_rows(array: Node) -> int:
    """The length of an array's chunks along its first axis. On a rectilinear grid it is that of the longest."""
    return int(max(array.read_chunk_sizes[0], default=1) if _is_rectilinear(array) else array.chunks[0])


def _is_rectilinear(array: Node) -> bool:
    is_version_3 = is_zarr_array(array) and array.metadata.zarr_format == 3
    return is_version_3 and not hasattr(array.metadata.chunk_grid, "chunk_shape")


def trips_zarrs(array: Node) -> bool:
    """zarrs 0.2 raises on Fortran's order, on a rectilinear grid, and on blosc after another compressor."""
    if not is_zarr_array(array):
        return False
    compressors = [codec for codec in array.compressors if type(codec).__name__ != "Crc32cCodec"]
    return len(compressors) > 1 or (array.ndim > 1 and array.order == "F") or _is_rectilinear(array)


def readable(array: Node, *, checked: bool = False) -> Node:
    """The array, opened anew with zarr's own pipeline if the process uses zarrs and the array would trip it.

    `checked` asks for that in any case, since zarrs 0.2 skips the checksum of a chunk that it reads in part.
    """
    return (
        zarr_files().with_python_pipeline(array) if trips_zarrs(array) or (checked and is_zarr_array(array)) else array
    )


def text_attr(node: Node, name: str) -> str | None:
    """An attribute as text, even if it was stored as bytes, or None if it is absent."""
    value = node.attrs.get(name)
    return value.decode() if isinstance(value, bytes) else value


def compression_options(compressor: H5adCompressor) -> Mapping[str, Any]:
    """The keyword arguments that make h5py's `create_dataset` use this compressor."""
    if compressor in ("none", "gzip", "lzf"):
        return {"compression": None if compressor == "none" else compressor}
    if hdf5plugin is None:
        raise InputError(f"store.compressor={compressor} needs hdf5plugin. Run `pip install hdf5plugin`, or use gzip.")
    options: Mapping[str, Any] = hdf5plugin.Zstd() if compressor == "zstd" else hdf5plugin.Blosc(cname="lz4", clevel=3)
    return options


def filter_numbers(dataset: h5py.Dataset) -> list[int]:
    """HDF5's numbers for the filters that a dataset was written through, in order."""
    properties = dataset.id.get_create_plist()
    return [properties.get_filter(index)[0] for index in range(properties.get_nfilters())]


def check_filters(file: h5py.File, name: object) -> None:
    """Raise if the file needs a filter that is not installed. HDF5's own error reads as if the file were damaged."""

    def missing_filter(_: str, node: Any) -> int | None:
        if isinstance(node, h5py.Dataset):
            for number in filter_numbers(node):
                if not h5py.h5z.filter_avail(number):
                    return number
        return None

    if hdf5plugin is None and (number := file.visititems(missing_filter)):
        raise InputError(f"{name} is compressed with HDF5's filter {number}. To read it, run: pip install hdf5plugin")
