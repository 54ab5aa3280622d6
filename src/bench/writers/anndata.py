"""Write an AnnData file from a stream of row blocks, holding no more than a shard of it."""

import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import anndata
import h5py
import numpy as np
import pandas as pd
import zarr
from numpy.typing import NDArray

from bench.cells.groups import H5adCompressor, Node, compression_options
from bench.cells.matrix import Block, Rows

type ZarrCompressor = Literal["none", "gzip", "lz4", "zstd"]
# Creates an array to fill, from its path, the shape of one item, and its dtype.
# An item is a whole row of a dense matrix, and a single value or index of a sparse one.
type _Create = Callable[[str, tuple[int, ...], np.dtype[Any]], Node]

ATLAS_CHUNK_VALUES = 76_905  # h5py sizes chunks by the array. These are what it gives a plate of 7 million cells.
_ITEM_BYTES, _SPARE_BYTES = 80, 2**20  # For the name and the offset of a row or a gene, and for all else.


@dataclass(frozen=True)
class Content:
    """One file's worth of data. `values_per_row` is the mean number of non-zeros, or None if the blocks are dense."""

    blocks: Iterable[Block]
    rows: Rows
    columns: Mapping[str, Any]
    genes: Sequence[str]
    dtype: np.dtype[Any]
    values_per_row: float | None

    def items_in(self, n_rows: int) -> int:
        """The length of a chunk that holds about this many rows."""
        return max(1, round(n_rows * (1 if self.values_per_row is None else self.values_per_row)))


def write_h5ad(path: Path, content: Content, chunk_size: int = 16, compressor: H5adCompressor = "none") -> None:
    """Write an .h5ad in chunks of `chunk_size` rows. The default chunks are about as large as those of anndata."""
    compression = compression_options(compressor)
    # Without a chunk cache, a full disk fails the write. With one it fails the close, after which HDF5 2.0 crashes.
    with h5py.File(path, "w", rdcc_nbytes=0) as root:

        def create(name: str, item_shape: tuple[int, ...], dtype: np.dtype[Any]) -> Node:
            chunk = content.items_in(min(chunk_size, len(content.rows)))
            return root.create_dataset(
                name, (0, *item_shape), dtype, chunks=(chunk, *item_shape), maxshape=(None, *item_shape), **compression
            )

        _write(root, content, create, np.dtype(np.int32))


def write_contiguous_h5ad(path: Path, content: Content, n_values: int) -> None:
    """Write an .h5ad without chunks, and with the narrowest type of index.

    Such arrays cannot grow, so `n_values`, the number of stored values, must be known beforehand.
    """
    with h5py.File(path, "w", alignment_threshold=2**16, alignment_interval=2**12) as root:

        def create(name: str, item_shape: tuple[int, ...], dtype: np.dtype[Any]) -> Node:
            return root.create_dataset(name, (len(content.rows), *item_shape) if item_shape else (n_values,), dtype)

        _write(root, content, create, np.min_scalar_type(len(content.genes) - 1))


def write_zarr(path: Path, content: Content, chunk_size: int, shard_size: int, compressor: ZarrCompressor) -> None:
    """Write sharded zarr v3 as annbatch lays it out, with the narrowest type of index. Both sizes are in rows."""
    codecs = {
        "none": None,
        "gzip": zarr.codecs.GzipCodec(level=4),
        "lz4": zarr.codecs.BloscCodec(cname="lz4", clevel=3, shuffle="shuffle"),
        "zstd": zarr.codecs.ZstdCodec(level=3),
    }
    root = zarr.open_group(path, mode="w", zarr_format=3)
    chunk_size = min(chunk_size, len(content.rows))
    chunks_per_shard = max(1, min(shard_size, len(content.rows)) // chunk_size)
    chunk = content.items_in(chunk_size)
    create = partial(create_sharded, root, chunk=chunk, chunks_per_shard=chunks_per_shard, codec=codecs[compressor])
    _write(root, content, create, np.min_scalar_type(len(content.genes)))


def create_sharded(
    group: Node, name: str, item: tuple[int, ...], dtype: Any, *, chunk: int, chunks_per_shard: int, codec: Any
) -> Node:
    """An empty zarr array that grows by items of this shape."""
    chunks, shards = (chunk, *item), (chunk * chunks_per_shard, *item)
    return group.create_array(name, shape=(0, *item), dtype=dtype, chunks=chunks, shards=shards, compressors=codec)


def mark(node: Node, encoding: str) -> None:
    """Tell anndata what a group or an array holds."""
    version = "0.2.0" if encoding in ("array", "string-array", "categorical", "dataframe") else "0.1.0"
    node.attrs.update({"encoding-type": encoding, "encoding-version": version})


def _write(root: Node, content: Content, create: _Create, index_dtype: np.dtype[Any]) -> None:
    mark(root, "anndata")
    sparse = content.values_per_row is not None
    if sparse:
        mark(root.require_group("X"), "csr_matrix")
        root["X"].attrs["shape"] = [len(content.rows), len(content.genes)]
        arrays = [Appender(create("X/data", (), content.dtype)), Appender(create("X/indices", (), index_dtype))]
    else:
        arrays = [Appender(create("X", (len(content.genes),), content.dtype))]
        mark(root["X"], "array")
    row_lengths = [np.zeros(1, np.int64)]
    for block in content.blocks:
        for array, values in zip(arrays, (block.data, block.indices) if sparse else (block,), strict=True):
            array.append(values)
        if sparse:
            row_lengths.append(np.diff(block.indptr))
    for array in arrays:
        array.flush()
    if isinstance(root, h5py.File):
        _check_room_for_the_rest(Path(root.filename), content)
    if sparse:
        anndata.io.write_elem(root["X"], "indptr", np.cumsum(np.concatenate(row_lengths)))
    # Rows are named by their number: the names in the source would cost more memory than they are worth here.
    names = pd.Index(content.rows.astype(str), dtype=object)
    _write_obs(root, pd.DataFrame(content.columns, index=names))
    anndata.io.write_elem(root, "var", pd.DataFrame(index=pd.Index(content.genes, dtype=object)))


def _write_obs(root: Node, obs: pd.DataFrame) -> None:
    """anndata 0.13 refuses a name such as CD4/CD8. It reads one as its earlier versions wrote it, in nested groups."""
    nested = [name for name in obs.columns if "/" in name]
    anndata.io.write_elem(root, "obs", obs.drop(columns=nested))
    for name in nested:
        group, _, last = name.rpartition("/")
        anndata.io.write_elem(root["obs"].require_group(group), last, obs[name].array)
        root["obs"].attrs["column-order"] = list(obs.columns)


def _check_room_for_the_rest(path: Path, content: Content) -> None:
    """Raise what the disk, a quota or a limit on a file's size would, once `X` is written.

    HDF5 2.0 writes small arrays only as it closes them, and crashes later if that fails.
    """
    n_bytes = (
        _SPARE_BYTES + _ITEM_BYTES * len(content.genes) + (_ITEM_BYTES + 4 * len(content.columns)) * len(content.rows)
    )
    with tempfile.TemporaryFile(dir=path.parent) as probe:
        probe.seek(path.stat().st_size)
        probe.write(bytes(n_bytes))


class Appender:
    """Fills or grows an array by whole shards or chunks, since writing part of one means reading it back."""

    def __init__(self, array: Node) -> None:
        self._array = array
        unit_shape = getattr(array, "shards", None) or array.chunks
        self._unit = unit_shape[0] if unit_shape else 1
        self._held: list[NDArray[Any]] = []
        self._n_held = self._n_written = 0

    def append(self, values: NDArray[Any]) -> None:
        self._held.append(values.astype(self._array.dtype, copy=False))
        self._n_held += len(values)
        if self._n_held >= self._unit:
            self.flush(keep=self._n_held % self._unit)

    def flush(self, keep: int = 0) -> None:
        """Write all that is held but the last `keep` items."""
        if not self._n_held:
            return
        values = np.concatenate(self._held) if len(self._held) > 1 else self._held[0]
        start, count = self._n_written, self._n_held - keep
        self._n_written += count
        if self._n_written > self._array.shape[0]:
            self._array.resize((self._n_written, *values.shape[1:]))
        self._array[start : self._n_written] = values[:count]
        self._held = [values[count:].copy()]
        self._n_held = keep
