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
from bench.cells.listing import remote_version
from bench.cells.remote import (
    FILES_AT_ONCE,
    HDF5_SUFFIXES,
    ZARR_MARKERS,
    file_system,
    is_folder,
    is_remote,
    is_web,
    relocated,
)

try:
    import hdf5plugin  # Importing it registers blosc and zstd. A machine without a network may lack it.
except ImportError:
    hdf5plugin = None

H5adCompressor: TypeAlias = Literal["none", "gzip", "lzf", "lz4", "zstd"]
Node: TypeAlias = Any  # A group or an array of h5py or zarr, whose interfaces agree in all that is used here.

# anndata 0.10 has it only under `experimental`.
read_elem = (anndata.io if hasattr(anndata, "io") else anndata.experimental).read_elem

_LEAST_ZARR = "3.1.4"
_REMOTE_BLOCK_BYTES, _REMOTE_TAIL_BYTES = 2**20, 2**21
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
    is_a_folder = is_folder(path)
    if is_remote(path) and path.suffix == ".zip" and not is_a_folder:
        raise InputError(f"{path} is zipped, and cannot be read where it lies. Download it, and give its path.")
    if is_a_folder or path.suffix == ".zip":
        if not has_zarr():
            raise InputError(
                f"{path} is a zarr, which needs zarr {_LEAST_ZARR} or later. "
                "Run `pip install --upgrade zarr anndata`, or save the file as .h5ad, which needs neither upgrade."
            )
        return zarr_files().open_root(relocated(path))
    return h5py.File(_remote_file(path) if is_remote(path) else path, "r")


def _remote_file(url: Any) -> Any:
    """A file is opened several times while an atlas is. So the blocks of recent ones are kept, until they change."""
    facts = file_system(url).info(url.path)
    version = remote_version(url, facts)
    opened = _opened if any(version) else _opened.__wrapped__
    return opened(file_system(url), url, facts["size"], str(version))


@functools.lru_cache(maxsize=2 * FILES_AT_ONCE)
def _opened(files: Any, url: Any, size: int, version: str) -> Any:
    if is_web(url):
        # A server that ignores a range sends the whole file, so only its start is taken.
        with files.open(url.path, "rb", block_size=0, headers={"Range": "bytes=0-0"}) as stream:
            if len(stream.read(2)) > 1:
                raise InputError(f"The server of {url} does not send parts of a file. Download it, and give its path.")
    # By default, fsspec would read 50 MB ahead at each seek.
    file = files.open(url.path, "rb", block_size=_REMOTE_BLOCK_BYTES, cache_type="blockcache")
    # h5py lets no other file be read while it waits for one. So fetch now the two ends, where anndata puts the tables.
    for start in (0, *range(max(0, size - _REMOTE_TAIL_BYTES), size, _REMOTE_BLOCK_BYTES), max(0, size - 1)):
        file.seek(start)
        file.read(1)
    return file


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
