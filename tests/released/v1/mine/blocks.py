from contextlib import contextmanager
from dataclasses import dataclass
from typing import ClassVar

from bench import Batch, Unsupported


@dataclass(frozen=True)
class Blocks:
    block_size: int = 64  # Fields are the settings that you can sweep.

    formats: ClassVar[tuple[str, ...]] = ("h5ad",)  # The stores that it reads, preferred first.
    requires: ClassVar[tuple[str, ...]] = ("h5py",)  # Checked, and their versions recorded.

    @contextmanager
    def open(self, stored, request):
        import anndata
        import numpy as np
        import scipy.sparse as sp

        if request.batch_size % self.block_size or request.drop_last or not stored.sparse:
            raise Unsupported("Blocks needs sparse data, drop_last=false, and whole blocks in a batch.")
        files = [anndata.read_h5ad(path, backed="r") for path in stored.paths]
        matrices = [file.X for file in files]
        offsets = np.cumsum([0] + [file.n_obs for file in files])
        blocks = [
            (part, start, min(start + self.block_size, file.n_obs))
            for part, file in enumerate(files)
            for start in range(0, file.n_obs, self.block_size)
        ]
        labels = None
        if stored.label:
            code = {name: index for index, name in enumerate(stored.categories)}
            labels = np.array([code.get(str(name), -1) for file in files for name in file.obs[stored.label]])

        def batches(epoch):
            order = np.arange(len(blocks))
            if request.shuffle:
                np.random.default_rng([request.seed, epoch]).shuffle(order)
            order, per_batch = order[request.rank :: request.world_size], request.batch_size // self.block_size
            for first in range(0, len(order), per_batch):
                chosen = [blocks[index] for index in order[first : first + per_batch]]
                x = sp.vstack([matrices[part][start:stop] for part, start, stop in chosen])
                rows = np.concatenate([offsets[part] + np.arange(start, stop) for part, start, stop in chosen])
                yield Batch(x, rows, None if labels is None else labels[rows])

        yield batches
        for file in files:
            file.file.close()
