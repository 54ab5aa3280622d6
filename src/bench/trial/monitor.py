"""Watch what a trial's processes use of memory, CPUs, disk, network and GPUs.

In their memory, shared pages count once, and pages of data files not at all.
"""

import math
import os
import re
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

import psutil
import pynvml

type Reading = dict[str, float]

_COUNTERS = ("cpu_seconds", "disk_read_mb", "host_network_mb")
_INTERVAL_SECONDS = 0.1
_BUDGET = 0.005  # The share of a CPU that sampling may take, and likewise walking page tables.

_RESIDENT = ("RssAnon", "RssShmem")
_PROPORTIONAL = ("Pss_Anon", "Pss_Shmem")
_BLOCK_BYTES = 512
# An entry of /proc/PID/smaps whose first line ends in a file's path.
_FILE_MAPPING = re.compile(
    r"^\w+-\w+ (?P<rights>\S+) (?P<offset>\w+) \S+ \d+ +(?P<file>/[^\n]*)"
    r".*?^Rss: +(?P<resident>\d+).*?^Anonymous: +(?P<anonymous>\d+)",
    re.MULTILINE | re.DOTALL,
)

# To find children, psutil reads the entry of every process on the host, which takes milliseconds.
# Most Linux kernels list them directly.
_KERNEL_LISTS_CHILDREN = Path("/proc/thread-self/children").exists()
_POLL_SECONDS = 0.1
_IDLE_CPU_SECONDS = 0.015  # One tick of the kernel's clock, but not two.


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


class MemoryGauge:
    """Reads the memory of a group of processes, cheaply enough to do so during a measurement.

    Resident sizes are nearly free, but count a shared page in each process that maps it. Proportional sizes count it
    once, but cost 8 ms a gigabyte and stall the process that is read.
    So each reading is the sum of resident sizes, less the double counting that the latest proportional reading found.
    """

    def __init__(self) -> None:
        self._pids: frozenset[int] = frozenset()
        self._counted_twice = 0
        self._next_exact = 0.0

    def read(self, pids: Iterable[int], *, exact: bool = False) -> int | None:
        """The processes' memory in bytes. `exact` forces a proportional reading.

        The result is None off Linux, and while a new set of processes awaits its first proportional reading.
        """
        pids = frozenset(pids)
        started = time.perf_counter()
        resident = _total(pids, "status", _RESIDENT)
        if not resident:
            return None
        if exact or started >= self._next_exact:
            cpu_before = time.thread_time()
            proportional = _total(pids, "smaps_rollup", _PROPORTIONAL)
            unmapped = _unmapped_shared_bytes(pids)
            self._next_exact = started + (time.thread_time() - cpu_before) / _BUDGET
            if not proportional:
                return None
            # Growth during that slow reading must not pass for less double counting, or it would be counted again.
            resident = max(resident, _total(pids, "status", _RESIDENT))
            self._pids = pids
            self._counted_twice = resident - proportional - unmapped
        return resident - self._counted_twice if pids == self._pids else None


def library_bytes(pids: Iterable[int]) -> int:
    """The pages of programs and their libraries that these processes have in use. A job cannot run without them."""
    kilobytes: dict[tuple[str, str], int] = {}  # By a mapping's file and offset, the most that any process has.
    with_code = set()
    for pid in pids:
        for found in _FILE_MAPPING.finditer(_read(f"/proc/{pid}/smaps")):
            if "x" in found["rights"]:
                with_code.add(found["file"])
            mapping = found["file"], found["offset"]
            kilobytes[mapping] = max(kilobytes.get(mapping, 0), int(found["resident"]) - int(found["anonymous"]))
    return 1024 * sum(size for (file, _), size in kilobytes.items() if file in with_code)


def process_tree(pid: int) -> list[psutil.Process]:
    """The process and all its descendants. The list is empty if it has ended."""
    try:
        root = psutil.Process(pid)
        if not _KERNEL_LISTS_CHILDREN:
            return [root, *root.children(recursive=True)]
    except psutil.Error:
        return []
    tree = [root]
    with suppress(OSError):
        for thread in Path(f"/proc/{pid}/task").iterdir():
            with suppress(OSError):
                for child in (thread / "children").read_text().split():
                    tree += process_tree(int(child))
    return tree


def wait_until_idle(most_seconds: float) -> None:
    """Wait until this process and its workers use neither CPU nor disk, but no longer than `most_seconds`.

    Workers go on prefetching an epoch that was left midway, and the next epoch would have to wait for them.
    """
    deadline = time.monotonic() + most_seconds
    cpu_before, read_before = _work_done()
    while time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
        cpu_seconds, read_bytes = _work_done()
        if cpu_seconds - cpu_before < _IDLE_CPU_SECONDS and read_bytes == read_before:
            return
        cpu_before, read_before = cpu_seconds, read_bytes


def _values_of(name: str, readings: Sequence[Reading]) -> list[float]:
    return [reading[name] for reading in readings if name in reading]


def _handle(uuid: str) -> Any:
    """NVML's handle for the bare UUID that torch gives. NVML wants a prefix, which differs for a MIG slice."""
    try:
        return pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")
    except pynvml.NVMLError:
        return pynvml.nvmlDeviceGetHandleByUUID(f"MIG-{uuid}")


def _unmapped_shared_bytes(pids: Iterable[int]) -> int:
    """The files in /dev/shm that are open and not mapped. A batch is one while it waits in a DataLoader's queue."""
    sizes = {}
    for pid in pids:
        with suppress(OSError):
            for descriptor in Path(f"/proc/{pid}/fd").iterdir():
                with suppress(OSError):
                    file = str(descriptor.readlink())
                    if file.startswith("/dev/shm/") and file.endswith(" (deleted)"):  # Any other may be the data.
                        sizes[file] = _BLOCK_BYTES * descriptor.stat().st_blocks
    mapped = "".join(_read(f"/proc/{pid}/maps") for pid in pids) if sizes else ""
    return sum(size for file, size in sizes.items() if file not in mapped)


def _read(file: str) -> str:
    """Nothing, if its process has ended."""
    try:
        return Path(file).read_text(errors="surrogateescape")
    except OSError:
        return ""


def _total(pids: Iterable[int], file: str, names: tuple[str, ...]) -> int:
    """The sum in bytes of the named fields of each `/proc/PID/file`. Processes that have ended are skipped."""
    kilobytes = 0
    for pid in pids:
        lines = _read(f"/proc/{pid}/{file}").splitlines()
        kilobytes += sum(int(line.split()[1]) for line in lines if line.partition(":")[0] in names)
    return 1024 * kilobytes


def _work_done() -> tuple[float, int]:
    """The CPU seconds and the bytes read from disk so far, by this process and its descendants."""
    cpu_seconds, read_bytes = 0.0, 0
    for process in process_tree(os.getpid()):
        with suppress(psutil.Error, AttributeError, ValueError):
            times = process.cpu_times()
            cpu_seconds += times.user + times.system
            read_bytes += process.io_counters().read_bytes
    # This thread's polling takes CPU time too, which is not the loader's.
    return cpu_seconds - time.thread_time(), read_bytes
