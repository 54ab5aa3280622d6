"""The rows that a loader draws from, with their weights and groups, and how they are dealt to the parts of a split."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numba
import numpy as np
from numpy.typing import ArrayLike, NDArray

from bench.cells.errors import InputError
from bench.cells.values import row_dtype

Codes: TypeAlias = NDArray[np.integer]  # Of each row's class or group, from 0 on.
RowNumbers: TypeAlias = NDArray[np.integer]  # As narrow as the dataset allows, since there is one for each row.

_ROWS_AT_ONCE = 2**20
# A part is near its share if it is within this of it, and within half of it.
_NEAR = 0.075
_AS_GOOD = 1.25  # Where no deal is near, one will do that misses by so many times what the best one does.
_MOST_DEALS, _LEAST_DEALS, _MOST_UNITS_DEALT = 2000, 20, 10**7


@dataclass(frozen=True, eq=False)
class Population:
    """`rows` has the number of each of the `size` members, or is None if they are all the dataset's rows.

    `weights` and `groups` have an item for each member. With weights, an epoch draws members with replacement.
    """

    size: int
    rows: RowNumbers | None = None
    weights: NDArray[np.float32] | None = None
    groups: Codes | None = None

    @property
    def is_plain(self) -> bool:
        return self.rows is None and self.weights is None and self.groups is None

    def row_numbers(self, members: NDArray[np.integer]) -> NDArray[np.int64]:
        return (members if self.rows is None else self.rows[members]).astype(np.int64, copy=False)

    def only(self, members: RowNumbers) -> "Population":
        """These members, without any weights."""
        groups = None if self.groups is None or not len(members) else self.groups[members]
        return Population(len(members), members if self.rows is None else self.rows[members], None, groups)

    def members_before(self, rows: NDArray[np.int64]) -> NDArray[np.int64]:
        """The distinct numbers of members that come before each of these ascending rows. It must be `is_ascending`."""
        return rows if self.rows is None else np.unique(np.searchsorted(self.rows, rows.astype(self.rows.dtype)))

    @cached_property
    def is_ascending(self) -> bool:
        return self.rows is None or bool((self.rows[1:] > self.rows[:-1]).all())

    @cached_property
    def n_groups(self) -> int:
        """How many groups there are, counted in a sample of the members. Without groups it is 0."""
        return 0 if self.groups is None else len(np.unique(self.groups[:: 1 + self.size // _ROWS_AT_ONCE]))

    @cached_property
    def digest(self) -> str:
        """Differs for a population from which the same seed would draw other batches."""
        hashed = hashlib.sha256()
        for array in (self.rows, self.weights, self.groups):
            hashed.update(b"-" if array is None else array.data)
        return hashed.hexdigest()[:16]

    @cached_property
    def share_beside_own_group(self) -> float:
        """The share of members that follow one of their own group. Without groups it is 0."""
        if self.groups is None:
            return 0
        return int(np.count_nonzero(self.groups[1:] == self.groups[:-1])) / self.size


def population_of(
    n_obs: int, rows: RowNumbers | None, weights: NDArray[Any] | None, classes: Codes | None, groups: Codes | None
) -> Population:
    """The last three have an item for each of the `n_obs` rows. Classes get equal shares, and weights split those."""
    size = n_obs if rows is None else len(rows)
    kept = slice(None) if rows is None else rows
    own_weights = None if weights is None else _scaled(weights, rows, size)
    if classes is not None:
        own_weights = np.ones(size, np.float32) if own_weights is None else own_weights
        own_classes = classes[kept]
        totals = totals_by(own_classes, own_weights)
        own_weights /= np.where(totals > 0, totals, 1).astype(np.float32)[own_classes]
    return Population(size, rows, own_weights, None if groups is None else groups[kept])


def checked_rows(rows: ArrayLike | None, mask: NDArray[np.bool_] | None, n_obs: int) -> RowNumbers | None:
    """Those of a user's rows that `mask` keeps, in the order given. None stands for all."""
    if rows is None:
        return None if mask is None else np.flatnonzero(mask).astype(row_dtype(n_obs))
    given = np.asarray(rows)
    if given.dtype == bool:
        if given.shape != (n_obs,):
            raise InputError(f"rows= is a mask of shape {given.shape}, but the files have {n_obs:,} rows.")
        numbers = np.flatnonzero(given if mask is None else given & mask)
    else:
        _check_numbers(given, n_obs)
        numbers = given if mask is None or not given.size else given[mask[given]]
    if not len(numbers):
        raise InputError(f"rows= leaves no row{'' if mask is None else ' that `where` keeps'}. Select at least one.")
    return numbers.astype(row_dtype(n_obs))


def checked_weights(weights: ArrayLike | None, n_obs: int) -> NDArray[Any] | None:
    if weights is None:
        return None
    given = np.asarray(weights)
    if given.shape != (n_obs,) or given.dtype.kind not in "biuf":
        raise InputError(
            f"weights= should be a number for each of the files' {n_obs:,} rows, not {given.dtype} {given.shape}."
        )
    if not (given.min() >= 0 and np.isfinite(given.max())):
        row = np.flatnonzero(~(np.isfinite(given) & (given >= 0)))[0]
        raise InputError(f"weights= has {given[row]} for row {row}. Each should be finite, and 0 or more.")
    return given


def totals_by(codes: Codes, weights: NDArray[np.float32]) -> NDArray[np.float64]:
    """The sum of the weights of each code. np.bincount would take 16 bytes for each."""
    totals = np.zeros(int(codes.max()) + 1)
    _add_up(codes, weights, totals)
    return totals


@numba.njit(nogil=True, cache=True)  # type: ignore[untyped-decorator]
def _add_up(codes: Codes, weights: NDArray[np.float32], totals: NDArray[np.float64]) -> None:
    for index in range(len(codes)):
        totals[codes[index]] += weights[index]


def _check_numbers(rows: NDArray[Any], n_obs: int) -> None:
    if not rows.size:
        return
    if rows.ndim != 1 or rows.dtype.kind not in "iu":
        raise InputError(f"rows= should be a list of row numbers or a mask, not {rows.dtype} {rows.shape}.")
    for extreme in (rows.min(), rows.max()):
        if not 0 <= extreme < n_obs:
            raise InputError(f"rows= has {extreme}, but the files' rows are numbered from 0 to {n_obs - 1}.")
    is_listed = np.zeros(n_obs, bool)
    is_listed[rows] = True
    if np.count_nonzero(is_listed) < len(rows):
        twice = np.bincount(rows.astype(np.int64)).argmax()
        raise InputError(f"rows= has {twice} more than once. To draw a row more often, pass weights=.")


def _scaled(weights: NDArray[Any], rows: RowNumbers | None, size: int) -> NDArray[np.float32]:
    """These rows' weights as shares of the largest, so that float32 holds them."""
    spans = [slice(start, start + _ROWS_AT_ONCE) for start in range(0, size, _ROWS_AT_ONCE)]
    largest = max(float(weights[span if rows is None else rows[span]].max()) for span in spans)
    if not largest:
        raise InputError("weights= is 0 for all the selected rows, so none can be drawn.")
    scaled = np.empty(size, np.float32)
    for span in spans:
        scaled[span] = weights[span if rows is None else rows[span]].astype(np.float64) / largest
    return scaled


def split_rows(rows: RowNumbers, shares: Sequence[float], units: Codes | None, seed: int) -> list[RowNumbers]:
    """Deal rows out at random, in about these shares. Rows with the same code in `units` stay together."""
    if len(shares) < 2 or not min(shares) > 0 or not math.isclose(sum(shares), 1):
        raise InputError(f"split{tuple(shares)} needs two or more shares above 0 that add up to 1, such as (0.9, 0.1).")
    unit_of_row = np.arange(len(rows)) if units is None else units[rows]
    sizes = np.bincount(unit_of_row)
    if (n_units := np.count_nonzero(sizes)) < len(shares):
        what = "rows" if units is None else "values of that column"
        raise InputError(f"split needs {len(shares)} {what}, and the loader has {n_units}. Ask for fewer parts.")
    rng = np.random.default_rng(seed)
    part_of_unit = _deal(sizes, shares, rng) if units is None else _first_good_deal(sizes, shares, rng)
    part_of_row = part_of_unit[unit_of_row]
    return [rows[part_of_row == part] for part in range(len(shares))]


def _first_good_deal(sizes: NDArray[np.intp], shares: Sequence[float], rng: np.random.Generator) -> NDArray[np.int16]:
    """The first and not the best, so that the seed still decides which units are held out."""
    deals, misses = [], []
    for _ in range(np.clip(_MOST_UNITS_DEALT // len(sizes), _LEAST_DEALS, _MOST_DEALS)):
        deals.append(_deal(sizes, shares, rng))
        got = np.bincount(deals[-1], sizes) / sizes.sum()
        misses.append((np.abs(got - shares) / np.minimum(_NEAR, np.divide(shares, 2))).max())
        if misses[0] <= 1:
            break
    enough = max(1, _AS_GOOD * min(misses))
    return next(deal for deal, miss in zip(deals, misses, strict=True) if miss <= enough)


def _deal(sizes: NDArray[np.intp], shares: Sequence[float], rng: np.random.Generator) -> NDArray[np.int16]:
    """The part of each unit, from cutting a random order of them."""
    order = rng.permutation(np.flatnonzero(sizes))
    middles = (np.cumsum(sizes[order]) - sizes[order] / 2) / sizes.sum()
    part_of_unit = np.zeros(len(sizes), np.int16)
    start = 0
    for part, share_so_far in enumerate(np.cumsum(shares[:-1]), 1):
        # Each part gets at least one unit, and leaves one for each part after it.
        start = int(np.clip(np.searchsorted(middles, share_so_far), start + 1, len(order) - len(shares) + part))
        part_of_unit[order[start:]] = part
    return part_of_unit
