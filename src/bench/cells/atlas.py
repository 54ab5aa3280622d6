"""`Atlas`: AnnData files as one table of cells."""

import copy
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self, cast

import anndata
import numpy as np
import pandas as pd
import scipy.sparse as sp
from numpy.typing import NDArray

from bench.cells.cache import Cache, open_cache
from bench.cells.columns import column_names, stored_column, value_type
from bench.cells.errors import InputError, some, suggest
from bench.cells.frame import Frame, Sheet, SomeRows, Table, as_pandas
from bench.cells.genes import Alignment, align, joined_var, move_columns
from bench.cells.groups import ROW_COLUMN
from bench.cells.listing import quick_stamp
from bench.cells.matrix import Block, Rows, by_part, row_sums, stack
from bench.cells.metadata import FILE, added_columns, file_names
from bench.cells.obsm import FrameSource
from bench.cells.opening import Paths, checked_choices, find_files, open_parts, sharing_genes
from bench.cells.part import (
    Choices,
    Join,
    Part,
    check_self_contained,
    inspect_beside,
    matrix_bytes,
    reading,
    split_address,
)
from bench.cells.remote import for_each
from bench.cells.scale import COUNTS, check_same_scale, has_fractions, scale_of
from bench.cells.source import Source
from bench.cells.values import as_labels, recoded, row_dtype


class Atlas(Source):
    """Files that may differ in their genes, names and layout, as one table of cells. They are read where they lie.

    `atlas[cells]` and `atlas[cells, genes]` choose as they do for an AnnData, and read no values.

    Parameters
    ----------
    paths
        A file, folder, glob, URL or backed AnnData, or several. A modality of MuData is "a.h5mu/mod/rna".
    genes
        The names of the columns, in order. Without `join="outer"`, every file must have them all.
    join
        For files whose genes differ: "inner" for the shared ones, or "outer" for all, with zeros for those lacking.
    gene_key
        A column of `var` that has the genes' names, or several. A file that has none of them uses its index.
    layer
        A layer or "raw" in place of "X", or several. Each file gives the first that it has.
    metadata
        A data frame, or a CSV or Parquet file, with further columns for `obs`. Its rows are matched by its column
        `file`, or by the cells' names, or by both.
    cache
        A folder on a quick disk. Loaders keep the decoded rows there for later epochs and jobs, and what opening the
        files has shown is kept there too.
    storage_options
        For fsspec, if the paths are URLs: such as {"requester_pays": True}, or credentials.

    Attributes
    ----------
    parts, alignment
        The files, and where their columns go among the genes.
    file_rows
        The number of each cell, counted through the files. It is None if they are all there, in order.
    """

    file_rows: NDArray[np.integer] | None = None
    label: str | None = None
    cache = Cache()
    _edits: Mapping[str, Any] = {}  # The columns that the user had set in `obs` when this was made from another.

    def __init__(
        self,
        paths: Paths,
        *,
        genes: Iterable[str] | None = None,
        join: Join = None,
        gene_key: str | Sequence[str] | None = None,
        layer: str | Sequence[str] | None = None,
        metadata: Any = None,
        cache: str | os.PathLike[str] | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        choices = checked_choices(genes, join, gene_key, layer, metadata)
        found = find_files(paths, storage_options)
        files = {str(file): file for file, _ in map(split_address, (address for address, _ in found))}
        stamps = dict(zip(files, for_each(quick_stamp, list(files.values())), strict=True))
        self.cache = open_cache(cache, list(files.values()))

        def learn() -> tuple[list[Part], Alignment]:
            parts = open_parts(found, choices)
            alignment = _checked_alignment(parts, choices)
            if cache is not None:
                for_each(check_self_contained, parts, [part.path for part in parts])
            return [replace(part, path=cast("Path", str(part.path))) for part in parts], alignment

        name = [address for address, _ in found], choices.genes, choices.join, choices.gene_key, choices.layer
        is_backed = any(adata is not None for _, adata in found)  # Its names may not be those in its file.
        learned, alignment = learn() if is_backed else self.cache.remembered(name, learn)
        parts = [replace(part, path=files[str(part.path)], stamp=stamps[str(part.path)]) for part in learned]
        self._open(parts, alignment, choices)

    @classmethod
    def of(cls, parts: Sequence[Part], choices: Choices) -> Self:
        """From files that have been inspected, and share their genes."""
        atlas = cls.__new__(cls)
        atlas._open(parts, _checked_alignment(parts, choices), choices)
        return atlas

    def _open(self, parts: Sequence[Part], alignment: Alignment, choices: Choices) -> None:
        self.parts, self.alignment, self.choices = tuple(parts), alignment, choices
        added = list(zip(self.parts, added_columns(self.parts, choices), strict=True))
        lacking = (part.path.name for part, own in added if own.keys() <= {FILE})
        self._not_in_metadata = [] if choices.metadata is None else list(lacking)
        self._obs = Frame([Sheet(part, "obs", part.n_obs, part.obs_columns, own) for part, own in added], self.cache)
        self._describe()

    def _describe(self) -> None:
        """Set what follows from the files, the alignment and the chosen cells."""
        self.genes, self.paths = self.alignment.genes, tuple(part.path for part in self.parts)
        self.lengths = self._file_lengths = [part.n_obs for part in self.parts]
        if self.file_rows is not None:
            counts = np.diff(np.searchsorted(np.sort(self.file_rows), np.cumsum([0, *self.lengths])))
            self.lengths = counts[counts > 0].tolist()
        self.shape = (sum(self.lengths), len(self.genes))
        self.sparse = any(part.sparse for part in self.parts)
        self.dtype = np.result_type(*(part.dtype for part in self.parts))
        if self.alignment.summed and self.dtype.itemsize < 4:  # A sum may not fit.
            self.dtype = np.result_type(self.dtype, np.int32)

    def _changed(self, **changes: Any) -> Self:
        atlas = copy.copy(self)
        cached = [name for name in vars(self) if isinstance(getattr(Atlas, name, None), cached_property)]
        atlas.__dict__ = {name: value for name, value in vars(self).items() if name not in cached}
        atlas.__dict__ |= changes if "_edits" in changes else {"_edits": self._edits_so_far(), **changes}
        atlas._describe()
        if atlas.parts is not self.parts or atlas.alignment is not self.alignment:
            _check_sums(atlas.parts, atlas.alignment)
        return atlas

    # What users call.

    @cached_property
    def obs(self) -> pd.DataFrame:
        """The columns of all the files, the metadata and `file`. They are read when this is first used.

        A column that you add or change goes on to any slice or loader that you make afterwards.
        """
        obs = self._obs_as_read.assign(**self._edits)
        for name in () if self.file_rows is None else obs.select_dtypes("category"):
            obs[name] = obs[name].cat.remove_unused_categories()
        return obs

    @cached_property
    def _obs_as_read(self) -> pd.DataFrame:
        return as_pandas(self.table("obs"), len(self))

    def _edits_so_far(self) -> Mapping[str, Any]:
        if "obs" not in vars(self):
            return self._edits
        as_read = self._obs_as_read
        if not self.obs.index.equals(as_read.index):
            raise InputError("The rows of atlas.obs were renamed, sorted or dropped. Choose cells with atlas[...].")
        changed = (name for name in self.obs if name not in as_read or not _is_same(self.obs[name], as_read[name]))
        return {str(name): self.obs[name].array.copy() for name in changed}

    @cached_property
    def var(self) -> pd.DataFrame:
        """Each value comes from the first file that has one for that gene."""
        return as_pandas(self.table("var"), self.shape[1])

    @property
    def var_names(self) -> pd.Index:
        return pd.Index(self.genes)

    @cached_property
    def measured(self) -> pd.DataFrame:
        """Files by genes: whether the file has the gene. Its rows are those that the codes of obs["file"] stand for."""
        has, names = self._has_genes(), pd.Index(file_names(self.parts))
        if any(FILE in part.obs_columns for part in self.parts):  # Then a file may have any number of names.
            column = self._obs.labels(FILE)
            of_files, names = has, column.categories
            has = np.ones((len(names), self.shape[1]), bool)
            for own, codes in zip(of_files, np.split(column.codes, np.cumsum(self._file_lengths)), strict=False):
                has[np.setdiff1d(codes, [-1])] &= own
        return pd.DataFrame(has, names.rename(FILE), self.var_names)

    def _has_genes(self) -> NDArray[np.bool_]:
        has = np.zeros((len(self.parts), self.shape[1] + 1), bool)  # A column that is left out marks the last.
        for file in range(len(self.parts)):
            has[file, self.alignment.targets_of(file)] = True
        return has[:, :-1]

    def to_anndata(self) -> anndata.AnnData:
        """An AnnData whose `X` is a dask array of float32, over which scanpy works out of core."""
        from bench.direct.bulk import as_dask_array  # The readers are built on this class.

        return anndata.AnnData(as_dask_array(self._changed(_edits={})), self.obs.copy(), self.var.copy())

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: Any) -> Self:
        if isinstance(key, tuple) and len(key) != 2:
            raise InputError("An Atlas takes [cells] or [cells, genes].")
        cells, genes = key if isinstance(key, tuple) else (key, slice(None))
        rows = _positions(self._rows_named(cells) if _are_names(cells) else cells, len(self), "cells")
        if _are_names(genes):
            alignment = self.alignment.named(list(map(str, np.atleast_1d(genes))))
        else:
            columns = _positions(genes, self.shape[1], "genes")
            alignment = self.alignment if columns is None else self.alignment.at(columns)
        file_rows = self.file_rows if rows is None else self.in_files(rows).astype(row_dtype(sum(self._file_lengths)))
        edits = {name: column if rows is None else column[rows] for name, column in self._edits_so_far().items()}
        return self._changed(file_rows=file_rows, alignment=alignment, _edits=edits)

    def _rows_named(self, names: Any) -> NDArray[np.intp]:
        names, known = np.atleast_1d(names), self.obs.index
        rows, unknown = known.get_indexer_non_unique(names)
        if len(unknown):
            raise InputError(f"No cell is named {some(names[unknown].tolist())}. They are such as {known[0]!r}.")
        if len(rows) > len(names):
            raise InputError('Several cells have one of these names. Choose by a mask, with the help of obs["file"].')
        return np.asarray(rows)

    def __repr__(self) -> str:
        has = self._has_genes()
        lines = _kinds_of_file(self.parts, has.sum(axis=1).tolist())
        if n_absent := np.count_nonzero(~has.any(axis=0)):
            lines.append(f"In no file: {n_absent:,} of the genes")
        if self._not_in_metadata:
            lines.append(f"Not in the metadata: {some(self._not_in_metadata)}")
        lines.append(f"obs: {', '.join(self.obs_columns)}")
        return "\n  ".join([f"Atlas of {self.shape[0]:,} cells and {self.shape[1]:,} genes", *lines])

    # What loaders, conversions and the audit call.

    def with_label(self, label: str | None, categories: Sequence[str] | None = None) -> Self:
        """A copy whose `labels` are this column of `obs`, with these categories if any are given."""
        atlas = self._changed(label=label)
        if label is not None and label not in atlas.obs_columns:
            hint, section = suggest(label, atlas.obs_columns), self.choices.section
            raise InputError(
                f"{self.paths[0]} has no column {label} in obs. It has: {', '.join(atlas.obs_columns)}. "
                + (hint if hint.startswith("Did") else f"Set {section}label to one of them, or leave it out.")
            )
        if label is not None and categories is not None:
            atlas.labels = recoded(atlas.column(label), categories)
        return atlas

    @property
    def whole(self) -> Self:
        """The same genes, of all the cells in the files."""
        return self if self.file_rows is None else self._changed(file_rows=None, _edits={})

    def in_files(self, rows: NDArray[np.integer]) -> Rows:
        """The numbers that these cells have in the `whole`."""
        return (rows if self.file_rows is None else self.file_rows[rows]).astype(np.int64, copy=False)

    def from_files(self, rows: Rows) -> Rows:
        """The inverse of `in_files`."""
        if self.file_rows is None:
            return rows
        ascending, order = self._ascending
        return order[np.searchsorted(ascending, rows.astype(ascending.dtype))].astype(np.int64)

    @cached_property
    def _ascending(self) -> tuple[NDArray[np.integer], NDArray[np.integer]]:
        assert self.file_rows is not None
        order = np.argsort(self.file_rows, kind="stable")
        return self.file_rows[order], order.astype(self.file_rows.dtype)

    @property
    def stored_per_row(self) -> float:
        """The mean number of values that the files have for a cell, whichever genes are chosen."""
        return sum(part.n_values for part in self.parts) / sum(self._file_lengths)

    @cached_property
    def values_per_row(self) -> float:  # type: ignore[override]
        if not self.sparse:
            return self.shape[1]
        is_as_stored = self.file_rows is None and not self.alignment.drops and all(part.sparse for part in self.parts)
        return self.stored_per_row if is_as_stored else self.sampled_values_per_row()

    @cached_property
    def disk_bytes(self) -> int:  # type: ignore[override]
        return sum(map(matrix_bytes, self.parts))

    @property
    def obs_columns(self) -> Sequence[str]:
        return list(dict.fromkeys([*self._obs.names, *self._edits]))

    def column(self, name: str) -> pd.Categorical:
        """It has the categories of all the files' cells, so that codes mean the same in every part of them."""
        if name in self._edits:
            return as_labels(*stored_column(pd.Series(self._edits[name])).read_coded(name))
        return self._chosen(self._obs.labels(name))

    def numbers(self, name: str) -> NDArray[Any] | None:
        if name in self._edits:
            return stored_column(pd.Series(self._edits[name])).read_numbers(name)
        numbers = self._obs.numbers(name)
        return None if numbers is None else self._chosen(numbers)

    def holds_numbers(self, name: str) -> bool:
        return any(dtype.kind != "O" for dtype in self.value_types(name))

    def value_types(self, name: str) -> set[np.dtype[Any]]:
        if name in self._edits:
            return {value_type(stored_column(pd.Series(self._edits[name])))}
        return self._obs.value_types(name)

    def _chosen(self, column: Any) -> Any:
        return column if self.file_rows is None else column[self.file_rows]

    def table(self, key: str) -> Table:
        """`obs`, `var` or a data frame of `obsm`."""
        if key == "var":
            return joined_var(self.parts, self.alignment)
        frame = self._obs if key == "obs" else Frame([_sheet(part, key) for part in self.parts])
        return frame if self.file_rows is None else SomeRows(frame, self.file_rows)

    def matrix(self, key: str) -> Source:
        matrix = None if key.startswith("mod/") else self.matrix_or_frame(key, "extras")
        join = self.choices.join or (None if self.choices.genes is None else "inner")
        return FrameSource(self.parts, self.file_rows, key, join) if matrix is None else matrix

    def matrix_or_frame(self, key: str, setting: str) -> Self | None:
        """A layer or an entry of `obsm`, or None if it is a data frame. `setting` is the one that asked for it."""
        parts = sharing_genes(filter(None, (inspect_beside(part, key, setting, self.choices) for part in self.parts)))
        if not parts:
            return None
        if len(parts) < len(self.parts) or (key.startswith("obsm/") and len({part.genes for part in parts}) > 1):
            raise InputError(f"The files differ in the columns of {key}. Leave it out of {setting}.")
        if key.startswith("obsm/"):
            as_they_are = Alignment(tuple(map(str, parts[0].genes)), (None,) * len(parts))
            return self._changed(parts=parts, alignment=as_they_are, label=None)
        if all(own.genes == part.genes for own, part in zip(parts, self.parts, strict=True)):
            return self._changed(parts=parts, label=None)
        if len(set(self.genes)) < len(self.genes):
            raise InputError(f"{self.paths[0]} repeats gene names, so {key} cannot be matched to raw by name.")
        layer = self._changed(parts=parts, alignment=Alignment.by_name(self.genes, parts), label=None)
        is_absent = (self._has_genes() & ~layer._has_genes()).any(axis=0)
        layer.absent_genes = frozenset(self.var_names[is_absent])
        return layer

    @cached_property
    def rows_before_shuffling(self) -> Rows | None:  # type: ignore[override]
        if not all(part.shuffled for part in self.parts):
            return None
        pieces, first_row = [], 0
        for part in self.parts:  # Each file was shuffled by itself.
            with reading(part.path):
                pieces.append(first_row + part.open()["obs"][ROW_COLUMN][...])
            first_row = pieces[-1].max() + 1
        return np.argsort(np.argsort(self._chosen(np.concatenate(pieces))))  # Ranks, since some may be left out.

    def take(self, rows: Rows) -> Block:
        blocks = []
        for file, block in self.read_as_stored(rows):
            block = block.astype(self.dtype, copy=False)
            if (targets := self.alignment.targets[file]) is not None:
                block = move_columns(block, targets, self.shape[1])
            blocks.append(sp.csr_matrix(block) if self.sparse else block)
        return self._in_order_of(rows, stack(blocks))

    def totals(self, rows: Rows) -> NDArray[np.float64]:
        """Over all of each file's own genes, also those that are not chosen."""
        totals = np.concatenate([row_sums(block) for _, block in self.read_as_stored(rows)])
        return np.asarray(self._in_order_of(rows, totals))

    def read_as_stored(self, rows: Rows) -> Iterable[tuple[int, Block]]:
        """Each file that has any of these cells, and their rows as they lie in it. It reads through h5py or zarr."""
        for file, own_rows in by_part(np.sort(self.in_files(rows)), self._file_lengths):
            part = self.parts[file]
            with reading(part.path):
                block = part.matrix().take(own_rows)
                if part.sparse:
                    block.check_format(full_check=True)
            yield file, part.without_other_features(block)

    def _in_order_of(self, rows: Rows, as_stored: Block) -> Block:
        in_files = self.in_files(rows)
        return as_stored[np.argsort(np.argsort(in_files))] if (np.diff(in_files) < 0).any() else as_stored


def _checked_alignment(parts: Sequence[Part], choices: Choices) -> Alignment:
    alignment = align(parts, choices)
    check_same_scale(parts, choices)
    _check_sums(parts, alignment)
    return alignment


def _check_sums(parts: Sequence[Part], alignment: Alignment) -> None:
    for file, gene in alignment.summed.items():
        part = parts[file]
        if (scale := scale_of(part)) not in (COUNTS, None):
            raise InputError(
                f"{part.path} has several genes named {gene!r}, and its {scale} in {part.key} cannot be added up. "
                "Leave that gene out, or read the counts, or name the genes by their ids with gene_key."
            )


def _kinds_of_file(parts: Sequence[Part], n_measured: Sequence[int]) -> list[str]:
    kinds = defaultdict(list)
    for part, name, n_genes in zip(parts, file_names(parts), n_measured, strict=True):
        scale = scale_of(part) or "zeros"
        values = f"{scale} with fractions" if scale == COUNTS and has_fractions(part) else scale
        layout = "dense" if part.layout == "dense" else part.layout.upper()
        named_by = f"var[{part.gene_key!r}]" if part.gene_key else "the index"
        kinds[f"{values} in {part.key} ({layout})", named_by].append((name, n_genes))
    lines = []
    for (matrix, named_by), files in kinds.items():
        names, counts = zip(*files, strict=True)
        matched = " to ".join(f"{count:,}" for count in sorted({min(counts), max(counts)}))
        which = names[0] if len(names) == 1 else f"{len(names):,} files, such as {names[0]}"
        lines.append(f"{which}: {matrix}, {matched} of the genes by {named_by}")
    return lines


def _is_same(column: pd.Series, as_read: pd.Series) -> bool:
    """Categories that no cell has do not count."""
    if isinstance(column.dtype, pd.CategoricalDtype) and isinstance(as_read.dtype, pd.CategoricalDtype):
        column, as_read = column.cat.remove_unused_categories(), as_read.cat.remove_unused_categories()
    return bool(column.equals(as_read))


def _sheet(part: Part, key: str) -> Sheet:
    with reading(part.path):
        return Sheet(part, key, part.n_obs, column_names(part.open()[key]))


def _are_names(choice: Any) -> bool:
    return not isinstance(choice, slice) and any(isinstance(first, str) for first in np.ravel(choice)[:1])


def _positions(choice: Any, length: int, what: str) -> NDArray[np.integer] | None:
    """Those that a slice, a mask or numbers choose, or None for all of them in order."""
    if choice is ... or (isinstance(choice, slice) and choice == slice(None)):
        return None
    if isinstance(getattr(choice, "dtype", None), pd.BooleanDtype):  # From comparing a column with missing values.
        choice = choice.fillna(False).astype(bool)
    everything = np.arange(length, dtype=row_dtype(length))
    try:
        positions = everything[choice if isinstance(choice, slice) else np.atleast_1d(choice)]
    except (IndexError, TypeError) as error:
        raise InputError(f"Choose {what} by a mask of {length:,}, by numbers or by names ({error}).") from None
    if positions.ndim != 1 or not len(positions):
        raise InputError(f"That leaves none of the {what}. Choose at least one.")
    if (positions[1:] > positions[:-1]).all():
        return None if len(positions) == length else positions
    if len(np.unique(positions)) < len(positions):
        raise InputError(f"That chooses some {what} twice. List each once.")
    return positions
