"""Where a `DirectLoader` stands in its epochs, and the versions of the state in which it saves that.

No other code knows of the earlier versions.

1  It has no `version`. The earliest also lack `cells`, and in those a held-out part drew its rows as the whole did.
2  It has `version`. `cells` is None if it is not known, and `draws_as_whole` and `counts_csc_rows` may be set. It
   has `earlier` if its epoch began on other ranks or with another batch size.
"""

import operator
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse as sp

from bench.cells.atlas import Atlas
from bench.cells.errors import InputError
from bench.cells.listing import digest

STATE_VERSION = 2
_SAMPLE_ROWS = 64


@dataclass
class Position:
    """An epoch, and how many of its batches were delivered.

    Attributes
    ----------
    turn
        How many passes came before this one since a trainer began its own epoch, or None without a trainer.
    length
        The batches in the epoch, once a pass over it has been asked for one.
    loaded
        The saved state that it comes from, if any.
    earlier
        If the epoch began on other ranks or with another batch size: each such order, and the batches it had `left`.
        The rest then counts as the end of a whole epoch of today's order, so `batches` has `moved` from the saved one.
    is_left
        Whether its pass was closed before the end.
    follows_short_pass
        Whether it was reached by leaving a pass early, which other ranks may not have done.
    """

    epoch: int
    batches: int = 0
    turn: int | None = None
    length: int | None = None
    loaded: Mapping[str, Any] | None = None
    earlier: Sequence[Mapping[str, Any]] = ()
    moved: int = 0
    is_left: bool = False
    follows_short_pass: bool = False

    @property
    def begun(self) -> bool:
        return self.length is not None

    @property
    def shuffle(self) -> int:
        """The number of its shuffle. A trainer's further turns must not take those of the trainer's later epochs."""
        return self.epoch + ((self.turn or 0) << 32)

    def following(self, *, short: bool = False) -> "Position":
        return Position(self.epoch + 1, turn=None if self.turn is None else self.turn + 1, follows_short_pass=short)

    def become(self, other: "Position") -> None:
        vars(self).update(vars(other))


class Passes:
    """Keeps the position of the latest pass. Each pass has its own, so that an older one cannot move the loader's."""

    def __init__(self) -> None:
        self.position = Position(0)

    def start_pass(self) -> Position:
        """The position of a new pass. One that is never asked for a batch, as Lightning makes some, takes no epoch."""
        position = self.position
        if position.begun:  # The previous pass was left before its end, though perhaps after its last batch.
            self.position = position.following(short=position.batches != position.length or position.batches == 1)
        return self.position

    def load(self, position: Position) -> None:
        """A pass that was made and has not begun starts there too."""
        if self.position.begun:
            self.position = position
        else:
            self.position.become(position)

    def choose(self, epoch: int) -> None:
        """Set the epoch of the next pass. A position that was loaded for this same epoch is kept."""
        position = self.position
        if position.begun or not (position.batches or position.earlier) or epoch != position.epoch:
            self.position = Position(epoch)

    def set_epoch(self, epoch: int) -> None:
        """Begin a trainer's epoch, in which it may make several passes. A position that was loaded within it is kept.

        Lightning calls this on `loader.sampler`. When it resumes, it has made the pass by then, but not begun it.
        """
        position, epoch = self.position, operator.index(epoch)
        if position.begun:
            self.position = Position(epoch, turn=0)
        elif position.loaded and epoch == position.epoch - (position.turn or 0):
            position.turn = position.turn or 0
        else:
            position.become(Position(epoch, turn=0))


def upgrade(state: Mapping[str, Any]) -> Mapping[str, Any]:
    """The state in today's form. Raises if it is no state, or is of a later release."""
    if not isinstance(state, Mapping) or not {"epoch", "batches"} <= state.keys():
        raise InputError("This is not the state of a DirectLoader. Pass what its state_dict() returned.")
    version = state.get("version", 1)
    if version > STATE_VERSION:
        raise InputError("The state was saved by a newer DirectLoader. Upgrade to resume from it.")
    if version == 1:
        counts = {"counts_csc_rows": True} if state.get("block_values") else {}
        return {"cells": None, "draws_as_whole": "cells" not in state, **counts, **state, "version": STATE_VERSION}
    return state


def file_digests(atlas: Atlas) -> list[str]:
    """Two digests of the files' names and sizes: in their order, and sorted. They outlast a move to another folder."""
    paths = [Path("/", *path.parts) for path in atlas.paths]  # URLs too.
    shared = os.path.commonpath(paths)
    files = [
        (path.relative_to(shared), part.n_obs, part.n_values) for path, part in zip(paths, atlas.parts, strict=True)
    ]
    return [digest(files), digest(sorted(files))]


def cells_digest(atlas: Atlas) -> str:
    """A digest of the values in some rows. It outlasts a new name, format, dtype or order of genes."""
    rows = np.unique(np.linspace(0, len(atlas) - 1, _SAMPLE_ROWS).astype(np.int64))
    values = []
    for _, stored in atlas.read_as_stored(rows):
        block = sp.csr_matrix(stored, dtype=np.float32)
        block.sum_duplicates()
        values += [np.sort(row[row != 0]).tolist() for row in np.split(block.data, block.indptr[1:-1])]
    return digest(values)


def check_same_order(saved: Sequence[str] | None, atlas: Atlas) -> None:
    """Raise if `saved` are the digests of the same files in another order. Files may be renamed or converted."""
    in_order, in_any_order = file_digests(atlas)
    if saved and saved[1] == in_any_order and saved[0] != in_order:
        raise InputError("The state was saved with the same files in another order. List them as they were then.")
