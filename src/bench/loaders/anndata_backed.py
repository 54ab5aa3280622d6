"""The baseline that people start from: random rows of `anndata.read_h5ad(path, backed="r")`."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from typing import ClassVar

import anndata
import numpy as np

from bench.cells.batch import Batch
from bench.cells.matrix import Block, Rows, by_part, stack
from bench.contracts import Epochs, Request, Stored
from bench.loaders.base import Loader
from bench.loaders.rows import BY_SAMPLER, JobBatches, numbering, read_with_repeats


@dataclass(frozen=True)
class AnndataBacked(Loader):
    formats: ClassVar[tuple[str, ...]] = ("h5ad", "h5ad_compact")
    requires: ClassVar[tuple[str, ...]] = ("anndata", "h5py")

    def job_methods(self, stored: Stored, request: Request) -> Mapping[str, str]:
        return BY_SAMPLER

    @contextmanager
    def open(self, stored: Stored, request: Request) -> Iterator[Epochs]:
        rows_and_labels = numbering(stored)
        with ExitStack() as files:
            matrices = []
            for path in stored.paths:
                adata = anndata.read_h5ad(path, backed="r")
                files.enter_context(closing(adata.file))
                matrices.append(adata.X)
            lengths = [matrix.shape[0] for matrix in matrices]
            sampler = JobBatches(stored.shape[0], request)

            def read(rows: Rows) -> Block:
                return stack([matrices[part][part_rows] for part, part_rows in by_part(rows, lengths)])

            def batches(epoch: int) -> Iterator[Batch]:
                for drawn in sampler.of(epoch):
                    rows = np.sort(drawn)  # h5py reads dense rows only in ascending order.
                    yield Batch(read_with_repeats(read, rows), *rows_and_labels(rows))

            yield batches
