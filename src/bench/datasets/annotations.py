"""What a source holds besides its matrix: `obs`, `var`, layers and `obsm`."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from bench.cells.anndata_source import AnnDataSource
from bench.cells.errors import InputError
from bench.cells.frame import TEXT, Frame, Kind, Values, all_missing
from bench.cells.matrix import Rows
from bench.cells.selection import check_has_genes
from bench.cells.source import Source
from bench.datasets.cut import CutSource


class Table(Protocol):
    """Columns by name, with the index under None."""

    index_name: str

    @property
    def kinds(self) -> Mapping[str | None, Kind]: ...

    def take(self, rows: Rows) -> dict[str | None, Values]:
        """The given rows of every column. They are sorted and distinct."""


@dataclass(frozen=True)
class Annotations:
    """`tables` and `matrices` have a row for each cell. Their keys are paths in an AnnData, such as "obsm/X_pca"."""

    var: Table
    tables: dict[str, Table]
    matrices: dict[str, Source]


def annotations_of(source: Source, columns: Sequence[str], layers: Iterable[str], obsm: Iterable[str]) -> Annotations:
    """All of `obs` and `var`, and these layers and entries of `obsm`. A source that is no AnnData has `columns`."""
    annotations = _annotations_of(source, columns, layers, obsm)
    for key, matrix in annotations.matrices.items():
        check_has_genes(matrix, key, source.genes)
    return annotations


def _annotations_of(source: Source, columns: Sequence[str], layers: Iterable[str], obsm: Iterable[str]) -> Annotations:
    if isinstance(source, CutSource):
        return _cut(_annotations_of(source.uncut, columns, layers, obsm), source)
    keys = [*(f"layers/{name}" for name in layers), *(f"obsm/{name}" for name in obsm)]
    var: Table = _Labels({}, np.array(source.genes, TEXT))
    if not isinstance(source, AnnDataSource):
        if keys:
            raise InputError("Only AnnData files have layers and obsm. Leave out store.layers and store.obsm.")
        return Annotations(var, {"obs": _Labels({name: source.column(name) for name in columns})}, {})

    first = source.parts[0]
    var = _JoinedVar(source) if source.genes_differ else Frame([first.path], [len(first.genes)], first.var_key)
    tables: dict[str, Table] = {"obs": Frame(source.paths, source.lengths, "obs")}
    matrices: dict[str, Source] = {}
    for key in keys:
        matrix = source.matrix_or_frame(key, setting=f"store.{key.partition('/')[0]}")
        if matrix is None:
            tables[key] = Frame(source.paths, source.lengths, key)
        else:
            matrices[key] = matrix
    return Annotations(var, tables, matrices)


def _cut(whole: Annotations, source: CutSource) -> Annotations:
    return Annotations(
        var=whole.var if source.columns is None else _SomeRows(whole.var, source.columns),
        tables={key: _SomeRows(table, source.rows) for key, table in whole.tables.items()},
        matrices={key: source.matrix(key) for key in whole.matrices},
    )


def take_in_order(table: Table, rows: Rows) -> dict[str | None, Values]:
    """These distinct rows of each column, in the order given."""
    ascending = np.sort(rows)
    order = np.searchsorted(ascending, rows)
    return {name: Values(values[order], missing[order]) for name, (values, missing) in table.take(ascending).items()}


class _SomeRows:
    """The rows `kept` of another table, in that order."""

    def __init__(self, table: Table, kept: NDArray[np.integer]) -> None:
        self._table, self._kept = table, kept
        self.index_name, self.kinds = table.index_name, table.kinds

    def take(self, rows: Rows) -> dict[str | None, Values]:
        return take_in_order(self._table, self._kept[rows].astype(np.int64))


class _JoinedVar:
    """The `var` of files whose genes differ. Each value comes from the first file that has one for that gene."""

    def __init__(self, source: AnnDataSource) -> None:
        self._source = source
        self._lengths = [len(part.genes) for part in source.parts]
        self._frame = Frame(source.paths, self._lengths, [part.var_key for part in source.parts])
        self.index_name = self._frame.index_name
        self.kinds = self._frame.kinds

    def take(self, rows: Rows) -> dict[str | None, Values]:
        taken = {name: all_missing(kind, self._source.shape[1]) for name, kind in self.kinds.items()}
        for part, first_row in zip(self._source.parts, np.cumsum([0, *self._lengths]), strict=False):
            genes = self._source.columns_of(part)
            kept = np.flatnonzero(genes >= 0)
            for name, own in self._frame.take(first_row + kept).items():
                is_new = taken[name].missing[genes[kept]] & ~own.missing
                taken[name].values[genes[kept][is_new]] = own.values[is_new]
                taken[name].missing[genes[kept][is_new]] = False
        return {name: Values(values[rows], missing[rows]) for name, (values, missing) in taken.items()}


class _Labels:
    """A table of categoricals in memory. Without `names`, its rows are named by their numbers."""

    index_name = "_index"

    def __init__(self, columns: Mapping[str, pd.Categorical], names: NDArray[Any] | None = None) -> None:
        self._columns, self._names = columns, names
        self.kinds: dict[str | None, Kind] = {None: Kind(TEXT)}
        self.kinds |= {name: Kind(column.codes.dtype, column.categories) for name, column in columns.items()}

    def take(self, rows: Rows) -> dict[str | None, Values]:
        names = rows.astype(str) if self._names is None else self._names[rows]
        taken: dict[str | None, Values] = {None: Values(names, np.zeros(len(rows), bool))}
        for name, column in self._columns.items():
            taken[name] = Values(column.codes[rows], column.codes[rows] < 0)
        return taken
