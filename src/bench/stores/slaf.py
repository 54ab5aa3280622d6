"""SLAF: a Lance table with a record for each stored value."""

import io
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import scipy.sparse as sp

from bench.cells.batch import Batch
from bench.cells.source import Source
from bench.config import Positive
from bench.contracts import Stored
from bench.datasets.base import Outline
from bench.stores.base import Read, Store
from bench.stores.contents import as_one_h5ad, row_bytes_with_h5ad, survey, write_labels
from bench.system.console import Advance

COLUMNS = ("cell_integer_id", "gene_integer_id", "value")


@dataclass(frozen=True)
class Slaf(Store):
    chunk_size: Positive = 5000

    format: ClassVar[str] = "slaf"
    requires: ClassVar[tuple[str, ...]] = ("slafdb",)
    extra: ClassVar[str] = "slaf"

    def row_bytes(self, outline: Outline) -> int:
        return row_bytes_with_h5ad(outline)

    def write(self, source: Source, columns: Sequence[str], folder: Path, advance: Advance) -> list[Path]:
        os.environ.setdefault("LANCE_LOG", "error")  # Lance warns of each table that it creates.
        from loguru import logger
        from slaf.data import SLAFConverter

        # slafdb 0.5 chooses uint16 from the first 10,000 values, and silently corrupts later ones that do not fit.
        narrow = survey(source).dtype in (np.uint8, np.uint16)
        logger.disable("slaf")
        with as_one_h5ad(source, folder, advance) as h5ad, redirect_stderr(io.StringIO()):
            converter = SLAFConverter(chunk_size=self.chunk_size, use_optimized_dtypes=narrow)
            converter.convert(str(h5ad), str(folder / "cells.slaf"))
        return [folder / "cells.slaf", write_labels(source, columns, folder)]

    @contextmanager
    def reader(self, stored: Stored) -> Iterator[Read]:
        array = open_slaf(stored)

        def read(start: int, stop: int) -> Batch:
            table = array.expression.to_table(filter=f"cell_integer_id >= {start} AND cell_integer_id < {stop}")
            cells, genes, values = (table[name].to_numpy() for name in COLUMNS)
            x = sp.csr_matrix((values, (cells - start, genes)), shape=(stop - start, stored.shape[1]))
            return Batch(x, np.arange(start, stop))

        yield read


def open_slaf(stored: Stored) -> Any:
    from slaf import SLAFArray

    with redirect_stdout(io.StringIO()):  # It prints a banner.
        array = SLAFArray(str(stored.paths[0]))
    array.wait_for_metadata()  # Without this, its loader gives nothing.
    return array
