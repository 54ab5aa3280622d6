"""The columns of a data frame such as `obs`, through several files, in their own types and some rows at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from bench.cells.columns import column_names
from bench.cells.groups import Node, open_group
from bench.cells.matrix import Rows, by_part, read_rows
from bench.cells.part import reading
from bench.cells.stored_column import StoredColumn, check_codes, find_column, index_name
from bench.cells.values import as_labels, converted, join_names, join_numbers, label_text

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

    def __init__(self, paths: Sequence[Path], lengths: Sequence[int], key: str | Sequence[str]) -> None:
        self._paths, self._lengths = paths, lengths
        self._keys = [key] * len(paths) if isinstance(key, str) else key
        own_kinds: dict[str | None, dict[int, Kind]] = {}
        for file, path in enumerate(paths):
            with reading(path):
                for name, column in self._columns(open_group(path), file):
                    own_kinds.setdefault(name, {})[file] = _kind_of(column)
        self._joined = {name: self._join(name, kinds) for name, kinds in own_kinds.items()}
        self.kinds = {name: joined.kind for name, joined in self._joined.items()}
        self.index_name = index_name(open_group(paths[0])[self._keys[0]])

    def take(self, rows: Rows) -> dict[str | None, Values]:
        """The given rows of every column. They are sorted and distinct."""
        taken = {name: all_missing(kind, len(rows)) for name, kind in self.kinds.items()}
        done = 0
        for file, own_rows in by_part(rows, self._lengths):
            span = slice(done, done + len(own_rows))
            with reading(self._paths[file]):
                for name, column in self._columns(open_group(self._paths[file]), file):
                    kind, tables = self._joined[name]
                    taken[name].values[span], taken[name].missing[span] = _read(
                        column, name, own_rows, kind, tables.get(file)
                    )
            done = span.stop
        return taken

    def to_pandas(self) -> pd.DataFrame:
        """All of it, in memory."""
        taken = self.take(np.arange(sum(self._lengths)))
        columns = {name: _as_array(self.kinds[name], values) for name, values in taken.items() if name is not None}
        return pd.DataFrame(columns, index=taken[None].values)

    def _columns(self, root: Node, file: int) -> Iterator[tuple[str | None, StoredColumn]]:
        """Each column of one file, with the index first."""
        frame = root[self._keys[file]]
        for name in (None, *(name for name in column_names(frame) if name != index_name(frame))):
            yield name, find_column(root, self._keys[file], name)

    def _join(self, name: str | None, kinds: dict[int, Kind]) -> "_Joined":
        """Takes the column's type in each file that has it."""
        own = kinds.values()
        may_be_missing = len(kinds) < len(self._paths) or any(kind.nullable for kind in own)
        listed = {file: kind.categories for file, kind in kinds.items() if kind.categories is not None}
        are_numbers = [(kind.dtype if kind.categories is None else kind.categories.dtype).kind != "O" for kind in own]
        if not listed and all(are_numbers) and name is not None:
            dtype = np.result_type(*(kind.dtype for kind in own))
            return _Joined(Kind(dtype, nullable=may_be_missing and dtype.kind not in "fc"), {})
        if name is None or (len(listed) < len(kinds) and not any(are_numbers)):  # Each row may have a text of its own.
            tables = {file: _Table(categories, _texts(categories)) for file, categories in listed.items()}
            return _Joined(Kind(TEXT, nullable=name is not None and (may_be_missing or bool(listed))), tables)
        lists = {file: listed[file] if file in listed else self._distinct(file, name) for file in kinds}
        categories, codes = _join_categories(list(lists.values()), name)
        ordered = all(kind.ordered and categories.equals(kind.categories) for kind in own)
        kind = Kind(np.min_scalar_type(-len(categories) - 1), categories, ordered)
        return _Joined(kind, {file: _Table(lists[file], new) for file, new in zip(lists, codes, strict=True)})

    def _distinct(self, file: int, name: str) -> pd.Index:
        """The values of a column that this file does not have as a categorical."""
        with reading(self._paths[file]):
            column = find_column(open_group(self._paths[file]), self._keys[file], name)
            values = column.values[...]
            present = values if column.mask is None else values[~column.mask[...].astype(bool)]
        return _as_index(pd.factorize(present, sort=True)[1])


class _Table(NamedTuple):
    """One file's categories, or its distinct values, and what each becomes."""

    own: pd.Index
    joined: NDArray[Any]


class _Joined(NamedTuple):
    """A column's type through all the files, and a table for each file whose values are looked up."""

    kind: Kind
    tables: dict[int, _Table]


def _join_categories(lists: Sequence[pd.Index], name: str) -> tuple[pd.Index, list[NDArray[np.intp]]]:
    """The categories of all the files, which stay numbers if they all are, and the new code of each file's own."""
    labels = [as_labels(np.arange(len(own)), own) for own in lists]
    are_numbers = [own.dtype.kind != "O" for own in lists]
    names, positions = join_names(list(zip((own.categories for own in labels), are_numbers, strict=True)))
    codes = [np.append(new, -1)[own.codes] for own, new in zip(labels, positions, strict=True)]
    if not all(are_numbers):
        return names, codes
    distinct, firsts = np.unique(np.concatenate(codes), return_index=True)
    return pd.Index(join_numbers([own.to_numpy() for own in lists], name)[firsts[distinct >= 0]]), codes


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
    return Kind(dtype, _as_index(column.read_categories()), column.ordered)


def _as_index(values: NDArray[Any]) -> pd.Index:
    return pd.Index(values) if values.dtype.kind in "biuf" else pd.Index(_texts(values), dtype=object)


def all_missing(kind: Kind, count: int) -> Values:
    return Values(np.full(count, _stand_in(kind), kind.dtype), np.ones(count, bool))


def _stand_in(kind: Kind) -> Any:
    """The value that is stored where there is none."""
    if kind.categories is not None:
        return -1
    return {"O": "", "f": np.nan, "c": np.nan}.get(kind.dtype.kind, 0)


def _read(column: StoredColumn, name: str | None, rows: Rows, kind: Kind, table: _Table | None) -> Values:
    """These rows of one file's column, in the type that it has through all the files."""
    values = read_rows(column.values, rows)
    missing = np.zeros(len(rows), bool) if column.mask is None else read_rows(column.mask, rows).astype(bool)
    if table is not None:
        if column.categories is None:
            values = table.own.get_indexer(_as_index(values))
        check_codes(values, len(table.own), name)
        missing |= values < 0
        values = np.append(table.joined, _stand_in(kind))[values].astype(kind.dtype)  # -1 picks the last item.
    elif kind.dtype == TEXT:
        values = _texts(values)
    else:
        values[missing] = 0
        values = converted(values, kind.dtype, str(name))
    values[missing] = _stand_in(kind)
    return Values(values, missing)


def _texts(values: Any) -> NDArray[np.object_]:
    # Bytes are the usual case, and there is a name for each cell.
    return np.array([value.decode() if type(value) is bytes else label_text(value) or "" for value in values], TEXT)
