"""Ordinary .h5ad files whose arrays are contiguous, and as narrow as their values allow."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar

from bench.cells.source import Source
from bench.stores.base import AnnDataStore
from bench.stores.contents import in_order, survey
from bench.system.console import Advance
from bench.writers.anndata import write_contiguous_h5ad


@dataclass(frozen=True)
class H5adCompact(AnnDataStore):
    format: ClassVar[str] = "h5ad_compact"
    requires: ClassVar[tuple[str, ...]] = ("h5py",)

    def write(self, source: Source, columns: Sequence[str], folder: Path, advance: Advance) -> list[Path]:
        values = survey(source)
        paths = []
        for index, content in enumerate(in_order(source, columns, advance)):
            paths.append(folder / f"part{index}.h5ad")
            n_values = int(values.row_lengths[content.rows].sum(dtype=int))
            write_contiguous_h5ad(paths[-1], replace(content, dtype=values.dtype), n_values)
        return paths
