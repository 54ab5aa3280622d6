"""Code that builds each library's loader as its adapter does, in a script that needs nothing of the harness."""

import os
from pathlib import Path
from typing import Any

from bench.contracts import Request, Stored


def annbatch(settings: Any, stored: Stored, request: Request) -> str:
    matrix = 'anndata.io.sparse_dataset(group["X"])' if stored.sparse else 'group["X"]'
    obs = f'[anndata.io.read_elem(group["obs"])[[{stored.label!r}]] for group in groups]' if stored.label else None
    workers = f"""
loader = torch.utils.data.DataLoader(
    loader, batch_size=None, num_workers={settings.num_workers}, collate_fn=dict,
    multiprocessing_context="spawn", persistent_workers=True,
)"""
    return f"""\
import anndata, annbatch, torch, zarr

zarr.config.set({{"codec_pipeline.path": "zarrs.ZarrsCodecPipeline"}})
{_paths(stored)}
groups = [zarr.open_group(path, mode="r") for path in paths]
loader = annbatch.Loader(
    batch_size={request.batch_size}, shuffle={request.shuffle}, drop_last={request.drop_last}, to="torch",
    chunk_size={settings.chunk_size}, preload_nchunks={settings.preload_nchunks},
    preload_to_gpu={settings.preload_to_gpu},
).add_datasets(
    [{matrix} for group in groups],
    obs={obs},
){workers if settings.num_workers else ""}

if __name__ == "__main__":
    for batch in loader:
        x, obs = batch["X"], batch["obs"]"""


def scdataset(settings: Any, stored: Stored, request: Request) -> str:
    opener = "h5py.File(path)" if "h5ad" in stored.format else 'zarr.open_group(path, mode="r")'
    pipeline = 'zarr.config.set({"codec_pipeline.path": "zarrs.ZarrsCodecPipeline"})\n' * ("h5ad" not in stored.format)
    matrix = f'anndata.io.sparse_dataset({opener}["X"])' if stored.sparse else f'{opener}["X"]'
    tensor = "torch.sparse_csr_tensor(x.indptr, x.indices, x.data, x.shape)" if stored.sparse else "torch.from_numpy(x)"
    index = "own" if stored.sparse else "np.flatnonzero(own)"
    strategy = f"BlockShuffling({settings.block_size})" if request.shuffle else "Streaming()"
    workers = (
        f", num_workers={settings.num_workers}, prefetch_factor={settings.prefetch_factor}, persistent_workers=True"
    )
    return f"""\
import functools

import anndata, h5py, numpy as np, scdataset, scipy.sparse, torch, zarr

{pipeline}{_paths(stored)}

@functools.cache
def files():  # Opened in each worker.
    matrices = [{matrix} for path in paths]
    return matrices, np.cumsum([0] + [x.shape[0] for x in matrices])

def fetch(_, rows):  # A mask makes anndata read whole runs of rows.
    matrices, offsets = files()
    mask = np.zeros(offsets[-1], bool)
    mask[rows] = True
    parts = zip(matrices, np.split(mask, offsets[1:-1]))
    return {_stack(stored)}([x[{index}] for x, own in parts if own.any()]), rows

def pick(fetched, positions):
    x = fetched[0][positions]
    return {tensor}, fetched[1][positions]

dataset = scdataset.scDataset(
    range({stored.shape[0]}), scdataset.{strategy}, batch_size={request.batch_size},
    fetch_factor={settings.fetch_factor}, drop_last={request.drop_last}, fetch_callback=fetch, batch_callback=pick,
)
loader = torch.utils.data.DataLoader(dataset, batch_size=None{workers if settings.num_workers else ""})

if __name__ == "__main__":
    for x, rows in loader:  # Look the labels up by `rows`, which count through `paths`.
        pass"""


def mapped_collection(settings: Any, stored: Stored, request: Request) -> str:
    workers = f"""
    num_workers={settings.num_workers}, worker_init_fn=mapped.torch_worker_init_fn, persistent_workers=True,"""
    return f"""\
import torch
from lamindb.core import MappedCollection

{_paths(stored)}
mapped = MappedCollection(paths, obs_keys={stored.label!r}, parallel={bool(settings.num_workers)})
loader = torch.utils.data.DataLoader(
    mapped, batch_size={request.batch_size}, shuffle={request.shuffle},
    drop_last={request.drop_last},{workers if settings.num_workers else ""}
)

if __name__ == "__main__":
    for batch in loader:
        x = batch["X"]"""


def anndata_backed(stored: Stored, request: Request) -> str:
    stop = f"offsets[-1] - {request.batch_size - 1}" if request.drop_last else "offsets[-1]"
    return f"""\
import anndata, numpy as np, scipy.sparse

{_paths(stored)}
matrices = [anndata.read_h5ad(path, backed="r").X for path in paths]
offsets = np.cumsum([0] + [x.shape[0] for x in matrices])

order = np.{"random.permutation" if request.shuffle else "arange"}(offsets[-1])
for start in range(0, {stop}, {request.batch_size}):
    rows = np.sort(order[start : start + {request.batch_size}])
    parts = zip(matrices, offsets, np.split(rows, np.searchsorted(rows, offsets[1:-1])))
    x = {_stack(stored)}([own[index - first] for own, first, index in parts if len(index)])"""


def direct(settings: Any, stored: Stored, request: Request) -> str:
    return f"""\
from bench.direct import DirectLoader

{_paths(stored)}
loader = DirectLoader(
    paths, batch_size={request.batch_size}, shuffle={request.shuffle}, drop_last={request.drop_last},
    block_size={settings.block_size}, buffer_size={settings.buffer_size}, label={stored.label!r}, device="cpu",
)
for batch in loader:
    x, labels = batch.x, batch.labels"""


def _stack(stored: Stored) -> str:
    return "scipy.sparse.vstack" if stored.sparse else "np.concatenate"


def _paths(stored: Stored) -> str:
    folder = Path(os.path.commonpath([path.parent for path in stored.paths]))
    names = [str(path.relative_to(folder)) for path in stored.paths]
    return f'folder = {str(folder)!r}\npaths = [f"{{folder}}/{{name}}" for name in {names!r}]'
