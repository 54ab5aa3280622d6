import mmap
import os
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import pynvml
import pytest
import torch

from bench.trial import monitor
from bench.trial.monitor import GpuGauge, Monitor


def test_what_the_system_cannot_tell_is_absent_and_the_rest_is_measured(monkeypatch):
    monkeypatch.setattr(monitor, "Path", lambda path: Path("/absent"))
    monkeypatch.delattr(psutil.Process, "io_counters", raising=False)
    watching = Monitor([os.getpid()], os.getppid(), [0], ["absent"], lambda: 0)
    watching.mark_window()
    busy_until = time.process_time() + 0.1
    while time.process_time() < busy_until:
        pass
    watching.mark_window()
    assert watching.metrics().keys() - {"other_cpus"} == {"cpu_seconds", "busy_cpus", "host_network_mb"}
    assert watching.metrics()["cpu_seconds"] >= 0.08


def test_memory_that_grows_during_an_exact_reading_is_counted_once(monkeypatch):
    held = [100]

    def total(pids, file, names):
        if file == "status":
            return held[0] + 50  # 50 are shared, and so counted twice.
        held[0] = 400
        return held[0]

    monkeypatch.setattr(monitor, "_total", total)
    monkeypatch.setattr(monitor, "_BUDGET", 1e-12)  # The second reading is a cheap one.
    gauge = monitor.MemoryGauge()
    assert [gauge.read([1, 2]), gauge.read([1, 2])] == [400, 400]


def test_a_batch_in_a_queue_counts_though_no_process_has_mapped_it():
    gauge, pids = monitor.MemoryGauge(), [os.getpid()]
    before = gauge.read(pids, exact=True)
    with tempfile.TemporaryFile(dir="/dev/shm") as file:
        os.posix_fallocate(file.fileno(), 0, 200 * 10**6)
        assert gauge.read(pids, exact=True) - before == pytest.approx(200e6, rel=0.1)
        with mmap.mmap(file.fileno(), 0, flags=mmap.MAP_SHARED | mmap.MAP_POPULATE):
            assert gauge.read(pids, exact=True) - before == pytest.approx(200e6, rel=0.1)


def test_libraries_count_once_and_data_files_do_not():
    own = monitor.library_bytes([os.getpid()])
    assert 50e6 < own < psutil.Process().memory_info().shared
    with tempfile.TemporaryFile() as file:
        file.write(bytes(200 * 10**6))
        with mmap.mmap(file.fileno(), 0, flags=mmap.MAP_SHARED | mmap.MAP_POPULATE):
            with_data = monitor.library_bytes([os.getpid()] * 2)
    afterwards = monitor.library_bytes([os.getpid()])  # The system may have taken some idle pages back meanwhile.
    assert afterwards - 20e6 < with_data < own + 20e6


@pytest.mark.parametrize("prefix", ["GPU", "MIG"])
def test_a_whole_gpu_and_a_slice_of_one_are_both_found(prefix, monkeypatch):
    def find(uuid):
        if uuid != f"{prefix}-1234":
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        return "handle"

    def unsupported(handle):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", find)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", lambda handle: SimpleNamespace(used=5e6))
    monkeypatch.setattr(pynvml, "nvmlDeviceGetUtilizationRates", unsupported)
    assert GpuGauge(["1234"]).read() == {"gpu_memory_mb": 5}


@pytest.mark.gpu
def test_nvml_sees_memory_on_the_gpu():
    gauge = GpuGauge([str(torch.cuda.get_device_properties(0).uuid)])
    held = torch.ones(250_000_000, device="cuda")
    assert gauge.read()["gpu_memory_mb"] > held.nbytes / 1e6
