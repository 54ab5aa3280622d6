"""Sample what a trial's processes use, from outside them."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

import psutil
import pynvml

from bench.trial.monitors.memory import MemoryGauge, library_bytes
from bench.trial.monitors.processes import process_tree

type Reading = dict[str, float]

_COUNTERS = ("cpu_seconds", "disk_read_mb", "host_network_mb")
_INTERVAL_SECONDS = 0.1
_BUDGET = 0.005  # The share of a CPU that sampling may take.


class Monitor:
    """Samples the resources that the processes `roots` and their descendants use.

    `server` is the process that they were forked from, and shares pages with. `own_bytes` tells what the harness
    itself has come to hold inside them. Neither is charged to the loader. The whole job's memory has the server's too,
    since a script would import the same libraries.

    Attributes
    ----------
    series
        All readings so far.
    processes
        Every process that was seen, including those that have ended.
    """

    def __init__(
        self, roots: Sequence[int], server: int, cpus: Sequence[int], gpus: Sequence[str], own_bytes: Callable[[], int]
    ) -> None:
        self._roots = roots
        self._server = server
        self._cpus = cpus
        self._harness_bytes = own_bytes
        self._memory = MemoryGauge()
        self._gpus = GpuGauge(gpus)
        self._baseline = self._memory.read([server, *roots], exact=True)
        self._library_bytes = 0
        self._began = time.perf_counter()
        self._due = 0.0
        self.series: list[Reading] = []
        self._window: list[Reading] = []  # The readings at which the clock started and stopped.
        self.processes = set(self._running_processes())
        self.sample()

    def seconds_until_due(self) -> float:
        """How long the caller may wait before it calls `sample` again."""
        return max(0.0, self._due - time.perf_counter())

    def sample(self, *, exact: bool = False) -> Reading:
        """Take a reading and add it to the series. `exact` forces the slow, exact reading of memory."""
        started = time.perf_counter()
        cpu_before = time.thread_time()
        reading = {"seconds": started - self._began, "cpu_seconds": 0.0}
        running = self._running_processes()
        # New workers need an exact reading, and before the clock starts it disturbs nothing.
        if not self._window and not self.processes.issuperset(running):
            exact = True
        self.processes.update(running)
        for process in running:
            # A process's counters take in those of the children that it has reaped.
            with suppress(psutil.Error):
                times = process.cpu_times()
                reading["cpu_seconds"] += times.user + times.system + times.children_user + times.children_system
            with suppress(psutil.Error, AttributeError, ValueError):
                reading["disk_read_mb"] = reading.get("disk_read_mb", 0) + process.io_counters().read_bytes / 1e6
        if network := psutil.net_io_counters():
            reading["host_network_mb"] = network.bytes_recv / 1e6
        reading |= self._gpus.read()
        self._due = started + max(_INTERVAL_SECONDS, (time.thread_time() - cpu_before) / _BUDGET)
        memory = self._memory.read([self._server, *(process.pid for process in running)], exact=exact)
        if memory is not None and self._baseline is not None:
            reading["memory_mb"] = max(0, memory - self._baseline - self._harness_bytes()) / 1e6
        self.series.append(reading)
        return reading

    def mark_window(self) -> None:
        """Call when the clock starts, and again once it has stopped."""
        all_times = psutil.cpu_times(percpu=True)
        trial_times = [all_times[cpu] for cpu in self._cpus if cpu < len(all_times)]
        idle_seconds = sum(times.idle + getattr(times, "iowait", 0) for times in trial_times)
        clock_stopped = bool(self._window)  # Then an exact reading disturbs nothing.
        reading = self.sample(exact=clock_stopped)
        self._window.append(reading | {"idle_seconds": idle_seconds, "monitor_seconds": time.process_time()})
        if clock_stopped:
            self._library_bytes = library_bytes([self._server, *(process.pid for process in self.processes)])

    def metrics(self) -> dict[str, float]:
        """The trial's use of resources.

        CPU and disk cover the window. Peaks cover the whole trial, and so does the network, which may fill a cache.
        """
        start, stop = self._window
        spent = {name: max(0, stop[name] - start[name]) for name in start.keys() & stop.keys()}
        if "host_network_mb" in spent:
            spent["host_network_mb"] = max(0, stop["host_network_mb"] - self.series[0]["host_network_mb"])
        metrics = {name: spent[name] for name in _COUNTERS if name in spent}
        metrics["busy_cpus"] = spent["cpu_seconds"] / spent["seconds"]
        if spent["seconds"] >= 1:  # The kernel counts in hundredths of a second.
            busy_seconds = len(self._cpus) * spent["seconds"] - spent["idle_seconds"]
            other_seconds = max(0, busy_seconds - spent["cpu_seconds"] - spent["monitor_seconds"])
            metrics["other_cpus"] = other_seconds / spent["seconds"]
        for name in ("memory_mb", "gpu_memory_mb"):
            if values := _values_of(name, self.series):
                metrics[f"peak_{name}"] = max(values)
        if self._baseline is not None and "peak_memory_mb" in metrics:
            metrics["job_memory_mb"] = metrics["peak_memory_mb"] + (self._baseline + self._library_bytes) / 1e6
        in_window = [reading for reading in self.series if start["seconds"] < reading["seconds"] <= stop["seconds"]]
        if percents := _values_of("gpu_utilization_percent", in_window):
            metrics["gpu_utilization_percent"] = sum(percents) / len(percents)
        return metrics

    def columns(self) -> dict[str, list[float]]:
        """The series by name, with NaN for gaps. Counters start at 0, and time is 0 where the clock started."""
        origins = {name: self.series[0].get(name, 0) for name in _COUNTERS}
        origins["seconds"] = self._window[0]["seconds"]
        columns = {}
        for name in dict.fromkeys(chain.from_iterable(self.series)):
            origin = origins.get(name, 0)
            columns[name] = [reading.get(name, math.nan) - origin for reading in self.series]
        return columns

    def _running_processes(self) -> list[psutil.Process]:
        return [process for root in self._roots for process in process_tree(root)]


def _values_of(name: str, readings: Sequence[Reading]) -> list[float]:
    return [reading[name] for reading in readings if name in reading]


class GpuGauge:
    """Reads the use of some GPUs. They are named by UUID, since NVML and CUDA number them differently."""

    def __init__(self, uuids: Sequence[str]) -> None:
        self._handles = []
        if uuids:
            with suppress(pynvml.NVMLError):
                pynvml.nvmlInit()
                self._handles = [_handle(uuid) for uuid in uuids]

    def read(self) -> dict[str, float]:
        """Their summed memory and mean utilisation. A figure that NVML lacks is left out."""
        reading: dict[str, float] = {}
        if self._handles:
            with suppress(pynvml.NVMLError):
                reading["gpu_memory_mb"] = sum(pynvml.nvmlDeviceGetMemoryInfo(gpu).used for gpu in self._handles) / 1e6
            with suppress(pynvml.NVMLError):
                busy = [pynvml.nvmlDeviceGetUtilizationRates(gpu).gpu for gpu in self._handles]
                reading["gpu_utilization_percent"] = sum(busy) / len(busy)
        return reading


def _handle(uuid: str) -> Any:
    """NVML's handle for the bare UUID that torch gives. NVML wants a prefix, which differs for a MIG slice."""
    try:
        return pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")
    except pynvml.NVMLError:
        return pynvml.nvmlDeviceGetHandleByUUID(f"MIG-{uuid}")
