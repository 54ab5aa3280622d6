"""HDF5's compression filters. blosc and zstd come from hdf5plugin, which a machine without a network may lack."""

from collections.abc import Mapping
from typing import Any, Literal

import h5py

from bench.contracts import InputError

try:
    import hdf5plugin  # Importing it registers its filters.
except ImportError:
    hdf5plugin = None

type H5adCompressor = Literal["none", "gzip", "lzf", "lz4", "zstd"]


def compression_options(compressor: H5adCompressor) -> Mapping[str, Any]:
    """For h5py's `create_dataset`."""
    if compressor in ("none", "gzip", "lzf"):
        return {"compression": None if compressor == "none" else compressor}
    if hdf5plugin is None:
        raise InputError(f"store.compressor={compressor} needs hdf5plugin. Run `pip install hdf5plugin`, or use gzip.")
    options: Mapping[str, Any] = hdf5plugin.Zstd() if compressor == "zstd" else hdf5plugin.Blosc(cname="lz4", clevel=3)
    return options


def check_filters(file: h5py.File, name: object) -> None:
    """Raise if the file needs a filter that is not installed. HDF5's own error reads as if the file were damaged."""

    def missing_filter(_: str, node: Any) -> int | None:
        if not isinstance(node, h5py.Dataset):
            return None
        layout = node.id.get_create_plist()
        numbers = (layout.get_filter(index)[0] for index in range(layout.get_nfilters()))
        return next((number for number in numbers if not h5py.h5z.filter_avail(number)), None)

    if hdf5plugin is None and (number := file.visititems(missing_filter)):
        raise InputError(f"{name} is compressed with HDF5's filter {number}. To read it, run: pip install hdf5plugin")
