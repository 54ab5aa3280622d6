"""One matrix of counts, scattered over files that differ as those of a real corpus do."""

import itertools
from pathlib import Path

import anndata
import h5py
import numpy as np
import pandas as pd
import scipy.sparse as sp

from bench.cells.groups import has_zarr
from support import save

READING = {"join": "outer", "gene_key": ["gene_ids", "feature_id"], "layer": ["counts", "raw", "X"]}


def ids(numbers):
    return [f"ENSG{number:011}" for number in numbers]


def write_cell_ranger(path, x, symbols, gene_ids, barcodes=None, kinds=None, version=3):
    """It has genes by cells as CSC, with each cell's genes in descending order."""
    x = sp.csr_matrix(x, dtype=np.int32)
    descending = np.concatenate([np.arange(stop - 1, start - 1, -1) for start, stop in itertools.pairwise(x.indptr)])
    arrays = {"data": x.data[descending], "indices": x.indices[descending].astype(np.int64)}
    arrays |= {"indptr": x.indptr.astype(np.int64), "shape": np.array(x.shape[::-1], np.int32)}
    texts = {"barcodes": [f"c{row}" for row in range(x.shape[0])] if barcodes is None else barcodes}
    if version == 3:
        kinds = kinds or ["Gene Expression"] * len(symbols)
        texts |= {"features/name": symbols, "features/id": gene_ids, "features/feature_type": kinds}
        texts |= {"features/genome": ["GRCh38"] * len(symbols)}
    else:
        texts |= {"gene_names": symbols, "genes": gene_ids}
    with h5py.File(path, "w") as file:
        group = file.create_group("matrix" if version == 3 else "GRCh38")
        for name, values in (arrays | {name: np.array(list(own), "S") for name, own in texts.items()}).items():
            group.create_dataset(name, data=values, compression="gzip", shuffle=True)
    return path


def log_normalised(x):
    return np.log1p(x / np.maximum(1, x.sum(axis=1, keepdims=True)) * 1e4).astype(np.float32)


def scatter(seed, n_files=8, n_genes=30, n_rows=(20, 60), folder="corpus", counts=None):
    """Returns what one clean file would hold, with a vocabulary as its genes. `READING` reads the files.

    `counts` makes a matrix of a given shape. The layer `measured` says whether a cell's file has the gene.
    """
    rng = np.random.default_rng(seed)
    counts = counts or (lambda shape: rng.poisson(1.2, shape))
    vocabulary = rng.permutation(n_genes + 2)[: n_genes * 5 // 6]  # No file has the last two.
    Path(folder).mkdir()
    pieces = []
    for number in range(n_files):
        x = counts((rng.integers(*n_rows), n_genes + 2))
        own = rng.permutation(n_genes)[: rng.integers(n_genes * 3 // 4, n_genes + 1)]
        name = _write_unlike(rng, Path(folder, f"s{number}"), x[:, own], own)
        has = np.broadcast_to(np.isin(vocabulary, own), (len(x), len(vocabulary)))
        obs = pd.DataFrame({"file": name}, [f"c{row}" for row in range(len(x))])
        pieces.append(anndata.AnnData((x[:, vocabulary] * has).astype(np.float32), obs, layers={"measured": has * 1.0}))
    clean = anndata.concat(pieces)
    clean.var_names = ids(vocabulary)
    return clean


def _write_unlike(rng, stem, x, numbers):
    if rng.random() < 0.3:  # A gene that comes twice, with its counts shared out.
        half = x[:, :1] // 2
        x, numbers = np.c_[x[:, :1] - half, x[:, 1:], half], np.r_[numbers, numbers[0]]
    version = rng.choice(["", ".3", ".12"])
    gene_ids, symbols = [f"{name}{version}" for name in ids(numbers)], [f"SYM{number}" for number in numbers]
    kind = rng.choice([".h5ad", ".h5ad", ".zarr" if has_zarr() else ".h5ad", ".h5"])
    if kind == ".h5":
        return write_cell_ranger(stem.with_suffix(".h5"), x, symbols, gene_ids, version=rng.choice([2, 3])).name
    var = [
        pd.DataFrame({"feature_name": symbols}, gene_ids),
        pd.DataFrame({"gene_ids": gene_ids}, symbols),
        pd.DataFrame({"feature_id": gene_ids}, map(str, range(len(symbols)))),
    ][rng.integers(3)]
    layout = [sp.csr_matrix, sp.csr_matrix, sp.csc_matrix, np.array][rng.integers(4)]
    stored = layout(x.astype(rng.choice([np.float32, np.float64, np.int32, np.uint16])))
    obs, place = pd.DataFrame(index=[f"c{row}" for row in range(len(x))]), rng.choice(["X", "raw", "counts"])
    adata = anndata.AnnData(stored if place == "X" else layout(log_normalised(x)), obs, var)
    if place == "counts":
        adata.layers["counts"] = stored
    elif place == "raw":
        adata = adata[:, : len(var) // 2].copy()
        adata.raw = anndata.AnnData(stored, obs, var)
    return save(adata, stem.with_suffix(kind), rng.choice([None, "gzip"])).name
