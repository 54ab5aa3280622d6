"""Which rows go into which batch: those of a population, by a `Sampler`, or those that a user lists as `batches=`.

A `Sampler` adds selections, weights and groups to a `BlockShuffle`.

With weights, an epoch's draws are listed in the files' order, and that list is cut into blocks. So reads stay in
blocks, and a row that is drawn twice is mostly read once.

With groups, the rows are dealt out to their groups in the order of the shuffled blocks. Each group's rows are cut into
batches, and a batch takes its turn when one of its rows would have. So rows that lie together are read at about the
same time, even if they go to different batches.
"""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple, TypeAlias

import numba
import numpy as np
from numpy.typing import ArrayLike, NDArray

from bench.cells.errors import InputError
from bench.cells.values import row_dtype
from bench.direct.order.block_shuffle import BlockShuffle, Fill, Numbers
from bench.direct.order.population import Codes, Population, RowNumbers, totals_by

_PLACES_AT_ONCE = 2**18
_OWN_STREAM = (0, 0, 1)  # After the seed and the epoch, this gives random numbers that a block shuffle does not use.
Batches: TypeAlias = Iterable[ArrayLike] | Callable[[int], Iterable[ArrayLike]]
# For each of some rows, a later one that some rank is sure to read in this epoch, or -1.
NextRows: TypeAlias = Callable[[Numbers], Numbers]


class _Batches(NamedTuple):
    """Where each batch starts in a list of all groups' rows, one group after the other, and its length."""

    starts: Numbers
    sizes: Numbers


class Sampler:
    """`order.n_obs` is the population's size, or with weights the number of draws.

    `block_edges` are those of blocks that follow the files' chunks.
    """

    def __init__(self, order: BlockShuffle, population: Population, block_edges: Numbers | None = None) -> None:
        self.order, self.population, self.block_edges = order, population, block_edges
        self._fixed_batches = None
        if population.groups is not None and population.weights is None:
            self._fixed_batches = _batches_of_groups(_count(population.groups), order)

    def __len__(self) -> int:
        """The number of batches, which is the same on all ranks and in all epochs."""
        if self._fixed_batches is None:
            return len(self.order)
        return len(self._fixed_batches.sizes) // self.order.world_size

    def fills(self, epoch: int, rank: int, skip: int = 0) -> Iterator[Fill]:
        """The buffers of a rank's epoch, without its first `skip` batches."""
        if skip >= len(self):
            return
        population = self.population
        rng = np.random.default_rng([self.order.seed, epoch, *_OWN_STREAM])
        if population.groups is not None:
            yield from self._grouped_fills(population.groups, rng, rank, skip)
            return
        drawn = None
        if population.weights is not None:
            drawn = _draw(population.weights, np.zeros(population.size, np.int8), np.array([self.order.n_obs]), rng)
        for fill in self.order.fills(epoch, rank, skip, self.block_edges):
            yield replace(fill, rows=population.row_numbers(fill.rows if drawn is None else drawn[fill.rows]))

    def remaining(self, epoch: int, left: int) -> tuple[Population, int]:
        """What all the ranks' last `left` batches of an epoch would give: the members, and how many rows."""
        order, population, skip = self.order, self.population, len(self) - left
        ranks = range(order.world_size)
        if population.weights is not None:  # The draws do not depend on each other, so only their number matters.
            return population, sum(int(edges[-1] - edges[skip]) for edges in map(order.batch_edges, ranks))
        of_members, dtype = Sampler(order, replace(population, rows=None), self.block_edges), row_dtype(order.n_obs)
        pieces = [fill.rows.astype(dtype) for rank in ranks for fill in of_members.fills(epoch, rank, skip)]
        members = np.concatenate([np.zeros(0, dtype), *pieces])
        if order.shuffle:
            members.sort()
        return population.only(members), len(members)

    def next_rows(self, epoch: int) -> NextRows | None:
        """None if it is not known beforehand which rows an epoch has."""
        order, population = self.order, self.population
        is_known = population.weights is None and not (order.drop_last and population.groups is not None)
        if not is_known or not population.is_ascending:
            return None
        dropped = order.dropped(epoch, self.block_edges)

        def following(rows: Numbers) -> Numbers:
            members = rows + 1
            if population.rows is not None:
                members = np.searchsorted(population.rows, rows.astype(population.rows.dtype), side="right")
            is_read = (members < population.size) & ~np.isin(members, dropped)
            return np.where(is_read, population.row_numbers(members * is_read), -1)

        return following

    def _grouped_fills(self, groups: Codes, rng: np.random.Generator, rank: int, skip: int) -> Iterator[Fill]:
        order, population = self.order, self.population
        drawn, batches = None, self._fixed_batches
        if batches is None:
            drawn, batches = self._draw_batches(groups, rng)
        count = population.size if drawn is None else len(drawn)
        blocks = order.blocks(count, rng if order.shuffle else None, self.block_edges)

        def members_at(places: Numbers) -> NDArray[np.integer]:
            positions = blocks.rows_at(places)
            return positions if drawn is None else drawn[positions]

        group_at = np.empty(count, groups.dtype)
        for start in range(0, count, _PLACES_AT_ONCE):
            stop = min(start + _PLACES_AT_ONCE, count)
            group_at[start:stop] = groups[members_at(np.arange(start, stop))]
        places = _places_by_group(group_at)
        leaders = batches.starts + (rng.integers(batches.sizes) if order.shuffle else 0)
        turns = np.argsort(places[leaders])[rank * len(self) : (rank + 1) * len(self)]

        step = max(1, order.buffer_size // order.batch_size)
        for first in range(skip, len(turns), step):
            starts, sizes = (column[turns[first : first + step]] for column in batches)
            own = np.concatenate([places[start : start + size] for start, size in zip(starts, sizes, strict=True)])
            rows = population.row_numbers(members_at(own.astype(np.int64)))
            yield Fill(rows, [0, *np.cumsum(sizes).tolist()], ends_batch=True)

    def _draw_batches(self, groups: Codes, rng: np.random.Generator) -> tuple[RowNumbers, _Batches]:
        """Draw a group for each batch by its weight, and then enough of each group's members."""
        weights = self.population.weights
        assert weights is not None
        sizes = np.concatenate([np.diff(self.order.batch_edges(rank)) for rank in range(self.order.world_size)])
        totals = totals_by(groups, weights)
        group_of_batch = rng.choice(len(totals), len(sizes), p=totals / totals.sum())
        counts = np.bincount(group_of_batch, sizes, len(totals)).astype(np.int64)
        sizes = sizes[np.argsort(group_of_batch, kind="stable")]
        return _draw(weights, groups, counts, rng), _Batches(np.cumsum(sizes) - sizes, sizes)


class Listed:
    """One epoch's batches, after their checks. `edges` says where each starts and ends in `rows`."""

    def __init__(self, batches: Iterable[ArrayLike], n_obs: int) -> None:
        if not isinstance(batches, Iterable):
            raise InputError(f"batches= should give a list of arrays of row numbers, not a {type(batches).__name__}.")
        arrays = [_checked(number, batch, n_obs) for number, batch in enumerate(batches)]
        if not arrays:
            raise InputError("batches= has no batch. List at least one.")
        self.rows, self.edges = np.concatenate(arrays), np.cumsum([0, *map(len, arrays)])

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.edges.tobytes() + self.rows.tobytes()).hexdigest()[:16]


class OwnBatches:
    """Deals the batches out to the ranks in turn. Of an `order` it uses the buffer, the ranks and `drop_last`."""

    def __init__(self, batches: Batches, n_obs: int) -> None:
        self._n_obs = n_obs
        self._function = batches if callable(batches) else None
        self._latest = None if callable(batches) else (0, Listed(batches, n_obs))

    @property
    def vary(self) -> bool:
        """Whether they depend on the epoch."""
        return self._function is not None

    def of(self, epoch: int) -> Listed:
        if self._function and (self._latest is None or self._latest[0] != epoch):
            self._latest = epoch, Listed(self._function(epoch), self._n_obs)
        assert self._latest is not None
        return self._latest[1]

    def length(self, epoch: int, order: BlockShuffle) -> int:
        """The number of batches of each rank."""
        count = len(self.of(epoch).edges) - 1
        each, left_over = divmod(count, order.world_size)
        if not each or (left_over and not order.drop_last):
            cure = f"List a multiple of {order.world_size}" + (", or pass drop_last=True." if each else ".")
            raise InputError(f"batches= has {count:,}, which {order.world_size} ranks cannot share equally. {cure}")
        return each

    def fills(self, epoch: int, order: BlockShuffle, rank: int, skip: int) -> Iterator[Fill]:
        """The buffers of a rank's epoch, without its first `skip` batches."""
        listed = self.of(epoch)
        numbers = rank + order.world_size * np.arange(skip, self.length(epoch, order))
        starts, stops = listed.edges[numbers], listed.edges[numbers + 1]
        edges, first = np.r_[0, np.cumsum(stops - starts)], 0
        while first < len(numbers):
            stop = max(first + 1, int(np.searchsorted(edges, edges[first] + order.buffer_size, side="right")) - 1)
            rows = np.concatenate([listed.rows[starts[own] : stops[own]] for own in range(first, stop)])
            yield Fill(rows.astype(np.int64), (edges[first : stop + 1] - edges[first]).tolist(), ends_batch=True)
            first = stop


def _batches_of_groups(group_sizes: Numbers, order: BlockShuffle) -> _Batches:
    """Cut each group into batches. Without `drop_last`, the longest are halved until the ranks get equally many."""
    counts = group_sizes // order.batch_size if order.drop_last else -(-group_sizes // order.batch_size)
    group_stops = np.cumsum(group_sizes)
    number_in_group = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
    starts = np.repeat(group_stops - group_sizes, counts) + order.batch_size * number_in_group
    sizes = np.minimum(order.batch_size, np.repeat(group_stops, counts) - starts)
    while len(sizes) % order.world_size and not order.drop_last:
        longest = sizes.argmax()
        half = sizes[longest] // 2
        if not half:
            raise InputError(
                f"{order.world_size} ranks cannot have equally many batches of these groups. Pass drop_last=True."
            )
        sizes[longest] -= half
        starts, sizes = np.append(starts, starts[longest] + sizes[longest]), np.append(sizes, half)
    return _Batches(starts, sizes)


def _count(codes: Codes) -> Numbers:
    """How often each code comes. All at once, np.bincount would take 8 bytes for each."""
    n_codes = int(codes.max()) + 1
    pieces = (codes[start : start + _PLACES_AT_ONCE] for start in range(0, len(codes), _PLACES_AT_ONCE))
    return sum((np.bincount(piece, minlength=n_codes) for piece in pieces), np.zeros(n_codes, np.int64))


def _places_by_group(group_at: Codes) -> RowNumbers:
    """A stable argsort, in a quarter of the memory that NumPy's takes."""
    sizes = _count(group_at)
    places = np.empty(len(group_at), row_dtype(len(group_at)))
    _deal(group_at, np.cumsum(sizes) - sizes, places)
    return places


@numba.njit(nogil=True, cache=True)  # type: ignore[untyped-decorator]
def _deal(group_at: Codes, next_free: Numbers, places: RowNumbers) -> None:
    for place, group in enumerate(group_at):
        places[next_free[group]] = place
        next_free[group] += 1


def _draw(weights: NDArray[np.float32], groups: Codes, counts: Numbers, rng: np.random.Generator) -> RowNumbers:
    """Draw `counts` members of each group with replacement, and list them in ascending order."""
    drawn = np.empty(counts.sum(), row_dtype(len(weights)))
    _draw_in_order(weights, groups, totals_by(groups, weights), counts.copy(), rng, drawn)
    return drawn


@numba.njit(nogil=True, cache=True)  # type: ignore[untyped-decorator]
def _draw_in_order(
    weights: NDArray[np.float32],
    groups: Codes,
    totals: NDArray[np.float64],
    left: Numbers,
    rng: np.random.Generator,
    drawn: RowNumbers,
) -> None:
    """Lay a group's weights end to end, and draw the members under random points on that line.

    The points are made in ascending order, so that none is kept: the first of n leaves a share U ** (1 / n) of the
    line beyond it, for a uniform U. `totals` were added up in this same order, so the line's last point is reached.
    """
    passed, beyond = np.zeros(len(totals)), np.ones(len(totals))
    for group in range(len(totals)):
        beyond[group] = np.exp(-rng.standard_exponential() / max(1, left[group]))
    n_drawn = 0
    for member, group in enumerate(groups):
        passed[group] += weights[member]
        while weights[member] and left[group] and totals[group] * (1 - beyond[group]) <= passed[group]:
            drawn[n_drawn] = member
            n_drawn += 1
            left[group] -= 1
            beyond[group] *= np.exp(-rng.standard_exponential() / max(1, left[group]))


def _checked(number: int, batch: ArrayLike, n_obs: int) -> RowNumbers:
    rows = np.asarray(batch)
    if not rows.size:
        raise InputError(f"Batch {number} of batches= is empty. Leave it out.")
    if rows.ndim != 1 or rows.dtype.kind not in "iu":
        raise InputError(
            f"Batch {number} of batches= should be an array of row numbers, not {rows.dtype} {rows.shape}."
        )
    for extreme in (rows.min(), rows.max()):
        if not 0 <= extreme < n_obs:
            raise InputError(f"Batch {number} has {extreme}, but the files' rows are numbered from 0 to {n_obs - 1}.")
    return rows.astype(row_dtype(n_obs))
