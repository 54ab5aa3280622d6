"""What adapters need to know about rows: their size, numbers and labels, and the order in which to read them.

The samplers are for the libraries that read any rows they are given, and leave the choice to their user.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from bench.cells.columns import read_codes
from bench.cells.errors import InputError
from bench.cells.groups import Node, open_group
from bench.cells.matrix import Rows
from bench.cells.values import label_text, positions_in
from bench.contracts import Request, Stored, Unsupported
from bench.writers import zarr_pipeline  # noqa: F401 (importing it is what counts)

type Numbering = Callable[[Rows], tuple[Rows, Rows | None]]

FLOAT32_BYTES = 4
BY_SAMPLER = dict.fromkeys(("where", "balance", "group_by"), "a sampler of row numbers")


def dense_row_bytes(stored: Stored) -> int:
    """The size of a row as dense float32."""
    return FLOAT32_BYTES * stored.shape[1]


def rank_range(n_obs: int, request: Request) -> slice:
    """This rank's rows, if each rank takes one contiguous range."""
    return slice(request.rank * n_obs // request.world_size, (request.rank + 1) * n_obs // request.world_size)


def read_obs(root: Node, stored: Stored) -> pd.DataFrame:
    """One file's labels, as codes in the column `label`, and its rows' numbers in the source, in the column `row`.

    A column is absent if the store has no label, or keeps the source's order.
    """
    columns = {}
    if stored.label:
        columns["label"] = read_codes(root, stored.label, stored.categories)
    if stored.row_column:
        columns["row"] = root["obs"][stored.row_column][...]
    return pd.DataFrame(columns)


def numbering(stored: Stored) -> Numbering:
    """A function that takes positions in an AnnData store, and gives their row numbers in the source and labels."""
    obs = pd.concat([read_obs(open_group(path), stored) for path in stored.paths], ignore_index=True)
    source_rows = obs["row"].to_numpy() if "row" in obs else None
    labels = obs["label"].to_numpy() if "label" in obs else None

    def rows_and_labels(positions: Rows) -> tuple[Rows, Rows | None]:
        rows = positions if source_rows is None else source_rows[positions]
        return rows, labels_at(labels, positions)

    return rows_and_labels


def in_store_order(stored: Stored, by_row: NDArray[Any]) -> NDArray[Any]:
    """An array with an item for each row of the source, in the order in which an AnnData store has the rows."""
    if not stored.row_column:
        return by_row
    return np.concatenate([by_row[open_group(path)["obs"][stored.row_column][...]] for path in stored.paths])


def chosen_genes(request: Request) -> NDArray[np.intp] | None:
    """The columns of the job's genes, or None for all."""
    return None if request.selection is None else request.selection.columns


def chosen_rows(n_obs: int, request: Request) -> Rows:
    """The numbers of the rows that `where` keeps, or of all."""
    return np.flatnonzero(request.selection.mask) if request.job.where else np.arange(n_obs)


def order_after_query(columns: NDArray[np.intp] | None) -> NDArray[np.intp] | None:
    """A query gives its genes in the store's order. These of its columns are the job's, or None if that is the same."""
    return np.argsort(np.argsort(columns)) if columns is not None and (np.diff(columns) < 0).any() else None


def labels_at(labels: NDArray[np.integer] | None, rows: Rows) -> Rows | None:
    """These rows' label codes as int64, or None if the store has no labels."""
    return None if labels is None else labels[rows].astype(np.int64)


class LabelCodes:
    """The code of each label, as any of the files spells it. A missing label has the code -1."""

    def __init__(self, stored: Stored) -> None:
        self._known: dict[str | None, int] = {None: -1}
        self._categories = stored.categories

    def of(self, value: object) -> int:
        name = label_text(value)
        if name is not None and name not in self._known:
            self._known[name] = positions_in(self._categories, [name])[0]
        return self._known[name]


def stored_matrices(request: Request) -> tuple[str, ...]:
    """The job's layers and entries of `obsm`, for a loader that reads only arrays."""
    for path in request.job.matrices:
        if request.selection.matrices[path].is_frame:
            raise Unsupported(f"This loader cannot read {path}, a data frame. Leave it out, or use loader=direct.")
    return request.job.matrices


def epoch_seed(request: Request, epoch: int) -> int:
    """A seed for one epoch, for the libraries that would give the same order in every epoch from a single seed."""
    return int(np.random.SeedSequence([request.seed, epoch]).generate_state(1)[0])


def random_batches(n_obs: int, request: Request, epoch: int) -> Iterator[Rows]:
    """This rank's batches of a true permutation. torch's DistributedSampler would repeat rows to even the shards."""
    order = np.random.default_rng([request.seed, epoch]).permutation(n_obs) if request.shuffle else np.arange(n_obs)
    rows = order[request.rank :: request.world_size]
    stop = len(rows)
    if request.drop_last:
        stop -= len(rows) % request.batch_size
    for start in range(0, stop, request.batch_size):
        yield rows[start : start + request.batch_size]


@dataclass
class RandomBatches:
    """`random_batches` as a sampler for a DataLoader. Set `epoch` before each pass."""

    n_obs: int
    request: Request
    epoch: int = 0

    def __iter__(self) -> Iterator[Rows]:
        return random_batches(self.n_obs, self.request, self.epoch)


@dataclass
class JobBatches:
    """The job's batches, drawn row by row. As a DataLoader's sampler, it gives those of `epoch`.

    `weights` has one for each row, and stands in for those that `balance` would give.
    """

    n_obs: int
    request: Request
    weights: NDArray[Any] | None = None
    epoch: int = 0

    def __iter__(self) -> Iterator[Rows]:
        return self.of(self.epoch)

    def of(self, epoch: int) -> Iterator[Rows]:
        if not self.request.job.chooses_rows:
            yield from random_batches(self.n_obs, self.request, epoch)
            return
        for fill in self._sampler.fills(epoch, self.request.rank):
            yield fill.rows

    @cached_property
    def _sampler(self) -> Any:
        """That of `DirectLoader`, with blocks of one row and buffers of one batch."""
        from bench.direct.order.block_shuffle import BlockShuffle
        from bench.direct.order.population import checked_rows, population_of
        from bench.direct.order.sampler import Sampler

        request, selection = self.request, self.request.selection
        rows = checked_rows(None, selection.mask, self.n_obs)
        classes = selection.classes if self.weights is None else None
        population = population_of(self.n_obs, rows, self.weights, classes, selection.groups)
        sizes = population.size, request.batch_size, 1, request.batch_size
        try:
            shuffle = BlockShuffle(*sizes, request.shuffle, request.drop_last, request.seed, request.world_size)
            return Sampler(shuffle, population)
        except InputError as error:
            raise Unsupported("These ranks cannot have equally many batches. Add drop_last=true.") from error


def read_with_repeats(read: Any, ascending: Rows) -> Any:
    """Call a function that takes only distinct rows, for rows that `balance` may have drawn more than once."""
    is_new = np.r_[True, ascending[1:] != ascending[:-1]]
    return read(ascending) if is_new.all() else read(ascending[is_new])[np.cumsum(is_new) - 1]
