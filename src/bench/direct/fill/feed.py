"""One matrix in one pass: the way by which its rows reach a buffer."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TypeAlias, TypeVar

import numpy as np

from bench.cells.errors import InputError
from bench.cells.matrix import Rows
from bench.direct.fill.buffers import Buffers, Filled, Packed
from bench.direct.fill.collection import Collection
from bench.direct.fill.copying import Wanted, start_copying
from bench.direct.fill.kept import Kept
from bench.direct.fill.packing import start_packing, start_streaming, unpack
from bench.direct.fill.threads import Threads

Result = TypeVar("Result")
Wait: TypeAlias = Callable[[], Result]
# Given where the piece starts and stops among a buffer's rows.
StartPiece: TypeAlias = Callable[[int, int], Wait[Filled]]


class Feed:
    """Rows come from those that are `kept`, or else from the files. With `packs`, they wait in a buffer packed."""

    def __init__(
        self, path: str, collection: Collection, buffers: Buffers, team: Threads, kept: Kept | None, *, packs: bool
    ) -> None:
        self._path, self.collection, self.buffers, self._team, self._kept = path, collection, buffers, team, kept
        self._packs = packs or (collection.source.sparse and collection.cuts)
        self._has_read = False
        # The rows that the previous buffer is still adding to the kept ones, and a function that waits for them.
        self._adding: tuple[Rows, Wait[None]] = np.zeros(0, np.int64), lambda: None

    @property
    def in_pieces(self) -> bool:
        """Whether the next buffer will be widened a piece at a time."""
        return self._packs or bool(self._kept and self._kept.held)

    def start(self, rows: Rows) -> StartPiece:
        """Start reading a buffer's rows."""
        if not self.in_pieces:
            self._begin_reading()
            wait = start_copying(self._team, self.collection, self.buffers, Wanted.of(rows))
            return lambda start, stop: partial(self._piece_of, wait, start, stop)
        packed = self._team.planners.submit(self._start_keeping(rows) or self._start_streaming(rows))

        def widen(start: int, stop: int) -> Filled:
            return unpack(self._team, self.buffers, packed.result().pick(slice(start, stop)))

        return lambda start, stop: self._team.planners.submit(widen, start, stop).result

    def _piece_of(self, wait: Wait[Filled], start: int, stop: int) -> Filled:
        buffer, places, totals = wait()
        self.collection.check_unchanged(remote_too=False)
        return Filled(buffer, places[start : stop + 1], None if totals is None else totals[start:stop])

    def _start_streaming(self, rows: Rows) -> Wait[Packed]:
        self._begin_reading()
        wanted = Wanted.of(rows)
        wait = start_streaming(self._team, self.collection, self.buffers, wanted.rows)

        def packed() -> Packed:
            table = wait()
            self.collection.check_unchanged(remote_too=False)
            return table.pick(wanted.picks)

        return packed

    def _start_keeping(self, rows: Rows) -> Wait[Packed] | None:
        kept = self._kept
        if kept is None:
            return None
        kept.check_memory()
        if (held := kept.held) is None:
            return None
        arena, table = held[0], held[1][self._path]
        being_added, wait_for_earlier = self._adding
        missing = np.setdiff1d(rows[table.offsets[rows] == 0], being_added)
        wait: Wait[None] | None = None
        if len(missing):
            self._begin_reading()
            missing = kept.with_their_chunks(missing, self.collection)
            missing = np.setdiff1d(missing[table.offsets[missing] == 0], being_added, assume_unique=True)
        if len(missing):  # Another pass may have kept them all meanwhile.
            wait = start_packing(self._team, self.collection, self.buffers, missing, arena, table, missing)
        self._adding = missing, wait or (lambda: None)

        def packed() -> Packed:
            with suppress(MemoryError):
                wait_for_earlier()
                if wait:
                    wait()
                    self._check_what_was_kept(kept)
                return table.pick(rows)
            kept.let_go()  # The estimate was too low.
            return self._start_streaming(rows)()

        return packed

    def _check_what_was_kept(self, kept: Kept) -> None:
        try:
            self.collection.check_unchanged(remote_too=False)
        except InputError:
            kept.let_go()  # Or the next pass would give what was read from the changed file.
            raise

    def _begin_reading(self) -> None:
        if not self._has_read:
            self.collection.begin_reading()
            self._has_read = True
