"""The command's way to a GPU, on a machine that need not have one."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from bench.trial import host_limits, machine
from support import QUICK, need
from support.browser import looked_at
from support.loading import LOADERS, loader_named

pytestmark = pytest.mark.slow

BUS = 1e6  # Far below any other limit.


@pytest.fixture
def on_the_double(mine, monkeypatch):
    monkeypatch.setattr(machine, "probe_cuda", lambda: machine.Cuda(("a test double",) * 2))
    monkeypatch.setattr(machine, "bus_bytes_per_sec", lambda device: BUS)
    monkeypatch.setattr(host_limits, "LEAST_STORE_BYTES", 0)
    return lambda *more: mine(*QUICK, "loader=on_the_double", "hardware=gpu", "batch_size=200", *more)


def test_a_loader_that_reuses_its_pinned_buffer_is_invalid(on_the_double):
    outcome = on_the_double("loader.kind=reuses_pinned", "hardware.transfer=pinned,sync", "-m")
    assert outcome.statuses == ["invalid", "ok"], outcome.out
    assert "the values are not those of the rows named" in outcome.results[0]["reason"]


def test_the_result_says_how_batches_crossed_the_bus_and_how_near_its_limit(on_the_double, bench):
    outcome = on_the_double("loader.kind=pageable,on_device,direct", "step_ms=1", "-m")
    dense, on_device, narrow = results = outcome.all_ok(3)
    found = [(result["conditions"]["transfer"], result["conditions"]["densifier"]) for result in results]
    assert found == [("pinned", None), ("loader", None), ("pinned", "torch")]
    assert dense["metrics"]["bus_bytes_per_sample"] == 4 * 1000
    assert on_device["metrics"]["bus_bytes_per_sample"] == pytest.approx(100 * (4 + 4), rel=0.05)
    assert narrow["metrics"]["bus_bytes_per_sample"] == pytest.approx(100 * (4 + 2), rel=0.05)
    for metrics in (result["metrics"] for result in results):
        assert metrics["bus_limit_samples_per_sec"] == pytest.approx(BUS / metrics["bus_bytes_per_sample"])
        assert f"{metrics['samples_per_sec'] / metrics['bus_limit_samples_per_sec']:.0%} bus" in outcome.out
    assert "torch, and not the Triton kernel" in outcome.out

    [campaign] = Path().glob("multirun/*/*")
    with np.load(campaign / "0/trial-0.npz") as arrays:  # The double has no NVML, so its one reading is added here.
        readings = {"monitor_seconds": [0, 1], "monitor_gpu_utilization_percent": [40, 60]}
        arrays = {name: arrays[name] for name in arrays if name.startswith("batch_")} | readings
    np.savez(campaign / "0/trial-0.npz", **arrays)
    assert bench("report", campaign).status == 0
    text, figures = looked_at(campaign / "report.html")
    assert {"ranking", "batch-time", "gpu-utilization-percent"} <= set(figures)
    assert all(words in text for words in ("bus limit", "the bus can carry", "On a GPU these overlap", "Model"))


def test_ranks_on_gpus_meet_without_nccl_and_have_a_bus_each(on_the_double, monkeypatch):
    monkeypatch.setattr(machine, "device_of", lambda case, rank: "cuda:0")  # The double is one GPU in each process.
    [result] = on_the_double("hardware.ranks=2").all_ok(1)
    assert result["metrics"]["host_bus_mb_per_sec"] == 2 * BUS / 1e6


def test_a_bus_that_cannot_be_measured_costs_a_warning(capfd):
    assert machine.bus_bytes_per_sec("cuda:99") is None
    assert "The bus to cuda:99 could not be measured" in capfd.readouterr().err


@pytest.mark.gpu
def test_the_bus_is_measured_without_starting_cuda_here():
    code = (
        "import sys; from bench.trial import machine as m; print(m.bus_bytes_per_sec('cuda:0'), 'torch' in sys.modules)"
    )
    speed, imported = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert (1e8 < float(speed) < 1e12, imported) == (True, "False")


# A driver that notes each attempt to start it, and an NVML that reports one GPU.
DRIVER = """
#include <stdio.h>
#include <string.h>
int cuInit(unsigned flags) { fclose(fopen("cuda-started", "w")); return 100; }
int cuDriverGetVersion(int *version) { *version = 99000; return 0; }
static int fail(void) { return 100; }
int cuGetProcAddress_v2(const char *name, void **found, int version, unsigned long flags, int *status) {
    *found = !strcmp(name, "cuInit") ? (void *)cuInit
        : !strcmp(name, "cuDriverGetVersion") ? (void *)cuDriverGetVersion
        : !strcmp(name, "cuGetProcAddress") ? (void *)cuGetProcAddress_v2 : (void *)fail;
    return 0;
}
int nvmlInit(void) { return 0; }
int nvmlDeviceGetCount_v2(int *count) { *count = 1; return 0; }
"""
FORK_A_CHILD = """
import sys
from bench.trial.server import SERVER
SERVER.start(sys.argv[1:])
child = SERVER.fork(exec, f"import sys; assert sys.modules.keys() >= {set(sys.argv[1:])}")
child.join()
sys.exit(child.exitcode)
"""


def test_cuda_stays_uninitialised_in_the_fork_server():
    """It would not survive the fork, so every trial on a GPU would fail."""
    need(shutil.which("cc") and torch.backends.cuda.is_built(), "a C compiler, and a torch that is built for CUDA")
    for name in ("libcuda.so.1", "libnvidia-ml.so.1"):
        subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", name], input=DRIVER, text=True, check=True)
    environment = os.environ | {"LD_LIBRARY_PATH": str(Path.cwd()), "PYTHONPATH": os.pathsep.join([".", *sys.path])}
    environment.pop("PYTORCH_NVML_BASED_CUDA_CHECK", None)

    def starts_cuda(*modules):
        subprocess.run([sys.executable, "-c", FORK_A_CHILD, *modules], env=environment, check=True)
        return Path("cuda-started").exists()

    Path("asks.py").write_text("import torch\nassert torch.cuda.is_available()")
    Path("starts.py").write_text("import torch\ntorch._C._cuda_getDeviceCount()")
    assert not starts_cuda("asks", *(module for name in LOADERS for module in loader_named(name).preload))
    assert starts_cuda("starts")
