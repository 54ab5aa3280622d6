"""The two forms in which Hugging Face's `datasets` reads cells: Parquet as Tahoe-100M ships, and its Arrow cache."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import scipy.sparse as sp

from bench.cells.batch import Batch
from bench.cells.file_search import GENE_TABLE
from bench.cells.groups import ROW_COLUMN
from bench.cells.source import Source
from bench.config import Positive
from bench.contracts import Stored
from bench.datasets.base import Outline
from bench.datasets.parquet_source import ParquetSource, inspect_shard
from bench.stores.base import Read, Store
from bench.stores.contents import csr_row_bytes
from bench.system.console import Advance
from bench.writers.parquet import FIRST_TOKEN, GENE_NAMES, GENES, TOKEN, VALUES, Vocabulary, as_lists


@dataclass(frozen=True)
class Parquet(Store):
    """Its paths are the files of cells, and last the table of genes. Each row also has its number."""

    chunk_size: Positive = 1000
    shard_size: Positive = 28_000

    format: ClassVar[str] = "parquet"
    requires: ClassVar[tuple[str, ...]] = ("pyarrow",)

    def write(self, source: Source, columns: Sequence[str], folder: Path, advance: Advance) -> list[Path]:
        obs = {obs_column(name): source.column(name) for name in columns}

        def table_of(start: int, stop: int) -> pa.Table:
            rows = np.arange(start, stop)
            block = sp.csr_matrix(source.take(rows))
            block.sum_duplicates()
            texts = {name: pa.array(column[rows]).cast(pa.string()) for name, column in obs.items()}
            return pa.table({**as_lists(block), ROW_COLUMN: rows, **texts})

        paths: list[Path] = []
        schema = table_of(0, 1).schema
        for first, last in _steps(0, source.shape[0], self.shard_size):
            paths.append(folder / f"train-{len(paths):05}.parquet")
            with pq.ParquetWriter(paths[-1], schema) as writer:
                for start, stop in _steps(first, last, self.chunk_size):
                    writer.write_table(table_of(start, stop))
                    advance(stop - start)
        genes = pa.table({GENE_NAMES[0]: list(source.genes), TOKEN: FIRST_TOKEN + np.arange(source.shape[1])})
        pq.write_table(genes, folder / GENE_TABLE)
        return [*paths, folder / GENE_TABLE]

    @contextmanager
    def reader(self, stored: Stored) -> Iterator[Read]:
        source = ParquetSource([inspect_shard(path, None) for path in stored.paths[:-1]], None, None)
        yield lambda start, stop: Batch(source.take(np.arange(start, stop)), np.arange(start, stop))


@dataclass(frozen=True)
class Arrow(Store):
    """The files that `load_dataset` makes of the Parquet when it does not stream, and then maps."""

    format: ClassVar[str] = "arrow"
    requires: ClassVar[tuple[str, ...]] = ("datasets",)
    extra: ClassVar[str] = "hf"

    def row_bytes(self, outline: Outline) -> int:
        return 2 * csr_row_bytes(outline)  # Tokens are int64, and the Parquet lies beside it for a while.

    def write(self, source: Source, columns: Sequence[str], folder: Path, advance: Advance) -> list[Path]:
        import datasets

        datasets.disable_progress_bars()
        passing = folder / "passing"
        passing.mkdir()
        *shards, _ = Parquet().write(source, columns, passing, advance)
        # Unlike `load_dataset`, this does not count a download at Hugging Face.
        dataset = datasets.Dataset.from_parquet(list(map(str, shards)), cache_dir=str(passing))
        files = [Path(file["filename"]) for file in dataset.cache_files]
        paths = [file.rename(folder / file.name) for file in files]
        shutil.rmtree(passing)
        return paths

    @contextmanager
    def reader(self, stored: Stored) -> Iterator[Read]:
        dataset, vocabulary = open_arrow(stored), vocabulary_of(stored)
        yield lambda start, stop: Batch(vocabulary.matrix(dataset[start:stop]), np.arange(start, stop))


def open_arrow(stored: Stored) -> Any:
    """A mapped `Dataset` that gives Arrow tables."""
    import datasets

    files = [datasets.Dataset.from_file(str(path)) for path in stored.paths]
    return datasets.concatenate_datasets(files).with_format("arrow")


def vocabulary_of(stored: Stored) -> Vocabulary:
    return Vocabulary(FIRST_TOKEN + np.arange(stored.shape[1]))


def obs_column(name: str) -> str:
    """The name under which a column of `obs` is kept. It is its own, unless the layout needs that."""
    return f"obs_{name}" if name in (GENES, VALUES, ROW_COLUMN) else name


def _steps(start: int, stop: int, step: int) -> Iterator[tuple[int, int]]:
    return pairwise([*range(start, stop, step), stop])
