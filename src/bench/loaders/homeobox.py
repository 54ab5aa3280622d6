"""homeobox: a true permutation, read in large blocks by threads, or any rows through its map-style dataset."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, Self

import numpy as np

from bench.cells.batch import Batch
from bench.cells.groups import ROW_COLUMN
from bench.cells.matrix import Rows
from bench.config import Count, Positive
from bench.contracts import Epochs, Footprint, Request, Stored, Unsupported
from bench.datasets.cut import cut_columns
from bench.loaders.base import Loader
from bench.loaders.frameworks import QUEUED_BATCHES
from bench.loaders.rows import BY_SAMPLER, JobBatches, chosen_genes, chosen_rows, labels_at, order_after_query
from bench.stores.contents import plain_column, read_labels
from bench.stores.homeobox import SPACE, as_csr, gene_uids, opened_atlas

type _Numbered = Callable[[int], Iterator[tuple[Any, Rows]]]  # An epoch's batches, each with its rows.

_COPIES_OF_A_BLOCK = 3  # It is decoded, given the atlas's gene numbers, and put in the order asked for.


@dataclass(frozen=True)
class Homeobox(Loader):
    mode: Literal["iterable", "map"] | None = None
    io_batch_size: Positive = 65_536
    prefetch: Positive = 2
    num_workers: Count = 0

    formats: ClassVar[tuple[str, ...]] = ("homeobox",)
    requires: ClassVar[tuple[str, ...]] = ("homeobox", "lancedb")
    extra: ClassVar[str] = "homeobox"
    streams: ClassVar[bool] = True

    def resolve(self, stored: Stored, request: Request) -> Self:
        needs_map = request.job.balance is not None or request.job.group_by is not None or self.num_workers > 0
        mode = self.mode or ("map" if needs_map else "iterable")
        if mode == "iterable" and needs_map:
            raise Unsupported("homeobox has samplers and workers only with loader.mode=map.")
        if mode == "iterable" and self.io_batch_size < request.batch_size:
            raise Unsupported(f"homeobox reads whole batches. Use loader.io_batch_size={request.batch_size} or more.")
        return replace(self, mode=mode)

    def footprint(self, stored: Stored, request: Request) -> Footprint:
        if self.mode == "map":
            rows = (_COPIES_OF_A_BLOCK + QUEUED_BATCHES) * max(1, self.num_workers) * request.batch_size
        else:
            rows = (_COPIES_OF_A_BLOCK * self.prefetch + 1) * self.io_batch_size
        rows = min(rows, _COPIES_OF_A_BLOCK * stored.shape[0])
        return Footprint(workers=self.num_workers, memory_bytes=rows * stored.row_bytes)

    def job_methods(self, stored: Stored, request: Request) -> Mapping[str, str]:
        return {"genes": "the query's features"} | (BY_SAMPLER if self.mode == "map" else {"where": "the query"})

    @contextmanager
    def open(self, stored: Stored, request: Request) -> Iterator[Epochs]:
        # Rows and labels do not come from `metadata_columns`, which homeobox 0.2.9 scrambles with lancedb 0.42.
        labels, genes = read_labels(stored), chosen_genes(request)
        gene_order = order_after_query(genes)

        def batches(epoch: int) -> Iterator[Batch]:
            for batch, rows in numbered(epoch):
                yield Batch(cut_columns(as_csr(batch), gene_order), rows, labels_at(labels, rows))

        with opened_atlas(stored) as atlas:
            query = atlas.query() if genes is None else atlas.query().features(gene_uids(genes), SPACE)
            numbered = (self._mapped if self.mode == "map" else self._iterable)(query, stored.shape[0], request)
            yield batches

    def _mapped(self, query: Any, n_obs: int, request: Request) -> _Numbered:
        from homeobox.dataloader import make_loader

        sampler = JobBatches(n_obs, request)
        workers = {"num_workers": self.num_workers, "persistent_workers": self.num_workers > 0}
        loader = make_loader(query.to_unimodal_dataset(SPACE), batch_sampler=sampler, **workers)

        def numbered(epoch: int) -> Iterator[tuple[Any, Rows]]:
            sampler.epoch = epoch
            return zip(loader, sampler.of(epoch), strict=True)

        return numbered

    def _iterable(self, query: Any, n_obs: int, request: Request) -> _Numbered:
        rows = chosen_rows(n_obs, request)
        rows = rows[rows % request.world_size == request.rank]
        if conditions := _conditions(request):
            query = query.where(" AND ".join(conditions))
        dataset = query.to_unimodal_dataset(
            SPACE,
            mode="iterable",
            batch_size=request.batch_size,
            io_batch_size=self.io_batch_size,
            prefetch=self.prefetch,
            shuffle=request.shuffle,
            drop_last=request.drop_last,
            seed=request.seed,
        )
        seeds = itertools.count(request.seed)  # It draws each pass's permutation from the next of these.

        def numbered(epoch: int) -> Iterator[tuple[Any, Rows]]:
            order = np.random.default_rng(next(seeds)).permutation(rows) if request.shuffle else rows
            for start, batch in zip(itertools.count(0, request.batch_size), dataset):
                yield batch, order[start : start + request.batch_size]

        return numbered


def _conditions(request: Request) -> list[str]:
    """The SQL that picks this rank's share of the rows that `where` keeps."""
    conditions = [f"{ROW_COLUMN} % {request.world_size} = {request.rank}"] if request.world_size > 1 else []
    for name in request.job.where:
        codes = np.unique(request.selection.column(name).codes[request.selection.mask])
        conditions.append(f"{plain_column(name)} IN ({', '.join(map(str, codes))})")
    return conditions
