"""The memory of a group of processes on Linux: shared pages counted once, and pages of data files not at all."""

import re
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

_RESIDENT = ("RssAnon", "RssShmem")
_PROPORTIONAL = ("Pss_Anon", "Pss_Shmem")
_BLOCK_BYTES = 512
# An entry of /proc/PID/smaps whose first line ends in a file's path.
_FILE_MAPPING = re.compile(
    r"^\w+-\w+ (?P<rights>\S+) (?P<offset>\w+) \S+ \d+ +(?P<file>/[^\n]*)"
    r".*?^Rss: +(?P<resident>\d+).*?^Anonymous: +(?P<anonymous>\d+)",
    re.MULTILINE | re.DOTALL,
)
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
