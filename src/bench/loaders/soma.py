"""TileDB-SOMA-ML: reads many random chunks of rows in one query, and shuffles them."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from bench.cells.batch import Batch
from bench.config import Positive
from bench.contracts import Epochs, Footprint, Request, Stored, Unsupported
from bench.datasets.cut import cut_columns
from bench.loaders.base import Loader
from bench.loaders.rows import chosen_genes, epoch_seed, order_after_query
from bench.stores.contents import code_column
from bench.stores.soma import LAYER, MEASUREMENT

# A read's size in memory, in multiples of its rows' size. SOMA reads 20 bytes for each value, holds the values twice
# more as CSR, and reads ahead.
_MEMORY_FACTOR = 11


@dataclass(frozen=True)
class Soma(Loader):
    shuffle_chunk_size: Positive = 64
    io_batch_size: Positive = 65_536
    use_eager_fetch: bool = True

    formats: ClassVar[tuple[str, ...]] = ("soma",)
    requires: ClassVar[tuple[str, ...]] = ("tiledbsoma-ml", "tiledbsoma")
    extra: ClassVar[str] = "soma"

    def resolve(self, stored: Stored, request: Request) -> Self:
        if request.shuffle and self.io_batch_size % self.shuffle_chunk_size:
            nearest = math.ceil(self.io_batch_size / self.shuffle_chunk_size) * self.shuffle_chunk_size
            raise Unsupported(f"SOMA reads whole chunks of shuffle_chunk_size. Try loader.io_batch_size={nearest}.")
        if not request.job.where:
            _check_shares(stored.shape[0], request)
        return self

    def footprint(self, stored: Stored, request: Request) -> Footprint:
        return Footprint(memory_bytes=_MEMORY_FACTOR * min(self.io_batch_size, stored.shape[0]) * stored.row_bytes)

    def job_methods(self, stored: Stored, request: Request) -> Mapping[str, str]:
        return {"genes": "var_query", "where": "obs_query"}

    @contextmanager
    def open(self, stored: Stored, request: Request) -> Iterator[Epochs]:
        import tiledbsoma
        from tiledbsoma_ml import ExperimentDataset

        label = code_column(stored.label) if stored.label else None
        cells = genes = tiledbsoma.AxisQuery()
        if request.job.where:
            _check_shares(request.selection.n_rows, request)
            cells = tiledbsoma.AxisQuery(coords=(np.flatnonzero(request.selection.mask),))
        if (columns := chosen_genes(request)) is not None:
            genes = tiledbsoma.AxisQuery(coords=(np.sort(columns),))
        gene_order = order_after_query(columns)

        def batches(epoch: int) -> Iterator[Batch]:
            # A new dataset for each epoch, because `set_epoch` does not change the order in tiledbsoma-ml 0.1.
            dataset = ExperimentDataset(
                query,
                LAYER,
                obs_column_names=["soma_joinid", label] if label else ["soma_joinid"],
                batch_size=request.batch_size,
                io_batch_size=self.io_batch_size,
                shuffle=request.shuffle,
                shuffle_chunk_size=self.shuffle_chunk_size,
                seed=epoch_seed(request, epoch),
                return_sparse_X=stored.sparse,
                use_eager_fetch=self.use_eager_fetch,
            )
            for x, obs in dataset:
                if request.drop_last and len(obs) != request.batch_size:
                    continue
                matrix = x if x.ndim == 2 else x[np.newaxis]  # A batch of one row may come as a vector.
                labels = obs[label].to_numpy(np.int64) if label else None
                yield Batch(cut_columns(matrix, gene_order), obs["soma_joinid"].to_numpy(), labels)

        with (
            tiledbsoma.Experiment.open(str(stored.paths[0])) as experiment,
            experiment.axis_query(MEASUREMENT, obs_query=cells, var_query=genes) as query,
        ):
            yield batches


def _check_shares(n_rows: int, request: Request) -> None:
    if n_rows % request.world_size and not request.drop_last:
        raise Unsupported("SOMA leaves out rows to give these ranks equally many. Add drop_last=true.")
