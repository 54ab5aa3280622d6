"""The stores that a release made of a user's own files."""

import json
from dataclasses import replace
from pathlib import Path

import anndata
import pandas as pd
import pytest

from bench.cells import listing
from bench.datasets.files import Files
from bench.stores.prepare import Data
from bench.writers.cache import Cache
from released import FILES_HOME, STORES_OF_FILES, V2, V3, unpack
from support import QUICK
from support.loading import built, loader_named, one_epoch

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _as_if_where_they_were_saved(monkeypatch):
    """A store's name follows the absolute paths of the files."""
    digest, here = listing.digest, str(Path.cwd())
    monkeypatch.setattr(
        listing, "digest", lambda *facts: digest(*json.loads(json.dumps(facts, default=str).replace(here, FILES_HOME)))
    )


def data_of(name):
    dataset, store, settings = STORES_OF_FILES[name]
    return Data(Files(**dataset), replace(built("store", store), **settings), Cache.at(f"data/{name}"))


def in_the_files(name):
    """Each matrix that the store should have, as a table of cells and genes."""
    dataset, _, settings = STORES_OF_FILES[name]
    files = [anndata.read_h5ad(path) for path in sorted(Path(dataset["path"]).iterdir())]
    tables = {"X": [(file.raw.to_adata() if dataset.get("layer") else file).to_df() for file in files]}
    tables |= {f"layers/{layer}": [file.to_df(layer) for file in files] for layer in settings.get("layers", ())}
    joined = {key: pd.concat(own, join=dataset.get("join", "inner")).fillna(0) for key, own in tables.items()}
    return {key: table[joined["X"].columns].to_numpy().tolist() for key, table in joined.items()}


def holds_what_the_files_do(name, paths):
    parts = [anndata.read_h5ad(path) if path.is_file() else anndata.read_zarr(path) for path in paths]
    store = anndata.concat(parts)
    if row_column := data_of(name).store.row_column:
        store = store[store.obs[row_column].to_numpy().argsort()]
    expected = in_the_files(name)
    read = {key: store.to_df(key.partition("/")[2] or None).to_numpy().tolist() for key in expected}
    return read == expected and store.obs["dose"].astype(float).tolist() == [0.1, 1, 2] * 4


@pytest.mark.parametrize("name", STORES_OF_FILES)
def test_a_store_opens_whole_with_the_values_and_labels_of_its_files(name):
    unpack(V3 / "stores-of-files.tar.gz")
    [entry] = Cache.at(f"data/{name}").entries()
    assert holds_what_the_files_do(name, entry.paths)


@pytest.mark.parametrize("name", ["raw", "raw_as_h5ad", "inner_join"])
def test_a_store_is_used_again_without_converting(name):
    unpack(V3 / "stores-of-files.tar.gz")
    data = data_of(name)
    [entry] = data.cache.entries()
    assert not data.missing()
    x, labels = one_epoch(loader_named("direct"), data.dataset, data.store, data.cache)
    assert (x.tolist(), labels) == (in_the_files(name)["X"], ["0.1", "1", "2"] * 4)
    assert data.cache.entries() == [entry]


def test_a_store_with_layers_cut_by_position_is_written_again():
    unpack(V2 / "wrong-stores.tar.gz")
    data = data_of("raw_with_layer")
    [entry] = data.cache.entries()
    assert not holds_what_the_files_do("raw_with_layer", entry.paths)
    assert holds_what_the_files_do("raw_with_layer", data.prepare().stored.paths)


def test_a_store_with_one_class_under_two_codes_gives_no_rate(bench):
    unpack(V2 / "wrong-stores.tar.gz")
    dataset = [f"dataset.{key}={value}" for key, value in STORES_OF_FILES["label_types_as_zarr"][0].items()]
    store = ["store=zarr", "data_dir=data/label_types_as_zarr"]
    [result] = bench(
        *QUICK[1:], "hardware=cpu", "loader=annbatch", "batch_size=4", "dataset=files", *dataset, *store
    ).results
    assert (result["status"], "label" in result["reason"]) == ("invalid", True)
