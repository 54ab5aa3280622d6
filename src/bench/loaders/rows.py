"""Row numbers and labels, for the libraries that leave them to their caller."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from bench.contracts import Request, Stored
from bench.io.anndata.frames import read_codes
from bench.io.anndata.groups import Node, open_group
from bench.io.anndata.matrix import Rows


def read_obs(root: Node, stored: Stored) -> pd.DataFrame:
    """What a part holds of the columns `label` (as codes) and `row` (the number in the source)."""
    columns = {}
    if stored.label:
        columns["label"] = read_codes(root, stored.label, stored.categories)
    if stored.row_column:
        columns["row"] = root["obs"][stored.row_column][...]
    return pd.DataFrame(columns)


def numbering(stored: Stored) -> Callable[[Rows], tuple[Rows, Rows | None]]:
    """For an AnnData store: from positions in it to their row numbers in the source, and their labels."""
    obs = pd.concat([read_obs(open_group(path), stored) for path in stored.paths], ignore_index=True)
    rows, labels = (obs[name].to_numpy() if name in obs else None for name in ("row", "label"))
    return lambda positions: (positions if rows is None else rows[positions], pick(labels, positions))


def pick(labels: NDArray[np.integer] | None, rows: Rows) -> Rows | None:
    return None if labels is None else labels[rows].astype(np.int64)


def epoch_seed(request: Request, epoch: int) -> int:
    """For the libraries that take one seed, and would give the same order with it in every epoch."""
    return int(np.random.SeedSequence([request.seed, epoch]).generate_state(1)[0])


def random_batches(n_obs: int, request: Request, epoch: int) -> Iterator[Rows]:
    """This rank's batches of a true permutation. torch's DistributedSampler would repeat rows to even the shards."""
    order = np.random.default_rng([request.seed, epoch]).permutation(n_obs) if request.shuffle else np.arange(n_obs)
    own = order[request.rank :: request.world_size]
    stop = len(own) - len(own) % request.batch_size if request.drop_last else len(own)
    for start in range(0, stop, request.batch_size):
        yield own[start : start + request.batch_size]


@dataclass
class RandomBatches:
    """The same as a DataLoader's sampler, whose `epoch` its owner sets."""

    n_obs: int
    request: Request
    epoch: int = 0

    def __iter__(self) -> Iterator[Rows]:
        return random_batches(self.n_obs, self.request, self.epoch)
