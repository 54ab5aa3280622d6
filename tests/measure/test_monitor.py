import os
import time
from pathlib import Path

import psutil
import pytest
import torch

from bench.measure import memory
from bench.measure.gpus import GpuGauge
from bench.measure.monitor import Monitor


def test_what_the_system_cannot_tell_is_absent_and_the_rest_is_measured(monkeypatch):
    monkeypatch.setattr(memory, "Path", lambda path: Path("/absent"))
    monkeypatch.delattr(psutil.Process, "io_counters", raising=False)
    monitor = Monitor([os.getpid()], os.getppid(), [0], ["GPU-absent"], lambda: 0)
    monitor.mark_window()
    busy_until = time.process_time() + 0.1
    while time.process_time() < busy_until:
        pass
    monitor.mark_window()
    assert monitor.metrics().keys() - {"other_cpus"} == {"cpu_seconds", "host_network_mb"}
    assert monitor.metrics()["cpu_seconds"] >= 0.08


@pytest.mark.gpu
def test_nvml_sees_memory_on_the_gpu():
    gauge = GpuGauge([f"GPU-{torch.cuda.get_device_properties(0).uuid}"])
    held = torch.ones(250_000_000, device="cuda")
    assert gauge.read()["gpu_memory_mb"] > held.nbytes / 1e6
