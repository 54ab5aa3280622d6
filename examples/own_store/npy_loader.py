"""A loader for the store in npy_store.py."""

from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from bench import Batch, Loader


@dataclass(frozen=True)
class NpyRows(Loader):
    formats = ("npy",)

    @contextmanager
    def open(self, stored, request):
        x = np.load(stored.paths[0], mmap_mode="r")
        labels = np.load(stored.paths[1])[stored.label] if stored.label else None

        def batches(epoch):
            order = np.arange(len(x))
            if request.shuffle:
                np.random.default_rng([request.seed, epoch]).shuffle(order)
            order = order[request.rank :: request.world_size]
            for start in range(0, len(order), request.batch_size):
                rows = order[start : start + request.batch_size]
                if len(rows) == request.batch_size or not request.drop_last:
                    yield Batch(x[rows], rows, None if labels is None else labels[rows])

        yield batches
