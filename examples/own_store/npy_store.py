"""A store of your own: the rows as one dense .npy file. See docs/own-loader.md."""

from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from bench import Batch, Store


@dataclass(frozen=True)
class Npy(Store):
    dtype: str = "float32"  # Fields are the settings. Each value of them is converted once.

    format = "npy"  # The name of its YAML, and what loaders list in `formats`.

    def row_bytes(self, outline):
        return outline.shape[1] * np.dtype(self.dtype).itemsize

    def write(self, source, columns, folder, advance):
        x = np.lib.format.open_memmap(folder / "x.npy", "w+", self.dtype, source.shape)
        for start in range(0, source.shape[0], 1000):
            rows = np.arange(start, min(start + 1000, source.shape[0]))
            block = source.take(rows)
            x[rows] = block.toarray() if source.sparse else block
            advance(len(rows))
        x.flush()
        np.savez(folder / "obs.npz", **{name: source.column(name).codes for name in columns})
        return [folder / "x.npy", folder / "obs.npz"]

    @contextmanager
    def reader(self, stored):
        """Optional: only `workload=read` and `workload=write` use it."""
        x = np.load(stored.paths[0], mmap_mode="r")
        yield lambda start, stop: Batch(np.array(x[start:stop]), np.arange(start, stop))
