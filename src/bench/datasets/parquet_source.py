"""Parquet files with a list of genes and a list of values for each cell, as one source."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray
from pandas.api.types import union_categoricals

from bench.cells.errors import InputError, one_line, suggest
from bench.cells.file_search import GENE_TABLE
from bench.cells.matrix import Block, Rows, by_part, stack
from bench.cells.source import Source
from bench.cells.values import as_labels
from bench.writers.parquet import GENE_NAMES, GENES, TOKEN, VALUES, Vocabulary

_ROWS_AT_ONCE = 1024  # A row group may be far larger than memory.
_MOST_TOKEN = 10**8


@dataclass(frozen=True)
class Shard:
    """What is known of one file. `group_lengths` are the rows in each of its row groups."""

    path: Path
    group_lengths: tuple[int, ...]
    n_values: int
    obs_columns: tuple[str, ...]

    @property
    def n_obs(self) -> int:
        return sum(self.group_lengths)


def inspect_shard(path: Path, label: str | None) -> Shard:
    """Describe a file from its footer, or raise an `InputError` that says why it cannot be used."""
    with _opened(path) as file:
        fields = {field.name: field.type for field in file.schema_arrow}
        if not all(name in fields and pa.types.is_nested(fields[name]) for name in (GENES, VALUES)):
            raise InputError(
                f"{path} lacks the lists `{GENES}` and `{VALUES}`, which Tahoe-100M has for each cell. "
                "Convert any other table to .h5ad first."
            )
        columns = tuple(name for name, kind in fields.items() if not pa.types.is_nested(kind))
        if label is not None and label not in columns:
            raise InputError(f"{path} has no column {label}, which dataset.label asks for. {suggest(label, columns)}")
        groups = [file.metadata.row_group(index) for index in range(file.num_row_groups)]
        position = next(index for index, column in enumerate(file.schema) if column.path.startswith(f"{GENES}."))
        n_values = sum(group.column(position).num_values for group in groups)
    return Shard(path, tuple(group.num_rows for group in groups), n_values, columns)


def find_gene_table(shard: Path) -> Path:
    for folder in (shard.parent, shard.parent.parent / "metadata"):
        if (folder / GENE_TABLE).exists():
            return folder / GENE_TABLE
    raise InputError(
        f"{shard} gives its genes as tokens, and no {GENE_TABLE} names them. "
        f"Put that file beside it, or in {shard.parent.parent / 'metadata'}."
    )


class ParquetSource(Source):
    """The first `n_obs` rows of `shards`. The genes are in the order of their tokens."""

    sparse = True
    dtype = np.dtype(np.float32)

    def __init__(self, shards: Sequence[Shard], label: str | None, n_obs: int | None) -> None:
        self.shards, self.label = tuple(shards), label
        self.paths = tuple(shard.path for shard in shards)
        self.gene_table = find_gene_table(self.paths[0])
        self.genes, self._vocabulary = _read_genes(self.gene_table)
        lengths = [shard.n_obs for shard in shards]
        self.values_per_row = sum(shard.n_values for shard in shards) / sum(lengths)
        if n_obs:  # It ends inside the last file, or at its end.
            lengths[-1] = n_obs - sum(lengths[:-1])
        self.lengths = lengths
        self.shape = (sum(lengths), len(self.genes))
        self.disk_bytes = 0  # It is never read in place.

    @property
    def obs_columns(self) -> Sequence[str]:
        return list(dict.fromkeys(name for shard in self.shards for name in shard.obs_columns))

    def take(self, rows: Rows) -> Block:
        blocks: list[Block] = []
        for index, in_shard in by_part(rows, self.lengths):
            with _opened(self.paths[index]) as file:
                for group, in_group in by_part(in_shard, self.shards[index].group_lengths):
                    blocks += map(self._vocabulary.matrix, _rows_of(file, group, in_group))
        block = stack(blocks).astype(self.dtype, copy=False)
        block.sort_indices()
        return block

    def column(self, name: str) -> pd.Categorical:
        factorized = (pd.factorize(piece, sort=True) for piece in self._pieces_of(name))
        return union_categoricals([as_labels(codes, categories) for codes, categories in factorized])

    def numbers(self, name: str) -> NDArray[Any] | None:
        pieces = []
        for piece in self._pieces_of(name):
            if piece.dtype.kind not in "biuf":
                return None
            pieces.append(piece.to_numpy())
        return np.concatenate(pieces)

    def _pieces_of(self, name: str) -> Iterator[pd.Series]:
        for shard, length in zip(self.shards, self.lengths, strict=True):
            if name not in shard.obs_columns:
                raise InputError(f"{shard.path} has no column {name}. Add it there, or leave that file out.")
            with _opened(shard.path) as file:
                piece = file.read([name])[name][:length].to_pandas()
            yield piece


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    """Any error while it is open becomes an `InputError` that names the file."""
    try:
        with path.open("rb") as stream:
            yield pq.ParquetFile(stream)
    except InputError:
        raise
    except (pa.ArrowException, OSError, ValueError) as error:
        raise InputError(
            f"Cannot read {path} as Parquet ({one_line(error)}). If it is truncated or damaged, copy it again."
        ) from error


def _rows_of(file: Any, group: int, rows: Rows) -> Iterator[pa.Table]:
    """These ascending rows of a row group, in pieces."""
    start = 0
    for batch in file.iter_batches(_ROWS_AT_ONCE, [group], [GENES, VALUES]):
        first, last = np.searchsorted(rows, [start, start + len(batch)])
        if first < last:
            yield pa.table(batch.take(rows[first:last] - start))
        if last == len(rows):
            return
        start += len(batch)


def _read_genes(path: Path) -> tuple[tuple[str, ...], Vocabulary]:
    with _opened(path) as file:
        table = file.read().to_pandas().reset_index()
    name = next((name for name in GENE_NAMES if name in table), None)
    if name is None or TOKEN not in table or table.empty:
        raise InputError(f"{path} should list the genes, in the columns {TOKEN} and {' or '.join(GENE_NAMES)}.")
    tokens = table[TOKEN]
    if tokens.dtype.kind not in "iu" or tokens.duplicated().any() or not tokens.between(0, _MOST_TOKEN).all():
        raise InputError(f"Each gene in {path} needs a {TOKEN} of its own, from 0 to {_MOST_TOKEN:,}.")
    table = table.sort_values(TOKEN)
    return tuple(map(str, table[name])), Vocabulary(table[TOKEN].to_numpy())
