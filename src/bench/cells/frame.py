"""The columns of a data frame such as `obs`, through several files, in their own types and some rows at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from bench.cells.columns import column_names, label_text
from bench.cells.groups import open_group
from bench.cells.matrix import Rows, by_part, read_rows
from bench.cells.stored_column import StoredColumn, find_column, index_name

TEXT = np.dtype(object)


@dataclass(frozen=True)
class Kind:
    """The type of a column. With `categories`, `dtype` is that of its codes. `nullable` says that it needs a mask."""

    dtype: np.dtype[Any]
    categories: pd.Index | None = None
    ordered: bool = False
    nullable: bool = False


class Values(NamedTuple):
    """Some rows of a column. Where one is `missing`, a code is -1, a float is NaN, and any other value is arbitrary."""

    values: NDArray[Any]
    missing: NDArray[np.bool_]


class Frame:
    """The data frame at `key` in each of these files, whose first `lengths` rows follow each other.

    It has the columns that any file has. `kinds` has a type for each that holds its values from all the files,
    and under None that of the index.
    """

    def __init__(self, paths: Sequence[Path], lengths: Sequence[int], key: str) -> None:
        self._paths, self._lengths, self._key = paths, lengths, key
        self._own_kinds = [{name: _kind_of(column) for name, column in self._open(path)} for path in paths]
        names = dict.fromkeys(name for kinds in self._own_kinds for name in kinds)
        self.kinds = {name: _common([kinds.get(name) for kinds in self._own_kinds]) for name in names}
        self.kinds[None] = Kind(TEXT)
        self.index_name = index_name(open_group(paths[0])[key])

    def take(self, rows: Rows) -> dict[str | None, Values]:
        """The given rows of every column. They are sorted and distinct."""
        taken = {name: _all_missing(kind, len(rows)) for name, kind in self.kinds.items()}
        done = 0
        for part, own_rows in by_part(rows, self._lengths):
            span = slice(done, done + len(own_rows))
            for name, column in self._open(self._paths[part]):
                read = _read(column, own_rows, self._own_kinds[part][name], self.kinds[name])
                taken[name].values[span], taken[name].missing[span] = read
            done = span.stop
        return taken

    def to_pandas(self) -> pd.DataFrame:
        """All of it, in memory."""
        taken = self.take(np.arange(sum(self._lengths)))
        columns = {name: _as_array(self.kinds[name], values) for name, values in taken.items() if name is not None}
        return pd.DataFrame(columns, index=taken[None].values)

    def _open(self, path: Path) -> Iterator[tuple[str | None, StoredColumn]]:
        """Each column of one file, with the index first."""
        root = open_group(path)
        frame = root[self._key]
        for name in (None, *(name for name in column_names(frame) if name != index_name(frame))):
            yield name, find_column(root, self._key, name)


def _as_array(kind: Kind, column: Values) -> Any:
    if kind.categories is not None:
        return pd.Categorical.from_codes(column.values, kind.categories, kind.ordered)
    if not kind.nullable:
        return column.values
    array = pd.array(column.values)
    array[column.missing] = None
    return array


def _kind_of(column: StoredColumn) -> Kind:
    dtype = np.dtype(column.values.dtype)
    if column.categories is None:
        is_number = dtype.kind in "biufc"
        return Kind(dtype.newbyteorder("=") if is_number else TEXT, nullable=column.mask is not None)
    categories = column.read_categories()
    return Kind(dtype, pd.Index(categories if categories.dtype.kind in "biuf" else _texts(categories)), column.ordered)


def _common(kinds: Sequence[Kind | None]) -> Kind:
    """The type that holds a column's values from all files. None stands for a file that lacks it."""
    present = [kind for kind in kinds if kind is not None]
    categories = [kind.categories for kind in present if kind.categories is not None]
    if len(categories) == len(present):
        alike = all(own.equals(categories[0]) for own in categories)
        if len({own.dtype.kind for own in categories}) > 1:
            categories = [pd.Index(_texts(own)) for own in categories]
        union = categories[0].append(categories[1:]).unique()
        return Kind(np.min_scalar_type(-len(union) - 1), union, ordered=alike and present[0].ordered)
    dtype = TEXT if categories else np.result_type(*(kind.dtype for kind in present))
    may_be_missing = len(present) < len(kinds) or bool(categories) or any(kind.nullable for kind in present)
    return Kind(dtype, nullable=may_be_missing and dtype.kind not in "fc")


def _all_missing(kind: Kind, count: int) -> Values:
    return Values(np.full(count, _stand_in(kind), kind.dtype), np.ones(count, bool))


def _stand_in(kind: Kind) -> Any:
    """The value that is stored where there is none."""
    if kind.categories is not None:
        return -1
    return {"O": "", "f": np.nan, "c": np.nan}.get(kind.dtype.kind, 0)


def _read(column: StoredColumn, rows: Rows, own: Kind, common: Kind) -> Values:
    """These rows of a column whose type in its file is `own`, converted to the type `common`."""
    values = read_rows(column.values, rows)
    missing = np.zeros(len(rows), bool) if column.mask is None else read_rows(column.mask, rows).astype(bool)
    if own.categories is not None:
        missing = values < 0
        if common.categories is None:
            by_code = _texts(own.categories)
        else:
            as_text = common.categories.dtype.kind == "O"
            by_code = common.categories.get_indexer(_texts(own.categories) if as_text else own.categories)
        values = np.append(by_code, _stand_in(common))[values]  # The code -1 picks the last item.
    elif common.dtype == TEXT:
        values = _texts(values)
    values = values.astype(common.dtype)
    values[missing] = _stand_in(common)
    return Values(values, missing)


def _texts(values: Any) -> NDArray[np.object_]:
    return np.array([label_text(value) or "" for value in values], TEXT)
