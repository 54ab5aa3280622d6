"""BioNeMo's SingleCellMemMapDataset: the three arrays of CSR, as plain files."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import scipy.sparse as sp

from bench.console import Advance
from bench.contracts import Batch, Stored
from bench.datasets.source import Outline, Source
from bench.stores.base import Read, Store
from bench.stores.library_formats import as_one_h5ad, write_labels


@dataclass(frozen=True)
class Scdl(Store):
    format: ClassVar[str] = "scdl"
    requires: ClassVar[tuple[str, ...]] = ("bionemo-scdl",)
    extra: ClassVar[str] = "scdl"

    def row_bytes(self, outline: Outline) -> int:
        return (2 if outline.sparse else 4) * outline.row_bytes  # With the converter's input.

    def write(self, source: Source, columns: Sequence[str], folder: Path, advance: Advance) -> list[Path]:
        from bionemo.scdl.io.single_cell_memmap_dataset import SingleCellMemMapDataset

        with as_one_h5ad(source, folder, advance) as h5ad:
            SingleCellMemMapDataset(
                str(folder / "scdl"),
                str(h5ad),
                use_X_not_raw=True,
                paginated_load_cutoff=128,  # MB. By default it would hold a file of up to 10 GB in memory.
                load_block_row_size=max(1, 2**26 // source.row_bytes),
            )
        return [folder / "scdl", write_labels(source, columns, folder)]

    @contextmanager
    def reader(self, stored: Stored) -> Iterator[Read]:
        dataset = open_scdl(stored)

        def read(start: int, stop: int) -> Batch:
            indptr = dataset.row_index[start : stop + 1].astype(np.int64)
            arrays = (np.array(own[indptr[0] : indptr[-1]]) for own in (dataset.data, dataset.col_index))
            x = sp.csr_matrix((*arrays, indptr - indptr[0]), shape=(stop - start, stored.shape[1]))
            return Batch(x, np.arange(start, stop))

        yield read


def open_scdl(stored: Stored) -> Any:
    from bionemo.scdl.io.single_cell_memmap_dataset import SingleCellMemMapDataset

    return SingleCellMemMapDataset(str(stored.paths[0]))
