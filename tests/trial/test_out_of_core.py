"""`page_cache=out_of_core`, and samples of a dataset that would not fit in memory."""

import mmap
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import h5py
import numpy as np
import pytest
import scipy.sparse as sp
import zarr

from bench import Unsupported, allocation
from bench.metrics import warnings
from bench.trial import page_cache, unmapping
from support import QUICK, counts, need_disk, own_warnings, write
from support.planning import planned

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")]

# 20,000 rows of 1,400 values, which take 84 MB in their narrowest types. The window holds three epochs.
MAPPED = ["loader=mapping", "dataset.n_obs=20000", "dataset.n_files=1", "dataset.label=null", "batch_size=250"]
MAPPED += ["repeats=1", "n_samples=60000", "page_cache=out_of_core"]


def test_a_loader_that_maps_its_files_reads_them_again_in_every_epoch_even_in_a_worker(mine):
    need_disk()
    for result in mine(*MAPPED, "loader.worker=null,fork,spawn", "-m").all_ok(3):
        metrics = result["metrics"]
        assert result["conditions"]["page_cache"] == "out_of_core", result["varied"]
        assert metrics["disk_read_mb"] > 0.75 * 3 * metrics["store_size_mb"]
        assert metrics["bytes_read_per_byte"] == pytest.approx(metrics["disk_read_mb"] / (60_000 * 0.0112), rel=0.05)
        assert metrics["epoch_hours"] == pytest.approx(20_000 / metrics["samples_per_sec"] / 3600)
        [least_rows] = re.findall(r"too few to stand .* Use dataset.n_obs=(\d+)", " ".join(result["warnings"]))
        assert int(least_rows) * metrics["store_size_mb"] / 20_000 == pytest.approx(250, rel=0.05)


def test_pages_that_stay_mapped_show_in_the_bytes_read(mine, monkeypatch):
    need_disk()
    monkeypatch.setattr(page_cache, "maps_of", lambda pid, files: [])
    [result] = mine(*MAPPED).all_ok(1)
    assert result["conditions"]["page_cache"] in ("warm", "mixed")
    assert "epoch_hours" not in result["metrics"]
    assert any("page_cache=out_of_core was not reached" in warning for warning in result["warnings"])


def test_a_store_in_memory_is_not_called_out_of_core(bench):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as in_memory:
        outcome = bench(*QUICK, "loader=direct", "page_cache=out_of_core", f"data_dir={in_memory}")
    assert outcome.all_ok(1)[0]["conditions"]["page_cache"] == "warm"


def test_memory_that_took_the_place_of_a_map_is_left_alone():
    Path("a").write_bytes(bytes(mmap.PAGESIZE))
    with Path("a").open() as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ):
        [(_, _, name)] = unmapping.maps_of(os.getpid(), {str(Path("a").resolve())})
    other = np.frombuffer(mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE), np.uint8)
    other[:] = 7
    unmapping.release([(other.ctypes.data, other.ctypes.data + mmap.PAGESIZE, name)])
    assert (other == 7).all()


@pytest.fixture
def atlas():
    """Four gzip files of 8,000 rows, which take 26 MB in memory."""
    Path("atlas").mkdir()
    write("atlas/0.h5ad", sp.csr_matrix(counts(8000, 185)), compression="gzip")
    for index in range(1, 4):
        shutil.copy("atlas/0.h5ad", f"atlas/{index}.h5ad")
    return ["dataset=files", "dataset.path=atlas"]


@pytest.mark.parametrize(
    ("settings", "out_of_core"),
    [
        (["dataset.n_obs=100"], True),
        (["dataset.n_files=1"], True),
        (["dataset.n_files=4"], False),
        (["dataset.n_obs=32000"], False),
        (["dataset.n_files=1", "page_cache=warm"], False),
        (["page_cache=out_of_core"], True),
    ],
)
def test_auto_is_out_of_core_for_a_sample_of_what_would_not_fit(atlas, settings, out_of_core, monkeypatch):
    monkeypatch.setattr("bench.plan.case._check_room", lambda *_: None)
    [each] = planned(*atlas, "loader=direct", *settings)
    assert each.case.on(allocation.Limits(2, 20 * 10**6), gpu=False).request.out_of_core == out_of_core
    assert each.case.on(allocation.Limits(2, 10**9), gpu=False).request.out_of_core == (
        "page_cache=out_of_core" in settings
    )


@pytest.mark.parametrize("loader", ["memory", "scvi"])
def test_a_loader_that_holds_the_dataset_is_skipped_with_that_reason(loader, monkeypatch):
    monkeypatch.setattr("bench.plan.case.absent_libraries", lambda *_: None)
    [each] = planned("dataset=tiny", f"loader={loader}", "page_cache=out_of_core")
    with pytest.raises(Unsupported, match="holds the dataset in memory"):
        each.case.on(allocation.limits(), gpu=False)


def test_a_sample_is_measured_and_tuned_as_its_atlas_would_be(bench, monkeypatch):
    need_disk()
    write("0.h5ad", sp.csr_matrix(counts(20_000, 185)))
    with Path("1.h5ad").open("wb") as never_opened:
        never_opened.truncate(5000 * Path("0.h5ad").stat().st_size)  # A hole, which takes no room.
    monkeypatch.setattr(allocation, "limits", lambda: allocation.Limits(2, 8 * 10**9))
    command = ["dataset=files", "dataset.path=*.h5ad", "dataset.n_files=1", "loader=direct", "n_samples=40000"]
    command += ["repeats=1", "workload.warmup_seconds=0"]
    outcome = bench(*command)
    [result] = outcome.all_ok(1)
    settings, metrics = result["conditions"]["loader_settings"], result["metrics"]
    assert (result["conditions"]["page_cache"], result["dataset"]["whole_n_obs"]) == ("out_of_core", 100_020_000)
    assert (settings["block_size"], settings["direct_io"]) == (385, True)  # The sample alone would get blocks of 1.
    assert metrics["epoch_hours"] == pytest.approx(100_020_000 / metrics["samples_per_sec"] / 3600)
    assert "the whole dataset, of about 100,020,000 rows" in outcome.out
    assert any("rows are too few" in warning for warning in own_warnings(result))

    tuned = bench("tune", *command, "n_samples=-1", "store=h5ad", "loader.block_size=null", "loader.buffer_size=null")
    assert tuned.results[0]["conditions"]["loader_settings"]["block_size"] == 385, tuned.out + tuned.err
    assert "block_size=" not in tuned.out.partition("In a training script")[2]  # On the atlas, it chooses the same.
    assert "are those of the sample" in tuned.out


def test_a_sample_that_must_be_copied_keeps_the_format_and_compression_of_its_files(atlas):
    write("b.zarr", sp.csr_matrix(counts(8000, 185)))
    [from_h5ad] = planned(*atlas, "loader=direct", "dataset.n_obs=5000")
    [from_zarr] = planned("dataset=files", "dataset.path=b.zarr", "loader=direct", "dataset.n_obs=5000")
    with h5py.File(from_h5ad.case.data.prepare().stored.paths[0]) as copy, h5py.File("atlas/0.h5ad") as original:
        assert copy["X/data"].compression == "gzip"
        assert copy["X/data"].chunks[0] == pytest.approx(original["X/data"].chunks[0], rel=0.05)
    [path] = from_zarr.case.data.prepare().stored.paths
    copy, original = zarr.open_group(path)["X/data"], zarr.open_group("b.zarr")["X/data"]
    assert type(copy.compressors[0]).__name__.startswith(type(original.compressors[0]).__name__)


def test_a_store_of_which_one_batch_reads_much_is_too_small():
    trial = SimpleNamespace(samples=10_000, metrics={"disk_read_mb": 1700})
    result = SimpleNamespace(trials=[trial], config={"batch_size": 1000}, dataset=SimpleNamespace(n_obs=200_000))
    assert warnings.least_n_obs(result, row_mb=0.002, rows_held=2000) == 1_700_000
    result.config["batch_size"] = 100
    assert warnings.least_n_obs(result, row_mb=0.002, rows_held=2000) <= 200_000
