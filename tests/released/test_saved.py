"""What a release stored must keep opening. These are its results and its stores."""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest

from bench.cells.errors import InputError
from bench.datasets.generated import Generated
from bench.datasets.images import Images
from bench.io.cache import Cache
from bench.results.folder import CaseFolder
from bench.stores.prepare import Data
from released import ONE_EPOCH, SAVED_DATA, VERSIONS, every_version, read_json, unpack
from support import dense, loader_named, need_deeplake
from support.loading import built, one_epoch

pytestmark = pytest.mark.slow

COUNTS, IMAGES = Generated(60, 20, nnz_per_row=100, n_files=2), Images(size=8, n_obs=6)


def assert_found_with_its_rows(loader, dataset, store, cache):
    assert not Data(dataset, store, cache).missing()
    x, labels = one_epoch(loader, dataset, store, cache)
    source = dataset.source(cache)
    rows = dense(source.take(np.arange(source.shape[0])))
    assert (x.reshape(rows.shape).tolist(), labels) == (rows.tolist(), list(source.labels))


@every_version
def test_results_open_whole(version):
    files = [*version.glob("*/*/result.json"), *version.glob("*/*/pending.json")]
    assert files
    for file in files:
        saved, read = read_json(file), CaseFolder(file.parent).read().model_dump(mode="json", exclude_unset=True)
        if file.name == "pending.json":  # These two only stand in until the case has ended.
            assert read.pop("state") in ("queued", "running")
            saved, read = (fields | {"status": None, "reason": None} for fields in (saved, read))
        assert read == saved


@every_version
def test_stores_are_found_again_and_pass_the_audit(version, bench):
    unpack(version / "data.tar.gz")
    before = Cache.at("data").entries()
    stores = ["loader=scdataset", "loader.num_workers=0", "store=h5ad,zarr,zarr_shuffled"]
    bench(*SAVED_DATA, *ONE_EPOCH, *stores, "-m").all_ok(3)
    assert Cache.at("data").entries() == before
    assert len(before) == 3


@every_version
@pytest.mark.parametrize("name", ["direct", "cellstream", "scdl", "slaf", "soma", "tiledb_ml"])
def test_the_other_stores_are_found_again_and_give_their_rows(version, name):
    unpack(version / "other-stores.tar.gz")
    dataset, cache, loader = Generated(60, 200, n_files=2), Cache.at("data"), loader_named(name)
    store = built("store", "h5ad_compact" if name == "direct" else loader.formats[0])
    assert_found_with_its_rows(loader, dataset, store, cache)


@every_version
@pytest.mark.parametrize(
    ("dataset", "store"),
    [(COUNTS, "deeplake"), (COUNTS, "deeplake_dense"), (IMAGES, "deeplake")],
    ids=["sparse", "dense", "images"],
)
def test_deep_lake_stores_are_found_again_and_give_their_rows(version, dataset, store):
    need_deeplake()
    unpack(version / "more-stores.tar.gz")
    assert_found_with_its_rows(loader_named("deeplake"), dataset, built("store", store), Cache.at("data"))


@every_version
def test_a_store_with_settings_is_found_again_and_gives_its_rows(version):
    unpack(version / "more-stores.tar.gz")
    store = built("store", "h5ad", compressor="gzip")
    assert_found_with_its_rows(loader_named("anndata_backed"), COUNTS, store, Cache.at("data"))


@every_version
def test_the_png_store_is_found_again_and_passes_the_audit(version, bench):
    unpack(version / "more-stores.tar.gz")
    before = Cache.at("data").entries()
    images = ["dataset=images", "dataset.n_obs=6", "dataset.size=8", "data_dir=data"]
    [result] = bench(*images, *ONE_EPOCH, "store=png", "workload=read").all_ok(1)
    assert result["audit"]["rows_checked_for_values"]
    assert Cache.at("data").entries() == before


@every_version
def test_every_released_store_has_a_saved_copy(version):
    saved = set()
    for path in version.glob("*.tar.gz"):
        with tarfile.open(path) as archive:
            saved |= {name.removeprefix("./").partition("-")[0] for name in archive.getnames()}
    assert saved >= read_json(version / "interface.json")["config"]["groups"]["store"].keys() - {"auto"}


def test_a_result_from_a_later_release_asks_for_an_upgrade():
    saved = read_json(VERSIONS[0] / "campaign/0/result.json")
    Path("result.json").write_text(json.dumps(saved | {"schema_version": 99}))
    with pytest.raises(InputError, match="Upgrade"):
        CaseFolder(Path()).read()
