"""What a source holds besides its matrix: `obs`, `var`, layers and `obsm`."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from bench.contracts import InputError
from bench.datasets.anndata_source import AnnDataSource
from bench.datasets.part import Part, reading
from bench.datasets.source import Source
from bench.io.anndata.columns import TEXT, Frame, Kind, Values
from bench.io.anndata.groups import open_group, text_attr
from bench.io.anndata.matrix import Matrix, Rows
from bench.schema import suggest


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
    keys = [*(f"layers/{name}" for name in layers), *(f"obsm/{name}" for name in obsm)]
    var: Table = _Labels({}, np.array(source.genes, TEXT))
    if not isinstance(source, AnnDataSource):
        if keys:
            raise InputError("Only AnnData files have layers and obsm. Leave out store.layers and store.obsm.")
        return Annotations(var, {"obs": _Labels({name: source.column(name) for name in columns})}, {})

    first = source.parts[0]
    if first.genes == source.genes:
        var = Frame([first.path], [len(first.genes)], first.var_key)
    tables: dict[str, Table] = {"obs": Frame(source.paths, source.lengths, "obs")}
    matrices: dict[str, Source] = {}
    for key in keys:
        parts = [_part_for(part, key) for part in source.parts]
        found = [part for part in parts if part is not None]
        if not found:
            tables[key] = Frame(source.paths, source.lengths, key)
        elif len(found) < len(parts) or (key.startswith("obsm/") and len({part.genes for part in found}) > 1):
            raise InputError(f"The files differ in the columns of {key}. Leave it out of store.obsm.")
        else:
            matrices[key] = AnnDataSource(found, None, source.join, source.shape[0])
    return Annotations(var, tables, matrices)


def _part_for(part: Part, key: str) -> Part | None:
    """The same file with the matrix at `key` in place of its own, or None if that is a data frame."""
    group, _, name = key.partition("/")
    with reading(part.path):
        root = open_group(part.path)
        names = list(root[group].keys()) if group in root and hasattr(root[group], "keys") else []
        if name not in names:
            hint = suggest(name, names) if names else f"It has no {group} at all."
            raise InputError(f"{part.path} has no {name} in {group}, which store.{group} asks for. {hint}")
        if text_attr(root[key], "encoding-type") == "dataframe":
            return None
        try:
            matrix = Matrix(root[key])
        except ValueError as error:
            raise InputError(f"Cannot keep {key} of {part.path}: {error}. Leave it out of store.{group}.") from None
        matrix.check()
    if group == "layers" and matrix.shape[1] != len(part.genes):
        raise InputError(f"{key} of {part.path} has other genes than {part.key}. Leave it out of store.layers.")
    genes = part.genes if group == "layers" else tuple(map(str, range(matrix.shape[1])))
    sparse = matrix.layout != "dense"
    return replace(part, key=key, genes=genes, sparse=sparse, dtype=matrix.dtype, n_values=matrix.n_values)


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
