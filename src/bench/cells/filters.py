"""HDF5's compression filters. blosc and zstd come from hdf5plugin, which a machine without a network may lack."""

from collections.abc import Mapping
from typing import Any, Literal, TypeAlias

import h5py

from bench.cells.errors import InputError

try:
    import hdf5plugin  # Importing it registers its filters.
except ImportError:
    hdf5plugin = None

H5adCompressor: TypeAlias = Literal["none", "gzip", "lzf", "lz4", "zstd"]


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
