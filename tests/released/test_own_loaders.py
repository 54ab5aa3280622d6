"""Loaders that users wrote for a release, which subclass nothing, run once they follow the changelog."""

import runpy
from pathlib import Path

import pytest

from released import ONE_EPOCH, SAVED_DATA, V1, restore
from support import results_in

pytestmark = pytest.mark.slow

MINE = ["--config-dir", "mine", *SAVED_DATA, *ONE_EPOCH, "batch_size=8", "hardware=cpu"]
TUNE = ["tune", *MINE, "tune.min_mixing=0", "hydra.sweep.dir=out"]


def test_a_loader_without_its_base_class_is_told_to_add_it(launch):
    outcome = launch("--config-dir", str(V1 / "mine"), "dataset=tiny", "loader=blocks").finish()
    assert outcome.refused("subclass of bench.Loader")


def test_the_documented_loader_is_measured_and_gets_a_snippet_that_runs(bench):
    restore(V1)
    outcome = bench(*TUNE, "loader=blocks", "loader.block_size=2")
    result = outcome.all_ok(2)[0]
    assert result["audit"]["labels_checked"]
    assert result["conditions"]["loader_settings"] == {"block_size": 2}
    assert "h5py" in result["versions"]
    Path("train.py").write_text(outcome.out.partition("In a training script:\n")[2])
    assert runpy.run_path("train.py", run_name="__main__")["x"].shape[1] == 20


def test_preload_resolve_and_snippet_take_effect(bench):
    restore(V1)
    outcome = bench(*TUNE, "loader=plain")
    assert outcome.status == 0, outcome.out + outcome.err
    result = results_in("out")[0]
    assert (result["metrics"]["preloaded"], result["metrics"]["rows_per_read"]) == (1, 8)
    assert result["conditions"]["route"] == "plainly"
    assert "read_plainly((60, 20), batch_size=8)" in outcome.out


def test_streams_extra_and_footprint_decide_why_a_case_is_skipped(bench):
    restore(V1)
    grid = ["loader=plain,blocks", "loader.library=h5py,no-such-library", "loader.memory_gb=1000000"]
    results = bench(*MINE, *grid, "store_url=null,memory://stores", "loader.block_size=3", "-m").results
    reasons = {}
    for result in results:
        config = result["config"]
        reasons[result["loader"], config["loader"].get("library"), bool(config["store_url"])] = result["reason"]
    assert {result["status"] for result in results} == {"skipped"}
    assert "of memory" in reasons["plain", "h5py", False]
    assert "plain-extra" in reasons["plain", "no-such-library", False]
    assert reasons["plain", "h5py", True] == "Plain was offered a URL."
    assert "only local files" in reasons["blocks", None, True]
    assert "whole blocks in a batch" in reasons["blocks", None, False]
