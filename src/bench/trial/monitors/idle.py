"""Wait for a loader to finish the work that nobody will collect."""

import os
import time
from contextlib import suppress

import psutil

from bench.trial.monitors.process_tree import process_tree

_LOOK_SECONDS = 0.1
_IDLE_CPU_SECONDS = 0.015  # One tick of the kernel's clock, but not two.


def wait_until_idle(most_seconds: float) -> None:
    """Workers go on prefetching an epoch that was left midway, and the next epoch would have to wait for them."""
    deadline, before = time.monotonic() + most_seconds, _work_done()
    while time.monotonic() < deadline:
        time.sleep(_LOOK_SECONDS)
        now = _work_done()
        if now[0] - before[0] < _IDLE_CPU_SECONDS and now[1] == before[1]:
            return
        before = now


def _work_done() -> tuple[float, int]:
    cpu_seconds, read_bytes = 0.0, 0
    for process in process_tree(os.getpid()):
        with suppress(psutil.Error, AttributeError, ValueError):
            cpu_seconds += sum(process.cpu_times()[:2])
            read_bytes += process.io_counters().read_bytes
    # Looking is work too, but not the loader's.
    return cpu_seconds - time.thread_time(), read_bytes
