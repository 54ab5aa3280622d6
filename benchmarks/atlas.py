"""How soon `DirectLoader` starts on 100 million rows, and in how much memory.

The 14 files have the rows, density and chunks that anndata would give Tahoe-100M, and so its indptr, labels and index
of chunks. But their values are holes in the file, so that 1.2 TB take 1.3 GB of disk. The rate would mean nothing.
"""

import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from pathlib import Path

import anndata
import h5py
import numpy as np
import pandas as pd
import psutil
from h5py._hl.filters import guess_chunk

from bench.trial import page_cache

N_FILES, ROWS_IN_FILE, N_VARS, VALUES_IN_ROW = 14, 7_200_000, 62_710, 1440


def write_hollow(path, rng):
    indptr = np.r_[0, np.cumsum(rng.poisson(VALUES_IN_ROW, ROWS_IN_FILE))]
    shape = (int(indptr[-1]),)
    with h5py.File(path, "w") as file:
        anndata.io.write_elem(file, "var", pd.DataFrame(index=[f"gene{index}" for index in range(N_VARS)]))
        obs = file.create_group("obs")
        obs.attrs["column-order"] = ["cell_line"]
        lines = pd.Categorical.from_codes(rng.integers(50, size=ROWS_IN_FILE), [f"line{index}" for index in range(50)])
        anndata.io.write_elem(obs, "cell_line", lines)
        matrix = file.create_group("X")
        matrix.attrs.update({"encoding-type": "csr_matrix", "shape": [ROWS_IN_FILE, N_VARS]})
        matrix.create_dataset("indptr", data=indptr, maxshape=(None,))
        for name, dtype in ("data", "f4"), ("indices", "i4"):
            early = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
            early.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
            matrix.create_dataset(name, shape, dtype, chunks=guess_chunk(shape, None, 4), fill_time="never", dcpl=early)


def start(paths):
    """Seconds to the first batch, and the most memory in MB, above what the imports took, over 2,000 batches."""
    from bench.direct import DirectLoader

    before, started = own_memory_mb(), time.perf_counter()
    batches = iter(DirectLoader(paths, label="cell_line", in_memory=False))  # Only holes would fit in memory.
    next(batches)
    seconds = time.perf_counter() - started
    return seconds, max(own_memory_mb() for _batch in islice(batches, 2000)) - before


def own_memory_mb():
    """Without the pages of files, such as libraries."""
    memory = psutil.Process().memory_info()
    return (memory.rss - memory.shared) / 1e6


def main():
    with tempfile.TemporaryDirectory(dir=".") as folder:
        paths = [Path(folder, f"plate{index}.h5ad") for index in range(N_FILES)]
        for path in paths:
            write_hollow(path, np.random.default_rng(0))
        for _ in range(3):  # The first may have to compile.
            page_cache.evict(paths)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                seconds, peak_mb = fresh.submit(start, paths).result()
            print(f"{N_FILES * ROWS_IN_FILE:,} rows: the first batch after {seconds:.1f} s, at most {peak_mb:,.0f} MB")


if __name__ == "__main__":
    main()
