"""When each batch of the window was done, and where its time went, by the device's own clock."""

from array import array
from collections import deque

import numpy as np
from numpy.typing import NDArray

from bench.delivery.blocking import Times
from bench.delivery.device import Device, Mark
from bench.delivery.pool import BATCHES_IN_FLIGHT

COLUMNS = ("ends", "fetch", "transfer", "densify", "step")


class Timeline:
    """The `COLUMNS` of each batch, counted from when the timeline was made. On the CPU, marks are seconds already."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._start = device.mark()
        self._seconds = array("d")

    def add(self, times: Times, stepped: Mark, paused: float) -> None:
        """Note a batch. `stepped` marks the end of its step, and `paused` is the time spent off the clock so far."""
        fetch, pin, copy_began, copy_ended, finish_began, finish_ended = times
        end = stepped - self._start - paused
        transfer = pin + copy_ended - copy_began
        self._seconds.fromlist([end, fetch, transfer, finish_ended - finish_began, stepped - finish_ended])

    def columns(self) -> dict[str, NDArray[np.float64]]:
        """Seconds for each batch, under the names that a `Record` has for them. The device must be idle."""
        return dict(zip(COLUMNS, np.array(self._seconds).reshape(-1, len(COLUMNS)).T, strict=True))


class EventTimeline(Timeline):
    """A timeline for a GPU. Each batch's events are read and dropped as soon as delivery has waited for them."""

    def __init__(self, device: Device) -> None:
        super().__init__(device)
        self._unread: deque[tuple[Times, Mark, float]] = deque()
        self._previous_end = self._start
        self._elapsed = 0.0

    def add(self, times: Times, stepped: Mark, paused: float) -> None:
        self._unread.append((times, stepped, paused))
        if len(self._unread) > BATCHES_IN_FLIGHT + 1:  # A batch's step comes after the mark that delivery waits for.
            self._read_oldest()

    def columns(self) -> dict[str, NDArray[np.float64]]:
        while self._unread:
            self._read_oldest()
        return super().columns()

    def _read_oldest(self) -> None:
        times, stepped, paused = self._unread.popleft()
        fetch, pin, copy_began, copy_ended, finish_began, finish_ended = times
        between = self._device.seconds_between
        # Summed batch by batch, because CUDA gives times in float32, which is too coarse for a long window.
        self._elapsed += between(self._previous_end, stepped)
        self._previous_end = stepped
        transfer = pin + between(copy_began, copy_ended)
        densify = between(finish_began, finish_ended)
        step = between(finish_ended, stepped)
        self._seconds.fromlist([self._elapsed - paused, fetch, transfer, densify, step])


def start_timeline(device: Device) -> Timeline:
    """A timeline that suits the device, and starts now."""
    return EventTimeline(device) if device.queues_work else Timeline(device)
