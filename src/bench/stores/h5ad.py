"""Ordinary .h5ad files."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import ClassVar

from bench.cells.groups import H5adCompressor
from bench.cells.source import Source
from bench.config import Positive
from bench.datasets.base import Outline
from bench.stores.base import AnnDataStore
from bench.stores.contents import in_order
from bench.system.console import Advance
from bench.writers.anndata import ATLAS_CHUNK_VALUES, write_h5ad


@dataclass(frozen=True)
class H5ad(AnnDataStore):
    chunk_size: Positive | None = None
    compressor: H5adCompressor | None = None

    format: ClassVar[str] = "h5ad"
    requires: ClassVar[tuple[str, ...]] = ("h5py",)

    @property
    def version(self) -> int:  # type: ignore[override]
        return 2 if self._has_atlas_chunks else 1

    @property
    def _has_atlas_chunks(self) -> bool:
        return self.compressor == "gzip" and self.chunk_size is None

    def row_bytes(self, outline: Outline) -> int:
        if self.compressor in (None, "none"):
            return outline.row_bytes
        return outline.row_bytes // 2  # Compression is taken to halve the size.

    def write(self, source: Source, columns: Sequence[str], folder: Path, advance: Advance) -> list[Path]:
        settings = {name: value for name, value in asdict(self).items() if value is not None}
        if self._has_atlas_chunks:
            settings["chunk_size"] = max(1, round(ATLAS_CHUNK_VALUES / max(1, source.values_per_row)))
        paths = []
        for index, content in enumerate(in_order(source, columns, advance)):
            paths.append(folder / f"part{index}.h5ad")
            write_h5ad(paths[-1], content, **settings)
        return paths
