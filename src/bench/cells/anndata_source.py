"""Several AnnData files as one source."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, Literal, TypeAlias, TypeVar

import numpy as np
import pandas as pd
import scipy.sparse as sp
from numpy.typing import NDArray

from bench.cells.columns import read_labels, read_numbers, value_type
from bench.cells.errors import InputError
from bench.cells.groups import ROW_COLUMN, Node, open_group
from bench.cells.matrix import Block, Matrix, Rows, by_part, row_sums, stack
from bench.cells.obsm import FrameSource
from bench.cells.part import Part, inspect_beside, matrix_bytes, reading
from bench.cells.source import Source
from bench.cells.values import Labels, join_labels, join_numbers

Join: TypeAlias = Literal["inner", "outer"] | None
Piece = TypeVar("Piece")


class AnnDataSource(Source):
    """The first `n_obs` rows of `parts`, with their genes aligned by `join`, or to `genes` if those are given.

    `section` is the prefix with which error messages name the setting `join`. In Python there is none.
    """

    def __init__(
        self,
        parts: Sequence[Part],
        label: str | None,
        join: Join = None,
        n_obs: int | None = None,
        genes: Sequence[str] | None = None,
        section: str = "dataset.",
    ) -> None:
        self.parts = tuple(parts)
        self.label = label
        self.join = join
        self.genes = genes or _join_genes(parts, join, section)
        lengths = [part.n_obs for part in parts]
        if n_obs:  # It ends inside the last part, or at its end.
            lengths[-1] = n_obs - sum(lengths[:-1])
        self.lengths = lengths
        self.shape = (sum(self.lengths), len(self.genes))
        self.sparse = any(part.sparse for part in parts)
        self.dtype = np.result_type(*(part.dtype for part in parts))
        stored_per_row = sum(part.n_values for part in parts) / sum(part.n_obs for part in parts)
        self.values_per_row = stored_per_row if self.sparse else len(self.genes)
        self.paths = tuple(part.path for part in parts)

    @cached_property
    def disk_bytes(self) -> int:  # type: ignore[override]
        return sum(map(matrix_bytes, self.parts))

    @property
    def format(self) -> str | None:
        """The store format that the files have as they lie, if they are all alike in it. Their genes may differ."""
        alike = len({(part.format, part.sparse, part.dtype) for part in self.parts}) == 1
        return self.parts[0].format if alike else None

    @property
    def genes_differ(self) -> bool:
        return any(part.genes != self.genes for part in self.parts)

    @property
    def ends_inside_file(self) -> bool:
        return self.lengths[-1] < self.parts[-1].n_obs

    @property
    def obs_columns(self) -> Sequence[str]:
        """Those that any of the files has."""
        return list(dict.fromkeys(name for part in self.parts for name in part.obs_columns))

    def column(self, name: str) -> pd.Categorical:
        """A column of `obs` over all the files. Its categories are in the order in which the files first list them."""
        pieces = self._from_each_file(name, read_labels)
        return join_labels([Labels(self._cut(own.values, file), own.are_numbers) for file, own in enumerate(pieces)])

    def numbers(self, name: str) -> NDArray[Any] | None:
        pieces = self._from_each_file(name, read_numbers)
        if any(piece is None for piece in pieces):
            return None
        return join_numbers([self._cut(piece, file) for file, piece in enumerate(pieces)], name)

    def holds_numbers(self, name: str) -> bool:
        return any(dtype.kind != "O" for dtype in self.value_types(name))

    def value_types(self, name: str) -> set[np.dtype[Any]]:
        """The types in which the files have the values of a column of `obs`."""
        return set(self._from_each_file(name, value_type))

    def _from_each_file(self, name: str, read: Callable[[Node, str], Piece]) -> list[Piece]:
        """What `read` makes of each file's column."""
        pieces = []
        for part in self.parts:
            if name not in part.obs_columns:
                raise InputError(f"{part.path} has no column {name} in obs. Add it there, or leave that file out.")
            with reading(part.path):
                pieces.append(read(open_group(part.path), name))
        return pieces

    def _cut(self, column: Any, file: int) -> Any:
        """Those of a file's rows that belong to the source."""
        part = self.parts[file]
        with reading(part.path):
            if len(column) != part.n_obs:
                raise ValueError(f"obs has {len(column)} rows and {part.key} has {part.n_obs}")
        return column[: self.lengths[file]]

    def matrix(self, key: str) -> Source:
        return self.matrix_or_frame(key, "extras") or FrameSource(self.paths, self.lengths, key, self.join)

    def matrix_or_frame(self, key: str, setting: str) -> "AnnDataSource | None":
        """A layer or an entry of `obsm`, or None if it is a data frame. `setting` is the one that asked for it."""
        parts = [inspect_beside(part, key, setting) for part in self.parts]
        found = [part for part in parts if part is not None]
        if not found:
            return None
        if len(found) < len(parts) or (key.startswith("obsm/") and len({part.genes for part in found}) > 1):
            raise InputError(f"The files differ in the columns of {key}. Leave it out of {setting}.")
        if key.startswith("obsm/"):
            return AnnDataSource(found, None, None, self.shape[0])
        layer = AnnDataSource(found, None, self.join, self.shape[0], self.genes)
        pairs = {(part.genes, own.genes): own for part, own in zip(self.parts, found, strict=True)}
        for (genes, own_genes), own in pairs.items():
            if genes != own_genes:
                if len(set(genes)) < len(genes) or len(set(own_genes)) < len(own_genes):
                    raise InputError(f"{own.path} repeats gene names, so {key} cannot be matched to raw by name.")
                layer.absent_genes |= set(genes) - set(own_genes)
        return layer

    @cached_property
    def rows_before_shuffling(self) -> Rows | None:  # type: ignore[override]
        if not all(part.shuffled for part in self.parts):
            return None
        pieces, first_row = [], 0
        for part, length in zip(self.parts, self.lengths, strict=True):
            with reading(part.path):
                numbers = open_group(part.path)["obs"][ROW_COLUMN][:length]
            # Their ranks, since a sample has only some of the numbers. Each file was shuffled by itself.
            pieces.append(first_row + np.argsort(np.argsort(numbers)))
            first_row += length
        return np.concatenate(pieces)

    def take(self, rows: Rows) -> Block:
        return stack([self._take(self.parts[index], part_rows) for index, part_rows in by_part(rows, self.lengths)])

    def totals(self, rows: Rows) -> NDArray[np.float64]:
        """Over all of each file's own genes, also those that the join leaves out."""
        return np.concatenate(
            [row_sums(self._read(self.parts[file], own)) for file, own in by_part(rows, self.lengths)]
        )

    def columns_of(self, part: Part) -> NDArray[np.intp]:
        """The position among `genes` of each of a file's own, or -1."""
        if part.genes == self.genes:  # Their names may then repeat.
            return np.arange(len(self.genes))
        return np.asarray(pd.Index(self.genes).get_indexer(part.genes))

    def _read(self, part: Part, rows: Rows) -> Block:
        with reading(part.path):
            block = Matrix(open_group(part.path)[part.key]).take(rows)
            if part.sparse:
                block.check_format(full_check=True)
        return block

    def _take(self, part: Part, rows: Rows) -> Block:
        block = self._read(part, rows)
        if part.genes != self.genes:
            block = move_columns(block, self.columns_of(part), len(self.genes))
        if self.sparse:
            block = sp.csr_matrix(block)
        return block.astype(self.dtype, copy=False)


def _join_genes(parts: Sequence[Part], join: Join, section: str) -> tuple[str, ...]:
    """The genes of the joined files. Raises if they differ and `join` is None, or if they cannot be joined."""
    first = parts[0]
    other = next((part for part in parts if part.genes != first.genes), None)
    if other is None:
        return first.genes
    inner, outer = (f"{section}join={how}" if section else f'join="{how}"' for how in ("inner", "outer"))
    if join is None:
        how = "the same genes in another order" if set(other.genes) == set(first.genes) else "other genes"
        raise InputError(
            f"{other.path} has {how} than {first.path}. "
            f"Align them by name with {inner} (the shared genes) or {outer} (all of them)."
        )
    for part in parts:
        if len(set(part.genes)) < len(part.genes):
            raise InputError(f"{part.path} repeats gene names, so it cannot be joined. Use var_names_make_unique().")
    if join == "outer":
        return tuple(dict.fromkeys(gene for part in parts for gene in part.genes))
    shared = set(first.genes).intersection(*(part.genes for part in parts))
    if not shared:
        raise InputError(f"No gene is in all the files, such as {first.path} and {other.path}. Use {outer}.")
    return tuple(gene for gene in first.genes if gene in shared)


def move_columns(block: Block, targets: NDArray[np.intp], width: int) -> Block:
    """Put column `i` at `targets[i]`, or drop it where that is -1."""
    kept = np.flatnonzero(targets >= 0)
    if sp.issparse(block):
        block = block[:, kept]
        moved = sp.csr_matrix((block.data, targets[kept][block.indices], block.indptr), shape=(block.shape[0], width))
        moved.sort_indices()
        return moved
    moved = np.zeros((len(block), width), block.dtype)
    moved[:, targets[kept]] = block[:, kept]
    return moved
