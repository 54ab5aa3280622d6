"""How stored bytes reach the threads that copy them. `Disk`, `Bucket` and `Cached` are the three kinds of storage.

Disks and buckets are fast only with many reads in flight. So a copying thread starts reads well before it needs them,
and a pool of other threads does nothing but wait for those. Unlike Linux's asynchronous interfaces, that also works on
network file systems, in containers and on macOS.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from functools import partial
from typing import NamedTuple, Protocol, TypeAlias

import numba
import numpy as np
from numpy.typing import NDArray

from bench.direct.kernels.gather import UNWRITTEN, Numbers

Raw: TypeAlias = NDArray[np.uint8]


class Extents(NamedTuple):
    """Stretches of bytes in a file. One that starts at `UNWRITTEN` is not read."""

    file: str
    starts: Numbers
    sizes: Numbers


# Takes a slice of the extents, read-only memory that lasts until it returns, and the position of each of them there.
Use: TypeAlias = Callable[[slice, Raw, Numbers], None]


class ReadStep(NamedTuple):
    """Some work for a copying thread, whose read is under way and holds `n_bytes` of memory until `run` returns."""

    run: Callable[[], None]
    n_bytes: int = 0


class Storage(Protocol):
    """Gives bytes of files to any thread. `in_flight` is how many steps it needs under way at once."""

    in_flight: int

    def steps(self, extents: Extents, use: Use, waiters: Executor | None) -> Iterator[ReadStep]:
        """Steps that `use` the extents, to be run in order. Each one's read starts in `waiters` as it is yielded."""


class Staged(ABC):
    """A storage that copies extents into memory.

    Extents with at most `most_gap` bytes between them share a read, which starts at a multiple of `alignment`.
    A step makes up to `most_reads` of them, one after the other, of `step_bytes` in all unless one extent is larger.
    """

    in_flight: int
    most_gap: int
    alignment: int
    most_reads: int
    step_bytes: int

    def steps(self, extents: Extents, use: Use, waiters: Executor | None) -> Iterator[ReadStep]:
        """Without `waiters`, each step makes its read when it is run."""
        file, starts, sizes = extents
        done = 0
        while done < len(starts):
            limits = self.most_gap, self.alignment, self.most_reads, self.step_bytes
            reads, positions = _join(starts[done:], sizes[done:], *limits)
            start, stop, place = reads[-1].tolist() if len(reads) else (0, 0, 0)
            n_bytes = place + stop - start
            wait: Callable[[], Raw] = partial(self._read_all, file, reads, n_bytes)
            if waiters:
                wait = waiters.submit(wait).result
            which = slice(done, done + len(positions))
            yield ReadStep(partial(self._finish, wait, use, which, positions), n_bytes)
            done = which.stop

    def read(self, file: str, starts: Numbers | list[int], size: int) -> bytes:
        """So many bytes from each start, joined."""
        pieces: list[bytes] = []

        def keep(_: slice, raw: Raw, positions: Numbers) -> None:
            pieces.extend(raw[position : position + size].tobytes() for position in positions.tolist())

        for step in self.steps(Extents(file, np.array(starts, np.int64), np.full(len(starts), size)), keep, None):
            step.run()
        return b"".join(pieces)

    def _finish(self, wait: Callable[[], Raw], use: Use, which: slice, positions: Numbers) -> None:
        memory = wait()
        use(which, np.frombuffer(memory.data.toreadonly(), np.uint8), positions)
        self._give_back(memory)

    @abstractmethod
    def _read_all(self, file: str, reads: Numbers, n_bytes: int) -> Raw:
        """Memory that holds each read's bytes. A read is its start and stop in the file, and its place in memory."""

    def _give_back(self, memory: Raw) -> None:  # noqa: B027
        """Take back memory that `_read_all` gave. By default it is simply dropped."""


@numba.njit(cache=True)  # type: ignore[untyped-decorator]
def _join(
    starts: Numbers, sizes: Numbers, most_gap: int, alignment: int, most_reads: int, step_bytes: int
) -> tuple[Numbers, Numbers]:
    """Plan the reads of as many of the extents as fit one step, and at least one.

    Returns each read's start, stop and place in memory, and the position of each of those extents there.
    """
    reads = np.empty((most_reads, 3), np.int64)
    positions = np.empty(len(starts), np.int64)
    n_reads = start = stop = place = 0
    for index in range(len(starts)):
        if starts[index] == UNWRITTEN:
            positions[index] = UNWRITTEN
            continue
        joins = n_reads > 0 and stop <= starts[index] <= stop + most_gap
        if not joins:
            place += stop - start + (start - stop) % alignment
            start = starts[index] - starts[index] % alignment
        stop = starts[index] + sizes[index]
        if n_reads and (place + stop - start > step_bytes or (not joins and n_reads == most_reads)):
            return reads[:n_reads], positions[:index]
        if not joins:
            n_reads += 1
        reads[n_reads - 1] = start, stop, place
        positions[index] = place + starts[index] - start
    return reads[:n_reads], positions
