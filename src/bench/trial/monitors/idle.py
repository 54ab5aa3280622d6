"""Wait for a loader to finish the work that nobody will collect."""

import os
import time
from contextlib import suppress

import psutil

from bench.trial.monitors.process_tree import process_tree

_POLL_SECONDS = 0.1
_IDLE_CPU_SECONDS = 0.015  # One tick of the kernel's clock, but not two.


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
