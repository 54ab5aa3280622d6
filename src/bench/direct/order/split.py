"""Deal rows out to the parts of a split."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from bench.cells.errors import InputError
from bench.direct.order.population import Codes, RowNumbers

# A part is near its share if it is within this of it, and within half of it.
_NEAR = 0.075
_AS_GOOD = 1.25  # Where no deal is near, one will do that misses by so many times what the best one does.
_MOST_DEALS, _LEAST_DEALS, _MOST_UNITS_DEALT = 2000, 20, 10**7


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
