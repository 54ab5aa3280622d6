"""scvi-tools' AnnDataLoader: random rows of one AnnData, in memory or backed."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar

import anndata
import numpy as np
import pandas as pd
import scipy.sparse as sp

from bench.cells.batch import Batch
from bench.cells.groups import open_group
from bench.cells.matrix import Block
from bench.config import Count
from bench.contracts import Epochs, Footprint, Request, Stored, Unsupported
from bench.datasets.cut import cut_columns
from bench.loaders.base import Loader
from bench.loaders.frameworks import QUEUED_BATCHES
from bench.loaders.rows import BY_SAMPLER, JobBatches, chosen_genes, chosen_rows, dense_row_bytes, numbering

_COPIES_OF_THE_DATASET = 1.5  # One, and at most half as much again while its files are joined.


@dataclass(frozen=True)
class Scvi(Loader):
    backed: bool = False
    load_sparse_tensor: bool = True
    num_workers: Count = 0

    formats: ClassVar[tuple[str, ...]] = ("h5ad",)
    requires: ClassVar[tuple[str, ...]] = ("scvi-tools",)
    extra: ClassVar[str] = "scvi"
    preload: ClassVar[tuple[str, ...]] = ("scvi",)

    def holds_dataset(self) -> bool:
        return not self.backed

    def footprint(self, stored: Stored, request: Request) -> Footprint:
        row_bytes = stored.row_bytes if self.load_sparse_tensor else dense_row_bytes(stored)
        queued = QUEUED_BATCHES * self.num_workers * min(request.batch_size, stored.shape[0]) * row_bytes
        held = 0 if self.backed else round(_COPIES_OF_THE_DATASET * stored.shape[0] * stored.row_bytes)
        return Footprint(workers=self.num_workers, memory_bytes=held + queued, shared_bytes=queued, row_bytes=row_bytes)

    def job_methods(self, stored: Stored, request: Request) -> Mapping[str, str]:
        own = {"where": "AnnDataLoader's indices"}
        if self.backed:  # h5py cannot read a row twice at once, as `balance` needs.
            return own | {"group_by": BY_SAMPLER["group_by"]}
        return BY_SAMPLER | own | {"genes": "cut when loading"}

    @contextmanager
    def open(self, stored: Stored, request: Request) -> Iterator[Epochs]:
        from scvi.data import AnnDataManager, fields
        from scvi.dataloaders import AnnDataLoader

        adata = self._read(stored, request)
        rows_and_labels = numbering(stored)
        adata.obs = pd.DataFrame({"row": np.arange(adata.n_obs)}, index=adata.obs_names)
        manager = AnnDataManager(
            [fields.LayerField("X", None, is_count_data=False), fields.NumericalObsField("row", "row")]
        )
        manager.register_fields(adata)
        sampler = JobBatches(stored.shape[0], request)
        loader = AnnDataLoader(
            manager,
            **_sampling(sampler),
            data_and_attributes={"X": np.float32, "row": np.int64},  # By default both would be float32.
            load_sparse_tensor=self.load_sparse_tensor,
            num_workers=self.num_workers,
            persistent_workers=bool(self.num_workers),
        )

        def batches(epoch: int) -> Iterator[Batch]:
            sampler.epoch = epoch
            return (Batch(batch["X"], *rows_and_labels(batch["row"].numpy().ravel())) for batch in loader)

        yield batches

    def _read(self, stored: Stored, request: Request) -> Any:
        if not self.backed:
            matrices = (anndata.io.read_elem(open_group(path)["X"]) for path in stored.paths)
            return anndata.AnnData(joined([cut_columns(matrix, chosen_genes(request)) for matrix in matrices]))
        if len(stored.paths) > 1:
            raise Unsupported("A backed AnnData is one file. Use loader.backed=false, or dataset.n_files=1.")
        return anndata.read_h5ad(stored.paths[0], backed="r")


def joined(blocks: list[Block]) -> Block:
    """The rows of all the blocks. It empties the list as it copies them, so that no row is held twice for long."""
    if len(blocks) == 1:
        return blocks.pop()
    if not sp.issparse(blocks[0]):
        return _concatenated(blocks, blocks[0].dtype)
    indptr = np.r_[0, np.cumsum(np.concatenate([np.diff(block.indptr) for block in blocks]))]
    shape = len(indptr) - 1, blocks[0].shape[1]
    index_dtype = sp.get_index_dtype(maxval=max(indptr[-1], *shape))
    values, indices = [block.data for block in blocks], [block.indices for block in blocks]
    blocks.clear()
    parts = _concatenated(values, values[0].dtype), _concatenated(indices, index_dtype), indptr.astype(index_dtype)
    return sp.csr_matrix(parts, shape=shape)


def _concatenated(arrays: list[Any], dtype: Any) -> Any:
    whole = np.empty((sum(map(len, arrays)), *arrays[0].shape[1:]), dtype)  # It takes memory only as it is filled.
    stop = len(whole)
    while arrays:
        start = stop - len(arrays[-1])
        whole[start:stop] = arrays.pop()
        stop = start
    return whole


def _only_item(items: list[Any]) -> Any:
    """With a sampler of its user's, AnnDataLoader keeps torch's batch size of one. Each item is a whole batch."""
    from torch.utils.data import default_convert

    return default_convert(items[0])  # type: ignore[no-untyped-call]


def _sampling(sampler: JobBatches) -> dict[str, Any]:
    """The arguments of AnnDataLoader that choose its rows: its own, unless the job needs a sampler."""
    request = sampler.request
    if request.job.balance is not None or request.job.group_by is not None:
        return {"sampler": sampler, "collate_fn": _only_item}
    rows = chosen_rows(sampler.n_obs, request)
    return {
        "indices": rows[request.rank :: request.world_size],  # Its own sharding would repeat rows.
        "batch_size": request.batch_size,
        "shuffle": request.shuffle,
        "drop_last": request.drop_last,
    }
