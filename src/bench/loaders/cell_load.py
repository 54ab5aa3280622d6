"""Arc's cell-load: dense sets of cells from one group, each cell paired with a control that is read as well."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from bench.cells.batch import Batch
from bench.cells.matrix import Rows
from bench.config import Count
from bench.contracts import AFTER_READING, Epochs, Footprint, Request, Stored
from bench.datasets.cut import count_genes
from bench.loaders.base import Loader
from bench.loaders.frameworks import QUEUED_BATCHES, data_loader, with_default_workers
from bench.loaders.rows import (
    BY_SAMPLER,
    FLOAT32_BYTES,
    JobBatches,
    chosen_genes,
    chosen_rows,
    dense_row_bytes,
    epoch_seed,
    labels_at,
)
from bench.stores.cell_load import CONTROL
from bench.stores.contents import plain_column, read_labels

_DENSE_COPIES = 4  # A batch's cells and their controls, as they are read and as they are collated.


@dataclass(frozen=True)
class CellLoad(Loader):
    num_workers: Count | None = None

    formats: ClassVar[tuple[str, ...]] = ("cell_load",)
    requires: ClassVar[tuple[str, ...]] = ("cell-load", "h5py")
    extra: ClassVar[str] = "cell-load"
    preload: ClassVar[tuple[str, ...]] = ("cell_load.data_modules.samplers",)

    def resolve(self, stored: Stored, request: Request) -> Self:
        return with_default_workers(self, stored, request)

    def footprint(self, stored: Stored, request: Request) -> Footprint:
        workers, rows = self.num_workers or 0, min(request.batch_size, stored.shape[0])
        row_bytes = FLOAT32_BYTES * count_genes(request.job, stored.shape[1])
        queued = QUEUED_BATCHES * workers * rows * row_bytes
        held = _DENSE_COPIES * max(1, workers) * rows * dense_row_bytes(stored)
        return Footprint(workers=workers, memory_bytes=held + queued, shared_bytes=queued, row_bytes=row_bytes)

    def job_methods(self, stored: Stored, request: Request) -> Mapping[str, str]:
        own = {"where": "a split", "group_by": "PerturbationBatchSampler"} if _suits_its_sampler(request) else {}
        return {"genes": AFTER_READING} | BY_SAMPLER | own

    @contextmanager
    def open(self, stored: Stored, request: Request) -> Iterator[Epochs]:
        dataset, labels = _dataset(stored, request), read_labels(stored)
        rows = chosen_rows(stored.shape[0], request)
        split = dataset.to_subset_dataset("train", rows[:0], rows)
        sampler = _Sets(split, request) if _suits_its_sampler(request) else JobBatches(stored.shape[0], request)
        loader = data_loader(_Collated(dataset, chosen_genes(request)), self.num_workers, sampler)

        def batches(epoch: int) -> Iterator[Batch]:
            sampler.epoch = epoch
            return (Batch(x, rows, labels_at(labels, rows)) for x, rows in loader)

        yield batches


def _suits_its_sampler(request: Request) -> bool:
    return isinstance(request.job.group_by, str) and request.job.balance is None and request.shuffle


def _dataset(stored: Stored, request: Request) -> Any:
    """Every cell counts as a control, and the job's groups are its cell types."""
    from cell_load.dataset import PerturbationDataset
    from cell_load.mapping_strategies import RandomMappingStrategy
    from cell_load.utils.data_utils import GlobalH5MetadataCache, generate_onehot_map

    GlobalH5MetadataCache()._cache.clear()  # It would keep the columns that an earlier job asked of this file.
    dataset = PerturbationDataset(
        "cells",
        stored.paths[0],
        # With this flag it reads whole batches, and their controls in one run. Without it, it reads row by row.
        RandomMappingStrategy(random_state=request.seed, use_consecutive_loading=True),
        pert_col=CONTROL,
        batch_col=CONTROL,
        control_pert=CONTROL,
        cell_type_key=plain_column(request.job.group_by) if isinstance(request.job.group_by, str) else CONTROL,
        embed_key=None,
        output_space="all",
        cell_sentence_len=request.batch_size,
    )
    dataset.pert_onehot_map = dataset.batch_onehot_map = generate_onehot_map([CONTROL])
    dataset.cell_type_onehot_map = generate_onehot_map(dataset.cell_type_categories)
    return dataset


@dataclass
class _Sets:
    """The rows of the sets that cell-load's own sampler draws in `epoch`, with one set in each batch."""

    split: Any
    request: Request
    epoch: int = 0

    def __iter__(self) -> Iterator[Rows]:
        from cell_load.data_modules.samplers import PerturbationBatchSampler
        from cell_load.dataset import MetadataConcatDataset

        size = self.request.batch_size
        np.random.seed(epoch_seed(self.request, self.epoch))  # It draws from NumPy's global generator.
        # A new one, since its sets never change. Without `test`, it would fill short sets with repeated cells.
        sampler = PerturbationBatchSampler(MetadataConcatDataset([self.split]), 1, cell_sentence_len=size, test=True)
        for places in sampler:
            if len(places) == size or not self.request.drop_last:
                yield self.split.indices[places]


@dataclass
class _Collated:
    """A dataset of whole batches. The controls stay behind in the worker."""

    dataset: Any
    genes: Rows | None

    def __getitem__(self, rows: Rows) -> tuple[Any, Rows]:
        x = self.dataset.collate_fn(self.dataset.__getitems__(rows))["pert_cell_emb"]
        return x if self.genes is None else x[:, self.genes], rows
