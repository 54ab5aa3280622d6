"""Files from other projects, which are not in this repository. BENCH_PUBLIC_FILES names their folder."""

import hashlib
import os
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import pytest
import zarr

from bench.cells.errors import InputError
from bench.datasets.files import Files
from bench.direct import DirectLoader
from support import dense
from support.loading import auto_store, loaders_for, one_epoch

FOLDER = Path(os.environ.get("BENCH_PUBLIC_FILES", "")).absolute()
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif("BENCH_PUBLIC_FILES" not in os.environ, reason="BENCH_PUBLIC_FILES is not set"),
]
FILES = {
    "pbmc68k_reduced.zarr.zip": "bulk_labels",
    "spatial.h5ad": "CellType",
    "anndata_v0.5.0.h5ad": "louvain",
    "anndata_v0.7.8.zarr.zip": "obs_cat",
    "pbmc_small_csc.h5ad": "groups",
    "anndataR_example.h5ad": "leiden",
    "categorical_int_nan.h5ad": "categ_int_nan",
    "cxg_example_valid.h5ad": "donor_id",
}
OTHER_MATRICES = [
    ("pbmc68k_reduced.zarr.zip", None, "counts"),
    ("anndata_v0.5.0.h5ad", None, "raw"),
    ("anndata_v0.7.8.zarr.zip", None, "raw"),
    ("cxg_example_valid.h5ad", None, "raw"),
    ("anndataR_example.h5ad", "IntNA", None),
    ("anndataR_example.h5ad", "BoolNA", "csc_counts"),
    ("anndataR_example.h5ad", "FloatNA", "dense_X"),
]


@pytest.mark.parametrize(("name", "label", "layer"), [(*item, None) for item in FILES.items()] + OTHER_MATRICES)
def test_loaders_give_what_anndata_reads(name, label, layer, cache):
    path = FOLDER / name
    adata = (
        anndata.read_zarr(zarr.storage.ZipStore(path, mode="r")) if name.endswith(".zip") else anndata.read_h5ad(path)
    )
    expected = dense(adata.raw.X if layer == "raw" else adata.layers[layer] if layer else adata.X).astype(np.float32)
    batches = list(DirectLoader(path, 256, shuffle=False, layer=layer, label=label, dense=True))  # Where it lies.
    np.testing.assert_array_equal(np.concatenate([batch.x for batch in batches]), expected)
    dataset = Files(str(path), layer=layer, label=label)
    for loader in loaders_for(expected, list(FILES).index(name) if FILES[name] == label else None):
        x, labels = one_epoch(loader, dataset, auto_store(loader, dataset), cache, batch_size=256)
        np.testing.assert_array_equal(x, expected)
        if label:
            assert labels == [None if pd.isna(value) else str(value) for value in adata.obs[label]]


@pytest.mark.parametrize("name", FILES)
def test_the_command_is_ok_and_leaves_the_file_unchanged(bench, name):
    before = hashlib.sha256((FOLDER / name).read_bytes()).digest(), sorted(FOLDER.iterdir())
    files = ["dataset=files", f"dataset.path={FOLDER / name}", f"dataset.label={FILES[name]}"]
    quick = ["repeats=1", "max_seconds=0.05", "workload.warmup_seconds=0", "batch_size=128"]
    bench("loader=annbatch,scdataset", *files, *quick, "-m").all_ok(2)
    assert (hashlib.sha256((FOLDER / name).read_bytes()).digest(), sorted(FOLDER.iterdir())) == before


def test_a_file_without_x_is_told_what_it_holds(bench):
    assert bench("dataset=files", f"dataset.path={FOLDER / 'x_none.h5ad'}").refused("no X", "obsm")
    with pytest.raises(InputError, match="no X"):
        DirectLoader(FOLDER / "x_none.h5ad")
