"""What a training job adds to `DirectLoader`'s start and memory, at 20 million rows.

The files are hollow, as in atlas.py. Buffers take the same memory at any number of rows, so they are kept small.
Blocks have the size that they get by default.
"""

import multiprocessing
import resource
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from pathlib import Path

import anndata
import h5py
import numpy as np
import pandas as pd
from atlas import N_VARS, write_hollow

N_FILES, ROWS_IN_FILE = 4, 5_000_000
N_OBS = N_FILES * ROWS_IN_FILE


def annotate(path, rng):
    with h5py.File(path, "r+") as file:
        donors = pd.Categorical.from_codes(rng.integers(300, size=ROWS_IN_FILE), [f"d{code}" for code in range(300)])
        anndata.io.write_elem(file["obs"], "donor", donors)
        anndata.io.write_elem(file["obs"], "age", rng.uniform(20, 80, ROWS_IN_FILE))
        file["obs"].attrs["column-order"] = ["cell_line", "donor", "age"]
        anndata.io.write_elem(file, "obsm", {"X_umap": np.zeros((ROWS_IN_FILE, 2), np.float32)})


def start(paths, with_job):
    """Seconds to the first batch, and the process's peak memory in bytes after 200 batches."""
    from bench.direct import DirectLoader

    warnings.simplefilter("ignore")

    # The user's own arrays, which both runs hold.
    rng = np.random.default_rng(0)
    weights, rows = rng.random(N_OBS, np.float32), np.ones(N_OBS, bool)
    job = {
        "genes": [f"gene{index}" for index in range(1, N_VARS, 31)],
        "join": "inner",
        "where": {"donor": [f"d{code}" for code in range(290)]},
        "rows": rows,
        "extras": ["obs/donor", "obs/age", "obs/cell_line", "obsm/X_umap"],
        "balance": "cell_line",
        "weights": weights,
        "group_by": "donor",
    }
    started = time.perf_counter()
    batches = iter(
        DirectLoader(
            paths, label="cell_line", block_size=27, buffer_size=1024, direct_io=True, **(job if with_job else {})
        )
    )
    next(batches)
    seconds = time.perf_counter() - started
    for _ in islice(batches, 200):
        pass
    return seconds, 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def main():
    with tempfile.TemporaryDirectory(dir=".") as folder:
        paths = [Path(folder, f"plate{index}.h5ad") for index in range(N_FILES)]
        spawn = multiprocessing.get_context("spawn")
        with ProcessPoolExecutor(1, spawn) as writer:  # A process inherits the peak memory of the one that starts it.
            for index, path in enumerate(paths):
                writer.submit(write_hollow, path, np.random.default_rng(index), ROWS_IN_FILE).result()
                writer.submit(annotate, path, np.random.default_rng(index + N_FILES)).result()
        for _ in range(4):  # The first may have to compile.
            runs = []
            for with_job in (False, True):
                with ProcessPoolExecutor(1, spawn) as fresh:
                    runs.append(fresh.submit(start, paths, with_job).result())
            (plain_seconds, plain_bytes), (seconds, peak_bytes) = runs
            print(
                f"The first batch after {plain_seconds:.1f} s, and with the job {seconds:.1f} s. "
                f"At its peak, the job adds {(peak_bytes - plain_bytes) / N_OBS:.1f} bytes a row."
            )


if __name__ == "__main__":
    main()
