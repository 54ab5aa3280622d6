"""From the rows of an order to batches: threads fill the next buffer while the batches of this one are used."""

import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from bench.cells.batch import Batch
from bench.cells.job import TOTAL
from bench.cells.matrix import Rows
from bench.direct.fill.buffers import Buffers, Filled, NoRoom, Packed
from bench.direct.fill.collection import Collection
from bench.direct.fill.kept import Kept
from bench.direct.fill.packing import start_packing, start_streaming, unpack
from bench.direct.fill.threads import Threads, Wanted, start_copying
from bench.direct.order.block_shuffle import Fill
from bench.direct.order.sampler import NextRows
from bench.direct.storage.uncached import Disk

X = "X"
_VALUES_IN_PIECE = 2**23  # Packed rows are widened in whole batches, and about so many values at a time.
_CHOSEN_GENES_DENSITY = 8  # The genes that people choose are expressed up to so many times as often as others.
_PAUSE_SECONDS = 0.002
_FETCHES = 2  # The rows that the first finds damaged are kept anew for the second.
Result = TypeVar("Result")
Wait: TypeAlias = Callable[[], Result]
# Given where the piece starts and stops among a buffer's rows.
StartPiece: TypeAlias = Callable[[int, int], Wait[Filled]]


class SparseRows(NamedTuple):
    """As SciPy's CSR, but its indices may have any width."""

    indptr: NDArray[Any]
    indices: NDArray[Any]
    data: NDArray[Any]
    shape: tuple[int, int]


def read_batches(
    matrices: Mapping[str, tuple[Collection, Buffers]],
    fills: Iterable[Fill],
    threads: int,
    kept: Kept | None = None,
    next_rows: NextRows | None = None,
    *,
    packs: bool = False,
) -> Generator[Batch]:
    """Batches of NumPy arrays and `SparseRows`, as views of the buffers. Closing the generator ends its threads.

    The matrix `X` gives `x`, and the others give extras. `Feed` explains `kept` and `packs`, and `Threads` the rest.
    """
    unfinished: list[Batch] = []  # The parts of a batch that lies in several buffers.
    in_flight = max(collection.in_flight for collection, _ in matrices.values())
    if kept and kept.in_cache:  # A later job may not read the row that would test a chunk's checksum.
        in_flight, next_rows = max(in_flight, Disk.in_flight), None
    values_per_row = sum(_values_per_row(collection) for collection, _ in matrices.values())
    with closing(Threads(threads, in_flight, next_rows)) as team:
        feeds = {path: Feed(path, *matrix, team, kept, packs=packs) for path, matrix in matrices.items()}
        ready: Iterator[Batch] = iter(())
        for fill in fills:
            in_pieces = any(feed.in_pieces for feed in feeds.values())
            piece_rows = _VALUES_IN_PIECE / values_per_row if in_pieces else len(fill.rows)
            # The consumer still holds a buffer's last batch when the buffer is wanted again. So that two buffers do and
            # not three, that batch is copied, but only where the disk sets the rate and a GPU holds no further batches.
            copy_last = in_flight > 1 and not in_pieces and not feeds[X].buffers.pinned
            started = _Started(feeds, fill, piece_rows)
            yield from ready
            ready = started.batches(unfinished, copy_last=copy_last)
            del started
        yield from ready


class Feed:
    """Rows come from those that are `kept`, or else from the files. With `packs`, they wait in a buffer packed."""

    def __init__(
        self, path: str, collection: Collection, buffers: Buffers, team: Threads, kept: Kept | None, *, packs: bool
    ) -> None:
        self._path, self.collection, self.buffers, self._team, self._kept = path, collection, buffers, team, kept
        self._packs = packs or collection.has_csc or (collection.source.sparse and collection.cuts)
        self._has_read = False

    @property
    def in_pieces(self) -> bool:
        """Whether the next buffer will be widened a piece at a time."""
        return self._packs or bool(self._kept and self._kept.held)

    def start(self, rows: Rows) -> StartPiece:
        """Start reading a buffer's rows."""
        if not self.in_pieces:
            self._begin_reading()
            wanted = Wanted.of(rows)
            wait = start_copying(self._team, self.collection, self.buffers, wanted)
            return lambda start, stop: partial(self._piece_of, wait, wanted.rows, start, stop)
        packed = self._team.planners.submit(self._start_keeping(rows) or self._start_streaming(rows))

        def widen(start: int, stop: int) -> Filled:
            return unpack(self._team, self.buffers, packed.result().pick(slice(start, stop)))

        return lambda start, stop: self._team.planners.submit(widen, start, stop).result

    def _piece_of(self, wait: Wait[Filled], rows: Rows, start: int, stop: int) -> Filled:
        buffer, places, totals = wait()
        if not start:
            self.collection.check_unchanged(rows)
        return Filled(buffer, places[start : stop + 1], None if totals is None else totals[start:stop])

    def _start_streaming(self, rows: Rows) -> Wait[Packed]:
        self._begin_reading()
        wanted = Wanted.of(rows)
        wait = start_streaming(self._team, self.collection, self.buffers, wanted.rows)
        return lambda: wait().table.pick(wanted.picks)

    def _start_keeping(self, rows: Rows) -> Wait[Packed] | None:
        kept, team = self._kept, self._team
        if kept is None:
            return None
        kept.check_memory()
        if (held := kept.held) is None:
            return None
        shelf = held.shelves[self._path]

        def start_adding() -> Wait[None]:
            """Of the rows that are lacking, another buffer, pass or rank may be reading some."""
            if not len(free := shelf.without_owner(shelf.lacking(rows))):
                return partial(team.finish, [])
            self._begin_reading()
            near = shelf.lacking(kept.with_neighbours(np.unique(free), self.collection))
            return start_packing(team, self.collection, self.buffers, near, shelf)

        wait = start_adding()

        def packed() -> Packed:
            try:
                wait()
                for _ in range(_FETCHES):
                    while len(shelf.lacking(rows)):
                        time.sleep(_PAUSE_SECONDS)
                        start_adding()()
                    if fetched := shelf.fetch(team, self.buffers, rows):
                        return fetched
            except NoRoom:  # The estimate was too low, or the disk is full.
                kept.let_go()
            return self._start_streaming(rows)()

        return packed

    def _begin_reading(self) -> None:
        if not self._has_read:
            self.collection.begin_reading()
            self._has_read = True


def _values_per_row(collection: Collection) -> float:
    source = collection.source
    if not source.sparse:
        return collection.width
    share = _CHOSEN_GENES_DENSITY * collection.width / len(source.parts[0].genes)
    return max(1, source.stored_per_row * min(1, share))


class _Started:
    """A buffer that is being read. Its first piece is widened as soon as it can be, and the others one ahead."""

    def __init__(self, feeds: Mapping[str, Feed], fill: Fill, piece_rows: float) -> None:
        self._feeds, self._fill = feeds, fill
        n_batches = len(fill.edges) - 1
        n_pieces = min(n_batches, -int(-len(fill.rows) // piece_rows))
        cuts = [piece * n_batches // n_pieces for piece in range(n_pieces + 1)]
        self._pieces = [fill.edges[first : last + 1] for first, last in pairwise(cuts)]
        self._starts: dict[str, StartPiece] = {path: feed.start(fill.rows) for path, feed in feeds.items()}
        self._next = self._start_piece(0)

    def _start_piece(self, number: int) -> dict[str, Wait[Filled]]:
        if number == len(self._pieces):
            return {}
        edges = self._pieces[number]
        return {path: start(edges[0], edges[-1]) for path, start in self._starts.items()}

    def batches(self, unfinished: list[Batch], *, copy_last: bool) -> Iterator[Batch]:
        """A part of a batch that goes on in the next buffer is left in `unfinished`."""
        fill = self._fill
        for number, edges in enumerate(self._pieces):
            waits, self._next = self._next, self._start_piece(number + 1)
            filled = {path: wait() for path, wait in waits.items()}
            for start, stop in pairwise(edges):
                is_last = stop == len(fill.rows)
                own = slice(start - edges[0], stop - edges[0])
                batch = self._batch(filled, own, fill.rows[start:stop], copy=is_last and copy_last and start > 0)
                if is_last and not fill.ends_batch:
                    unfinished.append(batch)
                elif unfinished:
                    batch = _joined([*unfinished, batch])
                    unfinished.clear()
                    yield batch
                else:
                    yield batch

    def _batch(self, filled: Mapping[str, Filled], own: slice, rows: NDArray[np.int64], *, copy: bool) -> Batch:
        arrays = {path: _rows_of(self._feeds[path].collection, piece, own, copy=copy) for path, piece in filled.items()}
        if (totals := filled[X].totals) is not None:
            arrays[TOTAL] = totals[own]
        return Batch(arrays.pop(X), rows, extras=arrays)


def _rows_of(collection: Collection, filled: Filled, rows: slice, *, copy: bool) -> NDArray[Any] | SparseRows:
    """These rows of a buffer, as a view of it unless they are to be copied."""
    places, shape = filled.places[rows.start : rows.stop + 1], (rows.stop - rows.start, collection.width)
    span = slice(places[0], places[-1])
    values, indices = (array[span].copy() if copy else array[span] for array in filled.buffer)
    if not collection.source.sparse:
        return values.reshape(shape)
    return SparseRows(
        (places - span.start).astype(np.int32 if len(values) < 2**31 else np.int64), indices, values, shape
    )


def _joined(parts: list[Batch]) -> Batch:
    """One batch from its parts. Buffers hold whole blocks, and not whole batches, only for a lone dense matrix."""
    extras = [part.extras or {} for part in parts]
    joined = {name: np.concatenate([own[name] for own in extras]) for name in extras[0]}
    return Batch(
        np.concatenate([part.x for part in parts]), np.concatenate([part.rows for part in parts]), None, joined
    )
