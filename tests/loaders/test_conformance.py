"""What holds for every loader in conf/loader, which these tests find by themselves."""

from contextlib import nullcontext
from typing import get_args

import numpy as np
import pytest

from bench import Request, Unsupported
from bench.datasets.generated import Generated
from bench.loaders.memory import Arrangement
from bench.stores.prepare import Data
from support import QUICK, need_deeplake
from support.loading import LOADERS, built, loader_named

pytestmark = pytest.mark.slow

SMALL = [*QUICK, "dataset.n_obs=1100", "batch_size=128"]


@pytest.mark.parametrize("loader", LOADERS)
def test_it_shuffles_anew_each_epoch_with_labels(bench, loader):
    [result] = bench(*SMALL, "n_samples=3000", f"loader={loader}").all_ok(1)
    assert result["audit"]["epochs_checked_for_gaps"] >= 2
    assert result["audit"]["labels_checked"]
    assert result["metrics"]["mixing"] > 0.8
    assert result["metrics"]["epoch_repeat"] < 0.1
    assert not [warning for warning in result["warnings"] if "did less work" in warning or "batch_size" in warning]


@pytest.mark.parametrize("name", LOADERS)
def test_it_keeps_order_and_drops_the_last_batch_or_says_that_it_cannot(name, cache):
    dataset, loader = Generated(1100, 50, label=None), loader_named(name)
    store = built("store", next(store for store in loader.formats if store != "zarr_shuffled"))
    stored = Data(dataset, store, cache).prepare().stored
    request = Request(batch_size=128, shuffle=False, drop_last=True)
    with pytest.raises(Unsupported, match="always shuffles") if name == "slaf" else nullcontext():
        loader = loader.resolve(stored, request)
        with loader.open(stored, request) as epochs:
            batches = [(np.asarray(batch.rows).tolist(), batch.labels) for batch in epochs(0)]
        assert batches == [(list(range(start, start + 128)), None) for start in range(0, 1024, 128)]


@pytest.mark.parametrize(
    "settings",
    [
        "loader=annbatch loader.use_torch_loader=true loader.num_workers=2 loader.chunk_size=32 drop_last=true",
        "loader=annbatch loader.use_torch_loader=true loader.num_workers=0",
        "loader=scdataset loader.num_workers=2 loader.fetch_factor=2 store=zarr",
        "loader=scdataset loader.num_workers=0 store=zarr_shuffled",
        "loader=scdataset loader.num_workers=2 loader.fetch=anncollection",
        "loader=mapped_collection loader.num_workers=0",
        *(f"loader=memory loader.arrangement={name}" for name in get_args(Arrangement.__value__)),
        "loader=direct store=zarr_shuffled",
        "loader=cellstream loader.prefetch=0 loader.n_threads=2",
        "loader=scvi loader.backed=true dataset.n_files=1 loader.load_sparse_tensor=false loader.num_workers=1",
        "loader=hf_datasets store=parquet store.shard_size=300 loader.num_workers=2",
        "loader=hf_datasets store=parquet store.shard_size=300 loader.num_workers=0 hardware.ranks=2",
        "loader=homeobox loader.num_workers=1",
        "loader=homeobox loader.io_batch_size=300 hardware.ranks=2",
        "loader=cell_load group_by=plate hardware.ranks=2 drop_last=true",
        "loader=deeplake loader.num_workers=1",
        "loader=deeplake loader.framework=tensorflow",
    ],
)
def test_its_other_routes_pass_the_audit(bench, settings):
    if "deeplake" in settings:
        need_deeplake()
    [result] = bench(*SMALL, *settings.split()).all_ok(1)
    assert result["audit"]["epochs_checked_for_gaps"]
