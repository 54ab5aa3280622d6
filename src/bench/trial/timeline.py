"""When each batch of the window was done, and where its time went, by the device's own clock."""

from array import array
from collections import deque

import numpy as np
from numpy.typing import NDArray

from bench.delivery.blocking import Times
from bench.delivery.buffers import BATCHES_IN_FLIGHT
from bench.delivery.device import Device, Mark

COLUMNS = ("ends", "fetch", "transfer", "densify", "step")


class Timeline:
    """Time starts when it is made. On the CPU, marks are seconds already."""

    def __init__(self, device: Device) -> None:
        self._device, self._start = device, device.mark()
        self._seconds = array("d")

    def add(self, times: Times, stepped: Mark, paused: float) -> None:
        """`paused` is the time that has been spent off the clock so far."""
        fetch, pinning, began, copied, arrived, finished = times
        end = stepped - self._start - paused
        self._seconds.fromlist([end, fetch, pinning + copied - began, finished - arrived, stepped - finished])

    def columns(self) -> dict[str, NDArray[np.float64]]:
        """Seconds for each batch, under the names that a `Record` has for them. The device must be idle."""
        return dict(zip(COLUMNS, np.array(self._seconds).reshape(-1, len(COLUMNS)).T, strict=True))


class EventTimeline(Timeline):
    """On a GPU, marks are events. Each batch's are read and dropped as soon as delivery has waited for them."""

    def __init__(self, device: Device) -> None:
        super().__init__(device)
        self._unread: deque[tuple[Times, Mark, float]] = deque()
        self._previous, self._elapsed = self._start, 0.0

    def add(self, times: Times, stepped: Mark, paused: float) -> None:
        self._unread.append((times, stepped, paused))
        if len(self._unread) > BATCHES_IN_FLIGHT + 1:  # A batch's step comes after the mark that delivery waits for.
            self._read_oldest()

    def columns(self) -> dict[str, NDArray[np.float64]]:
        while self._unread:
            self._read_oldest()
        return super().columns()

    def _read_oldest(self) -> None:
        (fetch, pinning, began, copied, arrived, finished), stepped, paused = self._unread.popleft()
        between = self._device.seconds_between
        # Lap by lap, because CUDA gives times in float32, which is too coarse for a long window.
        self._elapsed += between(self._previous, stepped)
        self._previous = stepped
        transfer, densify = pinning + between(began, copied), between(arrived, finished)
        self._seconds.fromlist([self._elapsed - paused, fetch, transfer, densify, between(finished, stepped)])


def start_timeline(device: Device) -> Timeline:
    return EventTimeline(device) if device.queues_work else Timeline(device)
