"""The memory of a group of processes on Linux: shared pages counted once, and file pages not at all."""

import time
from collections.abc import Iterable
from pathlib import Path

_RESIDENT = ("RssAnon", "RssShmem")
_PROPORTIONAL = ("Pss_Anon", "Pss_Shmem")
_BUDGET = 0.005  # The share of time that may go to walking page tables.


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
            self._next_exact = started + (time.thread_time() - cpu_before) / _BUDGET
            if not proportional:
                return None
            # Growth during that slow reading must not pass for less double counting, or it would be counted again.
            resident = max(resident, _total(pids, "status", _RESIDENT))
            self._pids = pids
            self._counted_twice = resident - proportional
        return resident - self._counted_twice if pids == self._pids else None


def _total(pids: Iterable[int], file: str, names: tuple[str, ...]) -> int:
    """The sum in bytes of the named fields of each `/proc/PID/file`. Processes that have ended are skipped."""
    kilobytes = 0
    for pid in pids:
        try:
            lines = Path(f"/proc/{pid}/{file}").read_text().splitlines()
        except OSError:
            continue
        kilobytes += sum(int(line.split()[1]) for line in lines if line.partition(":")[0] in names)
    return 1024 * kilobytes
