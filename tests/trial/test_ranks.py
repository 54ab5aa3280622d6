import pytest

from support import QUICK

pytestmark = pytest.mark.slow

# An odd number of rows, which samplers that even out the shards would pad or cut.
TWO_RANKS = [*QUICK, "hardware=cpu", "hardware.ranks=2", "dataset.n_obs=2001", "batch_size=256"]


def test_two_ranks_cover_an_epoch_exactly_once(bench):
    loaders = "loader=annbatch,scdataset,mapped_collection,anndata_backed,direct,cellstream,scdl"
    results = bench(*TWO_RANKS, loaders, "-m").all_ok(7)
    [keeping] = bench(*TWO_RANKS, "loader=direct", "loader.in_memory=true").all_ok(1)
    for result in *results, keeping:
        assert result["trials"][0]["samples"] == 2001
        first_epoch_apart = result is keeping
        assert result["audit"]["epochs_checked_for_gaps"] == 1 + first_epoch_apart
        assert result["metrics"]["samples_per_sec"] == pytest.approx(2001 / result["trials"][0]["seconds"])
        assert 0 < result["metrics"]["slowest_rank_samples_per_sec"] < result["metrics"]["samples_per_sec"]


@pytest.mark.parametrize(
    ("fault", "status", "reason"),
    [
        ("raise", "failed", "Rank 1: RuntimeError"),
        ("same_shard", "invalid", "two ranks"),
        ("drop", "invalid", "Dropped"),
    ],
)
def test_a_fault_on_any_rank_is_the_cases(mine, fault, status, reason):
    [result] = mine(*TWO_RANKS, "loader=faulty", f"loader.fault={fault}", "loader.on_rank=1").results
    assert result["status"] == status
    assert reason in result["reason"]
