"""The memory of a group of processes on Linux: shared pages counted once, and file pages not at all."""

import time
from collections.abc import Iterable
from pathlib import Path

_RESIDENT = ("RssAnon", "RssShmem")
_BUDGET = 0.005  # The share of time that may go to walking page tables.


class MemoryGauge:
    """Proportional sizes cost 8 ms a gigabyte and stall the process that is read. Resident sizes are nearly free.

    So each reading is the sum of resident sizes, less the double counting that the latest proportional reading found.
    """

    def __init__(self) -> None:
        self._pids: frozenset[int] = frozenset()
        self._counted_twice = 0
        self._next_exact = 0.0

    def read(self, pids: Iterable[int], *, exact: bool = False) -> int | None:
        """Bytes, or None off Linux, and while new processes await their first proportional reading."""
        pids, started = frozenset(pids), time.perf_counter()
        resident = _total(pids, "status", _RESIDENT)
        if resident and (exact or started >= self._next_exact):
            cost = -time.thread_time()
            proportional = _total(pids, "smaps_rollup", ("Pss_Anon", "Pss_Shmem"))
            self._next_exact = started + (cost + time.thread_time()) / _BUDGET
            if not proportional:
                return None
            # Growth during that slow reading must not pass for less double counting, or it would be counted again.
            resident = max(resident, _total(pids, "status", _RESIDENT))
            self._pids, self._counted_twice = pids, resident - proportional
        return resident - self._counted_twice if resident and pids == self._pids else None


def _total(pids: Iterable[int], file: str, names: tuple[str, ...]) -> int:
    kilobytes = 0
    for pid in pids:
        try:
            lines = Path(f"/proc/{pid}/{file}").read_text().splitlines()
        except OSError:
            continue
        kilobytes += sum(int(line.split()[1]) for line in lines if line.partition(":")[0] in names)
    return 1024 * kilobytes
