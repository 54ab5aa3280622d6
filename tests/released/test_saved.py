"""What a release stored must keep opening. These are its results and its stores."""

import json
import statistics
import tarfile
from pathlib import Path

import numpy as np
import pytest
from hydra.utils import get_object

from bench.cells.errors import InputError
from bench.datasets.generated import Generated
from bench.datasets.images import Images
from bench.results.folder import CaseFolder
from bench.stores.prepare import Data
from bench.writers.cache import Cache
from released import OF_SPEED, ONE_EPOCH, SAVED_DATA, V1, V2, V3, read_json, unpack
from support import dense, need_deeplake
from support.loading import built, loader_named, one_epoch

pytestmark = pytest.mark.slow

COUNTS, IMAGES = Generated(60, 20, nnz_per_row=100, n_files=2), Images(size=8, n_obs=6)


def assert_found_with_its_rows(loader, dataset, store, cache):
    assert not Data(dataset, store, cache).missing()
    x, labels = one_epoch(loader, dataset, store, cache)
    source = dataset.source(cache)
    rows = dense(source.take(np.arange(source.shape[0])))
    assert (x.reshape(rows.shape).tolist(), labels) == (rows.tolist(), list(source.labels))


def holds_all_of(read, saved):
    if isinstance(saved, dict):
        return all(key in read and holds_all_of(read[key], value) for key, value in saved.items())
    if isinstance(saved, list):
        return len(read) == len(saved) and all(map(holds_all_of, read, saved))
    return read == saved


@pytest.mark.parametrize("version", [V1, V2, V3], ids=lambda path: path.name)
def test_results_open_whole_with_the_geometric_mean_of_their_trials(version):
    files = [*version.glob("*/*/result.json"), *version.glob("*/*/pending.json")]
    assert files
    for file in files:
        saved, result = read_json(file), CaseFolder(file.parent).read()
        assert (saved.pop("schema_version"), result.schema_version) == (1, 2)
        if "state" not in saved and file.name == "pending.json":  # These two only stood in until the case had ended.
            assert result.state in ("queued", "running")
            saved |= {"status": None, "reason": None}
        for figures in [trial["metrics"] for trial in saved["trials"]]:
            if "first_epoch_samples_per_sec" in figures and "model_limit_samples_per_sec" in figures:
                figures["first_epoch_without_model_samples_per_sec"] = figures.pop("first_epoch_samples_per_sec")
        assert result.metrics.keys() >= saved["metrics"].keys()
        if result.metrics:
            assert result.metrics["samples_per_sec"] == pytest.approx(statistics.geometric_mean(result.rates))
        saved["metrics"] = {name: value for name, value in saved["metrics"].items() if not OF_SPEED.search(name)}
        assert holds_all_of(result.model_dump(mode="json"), saved)


def test_stores_are_found_again_and_pass_the_audit(bench):
    unpack(V1 / "data.tar.gz")
    before = Cache.at("data").entries()
    stores = ["loader=scdataset", "loader.num_workers=0", "store=h5ad,zarr,zarr_shuffled"]
    bench(*SAVED_DATA, *ONE_EPOCH, *stores, "-m").all_ok(3)
    assert Cache.at("data").entries() == before
    assert len(before) == 3


@pytest.mark.parametrize("name", ["direct", "cellstream", "scdl", "slaf", "soma", "tiledb_ml"])
def test_the_other_stores_are_found_again_and_give_their_rows(name):
    unpack(V1 / "other-stores.tar.gz")
    dataset, cache, loader = Generated(60, 200, n_files=2), Cache.at("data"), loader_named(name)
    store = built("store", "h5ad_compact" if name == "direct" else loader.formats[0])
    assert_found_with_its_rows(loader, dataset, store, cache)


@pytest.mark.parametrize(
    ("dataset", "store"),
    [(COUNTS, "deeplake"), (COUNTS, "deeplake_dense"), (IMAGES, "deeplake")],
    ids=["sparse", "dense", "images"],
)
def test_deep_lake_stores_are_found_again_and_give_their_rows(dataset, store):
    need_deeplake()
    unpack(V1 / "more-stores.tar.gz")
    assert_found_with_its_rows(loader_named("deeplake"), dataset, built("store", store), Cache.at("data"))


def test_a_gzip_store_with_smaller_chunks_than_an_atlas_is_written_again_but_still_opens(monkeypatch):
    unpack(V1 / "more-stores.tar.gz")
    store = built("store", "h5ad", compressor="gzip")
    assert Data(COUNTS, store, Cache.at("data")).missing()
    monkeypatch.setattr(type(store), "version", 1)
    assert_found_with_its_rows(loader_named("anndata_backed"), COUNTS, store, Cache.at("data"))


def test_the_png_store_is_found_again_and_passes_the_audit(bench):
    unpack(V1 / "more-stores.tar.gz")
    before = Cache.at("data").entries()
    images = ["dataset=images", "dataset.n_obs=6", "dataset.size=8", "data_dir=data"]
    [result] = bench(*images, *ONE_EPOCH, "store=png", "workload=read").all_ok(1)
    assert result["audit"]["rows_checked_for_values"]
    assert Cache.at("data").entries() == before


@pytest.mark.parametrize(
    ("loader", "store"),
    [("hf_datasets", "arrow"), ("hf_datasets", "parquet"), ("cell_load", "cell_load"), ("direct", "zarr_compact")],
)
def test_the_later_stores_are_found_again_and_give_their_rows(loader, store):
    unpack(V2 / "stores.tar.gz")
    assert_found_with_its_rows(loader_named(loader), COUNTS, built("store", store), Cache.at("data"))


def test_a_homeobox_store_that_may_lack_a_chunk_is_written_again_but_still_opens(monkeypatch):
    unpack(V2 / "stores.tar.gz")
    store, cache = built("store", "homeobox"), Cache.at("data")
    assert Data(COUNTS, store, cache).missing()
    monkeypatch.setattr(type(store), "version", 1)
    assert_found_with_its_rows(loader_named("homeobox"), COUNTS, store, cache)


@pytest.mark.parametrize(
    ("loader", "store", "settings"),
    [
        *[("direct", store, {}) for store in ("h5ad_compact", "zarr", "zarr_compact")],
        *[("anndata_backed", "h5ad", settings) for settings in ({}, {"compressor": "gzip"})],
        *[("hf_datasets", store, {}) for store in ("arrow", "parquet")],
        *[(name, name, {}) for name in ("cell_load", "cellstream", "homeobox", "scdl", "slaf", "soma")],
        ("direct", "zarr_shuffled", {}),
        ("tiledb_ml", "tiledb", {}),
    ],
)
def test_the_latest_release_s_stores_are_found_again_and_give_their_rows(loader, store, settings):
    unpack(V3 / "stores.tar.gz")
    assert_found_with_its_rows(loader_named(loader), COUNTS, built("store", store, **settings), Cache.at("data"))


def test_every_released_store_has_a_saved_copy():
    saved = set()
    for path in [*V1.glob("*.tar.gz"), *V2.glob("*.tar.gz")]:
        with tarfile.open(path) as archive:
            saved |= {name.removeprefix("./").partition("-")[0] for name in archive.getnames()}
    assert saved >= set(read_json(V1 / "names.json")["stores"])


def test_every_target_that_a_saved_config_may_name_is_still_there():
    assert all(callable(get_object(path)) for path in read_json(V1 / "names.json")["targets"])


def test_a_result_from_a_later_release_asks_for_an_upgrade():
    saved = read_json(V1 / "campaign/0/result.json")
    Path("result.json").write_text(json.dumps(saved | {"schema_version": 99}))
    with pytest.raises(InputError, match="Upgrade"):
        CaseFolder(Path()).read()
