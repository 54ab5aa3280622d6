"""Add up where a training loop's time goes: to waiting for a batch, or to the work on it."""

import sys
import time
from collections import deque
from typing import Any, TypeAlias

BUSY_WAIT_SHARE = 0.05  # A model that waits no more than this counts as kept busy.

Mark: TypeAlias = Any  # A moment: seconds on the host, and an event on a GPU.


class Tally:
    """The sums for one pass over a loader, by the host's clock."""

    def __init__(self) -> None:
        self.samples = 0
        self.seconds = 0.0
        self.wait_seconds = 0.0

    def mark(self) -> Mark:
        return time.perf_counter()

    def add(self, asked: Mark, given: Mark, used: Mark, samples: int) -> None:
        """Note a batch, with the moments at which the loop asked for it, was given it, and had used it."""
        self.samples += samples
        self.seconds += used - asked
        self.wait_seconds += given - asked

    def settle(self) -> None:
        """Bring the sums up to date."""


class CudaTally(Tally):
    """The same by a GPU's clock.

    A GPU reaches a mark only once it has done the work that was queued before. So the time from `asked` to `given`
    is only that part of the wait in which it had nothing left to do.
    """

    def __init__(self, cuda: Any, gpu: int) -> None:
        super().__init__()
        self._cuda = cuda
        self._stream = cuda.current_stream(gpu)
        self._unread: deque[tuple[Mark, Mark, Mark, int]] = deque()
        self._spare: list[Mark] = []

    def mark(self) -> Mark:
        event = self._spare.pop() if self._spare else self._cuda.Event(enable_timing=True, blocking=True)
        event.record(self._stream)
        return event

    def add(self, asked: Mark, given: Mark, used: Mark, samples: int) -> None:
        while self._unread and self._unread[0][2].query():
            self._read_oldest()
        self._unread.append((asked, given, used, samples))

    def settle(self) -> None:
        if self._unread:
            self._unread[-1][2].synchronize()
        while self._unread:
            self._read_oldest()

    def _read_oldest(self) -> None:
        asked, given, used, samples = self._unread.popleft()
        super().add(0, asked.elapsed_time(given) / 1000, asked.elapsed_time(used) / 1000, samples)
        self._spare += asked, given  # `used` is still the next batch's `asked`.


def start_tally() -> Tally:
    """A tally for the GPU on which this process holds the most memory, or for the host if it holds none.

    The current GPU would not do: a script may use "cuda:1" without making it current, and an event would then open a
    context on GPU 0.
    """
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        return Tally()
    held = [torch.cuda.memory_allocated(gpu) for gpu in range(torch.cuda.device_count())]
    return CudaTally(torch.cuda, held.index(max(held))) if any(held) else Tally()
