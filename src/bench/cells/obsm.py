"""The extras that need more care than counts: those with named columns, and numbers too long for float32."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse as sp
from numpy.typing import NDArray

from bench import allocation
from bench.cells.columns import column_names, find_column, read_names
from bench.cells.errors import InputError, some
from bench.cells.matrix import Block, Rows
from bench.cells.part import Part, inspect_modality, reading
from bench.cells.source import SAMPLE_PLACES, Source
from bench.cells.values import converted, float32_holds

_FLOAT64 = np.dtype(np.float64)
_SAMPLE_VALUES = 2**22
_LEAST_INEXACT = 2**53  # From here on, float64 lacks some whole numbers.


class FrameSource(Source):
    """A data frame of `obsm`, or another modality of MuData, in memory. Its `genes` are its columns, aligned by name.

    An outer `join` has NaN for a column that a file lacks. So has a cell that the modality lacks.
    """

    is_frame = True

    def __init__(self, parts: Sequence[Part], rows: NDArray[np.integer] | None, key: str, join: str | None) -> None:
        """`rows` are those of the files to keep, or None for all."""
        self.paths, self.disk_bytes, self.label, self.sparse = (), 0, None, False
        others = [inspect_modality(part, key) if key.startswith("mod/") else None for part in parts]
        lists = [_names(part, other, key) for part, other in zip(parts, others, strict=True)]
        self.genes = _joined_columns(lists, key, join)
        edges = np.cumsum([0, *(part.n_obs for part in parts)])
        rows = np.arange(edges[-1]) if rows is None else rows
        self.shape, self.values_per_row, self.lengths = (len(rows), len(self.genes)), len(self.genes), [len(rows)]
        if (n_bytes := 4 * self.shape[0] * self.shape[1]) > allocation.limits().memory_bytes / 2:
            raise InputError(
                f"{key} is {'a modality' if others[0] else 'a data frame'}, which would take {n_bytes / 1e9:,.0f} GB "
                "of memory. Store it as an array in obsm, which is read batch by batch."
            )
        self._values: NDArray[Any] = np.full(self.shape, np.nan, np.float32)
        order = np.argsort(rows, kind="stable")
        pieces = np.split(order, np.searchsorted(rows[order], edges[1:-1]))
        for part, other, first, places in zip(parts, others, edges, pieces, strict=False):
            with reading(part.path):
                columns = _modality_columns(part, other) if other else _frame_columns(part, key, self.genes)
                self._fill(places, rows[places] - first, dict(columns), key)
        self.dtype = self._values.dtype

    def _fill(self, places: Rows, own_rows: Rows, columns: dict[str, NDArray[Any]], key: str) -> None:
        for position, name in enumerate(self.genes):
            if (numbers := columns.get(name)) is None:
                continue
            if not float32_holds(numbers):
                self._values = self._values.astype(_FLOAT64, copy=False)
            if numbers.dtype.kind in "iu":
                numbers = converted(numbers, _FLOAT64, f"{key}/{name}")
            self._values[places, position] = numbers[own_rows]

    def take(self, rows: Rows) -> Block:
        """The rows may come in any order."""
        return self._values[rows]

    def column(self, name: str) -> pd.Categorical:
        raise KeyError(name)


def _names(part: Part, modality: Part | None, key: str) -> list[str]:
    if modality is None:
        with reading(part.path):
            return column_names(part.open()[key])
    names = pd.Index(modality.genes)
    if names.has_duplicates:
        raise InputError(f"{key} of {part.path} repeats {some(names[names.duplicated()])}. Give each its own name.")
    return list(names)


def _frame_columns(part: Part, key: str, wanted: Sequence[str]) -> Iterator[tuple[str, NDArray[Any]]]:
    root = part.open()
    for name in filter(set(wanted).__contains__, column_names(root[key])):
        if (numbers := find_column(root, key, name).read_numbers(name)) is None:
            raise InputError(f"{key} of {part.path} has text in its column {name}. Move that column to obs.")
        yield name, numbers


def _modality_columns(part: Part, modality: Part) -> Iterator[tuple[str, NDArray[Any]]]:
    """Each feature's values for the cells of `part`, which are matched by name."""
    cells, own = read_names(part.open(), "obs"), pd.Index(read_names(modality.open(), "obs"), dtype=object)
    if own.has_duplicates and list(own) != cells:
        raise InputError(f"{modality.address} repeats the names of cells. Use obs_names_make_unique().")
    rows = np.arange(len(own)) if own.has_duplicates else own.get_indexer(cells)
    if rows.max() < 0:
        raise InputError(f"{modality.address} has none of the cells of {part.address}. Give them the same names.")
    block = modality.matrix().take(np.arange(modality.n_obs))
    block = block.toarray() if sp.issparse(block) else block
    for name, values in zip(modality.genes, block.T, strict=True):
        yield str(name), np.where(rows < 0, np.nan, values[rows])


def _joined_columns(lists: Sequence[Sequence[str]], key: str, join: str | None) -> tuple[str, ...]:
    in_any = tuple(dict.fromkeys(name for names in lists for name in names))
    shared = set(in_any).intersection(*lists)
    if join is None and (odd := [name for name in in_any if name not in shared]):
        raise InputError(f"Only some files have {odd[0]} in {key}. Set join to inner (the shared columns) or outer.")
    columns = in_any if join == "outer" else tuple(name for name in in_any if name in shared)
    if not columns:
        raise InputError(f"No column of {key} is in all the files. Leave it out of extras.")
    return columns


def needs_float64(matrix: Source) -> bool:
    """Whether a sample of the rows has a number that float32 does not hold. `checked` sees to the other rows."""
    if np.can_cast(matrix.dtype, np.float32):
        return False
    if matrix.is_frame:
        return True
    block = matrix.sample(1 + int(_SAMPLE_VALUES / SAMPLE_PLACES / max(1, matrix.values_per_row)))
    return not float32_holds(block.data if matrix.sparse else block)


def checked(values: NDArray[np.float64], matrix: Source, key: str, *, wide: bool) -> NDArray[Any]:
    """Values of this matrix as they are if `wide`, and otherwise as float32. Raises if one has been or would be cut."""
    if wide and matrix.dtype.kind != "f" and (np.abs(values) >= _LEAST_INEXACT).any():
        raise InputError(f"{key} has whole numbers of over 15 digits. Move their columns to obs, to get them as int64.")
    if not wide and not float32_holds(values):
        raise InputError(
            f"A few rows of {key} have numbers up to {np.nanmax(np.abs(values)):.15g}, which float32 would round. "
            "Move their columns to obs, or store the matrix as float32."
        )
    return values if wide else values.astype(np.float32)
