import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

from bench import Unsupported, allocation
from bench.trial import page_cache
from support import QUICK, need_disk, runs_of
from support.planning import planned

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")]


def test_the_memory_of_workers_counts(mine):
    alone, laden = mine("loader=faulty", *QUICK, "loader.delay_ms=250", "loader.worker_mb=0,300", "-m").all_ok(2)
    assert laden["metrics"]["peak_memory_mb"] - alone["metrics"]["peak_memory_mb"] == pytest.approx(600, rel=0.1)
    run = next(run for run in runs_of(laden["campaign"]) if run.data.params["loader.worker_mb"] == "300")
    assert run.data.metrics["monitor/memory_mb"] > 540


def test_a_cold_epoch_reads_the_store_from_disk_and_a_warm_one_nothing(bench):
    need_disk()
    cold, warm = bench(*QUICK, "dataset.n_obs=30000", "loader=scdataset", "page_cache=cold,warm", "-m").all_ok(2)
    assert [result["conditions"]["page_cache"] for result in (cold, warm)] == ["cold", "warm"]
    assert cold["metrics"]["disk_read_mb"] == pytest.approx(cold["metrics"]["store_size_mb"], rel=0.2)
    assert warm["metrics"]["disk_read_mb"] < 0.02 * warm["metrics"]["store_size_mb"]


def test_a_loader_that_maps_its_files_is_cold_in_every_epoch_and_gets_the_hosts_limits(bench):
    need_disk()
    command = ["dataset.n_obs=8000", "loader=direct", "page_cache=cold", "n_samples=24000", "hydra.run.dir=out"]
    outcome = bench(*QUICK[1:], *command)
    metrics = outcome.all_ok(1)[0]["metrics"]
    assert metrics["disk_read_mb"] == pytest.approx(3 * metrics["store_size_mb"], rel=0.25)
    for limit in ("copy", "disk"):
        row_mb = metrics[f"host_{limit}_mb_per_sec"] / metrics[f"{limit}_limit_samples_per_sec"]
        assert row_mb == pytest.approx(1400 * 8 / 1e6, rel=0.1)
    assert "The host copies memory at" in outcome.out
    lowest = min(("copy", "disk"), key=lambda limit: metrics[f"{limit}_limit_samples_per_sec"])
    assert f"% {lowest}" in outcome.out
    assert all(f'"name": "{name} limit"' in Path("out/report.html").read_text() for name in ("memory-copy", "disk"))


def test_a_cache_state_that_was_not_reached_is_shown(bench):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as in_memory:
        outcome = bench(*QUICK, "loader=anndata_backed", "page_cache=cold", f"data_dir={in_memory}")
    assert outcome.all_ok(1)[0]["conditions"]["page_cache"] == "warm"
    assert "page_cache=cold was not reached" in outcome.out


def test_cold_on_a_network_file_system_speaks_for_the_client_alone(monkeypatch):
    mount = page_cache.psutil.disk_partitions(all=True)[0]
    mounts = [mount._replace(mountpoint="/", fstype="ext4"), mount._replace(mountpoint="/atlas", fstype="nfs4")]
    monkeypatch.setattr(page_cache.psutil, "disk_partitions", lambda all: mounts)
    assert page_cache.reached("cold", 1.0, Path("/atlas/a.h5ad")) == "cold (client)"
    assert page_cache.reached("cold", 1.0, Path("/atlas2/a.h5ad")) == "cold"
    assert page_cache.reached("cold", None, Path("/atlas2/a.h5ad")) == "unconfirmed"


def test_other_work_on_the_cpus_earns_a_warning(mine):
    spinners = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in os.sched_getaffinity(0)]
    try:
        outcome = mine("loader=faulty", *QUICK, "loader.delay_ms=200")
    finally:
        for spinner in spinners:
            spinner.kill()
            spinner.wait()
    assert "Something else kept" in outcome.out


def test_a_training_step_is_told_apart_from_waiting(mine):
    [emulated] = mine("loader=faulty", *QUICK, "step_ms=30", "loader.delay_ms=10").all_ok(1)
    assert emulated["metrics"]["compute_ms"] >= 30
    assert emulated["metrics"]["fetch_ms"] >= 10
    assert emulated["metrics"]["wait_p50_ms"] >= 10
    assert emulated["metrics"]["model_limit_samples_per_sec"] <= 1024 / 0.030
    [real] = mine(*QUICK, "workload.model=mlp", "output=dense", "hydra.run.dir=real").all_ok(1)
    assert real["conditions"]["layout"] == "dense"
    assert min(real["metrics"][name] for name in ("compute_ms", "densify_ms", "transfer_ms")) > 0
    with np.load("real/trial-0.npz") as arrays:
        assert (arrays["batch_step_seconds"] > 1e-4).all()


def test_limits_are_those_of_the_tightest_cgroup(tmp_path):
    files = {
        "proc/self/cgroup": "0::/job/step\n",
        "sys/fs/cgroup/job/memory.max": "1000000\n",
        "sys/fs/cgroup/job/cpu.max": "100000 100000\n",
        "sys/fs/cgroup/job/step/memory.max": "max\n",
        "sys/fs/cgroup/job/step/cpu.max": "max 100000\n",
    }
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    found = allocation.limits(tmp_path)
    assert (found.cpus, found.memory_bytes) == (1, 1_000_000)


def test_defaults_suit_the_machine_and_a_small_dev_shm_is_refused_with_the_estimate():
    case = planned("loader=mapped_collection", "dataset=tahoe_like")[0].case
    machines = [allocation.Limits(1, 2**36), allocation.Limits(64, 2**36), allocation.Limits(64, 2**32)]
    assert [case.on(machine, gpu=False).workers for machine in machines] == [0, 8, 2]
    with pytest.raises(Unsupported, match=r"about 1\.0 GB of /dev/shm, and there is 64 MB"):
        case.on(allocation.Limits(2, 2**36, 64 * 10**6), gpu=False)


@pytest.mark.parametrize(
    ("loader", "more_bytes"),
    [
        ("scdataset", 3 * 2**24),  # A sparse batch has 11.5 MB.
        ("mapped_collection", 3 * 2**28),  # A dense one has 257 MB.
        ("direct", 3 * (2**28 - 16_384 * 11_200)),  # Its own three buffers are pinned, and nothing more.
    ],
)
def test_footprints_count_pinned_memory_in_powers_of_two(loader, more_bytes):
    machine = allocation.Limits(4, 2**36)
    cases = planned(f"loader={loader}", "dataset=tahoe_like", "hardware.transfer=pinned,sync")
    pinned, blocking = (each.case for each in cases)
    assert pinned.on(machine, gpu=True).memory_bytes - blocking.on(machine, gpu=True).memory_bytes == more_bytes
