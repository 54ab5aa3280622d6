"""scanpy's QC and variable genes on real counts: over `Atlas.to_anndata()`, over anndata's lazy reading, and in memory.

python benchmarks/out_of_core_scanpy.py [COPIES]    by default 4. The memory is also measured on ten times as many

Each measurement is a fresh process. It is timed from opening the files to the chosen genes, after a run on one file.
"""

import contextlib
import logging
import multiprocessing
import resource
import sys
import time
import warnings
from concurrent.futures import ProcessPoolExecutor

import anndata
import distributed
import h5py
import numpy as np
import scanpy as sc
from harness import pbmc, ratio

from bench.direct import Atlas
from bench.direct.bulk import keep_scanpy_out_of_core

N_ROUNDS, BLOCK_ROWS = 3, 4191


def ours(paths):
    return Atlas(paths).to_anndata()


def lazily(paths):
    """In blocks as large as ours."""
    keep_scanpy_out_of_core()  # As `to_anndata` does, so that only the reading differs.
    files = []
    for path in paths:
        file = h5py.File(path)
        x = anndata.experimental.read_elem_lazy(file["X"], chunks=(BLOCK_ROWS, int(file["X"].attrs["shape"][1])))
        files.append(anndata.AnnData(x, anndata.io.read_elem(file["obs"]), anndata.io.read_elem(file["var"])))
    return anndata.concat(files)


def in_memory(paths):
    return anndata.concat([anndata.read_h5ad(path) for path in paths])


def statistics(adata):
    cells, genes = sc.pp.calculate_qc_metrics(adata, percent_top=None)
    variable = sc.pp.highly_variable_genes(adata, flavor="seurat_v3", n_top_genes=2000, inplace=False)
    return cells.to_numpy(float), genes.to_numpy(float), variable["highly_variable"].to_numpy()


def run(read, paths, on_a_cluster):
    warnings.simplefilter("ignore")
    cluster = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    cluster["silence_logs"] = logging.ERROR
    with distributed.Client(**cluster) if on_a_cluster else contextlib.nullcontext():
        statistics(read(paths[:1]))  # So that compiling is left out.
        started = time.perf_counter()
        found = statistics(read(paths))
        seconds = time.perf_counter() - started
    return found, seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3


def measure(read, paths, expected=None, on_a_cluster=False):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        found, seconds, peak_mb = fresh.submit(run, read, paths, on_a_cluster).result()
    for own, other in zip(found, expected or found, strict=True):
        np.testing.assert_allclose(own, other, rtol=1e-5)
    where = "a cluster of two processes" if on_a_cluster else f"at most {peak_mb:,.0f} MB"
    print(f"{read.__name__}, {len(paths)} files: {seconds:.1f} s, {where}", flush=True)
    return found, seconds, peak_mb


def main(count):
    many = sorted(pbmc(10 * count).glob("*.h5ad"))
    few = many[:count]
    expected, _, _ = measure(in_memory, few)
    rounds = [[measure(read, few, expected) for read in (ours, lazily)] for _ in range(N_ROUNDS)]
    print("Speed over anndata's lazy reading:", ratio((lazy[1] for _, lazy in rounds), (own[1] for own, _ in rounds)))
    measure(ours, few, expected, on_a_cluster=True)
    print("Memory at ten times the files:", ratio([measure(ours, many)[2]] * N_ROUNDS, (own[2] for own, _ in rounds)))


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 4)
