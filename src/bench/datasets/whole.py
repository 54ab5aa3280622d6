"""What is known of the whole from which `dataset.n_obs` or `dataset.n_files` takes a sample."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import h5py

from bench.cells.anndata_source import AnnDataSource
from bench.cells.filters import filter_numbers
from bench.cells.groups import chunk_rows, is_array, open_group
from bench.cells.listing import size_on_disk
from bench.cells.part import Part, reading
from bench.datasets.outline import Whole

# The value of `store.compressor` that stands for each of HDF5's filters, and for each of zarr's codecs.
_HDF5_COMPRESSORS = {1: "gzip", 32000: "lzf", 32001: "lz4", 32015: "zstd"}
_ZARR_COMPRESSORS = {"gzip": "gzip", "zlib": "gzip", "blosc": "lz4", "zstd": "zstd"}


def whole_of(sample: AnnDataSource, paths: Sequence[Path], formats: tuple[str, ...]) -> Whole | None:
    """`paths` are all the files, and `formats` those of the sample's files. None if the sample has all their rows."""
    n_obs = rows_of_all(paths, sample.paths, sum(part.n_obs for part in sample.parts))
    if n_obs == sample.shape[0]:
        return None
    if sample.genes_differ:
        formats = ()
    return Whole(n_obs, formats, _store_settings(sample.parts[0]) if formats else {})


def rows_of_all(paths: Sequence[Path], read: Sequence[Path], rows_in_read: int) -> int:
    """The files after those that were `read` are not opened. Their rows are estimated from their size."""
    unread = paths[paths.index(read[-1]) + 1 :]
    return rows_in_read + (round(rows_in_read * size_on_disk(unread) / size_on_disk(read)) if unread else 0)


def _store_settings(part: Part) -> dict[str, Any]:
    """The settings that write a store with the file's compression and chunks. An uncompressed .h5ad needs none."""
    with reading(part.path):
        matrix = open_group(part.path)[part.key]
        values = matrix if is_array(matrix) else matrix["data"]
        if isinstance(values, h5py.Dataset):
            names = [_HDF5_COMPRESSORS.get(number) for number in filter_numbers(values)]
        else:
            codecs = [getattr(codec, "codec_id", None) or codec.to_dict()["name"] for codec in values.compressors]
            names = [_ZARR_COMPRESSORS.get(codec) for codec in codecs] or ["none"]
        compressor = next(filter(None, names), None)
        if compressor is None:
            return {}
        rows = chunk_rows(values) * part.n_obs / max(1, values.shape[0])
    return {"compressor": compressor, "chunk_size": max(1, round(rows))}
