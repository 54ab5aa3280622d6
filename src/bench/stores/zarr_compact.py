"""One shuffled zarr AnnData, as small and as quick to read as its values allow: the store to train from."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np
import zarr

from bench.cells.errors import InputError
from bench.cells.frame import Kind, Values
from bench.cells.groups import ROW_COLUMN, SHUFFLED_ATTR, Node
from bench.cells.matrix import Block
from bench.cells.remote import is_remote
from bench.cells.source import Source
from bench.console import Advance
from bench.contracts import Stored
from bench.datasets.annotations import Table, annotations_of, take_in_order
from bench.datasets.outline import Outline
from bench.io.anndata.write import mark
from bench.io.anndata.write_compact import FrameWriter, matrix_writer
from bench.stores.base import Read, Store
from bench.stores.contents import pieces, read_in_order_of, shuffled_buffers
from bench.stores.slices import anndata_reader
from bench.stores.survey import narrowest_dtype


@dataclass(frozen=True)
class ZarrCompact(Store):
    path: str | None = None
    layers: tuple[str, ...] = ()
    obsm: tuple[str, ...] = ()

    format: ClassVar[str] = "zarr_compact"
    row_column: ClassVar[str | None] = ROW_COLUMN
    requires: ClassVar[tuple[str, ...]] = ("zarr", "zarrs")

    def __post_init__(self) -> None:
        if self.path is not None and (is_remote(self.path) or not self.path.strip()):
            raise InputError(f"store.path={self.path} should be a path on a disk, such as atlas.zarr.")

    def destination(self) -> str | None:
        return self.path

    def matrices(self) -> tuple[str, ...]:
        return (*(f"layers/{name}" for name in self.layers), *(f"obsm/{name}" for name in self.obsm))

    def row_bytes(self, outline: Outline) -> int:
        return (1 + len(self.layers)) * outline.row_bytes // 2  # Counts take half of that, and other values more.

    def reader(self, stored: Stored) -> AbstractContextManager[Read]:
        return anndata_reader(stored)

    def write(self, source: Source, columns: Sequence[str], folder: Path, advance: Advance) -> list[Path]:
        annotations = annotations_of(source, columns, self.layers, self.obsm)
        path = folder / "atlas.zarr"
        root = zarr.open_group(path, mode="w", zarr_format=3, attributes={SHUFFLED_ATTR: True})
        mark(root, "anndata")
        for name in ("layers", "obsm"):
            mark(root.create_group(name), "dict")
        var = FrameWriter(root, "var", annotations.var.kinds, annotations.var.index_name)
        var.append(annotations.var.take(np.arange(source.shape[1])))
        var.close()
        _write_rows(root, {"X": source, **annotations.matrices}, annotations.tables, advance)
        return [path]


def _write_rows(root: Node, matrices: dict[str, Source], tables: dict[str, Table], advance: Advance) -> None:
    """Write all that has a row for each cell, in one shuffled order. Each matrix is first read to find its dtype."""
    n_obs = matrices["X"].shape[0]
    report = _in_shares(advance, whole=2 * sum(matrix.row_bytes for matrix in matrices.values()))
    matrix_writers = {}
    for key, matrix in matrices.items():
        dtype = narrowest_dtype(matrix, _blocks(matrix, functools.partial(report, matrix.row_bytes)))
        matrix_writers[key] = matrix_writer(root, key, matrix.shape, dtype, matrix.sparse)
    table_writers = {}
    for key, table in tables.items():
        added: dict[str | None, Kind] = {ROW_COLUMN: Kind(np.dtype(np.int64))} if key == "obs" else {}
        table_writers[key] = FrameWriter(root, key, {**table.kinds, **added}, table.index_name)

    for rows in shuffled_buffers(n_obs, max(matrix.row_bytes for matrix in matrices.values())):
        for key, matrix in matrices.items():
            for block in read_in_order_of(matrix, rows):
                matrix_writers[key].append(_summed(block))
                report(matrix.row_bytes, block.shape[0])
        for key, table in tables.items():
            columns = take_in_order(table, rows)
            if key == "obs":
                columns[ROW_COLUMN] = Values(rows, np.zeros(len(rows), bool))
            table_writers[key].append(columns)
    for writer in matrix_writers.values():
        writer.close()
    for table_writer in table_writers.values():
        table_writer.close()


def _blocks(matrix: Source, advance: Advance) -> Iterator[Block]:
    for rows in pieces(matrix):
        yield _summed(matrix.take(rows))
        advance(len(rows))


def _summed(block: Block) -> Block:
    """With each row's columns in order, which a loader would otherwise see to in every epoch, and each only once."""
    if not isinstance(block, np.ndarray):
        block.sum_duplicates()
    return block


def _in_shares(advance: Advance, whole: int) -> Callable[[int, int], None]:
    """Progress counts each row once. The result takes a share of `whole`, and the rows for which that is done."""
    done = 0

    def report(share: int, n_rows: int) -> None:
        nonlocal done
        advance((done + share * n_rows) // whole - done // whole)
        done += share * n_rows

    return report
