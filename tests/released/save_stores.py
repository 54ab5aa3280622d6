"""Have commit f18519a write v3's stores, and commit e875fd9 those of v2 whose contents are wrong.

With that commit's source unpacked in RELEASE:

    PYTHONPATH=RELEASE/src:tests python -m released.save_stores RELEASE tests/released/v3
    PYTHONPATH=RELEASE/src:tests python -m released.save_stores RELEASE tests/released/v2 --only-wrong

The name of a store of a user's files follows their path and time. So both are fixed here.
"""

import os
import sys
from contextlib import chdir
from pathlib import Path
from shutil import rmtree

import anndata
import numpy as np
import pandas as pd
import scipy.sparse as sp

from released import FILES_HOME, SAVED_DATA, STORES_OF_FILES, WRONG_IN_V2
from released.save import pack, run, running

STORES = "arrow,cell_load,cellstream,h5ad,h5ad_compact,homeobox,parquet,scdl,slaf,soma,tiledb,zarr,zarr_compact"
SECONDS = 1_700_000_000


def write_files():
    """Three pairs of files. In each, `raw` has the genes in the reverse order."""
    rng = np.random.default_rng(0)
    for name in ("alike", "types", "genes"):
        Path("data", name).mkdir(parents=True)
        for index in range(2):
            n_vars = 5 + index if name == "genes" else 5
            x, raw, spliced = (sp.csr_matrix(rng.poisson(1.5, (6, n_vars)).astype(np.float32)) for _ in range(3))
            dose = np.array([0.1, 1, 2] * 2, np.float32 if index and name == "types" else np.float64)
            obs = pd.DataFrame({"dose": dose}, index=[f"c{index}_{row}" for row in range(6)])
            var = pd.DataFrame(index=[f"g{gene}" for gene in range(n_vars)])
            adata = anndata.AnnData(x, obs, var, layers={"spliced": spliced})
            adata.raw = anndata.AnnData(raw, var=var[::-1].copy())
            adata.write_h5ad(path := f"data/{name}/{index}.h5ad")
            os.utime(path, (SECONDS, SECONDS))


def save_stores_of_files(names, archive):
    """Each has a data folder of its own, which is named after it."""
    Path(FILES_HOME).mkdir()
    try:
        with chdir(FILES_HOME):
            write_files()
            for name in names:
                dataset, store, settings = STORES_OF_FILES[name]
                arguments = [f"dataset.{key}={value}" for key, value in dataset.items()]
                arguments += [f"store.{key}=[{','.join(values)}]" for key, values in settings.items()]
                run("prepare", "dataset=files", f"store={store}", *arguments, f"data_dir=data/{name}")
            pack(Path("data"), archive)
    finally:
        rmtree(FILES_HOME)


def save_stores(version):
    generated = [*SAVED_DATA[:-1], "data_dir=stores"]
    run("prepare", *generated, f"store={STORES},zarr_shuffled")
    run("prepare", *generated, "store=h5ad", "store.compressor=gzip")
    pack(Path("stores"), version / "stores.tar.gz")


def main(release, version):
    with running(release):
        if "--only-wrong" in sys.argv:
            save_stores_of_files(WRONG_IN_V2, version / "wrong-stores.tar.gz")
        else:
            save_stores_of_files(STORES_OF_FILES, version / "stores-of-files.tar.gz")
            save_stores(version)


if __name__ == "__main__":
    main(*(Path(argument).resolve() for argument in sys.argv[1:3]))
