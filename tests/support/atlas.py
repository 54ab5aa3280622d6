"""A small atlas for the examples to train on."""

from pathlib import Path

import anndata
import numpy as np
import scipy.sparse as sp

from support import write


def write_atlas():
    """A file for each of ten donors, with four cell types and two sites whose counts differ. Returns them as one."""
    rng = np.random.default_rng(0)
    genes = ["CD3E", "CD19", "NKG7", *(f"g{index}" for index in range(57))]
    rates = rng.gamma(0.7, 2, 60) * rng.lognormal(0, 0.8, (4, 60))
    Path("atlas").mkdir()
    for donor in range(10):
        kinds, sites = np.sort(rng.choice(4, 250, p=[0.6, 0.2, 0.15, 0.05])), rng.integers(2, size=250)
        x = rng.poisson(rates[kinds] * rng.lognormal(0, 0.1, 60) * (1 + sites[:, None]))
        obs = {"cell_type": [f"t{kind}" for kind in kinds], "site": [f"s{site}" for site in sites]}
        obs |= {"donor": f"d{donor}", "age": 20.5 + donor, "tissue": ["blood", "gut"] * 125}
        write(f"atlas/{donor}.h5ad", sp.csr_matrix(x, dtype=np.float32), genes, compression="gzip", **obs)
    return anndata.concat([anndata.read_h5ad(f"atlas/{donor}.h5ad") for donor in range(10)], index_unique="-")
