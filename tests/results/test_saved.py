"""What earlier releases stored must keep opening. Each folder here was written by the release that it is named for."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from bench.contracts import InputError
from bench.datasets.generated import Generated
from bench.io.cache import Cache
from bench.results.folder import CaseFolder
from bench.stores.prepare import Data
from support import loader_named, runs_of
from support.loading import built, one_epoch

VERSIONS = sorted(Path(__file__).parent.glob("v*"))


@pytest.mark.parametrize("version", VERSIONS, ids=lambda path: path.name)
def test_results_open_whole_and_can_be_logged(version, bench):
    shutil.copytree(version / "campaign", "old")
    for file in Path("old").glob("*/result.json"):
        saved, result = json.loads(file.read_text()), CaseFolder(file.parent).read()
        assert result.model_dump(mode="json", exclude_unset=True) == saved
    uri = f"sqlite:///{Path.cwd()}/new.db"  # Other tests log this campaign to the shared one.
    assert bench("sync", "old", "--tracking-uri", uri).status == 0
    assert len(runs_of(result.campaign, uri)) == len(list(Path("old").glob("*/result.json")))


@pytest.mark.parametrize("version", VERSIONS, ids=lambda path: path.name)
def test_stores_are_found_again_and_pass_the_audit(version, bench):
    shutil.unpack_archive(version / "data.tar.gz", "data", filter="data")
    before = Cache.at("data").entries()
    dataset = ["dataset=tiny", "dataset.n_obs=60", "dataset.n_vars=20", "dataset.n_files=2", "data_dir=data"]
    outcome = bench(*dataset, "loader=scdataset", "store=h5ad,zarr,zarr_shuffled", "n_samples=-1", "repeats=1", "-m")
    outcome.all_ok(3)
    assert Cache.at("data").entries() == before
    assert len(before) == 3


@pytest.mark.parametrize("version", VERSIONS, ids=lambda path: path.name)
@pytest.mark.parametrize("name", ["direct", "cellstream", "scdl", "slaf", "soma", "tiledb_ml"])
def test_the_other_stores_are_found_again_and_give_their_rows(version, name):
    shutil.unpack_archive(version / "other-stores.tar.gz", "data", filter="data")
    dataset, cache, loader = Generated(60, 200, n_files=2), Cache.at("data"), loader_named(name)
    store = built("store", "h5ad_compact" if name == "direct" else loader.formats[0])
    assert not Data(dataset, store, cache).missing()
    x, labels = one_epoch(loader, dataset, store, cache)
    source = dataset.source(cache)
    assert (x.tolist(), labels) == (source.take(np.arange(60)).toarray().tolist(), list(source.labels))


def test_a_result_from_a_later_release_asks_for_an_upgrade():
    saved = json.loads((VERSIONS[0] / "campaign/0/result.json").read_text())
    Path("result.json").write_text(json.dumps(saved | {"schema_version": 99}))
    with pytest.raises(InputError, match="Upgrade"):
        CaseFolder(Path()).read()
