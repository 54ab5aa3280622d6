"""`direct` on gzip .h5ad as atlases ship it, against the speed of decoding it and against scVI in memory.

python benchmarks/shipped.py [COPIES [ROUNDS [PART ...]]]    the parts: stream disk later convert memory

Each round takes every figure in turn. The decode limit is libdeflate alone, on all cores, over the same chunks.
"""

import multiprocessing
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import anndata
import deflate
import h5py
import numpy as np
import psutil
from harness import pbmc, ratio

from bench.allocation import allowed_cpus
from bench.datasets.files import Files
from bench.direct import DirectLoader
from bench.metrics.shuffle import Permutation, mixing
from bench.stores.prepare import Data
from bench.stores.zarr_compact import ZarrCompact
from bench.writers.cache import Cache

LEAST_SECONDS, FILES_DECODED = 1.0, 12


def rate(run):
    """Rows a second, over whole calls of a function that returns its rows."""
    started, n_rows = time.perf_counter(), 0
    while time.perf_counter() - started < LEAST_SECONDS:
        n_rows += run()
    return n_rows / (time.perf_counter() - started)


def decoder(paths):
    chunks, n_rows = [], 0
    for path in paths[:FILES_DECODED]:
        with h5py.File(path) as file:
            n_rows += file["X"].attrs["shape"][0]
            for array in file["X/data"], file["X/indices"]:
                [length] = array.chunks
                stored = (array.id.read_direct_chunk((start,))[1] for start in range(0, len(array), length))
                chunks += [(chunk, length * array.dtype.itemsize) for chunk in stored]
    cpus = len(allowed_cpus())

    def decode(share):
        for chunk, size in chunks[share::cpus]:
            deflate.zlib_decompress(chunk, size)

    def run():
        with ThreadPoolExecutor(cpus) as pool:
            list(pool.map(decode, range(cpus)))
        return n_rows

    return run


def epoch_of(loader):
    return lambda: sum(batch.x.shape[0] for batch in loader)


def scvi_epoch(paths, genes):
    from scvi.data import AnnDataManager, fields
    from scvi.dataloaders import AnnDataLoader

    adata = anndata.concat([anndata.read_h5ad(path)[:, genes or slice(None)] for path in paths], index_unique="-")
    manager = AnnDataManager([fields.LayerField("X", None, is_count_data=False)])
    manager.register_fields(adata)
    loader = AnnDataLoader(manager, batch_size=1024, shuffle=True, load_sparse_tensor=True)
    return lambda: sum(batch["X"].shape[0] for batch in loader)


def conversion(folder):
    def run():
        with tempfile.TemporaryDirectory(dir=".") as scratch:
            return Data(Files(str(folder)), ZarrCompact(), Cache.at(scratch)).prepare().source.shape[0]

    return run


def memory(folder, genes):
    """In a fresh process: what the loader says it will keep, and how far the process has grown after each epoch."""
    for _ in DirectLoader(folder, genes=genes, rows=range(2000)):  # It compiles.
        pass
    process = psutil.Process()
    before, peaks = process.memory_info().rss, []
    loader = DirectLoader(folder, genes=genes)
    for _ in range(3):
        peaks.append(max(process.memory_info().rss for _ in loader) - before)
    return [round(n_bytes / 1e6) for n_bytes in (loader.kept_bytes, *peaks)]


def main(copies=12, n_rounds=7, *parts):
    folder, parts = pbmc(int(copies)), parts or ("stream", "disk", "later", "convert", "memory")
    paths, names = sorted(folder.glob("*.h5ad")), DirectLoader(folder).var_names
    gene_lists = {
        "all genes": None,
        "2,000 random genes": list(names[np.sort(np.random.default_rng(0).choice(len(names), 2000, replace=False))]),
        "2,000 variable genes": (folder / "genes.txt").read_text().split(),
    }
    pairs, decode = {}, decoder(paths)
    for part, direct_io in {"stream": False, "disk": True}.items():
        if part in parts:
            loader = DirectLoader(folder, in_memory=False, direct_io=direct_io)
            mixed = mixing([batch.rows for batch in loader], Permutation(loader.shape[0]))
            pairs[f"{part}, at mixing {mixed:.3f}, over the decode limit"] = epoch_of(loader), decode
    if "stream" in parts:
        pairs["first epoch, with opening, over the decode limit"] = lambda: epoch_of(DirectLoader(folder))(), decode
    for name, genes in gene_lists.items() if "later" in parts else ():
        pairs[f"later epochs over scVI, {name}"] = epoch_of(DirectLoader(folder, genes=genes)), scvi_epoch(paths, genes)
    if "convert" in parts:
        pairs["conversion over the decode limit"] = conversion(folder), decode

    rounds = [{name: list(map(rate, pair)) for name, pair in pairs.items()} for _ in range(1 + int(n_rounds))][1:]
    for name in pairs:
        ours, theirs = zip(*(rates[name] for rates in rounds), strict=True)
        print(f"{name}: {ratio(ours, theirs)}, {statistics.median(ours):,.0f} and {statistics.median(theirs):,.0f}")
    for name, genes in gene_lists.items() if "memory" in parts else ():
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            said, *peaks = fresh.submit(memory, Path(folder), genes).result()
        print(f"memory, {name}: it said {said:,} MB, and each epoch's peak was {peaks} MB")


if __name__ == "__main__":
    main(*sys.argv[1:])
