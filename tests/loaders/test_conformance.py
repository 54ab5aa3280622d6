"""What holds for every loader in conf/loader, which these tests find by themselves."""

from typing import get_args

import pytest

from bench.loaders.memory import Arrangement
from support import LOADERS, QUICK, need_deeplake, own_warnings

SMALL = [*QUICK, "dataset.n_obs=1100", "batch_size=128"]


@pytest.mark.parametrize("loader", LOADERS)
def test_it_shuffles_with_labels_and_keeps_order_without(bench, loader):
    [shuffled] = bench(*SMALL, f"loader={loader}").all_ok(1)
    assert shuffled["trials"][0]["samples"] == 1100
    assert shuffled["audit"]["labels_checked"]
    assert shuffled["metrics"]["mixing"] > 0.8
    assert not own_warnings(shuffled)

    store = "store=zarr" if shuffled["conditions"]["store"] == "zarr_shuffled" else "store=auto"
    [ordered] = bench(
        *SMALL, f"loader={loader}", store, "shuffle=false", "drop_last=true", "dataset.label=null"
    ).all_ok(1)
    assert ordered["trials"][0]["samples"] == 1024
    assert ordered["metrics"]["mixing"] < 0.1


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
        "loader=deeplake loader.num_workers=1",
        "loader=deeplake loader.framework=tensorflow",
    ],
)
def test_its_other_routes_pass_the_audit(bench, settings):
    if "deeplake" in settings:
        need_deeplake()
    [result] = bench(*SMALL, *settings.split()).all_ok(1)
    assert result["audit"]["epochs_checked_for_gaps"]


def test_each_epoch_is_shuffled_anew(bench):
    command = [*SMALL, "n_samples=3000", "loader=" + ",".join(LOADERS), "-m"]
    assert all(result["metrics"]["epoch_repeat"] < 0.1 for result in bench(*command).all_ok(len(LOADERS)))
