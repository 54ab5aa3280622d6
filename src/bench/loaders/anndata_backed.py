"""The baseline that people start from: random rows of `anndata.read_h5ad(path, backed="r")`."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from typing import ClassVar

import anndata
import numpy as np

from bench.contracts import Batch, Epochs, Request, Stored
from bench.io.anndata.matrix import by_part, stack
from bench.loaders.base import Loader
from bench.loaders.rows import numbering, random_batches


@dataclass(frozen=True)
class AnndataBacked(Loader):
    formats: ClassVar[tuple[str, ...]] = ("h5ad", "h5ad_compact")
    requires: ClassVar[tuple[str, ...]] = ("anndata", "h5py")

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

            def batches(epoch: int) -> Iterator[Batch]:
                for drawn in random_batches(stored.shape[0], request, epoch):
                    rows = np.sort(drawn)  # h5py reads dense rows only in ascending order.
                    x = stack([matrices[part][part_rows] for part, part_rows in by_part(rows, lengths)])
                    yield Batch(x, *rows_and_labels(rows))

            yield batches
