"""A cellstream archive in the layout that compresses each row by itself."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np
import pandas as pd

from bench.cells.batch import Batch
from bench.cells.source import Source
from bench.contracts import Stored
from bench.stores.base import Read, Store
from bench.stores.contents import csr_pieces, survey, write_labels
from bench.system.console import Advance

_VALUES_IN_A_BLOCK = 2**24  # What the writer encodes at once.


@dataclass(frozen=True)
class Cellstream(Store):
    """It needs the room of the rows in memory: the archive is far smaller, but the writer stages them beside it."""

    format: ClassVar[str] = "cellstream"
    requires: ClassVar[tuple[str, ...]] = ("cellstream",)
    extra: ClassVar[str] = "cellstream"

    def write(self, source: Source, columns: Sequence[str], folder: Path, advance: Advance) -> list[Path]:
        from cellstream.cell.archive_writer import CellArchiveWriter

        # cellstream picks its codec by this type.
        dtype = np.uint32 if np.can_cast(survey(source).dtype, np.uint32) else np.float32
        path = folder / "cells.csad"
        n_obs, n_vars = source.shape
        with CellArchiveWriter(path, n_vars=n_vars, value_dtype=dtype, encode_block_nnz=_VALUES_IN_A_BLOCK) as writer:
            for _, block in csr_pieces(source, dtype, advance):
                writer.add_block(block)
            writer.finalize(obs=pd.DataFrame(index=range(n_obs)), var=pd.DataFrame(index=list(source.genes)))
        return [path, write_labels(source, columns, folder)]

    @contextmanager
    def reader(self, stored: Stored) -> Iterator[Read]:
        import cellstream

        def read(start: int, stop: int) -> Batch:
            rows = np.arange(start, stop)
            return Batch(archive.gather_rows(rows), rows)

        with closing(cellstream.open(stored.paths[0])) as archive:
            yield read
