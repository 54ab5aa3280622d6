"""A data frame such as `obs` through several files. Its columns are joined here, and nowhere else."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from bench.cells.cache import Cache
from bench.cells.columns import StoredColumn, as_texts, check_codes, find_column, index_name, value_type
from bench.cells.groups import Node
from bench.cells.matrix import Rows, by_part, read_rows
from bench.cells.part import Part, reading
from bench.cells.remote import for_each
from bench.cells.values import as_labels, converted, join_names, join_numbers, with_codes

Name: TypeAlias = str | None  # None stands for the index.
Piece = TypeVar("Piece")

TEXT = np.dtype(object)
_MOST_MEAN_GAP = 32  # Rows that lie closer are read in one piece, with those between them.


@dataclass(frozen=True)
class Kind:
    """The type of a column. With `categories`, `dtype` is that of its codes. `nullable` says that it needs a mask."""

    dtype: np.dtype[Any]
    categories: Any = None
    ordered: bool = False
    nullable: bool = False


class Values(NamedTuple):
    """Some rows of a column. Where one is `missing`, a code is -1, a float is NaN, and any other value is arbitrary."""

    values: NDArray[Any]
    missing: NDArray[np.bool_]


class Table(Protocol):
    """Columns in their own types, some rows at a time."""

    @property
    def index_name(self) -> str: ...

    @property
    def kinds(self) -> Mapping[Name, Kind]: ...

    def take(self, rows: Rows) -> dict[Name, Values]:
        """These distinct rows of every column, in the order given."""


@dataclass(frozen=True)
class Held:
    """A table in memory."""

    kinds: Mapping[Name, Kind]
    columns: Mapping[Name, Values]
    index_name: str = "_index"

    def take(self, rows: Rows) -> dict[Name, Values]:
        return {name: Values(values[rows], missing[rows]) for name, (values, missing) in self.columns.items()}


class SomeRows:
    """The rows `kept` of another table, in that order."""

    def __init__(self, table: Table, kept: NDArray[np.integer]) -> None:
        self._table, self._kept = table, kept
        self.index_name, self.kinds = table.index_name, table.kinds

    def take(self, rows: Rows) -> dict[Name, Values]:
        return self._table.take(self._kept[rows].astype(np.int64))


@dataclass(frozen=True)
class Sheet:
    """The data frame at `key` in one file, and the names of its columns. Those `added` come in place of its own."""

    part: Part
    key: str
    length: int
    names: Sequence[str]
    added: Mapping[str, StoredColumn] = field(default_factory=dict)


class Frame:
    """These sheets, one after the other. It has the columns that any has, with missing values for those that lack one.

    Categories are in the order in which the files first list them. Nothing is read before it is asked for.
    """

    def __init__(self, sheets: Sequence[Sheet], cache: Cache | None = None) -> None:
        self._sheets, self._cache = sheets, cache or Cache()
        self.names = list(dict.fromkeys(name for sheet in sheets for name in (*sheet.names, *sheet.added)))

    def labels(self, name: str) -> pd.Categorical:
        """A whole column of any type, as a categorical of text."""
        coded = self._from_each_file(name, StoredColumn.read_coded)
        names, new_codes = _join_categories([categories for _, categories in coded.values()])
        pieces = [np.broadcast_to(np.int8(-1), sheet.length) for sheet in self._sheets]
        for (file, (codes, _)), new in zip(coded.items(), new_codes, strict=True):
            pieces[file] = with_codes(codes, new, names).codes
        return pd.Categorical.from_codes(np.concatenate(pieces), names, validate=False)

    def numbers(self, name: str) -> NDArray[Any] | None:
        """A whole column, with NaN where a value is missing, or None if any file has it as categories or text."""
        found: dict[int, Any] = self._from_each_file(name, StoredColumn.read_numbers)
        if any(numbers is None for numbers in found.values()):
            return None
        missing = (np.broadcast_to(np.float32(np.nan), sheet.length) for sheet in self._sheets)
        return join_numbers([found.get(file, none) for file, none in enumerate(missing)], name)

    def value_types(self, name: str) -> set[np.dtype[Any]]:
        """The types in which the files have a column's values or categories. Text is `object`."""
        return set(self._from_each_file(name, _type_of).values())

    @cached_property
    def index_name(self) -> str:
        first = self._sheets[0]
        with reading(first.part.path):
            return index_name(first.part.open()[first.key])

    @property
    def kinds(self) -> dict[Name, Kind]:
        """For each column, a type that holds its values from all the files."""
        return {name: joined.kind for name, joined in self._joined.items()}

    def take(self, rows: Rows) -> dict[Name, Values]:
        taken = {name: all_missing(kind, len(rows)) for name, kind in self.kinds.items()}
        order, done = np.argsort(rows, kind="stable"), 0
        for file, own_rows in by_part(rows[order], [sheet.length for sheet in self._sheets]):
            places, done = order[done : done + len(own_rows)], done + len(own_rows)
            with reading(self._sheets[file].part.path):
                for name, column in self._columns(file, list(taken)).items():
                    kind, lookups = self._joined[name]
                    values = _read(column, name, own_rows, kind, lookups.get(file))
                    taken[name].values[places], taken[name].missing[places] = values
        return taken

    def _columns(self, file: int, names: Sequence[Name]) -> dict[Name, StoredColumn]:
        """Those of the columns that a file has."""
        sheet = self._sheets[file]
        columns: dict[Name, StoredColumn] = {name: own for name, own in sheet.added.items() if name in names}
        stored = [name for name in names if name not in columns and (name is None or name in sheet.names)]
        root = sheet.part.open() if stored else None
        for name in stored:
            columns[name] = find_column(root, sheet.key, name)
            if (length := columns[name].values.shape[0]) != sheet.length:
                raise ValueError(f"{sheet.key} has {length} rows and {sheet.part.key} has {sheet.length}")
        return columns

    def _from_each_file(self, name: str, read: Callable[[StoredColumn, str], Piece]) -> dict[int, Piece]:
        """What `read` makes of a column, by the position of each file that has it."""

        def from_file(file: int) -> Piece:
            with reading(self._sheets[file].part.path):
                return read(self._columns(file, [name])[name], name)

        added = [file for file, sheet in enumerate(self._sheets) if name in sheet.added]
        stored = [file for file, sheet in enumerate(self._sheets) if name in sheet.names and name not in sheet.added]
        parts = [self._sheets[file].part for file in stored]
        from_files = self._cache.remembered(
            (name, read.__name__, [part.address for part in parts]),
            lambda: for_each(from_file, stored, [part.path for part in parts]),
        )
        pieces = dict(zip([*stored, *added], [*from_files, *map(from_file, added)], strict=True))
        return {file: pieces[file] for file in sorted(pieces)}

    @cached_property
    def _joined(self) -> dict[Name, "_Joined"]:
        names = [None, *(name for name in self.names if name != self.index_name)]
        own_kinds: dict[Name, dict[int, Kind]] = {name: {} for name in names}
        for file, sheet in enumerate(self._sheets):
            with reading(sheet.part.path):
                for name, column in self._columns(file, names).items():
                    own_kinds[name][file] = _kind_of(column)
        return {name: self._join(name, kinds) for name, kinds in own_kinds.items()}

    def _join(self, name: Name, kinds: dict[int, Kind]) -> "_Joined":
        """Takes the column's type in each file that has it."""
        own = kinds.values()
        may_be_missing = len(kinds) < len(self._sheets) or any(kind.nullable for kind in own)
        listed = {file: kind.categories for file, kind in kinds.items() if kind.categories is not None}
        are_numbers = [(kind if kind.categories is None else kind.categories).dtype.kind != "O" for kind in own]
        if not listed and name is not None and all(kind.dtype != TEXT for kind in own):
            dtype = np.result_type(*(kind.dtype for kind in own))
            return _Joined(Kind(dtype, nullable=may_be_missing and dtype.kind not in "fc"), {})
        if name is None or (len(listed) < len(kinds) and not any(are_numbers)):  # Each row may have a text of its own.
            lookups = {file: _Lookup(np.array(as_texts(categories), TEXT)) for file, categories in listed.items()}
            return _Joined(Kind(TEXT, nullable=name is not None and (may_be_missing or bool(listed))), lookups)
        coded = self._from_each_file(name, StoredColumn.read_coded) if len(listed) < len(kinds) else {}
        lists = [listed[file] if file in listed else coded[file][1] for file in kinds]
        categories, codes = _join_categories(lists)
        if all(are_numbers):
            distinct, firsts = np.unique(np.concatenate(codes), return_index=True)
            categories = pd.Index(join_numbers(lists, name)[firsts[distinct >= 0]])
        ordered = all(kind.ordered for kind in own) and all(
            np.array_equal(new, range(len(categories))) for new in codes
        )
        lookups = {
            file: _Lookup(new, None if file in listed else coded[file][0])
            for file, new in zip(kinds, codes, strict=True)
        }
        return _Joined(Kind(np.min_scalar_type(-len(categories) - 1), categories, ordered), lookups)


def as_pandas(table: Table, n_rows: int) -> pd.DataFrame:
    taken = table.take(np.arange(n_rows))
    columns = {name: _as_array(kind, taken[name]) for name, kind in table.kinds.items() if name is not None}
    return pd.DataFrame(columns, index=taken[None].values)


def all_missing(kind: Kind, count: int) -> Values:
    return Values(np.full(count, _stand_in(kind), kind.dtype), np.ones(count, bool))


def none_missing(values: NDArray[Any]) -> Values:
    return Values(values, np.zeros(len(values), bool))


class _Lookup(NamedTuple):
    """What each of a file's codes becomes. `codes` are those that were made for a column that has none."""

    joined: NDArray[Any]
    codes: NDArray[np.integer] | None = None


class _Joined(NamedTuple):
    """A column's type through all the files, and a lookup for each file that needs one."""

    kind: Kind
    lookups: dict[int, _Lookup]


def _join_categories(lists: Sequence[NDArray[Any]]) -> tuple[pd.Index, list[NDArray[np.intp]]]:
    """The names of all the files' categories, and the new code of each file's own."""
    labels = [as_labels(np.arange(len(own)), own) for own in lists]
    are_numbers = [own.dtype.kind in "biuf" for own in lists]
    names, positions = join_names(list(zip((own.categories for own in labels), are_numbers, strict=True)))
    return names, [np.append(new, -1)[own.codes] for own, new in zip(labels, positions, strict=True)]


def _type_of(column: StoredColumn, name: str) -> np.dtype[Any]:
    return value_type(column)


def _kind_of(column: StoredColumn) -> Kind:
    dtype = np.dtype(column.values.dtype)
    if column.categories is None:
        return Kind(dtype.newbyteorder("=") if dtype.kind in "biufc" else TEXT, nullable=column.mask is not None)
    categories = column.read_categories()
    return Kind(dtype, categories if categories.dtype.kind in "biuf" else categories.astype(TEXT), column.ordered)


def _stand_in(kind: Kind) -> Any:
    """The value that is stored where there is none."""
    if kind.categories is not None:
        return -1
    return {"O": "", "f": np.nan, "c": np.nan}.get(kind.dtype.kind, 0)


def _read(column: StoredColumn, name: Name, rows: Rows, kind: Kind, lookup: _Lookup | None) -> Values:
    """These ascending rows of one file's column, in the type that it has through all the files."""
    values = _rows_of(column.values if lookup is None or lookup.codes is None else lookup.codes, rows)
    missing = np.zeros(len(rows), bool) if column.mask is None else _rows_of(column.mask, rows).astype(bool)
    if lookup is not None:
        check_codes(values, len(lookup.joined), name)
        missing |= values < 0
        values = np.append(lookup.joined, _stand_in(kind))[values].astype(kind.dtype)  # -1 picks the last item.
    elif kind.dtype == TEXT:
        values = np.array(as_texts(values), TEXT)
    else:
        values[missing] = 0
        values = converted(values, kind.dtype, str(name))
    values[missing] = _stand_in(kind)
    return Values(values, missing)


def _rows_of(array: Node, rows: Rows) -> NDArray[Any]:
    if rows[-1] - rows[0] < _MOST_MEAN_GAP * len(rows):
        return np.asarray(array[int(rows[0]) : int(rows[-1]) + 1][rows - rows[0]])
    return read_rows(array, rows)


def _as_array(kind: Kind, column: Values) -> Any:
    if kind.categories is not None:
        return pd.Categorical.from_codes(column.values, kind.categories, kind.ordered)
    if not kind.nullable:
        return column.values
    array = pd.array(column.values)
    array[column.missing] = None
    return array
