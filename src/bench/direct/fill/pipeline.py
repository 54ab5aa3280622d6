"""Fill the next buffer with threads while the batches of this one are used."""

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch

from bench.cells.batch import Batch
from bench.cells.job import TOTAL
from bench.delivery.tensors import Array, Csr
from bench.direct.fill.buffers import Buffers
from bench.direct.fill.collection import Collection
from bench.direct.fill.threads import Filled, Threads, Totals, Wanted
from bench.direct.order.block_shuffle import Fill

X = "X"


class Feed(NamedTuple):
    """A matrix, the buffers for its rows, and whether their sums are wanted too."""

    collection: Collection
    buffers: Buffers
    with_totals: bool = False


def read_batches(feeds: Mapping[str, Feed], fills: Iterable[Fill], threads: int) -> Generator[Batch]:
    """Batches on the host, as views of the buffers. Closing the generator ends its threads.

    The feed `X` gives `x`, and the others give extras.
    """
    for feed in feeds.values():
        feed.collection.begin_pass()
    unfinished: list[Batch] = []  # The pieces of a batch that lies in several buffers.
    in_flight = max(feed.collection.in_flight for feed in feeds.values())
    # The consumer still holds a buffer's last batch when the buffer is wanted again. So that two buffers do and not
    # three, that batch is copied, but only where the disk sets the rate and a GPU's copies hold no further batches.
    copy_last = in_flight > 1 and not feeds[X].buffers.pinned
    with closing(Threads(threads, in_flight)) as team:
        ready: Iterator[Batch] = iter(())
        for fill in fills:
            wanted = Wanted.of(fill.rows)
            totals = {name: np.zeros(len(wanted.rows) if feed.with_totals else 0) for name, feed in feeds.items()}
            waits = {
                name: team.start_filling(feed.collection, wanted, feed.buffers, totals[name])
                for name, feed in feeds.items()
            }
            yield from ready
            ready = _batches(feeds, fill, waits, partial(totals[X].take, wanted.picks), unfinished, copy_last)
        yield from ready


def _batches(
    feeds: Mapping[str, Feed],
    fill: Fill,
    waits: dict[str, Callable[[], Filled]],
    totals: Callable[[], Totals],
    unfinished: list[Batch],
    copy_last: bool,
) -> Iterator[Batch]:
    """Wait until the buffers are full, and give their batches. A piece of one that goes on is left in `unfinished`."""
    filled = {name: wait() for name, wait in waits.items()}
    feeds[X].collection.check_unchanged(remote_too=False)
    sums = torch.from_numpy(totals().astype(np.float32)) if feeds[X].with_totals else None
    for start, stop in pairwise(fill.edges):
        is_last = stop == len(fill.rows)
        copy = is_last and copy_last and start > 0
        arrays = {name: _rows_of(feeds[name].collection, own, start, stop, copy=copy) for name, own in filled.items()}
        if sums is not None:
            arrays[TOTAL] = sums[start:stop]
        batch = Batch(arrays.pop(X), fill.rows[start:stop], extras=arrays)
        if is_last and not fill.ends_batch:
            unfinished.append(batch)
        elif unfinished:
            batch = _joined([*unfinished, batch])
            unfinished.clear()
            yield batch
        else:
            yield batch


def _rows_of(collection: Collection, filled: Filled, start: int, stop: int, *, copy: bool) -> Array:
    """These rows of a buffer, as a view of it unless they are to be copied."""
    buffer, places = filled
    shape = (stop - start, collection.width)
    span = slice(places[start], places[stop])
    values, indices = (torch.from_numpy(array[span].copy() if copy else array[span]) for array in buffer)
    if not collection.source.sparse:
        return values.view(shape)
    index_type = np.int32 if span.stop - span.start < 2**31 else np.int64
    indptr = torch.from_numpy((places[start : stop + 1] - span.start).astype(index_type))
    return Csr(indptr, indices, values, shape)


def _joined(pieces: list[Batch]) -> Batch:
    """One batch from its pieces. Buffers hold whole blocks, and not whole batches, only for a lone dense matrix."""
    extras = [piece.extras or {} for piece in pieces]
    joined = {name: torch.cat([own[name] for own in extras]) for name in extras[0]}
    return Batch(
        torch.cat([piece.x for piece in pieces]), np.concatenate([piece.rows for piece in pieces]), None, joined
    )
