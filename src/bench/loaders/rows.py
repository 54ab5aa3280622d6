"""Row numbers and labels, for the libraries that leave them to their caller."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from bench.anndata_io.frames import read_codes
from bench.anndata_io.groups import Node
from bench.anndata_io.matrix import Rows
from bench.contracts import Request, Stored


def read_obs(root: Node, stored: Stored) -> pd.DataFrame:
    """What a part holds of the columns `label` (as codes) and `row` (the number in the source)."""
    columns = {}
    if stored.label:
        columns["label"] = read_codes(root, stored.label, stored.categories)
    if stored.row_column:
        columns["row"] = root["obs"][stored.row_column][...]
    return pd.DataFrame(columns)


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
