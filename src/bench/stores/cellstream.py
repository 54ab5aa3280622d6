"""A cellstream archive in the layout that compresses each row by itself."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np
import pandas as pd

from bench.console import Advance
from bench.contracts import Batch, Stored
from bench.datasets.source import Outline, Source
from bench.stores.base import Read, Store
from bench.stores.library_formats import csr_pieces, write_labels
from bench.stores.survey import survey


@dataclass(frozen=True)
class Cellstream(Store):
    format: ClassVar[str] = "cellstream"
    requires: ClassVar[tuple[str, ...]] = ("cellstream",)
    extra: ClassVar[str] = "cellstream"

    def row_bytes(self, outline: Outline) -> int:
        return outline.row_bytes  # Far less in the end, but it is staged beside itself.

    def write(self, source: Source, columns: Sequence[str], folder: Path, advance: Advance) -> list[Path]:
        from cellstream.cell.archive_writer import CellArchiveWriter

        dtype = np.uint32 if np.can_cast(survey(source).dtype, np.uint32) else np.float32  # It picks the codec.
        path, (n_obs, n_vars) = folder / "cells.csad", source.shape
        with CellArchiveWriter(path, n_vars=n_vars, value_dtype=dtype, encode_block_nnz=2**24) as writer:
            for _, block in csr_pieces(source, dtype, advance):
                writer.add_block(block)
            writer.finalize(obs=pd.DataFrame(index=range(n_obs)), var=pd.DataFrame(index=list(source.genes)))
        return [path, write_labels(source, columns, folder)]

    @contextmanager
    def reader(self, stored: Stored) -> Iterator[Read]:
        import cellstream

        with closing(cellstream.open(stored.paths[0])) as archive:
            yield lambda start, stop: Batch(archive.gather_rows(rows := np.arange(start, stop)), rows)
