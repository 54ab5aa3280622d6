"""A loader that maps its files, in this process or in a worker, and reads blocks of random rows."""

from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import h5py
import numpy as np
import scipy.sparse as sp

from bench import Batch, Loader

KEYS = ("data", "indices")


class Blocks:
    def __init__(self, path, batch_size):
        self.path, self.batch_size = path, batch_size

    @cached_property
    def arrays(self):
        with h5py.File(self.path) as file:
            x = file["X"]
            mapped = [np.memmap(self.path, x[key].dtype, "r", x[key].id.get_offset(), x[key].shape) for key in KEYS]
            return *mapped, x["indptr"][...], x.attrs["shape"][1]

    def __getitem__(self, start):
        data, indices, indptr, n_vars = self.arrays
        edges = indptr[start : start + self.batch_size + 1]
        values = slice(edges[0], edges[-1])
        x = sp.csr_matrix((data[values].copy(), indices[values].copy(), edges - edges[0]), (len(edges) - 1, n_vars))
        return Batch(x, start + np.arange(x.shape[0]))


def as_it_is(batch):
    return batch


@dataclass(frozen=True)
class Mapping(Loader):
    worker: str | None = None

    formats: ClassVar[tuple[str, ...]] = ("h5ad_compact",)

    @contextmanager
    def open(self, stored, request):
        from torch.utils.data import DataLoader

        starts = np.random.default_rng(0).permutation(np.arange(0, stored.shape[0], request.batch_size)).tolist()
        workers = {"num_workers": 1, "multiprocessing_context": self.worker, "persistent_workers": True}
        blocks = Blocks(stored.paths[0], request.batch_size)
        loader = DataLoader(blocks, None, sampler=starts, collate_fn=as_it_is, **(workers if self.worker else {}))
        yield lambda epoch: loader
