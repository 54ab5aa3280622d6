"""What grows with an atlas: grouping 20 million rows, converting 2,000 files, and the cost of `group_by` and `total`.

python benchmarks/scaling.py [PART ...]    the parts: grouping files options
"""

import contextlib
import shutil
import statistics
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path

import anndata
import h5py
import numpy as np
import pandas as pd
import pbmc
import scipy.sparse as sp
from harness import measure, rate_of, ratio
from shipped import conversion, epoch_of, rate

from bench.direct import DirectLoader

N_ROWS, N_ROUNDS = 20_000_000, 5


def categorical(rng, n_values, n_rows):
    return pd.Categorical.from_codes(rng.integers(n_values, size=n_rows), [f"v{value}" for value in range(n_values)])


def grouping():
    """The file has the cell lines and drugs of Tahoe-100M, in a random order, and a matrix that was never written."""
    rng = np.random.default_rng(0)
    with h5py.File("a.h5ad", "w") as file:
        anndata.io.write_elem(file, "var", pd.DataFrame(index=[f"gene{index}" for index in range(2000)]))
        file.create_dataset("X", (N_ROWS, 2000), "f4", chunks=(2**10, 2000))
        file.create_group("obs").attrs["column-order"] = ["line", "drug"]
        for name, n_values in ("line", 50), ("drug", 380):
            anndata.io.write_elem(file["obs"], name, categorical(rng, n_values, N_ROWS))

    def start(group_by):
        started, loader = time.perf_counter(), DirectLoader("a.h5ad", group_by=group_by, in_memory=False)
        next(iter(loader))
        return loader, time.perf_counter() - started

    for group_by in None, ["line", "drug"]:
        seconds = statistics.median(start(group_by)[1] for _ in range(N_ROUNDS))
        tracemalloc.start()
        _held = start(group_by)
        held, peak = (n_bytes / N_ROWS for n_bytes in tracemalloc.get_traced_memory())
        tracemalloc.stop()
        print(f"group_by={group_by}: a batch after {seconds:.1f} s, {held:.1f} bytes a row, and at most {peak:.1f}")


def files():
    rng = np.random.default_rng(0)
    obs = pd.DataFrame({"donor": categorical(rng, 5, 100), "age": rng.random(100)}, [f"c{row}" for row in range(100)])
    adata = anndata.AnnData(sp.csr_matrix(rng.poisson(0.3, (100, 500)), dtype=np.float32), obs)
    adata.write_h5ad("one.h5ad", compression="gzip")
    seconds = {200: [], 2000: []}
    for count in seconds:
        Path(str(count)).mkdir()
        for number in range(count):
            shutil.copy("one.h5ad", f"{count}/{number}.h5ad")
    for _ in range(3):
        for count, own in seconds.items():
            started = time.perf_counter()
            conversion(Path(str(count)).absolute())()
            own.append(time.perf_counter() - started)
    print(f"2,000 files over 200: {ratio(seconds[2000], seconds[200])}, {statistics.median(seconds[2000]):.0f} s")


def options():
    folder = pbmc.copies(12)
    genes = (folder / "genes.txt").read_text().split()
    for in_memory in False, True:
        pair = [epoch_of(DirectLoader(folder, genes=genes, extras=own, in_memory=in_memory)) for own in (["total"], [])]
        rounds = [list(map(rate, pair)) for _ in range(1 + N_ROUNDS)][1:]
        print(f"with total over without, in_memory={in_memory}:", ratio(*zip(*rounds, strict=True)))

    command = ["dataset=tahoe_like", "loader=direct", "genes=2000", "page_cache=out_of_core", "repeats=1"]
    rounds = [measure(*command, "group_by=null,cell_line", "-m") for _ in range(N_ROUNDS)]
    plain, grouped = zip(*rounds, strict=True)
    mixing = statistics.median(result["metrics"]["mixing"] for result in grouped)
    print(f"group_by out of core over the plain job: {ratio(map(rate_of, grouped), map(rate_of, plain))}")
    print(f"at {statistics.median(map(rate_of, grouped)):,.0f} rows a second, and a mixing of {mixing:.3f}")


if __name__ == "__main__":
    for part in sys.argv[1:] or ("grouping", "files", "options"):
        with tempfile.TemporaryDirectory(dir=".") as scratch, contextlib.chdir(scratch):
            {"grouping": grouping, "files": files, "options": options}[part]()
