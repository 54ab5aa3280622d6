"""The baseline that people start from: random rows of `anndata.read_h5ad(path, backed="r")`."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from typing import ClassVar

import anndata
import numpy as np

from bench.contracts import Batch, Epochs, Request, Stored
from bench.io.anndata.matrix import by_part, stack
from bench.loaders import snippets
from bench.loaders.base import Loader
from bench.loaders.rows import numbering, random_batches


@dataclass(frozen=True)
class AnndataBacked(Loader):
    formats: ClassVar[tuple[str, ...]] = ("h5ad", "h5ad_compact")
    requires: ClassVar[tuple[str, ...]] = ("anndata", "h5py")

    def snippet(self, stored: Stored, request: Request) -> str:
        return snippets.anndata_backed(stored, request)

    @contextmanager
    def open(self, stored: Stored, request: Request) -> Iterator[Epochs]:
        number = numbering(stored)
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
                    x = stack([matrices[part][own] for part, own in by_part(rows, lengths)])
                    yield Batch(x, *number(rows))

            yield batches
