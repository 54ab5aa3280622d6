"""The entries of `obsm` that need more care than a matrix of counts: data frames, and numbers too long for float32."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from bench import allocation
from bench.cells.columns import column_names, read_numbers
from bench.cells.errors import InputError
from bench.cells.groups import open_group
from bench.cells.matrix import Block, Rows
from bench.cells.part import reading
from bench.cells.source import Source
from bench.cells.values import converted, float32_holds

_FLOAT64 = np.dtype(np.float64)
_SAMPLE_VALUES, _SAMPLE_PLACES = 2**22, 16
_LEAST_INEXACT = 2**53  # From here on, float64 lacks some whole numbers.


class FrameSource(Source):
    """The data frame at `key` in each of these files, in memory. Its columns are its `genes`, and are aligned by name.

    An outer `join` has NaN for a column that a file lacks.
    """

    is_frame = True

    def __init__(self, paths: Sequence[Path], lengths: Sequence[int], key: str, join: str | None) -> None:
        self.lengths, self.paths, self.disk_bytes, self.label, self.sparse = lengths, (), 0, None, False
        self.genes = _joined_columns(paths, key, join)
        self.shape, self.values_per_row = (sum(lengths), len(self.genes)), len(self.genes)
        if (n_bytes := 4 * self.shape[0] * self.shape[1]) > allocation.limits().memory_bytes / 2:
            raise InputError(
                f"{key} is a data frame, which would take {n_bytes / 1e9:,.0f} GB of memory. "
                "Store it as an array, which is read batch by batch."
            )
        self._values: NDArray[Any] = np.full(self.shape, np.nan, np.float32)
        for path, start, length in zip(paths, np.cumsum([0, *lengths]), lengths, strict=False):
            with reading(path):
                self._read(path, key, start, length)
        self.dtype = self._values.dtype

    def _read(self, path: Path, key: str, start: int, length: int) -> None:
        root = open_group(path)
        own = set(column_names(root[key]))
        for position, name in enumerate(self.genes):
            if name not in own:
                continue
            numbers = read_numbers(root, name, key)
            if numbers is None:
                raise InputError(f"{key} of {path} has text in its column {name}. Move that column to obs.")
            if not float32_holds(numbers):
                self._values = self._values.astype(_FLOAT64, copy=False)
            if numbers.dtype.kind in "iu":
                numbers = converted(numbers, _FLOAT64, f"{key}/{name}")
            self._values[start : start + length, position] = numbers[:length]

    def take(self, rows: Rows) -> Block:
        """The rows may come in any order."""
        return self._values[rows]

    def column(self, name: str) -> pd.Categorical:
        raise KeyError(name)


def _joined_columns(paths: Sequence[Path], key: str, join: str | None) -> tuple[str, ...]:
    lists = []
    for path in paths:
        with reading(path):
            lists.append(column_names(open_group(path)[key]))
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
    n_obs = matrix.shape[0]
    length = 1 + int(_SAMPLE_VALUES / _SAMPLE_PLACES / max(1, matrix.values_per_row))
    rows = np.unique(np.arange(_SAMPLE_PLACES)[:, None] * n_obs // _SAMPLE_PLACES + np.arange(length))
    block = matrix.take(rows[rows < n_obs])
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
