"""A process and its descendants, and waiting until they are idle."""

import os
import time
from contextlib import suppress
from pathlib import Path

import psutil

# To find children, psutil reads the entry of every process on the host, which takes milliseconds.
# Most Linux kernels list them directly.
_KERNEL_LISTS_CHILDREN = Path("/proc/thread-self/children").exists()
_POLL_SECONDS = 0.1
_IDLE_CPU_SECONDS = 0.015  # One tick of the kernel's clock, but not two.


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
