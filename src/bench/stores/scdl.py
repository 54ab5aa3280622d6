"""BioNeMo's SingleCellMemMapDataset: the three arrays of CSR, as plain files."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import scipy.sparse as sp

from bench.cells.batch import Batch
from bench.cells.source import Source
from bench.contracts import Stored
from bench.datasets.base import Outline
from bench.stores.base import Read, Store
from bench.stores.contents import as_one_h5ad, row_bytes_with_h5ad, write_labels
from bench.system.console import Advance

_BLOCK_BYTES = 2**26  # What the converter reads at once.


@dataclass(frozen=True)
class Scdl(Store):
    format: ClassVar[str] = "scdl"
    requires: ClassVar[tuple[str, ...]] = ("bionemo-scdl",)
    extra: ClassVar[str] = "scdl"

    def row_bytes(self, outline: Outline) -> int:
        return row_bytes_with_h5ad(outline)

    def write(self, source: Source, columns: Sequence[str], folder: Path, advance: Advance) -> list[Path]:
        from bionemo.scdl.io.single_cell_memmap_dataset import SingleCellMemMapDataset

        with as_one_h5ad(source, folder, advance) as h5ad:
            SingleCellMemMapDataset(
                str(folder / "scdl"),
                str(h5ad),
                use_X_not_raw=True,
                paginated_load_cutoff=128,  # MB. By default it would hold a file of up to 10 GB in memory.
                load_block_row_size=max(1, _BLOCK_BYTES // source.row_bytes),
            )
        return [folder / "scdl", write_labels(source, columns, folder)]

    @contextmanager
    def reader(self, stored: Stored) -> Iterator[Read]:
        dataset = open_scdl(stored)

        def read(start: int, stop: int) -> Batch:
            indptr = dataset.row_index[start : stop + 1].astype(np.int64)
            values = np.array(dataset.data[indptr[0] : indptr[-1]])
            genes = np.array(dataset.col_index[indptr[0] : indptr[-1]])
            x = sp.csr_matrix((values, genes, indptr - indptr[0]), shape=(stop - start, stored.shape[1]))
            return Batch(x, np.arange(start, stop))

        yield read


def open_scdl(stored: Stored) -> Any:
    from bionemo.scdl.io.single_cell_memmap_dataset import SingleCellMemMapDataset

    return SingleCellMemMapDataset(str(stored.paths[0]))
