"""Sharded zarr, in the source's order or as annbatch's pre-shuffled collection."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import zarr

from bench.cells.errors import InputError
from bench.cells.groups import COLLECTION_ATTRS, ROW_COLUMN
from bench.cells.source import Source
from bench.config import Positive
from bench.datasets.base import Outline
from bench.stores.base import AnnDataStore
from bench.stores.contents import in_order, shuffled
from bench.system.console import Advance
from bench.writers.anndata import Content, ZarrCompressor, write_zarr

_CHUNK_ROWS = 64
_SHARD_BYTES = 2**28


@dataclass(frozen=True)
class Zarr(AnnDataStore):
    chunk_size: Positive | None = None
    shard_size: Positive | None = None
    compressor: ZarrCompressor | None = None

    format: ClassVar[str] = "zarr"
    requires: ClassVar[tuple[str, ...]] = ("zarr", "zarrs")

    def __post_init__(self) -> None:
        chunk = self.chunk_size or _CHUNK_ROWS
        if self.shard_size and self.shard_size % chunk:
            raise InputError(
                f"store.shard_size={self.shard_size} should be a multiple of store.chunk_size={chunk}, "
                f"such as {math.ceil(self.shard_size / chunk) * chunk}."
            )

    def row_bytes(self, outline: Outline) -> int:
        if self.compressor == "none":
            return outline.row_bytes
        return outline.row_bytes // 2  # Compression is taken to halve the size.

    def write(self, source: Source, columns: Sequence[str], folder: Path, advance: Advance) -> list[Path]:
        return self._write(in_order(source, columns, advance), source, folder, "part{}.zarr")

    def _write(self, contents: Iterable[Content], source: Source, folder: Path, name_pattern: str) -> list[Path]:
        shard_size = self.shard_size or _SHARD_BYTES // source.row_bytes
        paths = []
        for index, content in enumerate(contents):
            paths.append(folder / name_pattern.format(index))
            write_zarr(paths[-1], content, self.chunk_size or _CHUNK_ROWS, shard_size, self.compressor or "lz4")
        return paths


@dataclass(frozen=True)
class ZarrShuffled(Zarr):
    """annbatch's pre-shuffled collection.

    annbatch's own writer, `DatasetCollection.add_adatas`, would hold several copies of a whole file in memory.
    """

    format: ClassVar[str] = "zarr_shuffled"
    row_column: ClassVar[str | None] = ROW_COLUMN
    stands_in_for: ClassVar[str] = "annbatch"

    def write(self, source: Source, columns: Sequence[str], folder: Path, advance: Advance) -> list[Path]:
        collection = folder / "collection.zarr"
        zarr.open_group(collection, mode="w", zarr_format=3, attributes=COLLECTION_ATTRS)
        return self._write(shuffled(source, columns, advance), source, collection, "dataset_{}")
