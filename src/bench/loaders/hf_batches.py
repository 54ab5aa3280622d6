"""The torch datasets through which the adapter of Hugging Face `datasets` makes whole batches in its workers."""

import tempfile
from collections.abc import Iterator

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from torch.utils.data import IterableDataset, get_worker_info

from bench.cells.batch import Batch
from bench.cells.groups import ROW_COLUMN
from bench.cells.matrix import Rows
from bench.contracts import Request, Stored
from bench.datasets.cut import cut_columns
from bench.delivery.tensors import as_tensor
from bench.loaders.rows import chosen_genes
from bench.stores.parquet import obs_column, open_arrow, vocabulary_of
from bench.writers.parquet import GENES, VALUES


class _Decoder:
    """Makes a batch of an Arrow table with these `columns`. The library's own tensors would be one for each row."""

    def __init__(self, stored: Stored, request: Request) -> None:
        self._label = None if stored.label is None else obs_column(stored.label)
        self.columns = [GENES, VALUES, ROW_COLUMN] + ([] if self._label is None else [self._label])
        self._categories = pa.array(stored.categories, pa.string())
        self._vocabulary, self._genes = vocabulary_of(stored), chosen_genes(request)

    def batch(self, table: pa.Table) -> Batch:
        labels = None
        if self._label is not None:
            labels = pc.index_in(table[self._label], self._categories).fill_null(-1).to_numpy().astype(np.int64)
        x = cut_columns(self._vocabulary.matrix(table), self._genes)
        return Batch(as_tensor(x), table[ROW_COLUMN].to_numpy(), labels)


class Mapped:
    """Gives the batch of any rows."""

    def __init__(self, stored: Stored, request: Request) -> None:
        self._decoder = _Decoder(stored, request)
        self._dataset = open_arrow(stored).select_columns(self._decoder.columns)

    def __getitem__(self, rows: Rows) -> Batch:
        return self._decoder.batch(self._dataset[rows])


class Streamed(IterableDataset[Batch]):
    """Gives the batches of `epoch`. Whole files are dealt to the ranks and their workers."""

    def __init__(self, stored: Stored, request: Request, buffer_size: int, max_buffer_input_shards: int) -> None:
        self._decoder, self._request = _Decoder(stored, request), request
        shards = [str(path) for path in stored.paths[:-1]]
        with tempfile.TemporaryDirectory() as cache:  # It leaves a lock there, and nothing else.
            dataset = datasets.IterableDataset.from_parquet(shards, columns=self._decoder.columns, cache_dir=cache)
        if request.shuffle:
            dataset = dataset.shuffle(request.seed, None, buffer_size, max_buffer_input_shards)
        self._dataset = dataset.with_format("arrow")

    @property
    def epoch(self) -> int:
        return int(self._dataset.epoch)

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        self._dataset.set_epoch(epoch)  # It lies in shared memory, so the workers see it.

    def __iter__(self) -> Iterator[Batch]:
        request, worker = self._request, get_worker_info()
        n_workers, worker_number = (worker.num_workers, worker.id) if worker else (1, 0)
        n_readers = min(n_workers * request.world_size, self._dataset.num_shards)
        reader = worker_number * request.world_size + request.rank
        if reader < n_readers:
            share = self._dataset.shard(n_readers, reader, contiguous=False)
            share.set_epoch(self.epoch)
            yield from map(self._decoder.batch, share.iter(request.batch_size, request.drop_last))
