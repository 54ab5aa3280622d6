"""The columns that `obs` gains: `file`, and those of the user's table of files or of cells."""

import csv
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from bench.cells.columns import StoredColumn, as_texts, read_names, stored_column
from bench.cells.errors import InputError, one_line, some
from bench.cells.part import Choices, Part, reading
from bench.cells.remote import locate

Added: TypeAlias = dict[str, StoredColumn]

FILE = "file"
_MISSING = ["", "NA", "N/A", "n/a", "#N/A", "NaN", "nan"]  # pandas would also take None, which is a treatment's name.
_WITH_THOUSANDS = r"-?\d{1,3}(?:(?:,\d{3})+(?:\.\d+)?|(?:\.\d{3})+,\d+)"
_ENDINGS = (".zip", ".zarr", ".h5ad", ".h5mu", ".h5", ".hdf5")


def file_names(parts: Sequence[Part]) -> list[str]:
    """Each file's name, after as many of its folders as set it apart."""
    paths = [Path("/", *part.path.parts) for part in parts]  # URLs too.
    if len({path.name for path in paths}) == len(paths):
        return [path.name for path in paths]
    shared = os.path.commonpath([path.parent for path in paths])
    return [str((path / part.group).relative_to(shared)) for path, part in zip(paths, parts, strict=True)]


def added_columns(parts: Sequence[Part], choices: Choices) -> list[Added]:
    """For each file. One that has a column `file` keeps it, as a converted store has that of the files it came from."""
    added: list[Added] = [{} for _ in parts]
    if choices.metadata is not None:
        added = _joined(_table(choices.metadata, f"{choices.section}metadata"), parts, f"{choices.section}metadata")
    for part, name, own in zip(parts, file_names(parts), added, strict=True):
        if FILE not in part.obs_columns:
            own[FILE] = StoredColumn(_Repeated(np.zeros(1, np.int8), part.n_obs), None, np.array([name], object))
    return added


@dataclass(frozen=True)
class _Repeated:
    """An array that has one value throughout. Unlike NumPy's broadcast ones, it stays small when it is pickled."""

    value: NDArray[Any]
    length: int

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.value.dtype

    def __getitem__(self, rows: Any) -> NDArray[Any]:
        return np.array(np.broadcast_to(self.value, self.length)[rows])


def _table(metadata: Any, name: str) -> pd.DataFrame:
    """Its index has the cells' names, if it has any."""
    if isinstance(metadata, pd.DataFrame):
        table = metadata.reset_index(FILE) if FILE in metadata.index.names and FILE not in metadata else metadata
    else:
        try:
            with locate(str(metadata)).open("rb") as file:
                table = pd.read_parquet(file) if str(metadata).endswith((".parquet", ".pq")) else _read_csv(file)
        except InputError:
            raise
        except (OSError, ValueError, csv.Error, ImportError) as error:
            cure = "Give a Parquet file, or a CSV file in UTF-8 with its headings on the first line."
            raise InputError(f"Cannot read {name}={metadata} ({one_line(error)}). {cure}") from None
    table = table.rename(columns=_heading)
    if table.columns.has_duplicates:
        raise InputError(f"{name} has two columns named {table.columns[table.columns.duplicated()][0]}. Keep one.")
    return _indexed(table, name)


def _indexed(table: pd.DataFrame, name: str) -> pd.DataFrame:
    """A table of cells gets their names as its index, from its first column if need be."""
    if list(table.columns[:1]) == ["Unnamed: 0"]:  # An index that pandas or R saved.
        table = table.set_index("Unnamed: 0")
    is_numbered = table.index.dtype.kind in "iu" and (np.diff(table.index) == 1).all()
    if FILE in table and (is_numbered or isinstance(table.index, pd.RangeIndex)):
        table = table.drop_duplicates().reset_index(drop=True)
        if not table[FILE].duplicated().any():
            return table
    elif not isinstance(table.index, pd.RangeIndex):
        return table
    others = table.columns.drop(FILE, errors="ignore")
    if FILE in table and (others.empty or table[others[0]].dtype.kind in "biuf"):
        repeated = table[FILE][table[FILE].duplicated()].iloc[0]
        raise InputError(f"{name} has several rows for the file {repeated}. Keep one, or name a cell in each.")
    return table.set_index(others[0]) if len(others) else table


def _read_csv(file: Any) -> pd.DataFrame:
    """All of it as text at first, so that names such as 007 stay as they are typed."""
    separator = max(",;\t", key=file.readline().decode("utf-8-sig").count)
    file.seek(0)
    options: dict[str, Any] = {"encoding": "utf-8-sig", "skipinitialspace": True, "keep_default_na": False}
    table = pd.read_csv(file, sep=separator, dtype=str, na_values=_MISSING, **options)
    table = table.dropna(how="all").reset_index(drop=True).apply(lambda column: column.str.strip())
    return table.apply(lambda column: column if _heading(column.name) == FILE else _typed(column, separator))


def _heading(name: object) -> str:
    text = str(name).strip()
    return FILE if text.lower() == FILE else text


def _typed(column: pd.Series, separator: str) -> pd.Series:
    """Numbers or truth values, if that is all it holds. Ids such as 007, or 1.1 beside 1.10, stay text."""
    present = column.dropna()
    if present.str.lower().isin(["true", "false"]).all():
        return column.str.lower().map({"true": True, "false": False}).astype("boolean")
    if separator == ";" and present.str.fullmatch(r"-?\d+(,\d+)?").all():  # Where the comma is the decimal mark.
        column = column.str.replace(",", ".")
    elif (grouped := present.str.fullmatch(_WITH_THOUSANDS)).any():
        raise InputError(
            f"The metadata has {present[grouped].iloc[0]} in {column.name}. Leave out the thousands' marks."
        )
    numbers = pd.to_numeric(column, errors="coerce")
    return column if numbers.nunique() < present.nunique() or present.str.match(r"0\d").any() else numbers


def _joined(table: pd.DataFrame, parts: Sequence[Part], name: str) -> list[Added]:
    """A table without `file`, or with several rows for a file, is one of cells."""
    files = _files_of_rows(table[FILE], parts, name) if FILE in table else None
    table = table.drop(columns=FILE, errors="ignore")
    if files is not None and np.bincount(files[files >= 0]).max() == 1:
        rows = {file: row for row, file in enumerate(files)}
        return [_of_file(table.iloc[[rows[file]]], part) if file in rows else {} for file, part in enumerate(parts)]
    cells = pd.Index(as_texts(table.index.to_numpy()), dtype=object)
    added, times_used = [], np.zeros(len(table), np.int32)
    for file, part in enumerate(parts):
        candidates = np.arange(len(table)) if files is None else np.flatnonzero(files == file)
        own = cells if files is None else cells[candidates]
        if own.has_duplicates:
            raise InputError(
                f"{name} has several rows for {own[own.duplicated()][0]!r}. Keep one for each file or cell."
            )
        with reading(part.path):
            found = own.get_indexer(read_names(part.open(), "obs"))
        found = np.append(candidates, -1)[found]
        times_used[np.unique(found[found >= 0])] += 1
        added.append(_of_cells(table, found) if found.max() >= 0 else {})
    if not times_used.any():
        raise InputError(
            f"{name} names none of the cells: it has {some(cells[:2])}. "
            f"Give it one row for each file, named in a column `{FILE}`, or the cells' names as its first column."
        )
    if times_used.max() > 1:
        raise InputError(
            f"Several files have a cell {cells[times_used.argmax()]!r}, which {name} names. "
            f"Add a column `{FILE}` to say which is meant."
        )
    return added


def _files_of_rows(column: pd.Series, parts: Sequence[Part], name: str) -> NDArray[np.intp]:
    """The position of the file that each row names, or -1. A name may lack its ending, and have its folders."""
    tails = [_tails(PurePosixPath(*part.path.parts)) for part in parts]
    times = Counter(tail for own in tails for tail in own)
    file_of = {tail: file for file, own in enumerate(tails) for tail in own}
    codes, typed = pd.factorize(column)
    found = []
    for text in as_texts(np.asarray(typed)):
        tail = next((tail for tail in _tails(PurePosixPath(text), bare=False) if tail in file_of), None)
        if tail is not None and times[tail] > 1 and tail == text:
            raise InputError(f"{name} has {text!r}, which fits several files. Add its folder or its ending.")
        found.append(file_of[tail] if tail is not None and times[tail] == 1 else -1)
    unnamed = {tail.lower(): parts[file].path for file in {*range(len(parts))} - {*found} for tail in tails[file]}
    for text, file in zip(as_texts(np.asarray(typed)), found, strict=True):
        if file < 0 and text.lower() in unnamed:
            raise InputError(f"{name} has {text!r}, and no row for {unnamed[text.lower()]}. Spell it as the file is.")
    if max(found, default=-1) < 0:
        raise InputError(
            f"The column {FILE} of {name} names none of the files: it has {some(map(str, typed[:2]))}, "
            f"and they are {some(file_names(parts)[:2])}."
        )
    return np.asarray(np.append(found, -1)[codes])


def _tails(path: PurePosixPath, *, bare: bool = True) -> list[str]:
    """A path without more and more of its folders. With `bare`, also without its ending."""
    stem = path.name
    for ending in _ENDINGS if bare else ():
        stem = stem.removesuffix(ending)
    names = dict.fromkeys([path.name, stem])
    return ["/".join([*path.parts[start:-1], name]) for start in range(len(path.parts)) for name in names]


def _of_file(row: pd.DataFrame, part: Part) -> Added:
    columns = {name: stored_column(row[name]) for name in row if row[name].notna().all()}
    return {name: own._replace(values=_Repeated(own.values, part.n_obs)) for name, own in columns.items()}


def _of_cells(table: pd.DataFrame, rows: NDArray[np.intp]) -> Added:
    """The row -1 stands for a cell that the table lacks."""
    return {name: stored_column(table[name].iloc[np.maximum(rows, 0)], rows < 0) for name in table}
