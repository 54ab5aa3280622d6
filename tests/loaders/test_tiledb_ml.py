import json
from pathlib import Path

import numpy as np
import pytest

from support import QUICK, need_module, own_warnings

pytestmark = pytest.mark.slow

tiledb = need_module("tiledb")

ARRAY = ["loader=tiledb_ml", *QUICK, "dataset=array", "dataset.shape=[300,10,6]", "batch_size=64"]


def test_both_frameworks_and_every_kind_of_batch(bench):
    outcome = bench(
        *QUICK,
        "dataset.n_obs=500",
        "loader=tiledb_ml",
        "loader.framework=pytorch,tensorflow",
        "loader.tensor_kind=csr,coo,dense",
        "-m",
    )
    assert outcome.statuses == ["ok", "ok", "ok", "skipped", "ok", "ok"], outcome.out
    assert [result["conditions"].get("layout") for result in outcome.results[:3]] == ["sparse", "sparse", "dense"]
    assert all(json.loads(file.read_text()) for file in Path().rglob("0/artifacts/*/tiledb-stats.json"))
    assert len(list(Path().rglob("tiledb-stats.json"))) == 5


def test_arrays_of_three_dimensions_and_two_attributes_dense_and_sparse(bench):
    for result in bench(
        *ARRAY, "dataset.sparsity=0,0.95", "store.key_dim=0,1", "store.tiles=[50,4,4]", "store=tiledb", "-m"
    ).all_ok(4):
        assert result["audit"]["rows_checked_for_values"] >= 2 * 2 * 44  # Both attributes, in two batches at least.
        assert not own_warnings(result)


def test_workers_and_ranks(bench):
    bench(*ARRAY, "store=tiledb", "store.tiles=[50,4,4]", "loader.num_workers=2").all_ok(1)
    bench(*ARRAY, "hardware=cpu", "hardware.ranks=2").all_ok(1)


@pytest.fixture
def own_arrays():
    """With keys from 10, which are x's second dimension."""

    def create(uri, dims, values):
        uri = str(Path(uri).absolute())
        domain = tiledb.Domain(*(tiledb.Dim(f"d{i}", bounds, 4, dtype=np.int32) for i, bounds in enumerate(dims)))
        tiledb.Array.create(uri, tiledb.ArraySchema(domain, [tiledb.Attr("value", values.dtype)]))
        with tiledb.open(uri, "w") as array:
            array[:] = values

    rng = np.random.default_rng(0)
    create("x", [(0, 4), (10, 109)], rng.random((5, 100)))
    create("y", [(10, 109)], rng.integers(3, size=100) * 7)
    return ["loader=tiledb_ml", *QUICK, "dataset=tiledb", "dataset.x_uri=x", "dataset.y_uri=y", "batch_size=16"]


def test_a_users_own_arrays_are_read_in_place_or_converted_for_other_loaders(bench, own_arrays):
    own, other = bench(*own_arrays, "dataset.x_key_dim=1", "loader=tiledb_ml,annbatch", "-m").all_ok(2)
    assert (own["conditions"]["in_place"], other["conditions"]["in_place"]) == (True, False)
    assert own["audit"]["labels_checked"] >= 100
    assert bench(*own_arrays).refused("key_dim")
    assert bench(*own_arrays, "dataset.x_uri=absent").refused("absent", "TileDB")
