"""A stand-in for the download of PBMC 8k: its shape and its variable genes, with few counts."""

from dataclasses import replace

import anndata
import numpy as np
import pandas as pd
import scipy.sparse as sp

from bench.datasets import pbmc


def put_counts(cache):
    """Returns the matrix."""
    rng = np.random.default_rng(0)
    x = sp.csr_matrix(sp.random_array((pbmc.N_CELLS, pbmc.N_GENES), density=0.001, dtype=np.float32, rng=rng))
    x.data = np.ceil(9 * x.data)
    variable = pbmc.VARIABLE_GENES.read_text().split()
    names = [*variable, *(f"other{number}" for number in range(pbmc.N_GENES - len(variable)))]

    def write(folder, advance):
        anndata.AnnData(x, var=pd.DataFrame(index=pd.Index(names, dtype=object))).write_h5ad(folder / "counts.h5ad")
        return [folder / "counts.h5ad"]

    cache.ensure(replace(pbmc.COUNTS, write=write))
    return x
