"""One shuffled zarr AnnData, as small and as quick to read as its values allow: the store to train from."""

import functools
import itertools
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np
import pandas as pd
import zarr

from bench.allocation import limits
from bench.cells.atlas import Atlas
from bench.cells.errors import InputError
from bench.cells.frame import TEXT, Held, Kind, Name, Table, Values, none_missing
from bench.cells.groups import ROW_COLUMN, SHUFFLED_ATTR, Node
from bench.cells.matrix import Block, Rows
from bench.cells.remote import is_remote
from bench.cells.selection import check_has_genes
from bench.cells.source import Source
from bench.datasets.base import Outline
from bench.stores.base import AnnDataStore
from bench.stores.contents import piece_rows, read_in_order_of, shuffled_buffers
from bench.system.console import Advance
from bench.writers.anndata import mark
from bench.writers.compact import FrameWriter, NarrowMatrixWriter

_BUFFERS_OF_A_TABLE = 4  # A table's rows are short, and each take opens every file that has one of them.
_MOST_WARM_ROWS = 100_000


@dataclass(frozen=True)
class ZarrCompact(AnnDataStore):
    path: str | None = None
    layers: tuple[str, ...] = ()
    obsm: tuple[str, ...] = ()

    format: ClassVar[str] = "zarr_compact"
    row_column: ClassVar[str | None] = ROW_COLUMN
    requires: ClassVar[tuple[str, ...]] = ("zarr", "zarrs")

    def __post_init__(self) -> None:
        if self.path is not None and (is_remote(self.path) or not self.path.strip()):
            raise InputError(f"store.path={self.path} should be a path on a disk, such as atlas.zarr.")

    @property
    def version(self) -> int:  # type: ignore[override]
        """In some of version 1, the layers beside `raw` have the wrong genes."""
        return 2 if self.layers else 1

    def destination(self) -> str | None:
        return self.path

    def matrices(self) -> tuple[str, ...]:
        return (*(f"layers/{name}" for name in self.layers), *(f"obsm/{name}" for name in self.obsm))

    def row_bytes(self, outline: Outline) -> int:
        return (1 + len(self.layers)) * outline.row_bytes // 2  # Counts take half of that, and other values more.

    def warm_up(self, source: Source) -> None:
        """Reading a few rows compiles the loops. Of a CSC file it decodes all, so a large one is left alone."""
        if isinstance(source, Atlas) and (source.parts[0].layout != "csc" or source.parts[0].n_obs <= _MOST_WARM_ROWS):
            out_of_order = np.arange(min(source.shape[0], 64))[::-1]  # As the rows that `write` asks for are.
            list(_read(source, iter([out_of_order])))

    def write(self, source: Source, columns: Sequence[str], folder: Path, advance: Advance) -> list[Path]:
        tables, matrices = _contents(source, columns, self.matrices())
        path = folder / "atlas.zarr"
        root = zarr.open_group(path, mode="w", zarr_format=3, attributes={SHUFFLED_ATTR: True})
        mark(root, "anndata")
        for name in ("layers", "obsm"):
            mark(root.create_group(name), "dict")
        _write_table(root, "var", tables.pop("var"), iter([np.arange(source.shape[1])]))
        _write_rows(root, matrices, tables, advance)
        return [path]


def _contents(
    source: Source, columns: Sequence[str], keys: Sequence[str]
) -> tuple[dict[str, Table], dict[str, Source]]:
    """`obs`, `var`, `X`, and the layers and entries of `obsm` at `keys`. Other sources have only `columns`."""
    matrices = {"X": source}
    if not isinstance(source, Atlas):
        if keys:
            raise InputError("Only AnnData files have layers and obsm. Leave out store.layers and store.obsm.")
        var = Held({None: Kind(TEXT)}, {None: none_missing(np.array(source.genes, TEXT))})
        return {"obs": _Labels({name: source.column(name) for name in columns}), "var": var}, matrices
    tables = {key: source.table(key) for key in ("obs", "var")}
    for key in keys:
        if (matrix := source.matrix_or_frame(key, setting=f"store.{key.partition('/')[0]}")) is None:
            tables[key] = source.table(key)
        else:
            check_has_genes(matrix, key, source.genes)
            matrices[key] = matrix
    return tables, matrices


class _Labels:
    """A table of categoricals, whose rows are named by their numbers."""

    index_name = "_index"

    def __init__(self, columns: Mapping[str, pd.Categorical]) -> None:
        self._columns = columns
        self.kinds: dict[Name, Kind] = {None: Kind(TEXT)}
        self.kinds |= {name: Kind(column.codes.dtype, column.categories) for name, column in columns.items()}

    def take(self, rows: Rows) -> dict[Name, Values]:
        codes = {name: column.codes[rows] for name, column in self._columns.items()}
        return {None: none_missing(rows.astype(str)), **{name: Values(own, own < 0) for name, own in codes.items()}}


def _write_rows(root: Node, matrices: dict[str, Source], tables: dict[str, Table], advance: Advance) -> None:
    """Write all that has a row for each cell, in one shuffled order. Each matrix is read once, after the one before."""
    n_obs, row_bytes = matrices["X"].shape[0], [matrix.row_bytes for matrix in matrices.values()]
    buffers = functools.partial(shuffled_buffers, n_obs, max(row_bytes))
    report = _in_shares(advance, whole=sum(row_bytes))
    for key, table in tables.items():
        _write_table(root, key, table, buffers())
    with ThreadPoolExecutor(limits().cpus) as pool:
        for key, matrix in matrices.items():
            writer = NarrowMatrixWriter(root, key, matrix.shape, matrix.dtype, pool, sparse=matrix.sparse)
            with closing(_read(matrix, buffers())) as blocks:
                for block in blocks:
                    writer.append(block)
                    report(matrix.row_bytes, block.shape[0])
            writer.close()


def _write_table(root: Node, key: str, table: Table, buffers: Iterator[Rows]) -> None:
    added: dict[str | None, Kind] = {ROW_COLUMN: Kind(np.dtype(np.int64))} if key == "obs" else {}
    writer = FrameWriter(root, key, {**table.kinds, **added}, table.index_name)
    while several := list(itertools.islice(buffers, _BUFFERS_OF_A_TABLE)):
        rows = np.concatenate(several)
        columns = table.take(rows)
        if key == "obs":
            columns[ROW_COLUMN] = none_missing(rows)
        writer.append(columns)
    writer.close()


def _read(matrix: Source, buffers: Iterator[Rows]) -> Generator[Block]:
    """Each row has its columns in order, which a loader would otherwise see to in every epoch, and each only once."""
    if isinstance(matrix, Atlas) and matrix.shape[1]:
        from bench.direct.bulk import read_buffers  # Planning does without numba.

        yield from read_buffers(matrix, buffers, piece_rows(matrix))
        return
    for rows in buffers:
        for block in read_in_order_of(matrix, rows):
            if matrix.sparse:
                block.sum_duplicates()
            yield block


def _in_shares(advance: Advance, whole: int) -> Callable[[int, int], None]:
    """Progress counts each row once. The result takes a share of `whole`, and the rows for which that is done."""
    done = 0

    def report(share: int, n_rows: int) -> None:
        nonlocal done
        advance((done + share * n_rows) // whole - done // whole)
        done += share * n_rows

    return report
