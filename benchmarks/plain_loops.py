"""Each library as its own documentation drives it, with no harness. Prints rows a second over whole epochs.

Usage: plain_loops.py LIBRARY SECONDS PATH...
"""

import sys
import time

import anndata
import h5py
import numpy as np
import scipy.sparse as sp
import torch
from torch.utils.data import DataLoader

BATCH, LABEL = 1024, "cell_line"


def annbatch(paths):
    import zarr
    from annbatch import DatasetCollection, Loader

    zarr.config.set({"codec_pipeline.path": "zarrs.ZarrsCodecPipeline"})

    def load(group):
        return anndata.AnnData(anndata.io.sparse_dataset(group["X"]), anndata.io.read_elem(group["obs"])[[LABEL]])

    loader = Loader(
        batch_size=BATCH, chunk_size=256, preload_nchunks=64, shuffle=True, preload_to_gpu=False, to="torch"
    )
    loader.use_collection(DatasetCollection(paths[0].rpartition("/")[0], mode="r"), load_adata=load)
    return lambda: (batch["X"].shape[0] for batch in loader)


def scdataset(paths):
    """With the quickest fetch that anndata offers: a boolean mask."""
    from scdataset import BlockShuffling, scDataset

    files = [h5py.File(path) for path in paths]
    matrices = [anndata.io.sparse_dataset(file["X"]) for file in files]
    labels = np.concatenate([file["obs"][LABEL]["codes"][...] for file in files])
    bounds = np.cumsum([matrix.shape[0] for matrix in matrices])

    def fetch(collection, rows):
        mask = np.zeros(bounds[-1], bool)
        mask[rows] = True
        return sp.vstack([x[wanted] for x, wanted in zip(matrices, np.split(mask, bounds[:-1]), strict=True)]), labels[
            rows
        ]

    def pick(fetched, rows):
        x = fetched[0][rows]
        return torch.sparse_csr_tensor(x.indptr, x.indices, x.data, x.shape), fetched[1][rows]

    dataset = scDataset(labels, BlockShuffling(16), BATCH, fetch_factor=16, fetch_callback=fetch, batch_callback=pick)
    loader = DataLoader(dataset, batch_size=None, num_workers=2, prefetch_factor=17, persistent_workers=True)
    return lambda: (x.shape[0] for x, _ in loader)


def mapped_collection(paths):
    from lamindb.core import MappedCollection

    mapped = MappedCollection(paths, obs_keys=LABEL, parallel=True)
    options = {"num_workers": 2, "worker_init_fn": mapped.torch_worker_init_fn, "persistent_workers": True}
    loader = DataLoader(mapped, BATCH, shuffle=True, **options)
    return lambda: (len(batch["X"]) for batch in loader)


def anndata_backed(paths):
    files = [anndata.read_h5ad(path, backed="r") for path in paths]
    offsets = np.cumsum([0] + [file.n_obs for file in files])

    def epoch():
        for rows in np.array_split(np.random.permutation(offsets[-1]), range(BATCH, offsets[-1], BATCH)):
            items = [
                np.sort(rows[(rows >= start) & (rows < start + f.n_obs)]) - start
                for f, start in zip(files, offsets, strict=False)
            ]
            yield sp.vstack([file.X[index] for file, index in zip(files, items, strict=True)]).shape[0]

    return epoch


if __name__ == "__main__":
    epoch = globals()[sys.argv[1]](sys.argv[3:])
    sum(epoch())
    rows, started = 0, time.perf_counter()
    while time.perf_counter() - started < float(sys.argv[2]):
        rows += sum(epoch())
    print(rows / (time.perf_counter() - started))
