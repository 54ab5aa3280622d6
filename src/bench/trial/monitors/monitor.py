"""Sample what a trial's processes use, from outside them."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress

import psutil

from bench.trial.monitors.gpus import GpuGauge
from bench.trial.monitors.memory import MemoryGauge
from bench.trial.monitors.process_tree import process_tree

type Reading = dict[str, float]

_COUNTERS = ("cpu_seconds", "disk_read_mb", "host_network_mb")
_INTERVAL = 0.1
_BUDGET = 0.005  # The share of a CPU that sampling may take.


class Monitor:
    """Follows `roots` and their descendants.

    `server` is the process that they were forked from, and shares pages with. `own_bytes` tells what the harness
    itself has come to hold inside them. Neither is charged to the loader.
    """

    def __init__(
        self, roots: Sequence[int], server: int, cpus: Sequence[int], gpus: Sequence[str], own_bytes: Callable[[], int]
    ) -> None:
        self._roots, self._server, self._cpus, self._own_bytes = roots, server, cpus, own_bytes
        self._memory, self._gpus = MemoryGauge(), GpuGauge(gpus)
        self._baseline = self._memory.read([server, *roots], exact=True)
        self._began = time.perf_counter()
        self._due = 0.0
        self.series: list[Reading] = []
        self._window: list[Reading] = []
        self.processes = {process for pid in roots for process in process_tree(pid)}
        self.sample()

    def seconds_until_due(self) -> float:
        return max(0.0, self._due - time.perf_counter())

    def sample(self, *, exact: bool = False) -> Reading:
        started, cost = time.perf_counter(), -time.thread_time()
        reading = {"seconds": started - self._began, "cpu_seconds": 0.0}
        tree = [process for root in self._roots for process in process_tree(root)]
        # New workers need an exact reading, and before the clock starts it disturbs nothing.
        exact |= not self._window and not self.processes.issuperset(tree)
        self.processes.update(tree)
        for process in tree:
            # A process's counters take in those of the children that it has reaped.
            with suppress(psutil.Error):
                reading["cpu_seconds"] += sum(process.cpu_times()[:4])
            with suppress(psutil.Error, AttributeError, ValueError):
                reading["disk_read_mb"] = reading.get("disk_read_mb", 0) + process.io_counters().read_bytes / 1e6
        if network := psutil.net_io_counters():
            reading["host_network_mb"] = network.bytes_recv / 1e6
        reading |= self._gpus.read()
        self._due = started + max(_INTERVAL, (cost + time.thread_time()) / _BUDGET)
        memory = self._memory.read([self._server, *(process.pid for process in tree)], exact=exact)
        if memory is not None and self._baseline is not None:
            reading["memory_mb"] = max(0, memory - self._baseline - self._own_bytes()) / 1e6
        self.series.append(reading)
        return reading

    def mark_window(self) -> None:
        """Call when the clock starts, and again once it has stopped, when an exact reading disturbs nothing."""
        times = psutil.cpu_times(percpu=True)
        own = [times[cpu] for cpu in self._cpus if cpu < len(times)]
        idle = sum(cpu.idle + getattr(cpu, "iowait", 0) for cpu in own)
        self._window.append(self.sample(exact=bool(self._window)) | {"idle": idle, "monitor": time.process_time()})

    def metrics(self) -> dict[str, float]:
        """CPU and disk cover the window. Peaks, and the network that may fill a cache, cover the whole trial."""
        start, stop = self._window
        spent = {name: max(0, stop[name] - start[name]) for name in start.keys() & stop.keys()}
        if "host_network_mb" in spent:
            spent["host_network_mb"] = max(0, stop["host_network_mb"] - self.series[0]["host_network_mb"])
        metrics = {name: spent[name] for name in _COUNTERS if name in spent}
        busy = len(self._cpus) * spent["seconds"] - spent["idle"]
        if spent["seconds"] >= 1:  # The kernel counts in hundredths of a second.
            metrics["other_cpus"] = max(0, busy - spent["cpu_seconds"] - spent["monitor"]) / spent["seconds"]
        for name in ("memory_mb", "gpu_memory_mb"):
            if values := [reading[name] for reading in self.series if name in reading]:
                metrics[f"peak_{name}"] = max(values)
        timed = [reading for reading in self.series if start["seconds"] < reading["seconds"] <= stop["seconds"]]
        if busy_gpu := [
            reading["gpu_utilization_percent"] for reading in timed if "gpu_utilization_percent" in reading
        ]:
            metrics["gpu_utilization_percent"] = sum(busy_gpu) / len(busy_gpu)
        return metrics

    def columns(self) -> dict[str, list[float]]:
        """The series by name, with NaN for gaps. Counters start at 0, and time is 0 where the clock started."""
        origin = {name: self.series[0].get(name, 0) for name in _COUNTERS} | {"seconds": self._window[0]["seconds"]}
        names = dict.fromkeys(name for reading in self.series for name in reading)
        return {name: [r.get(name, float("nan")) - origin.get(name, 0) for r in self.series] for name in names}
