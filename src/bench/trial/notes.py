"""What the timed loop notes, as cheaply as it can: each batch's times, its row numbers, and a sample of its values.

Times are by the device's own clock. Taking the sample only queues a few small copies on the consumer's stream. So it
sees what a model would see at that point, and nothing waits for the device until the values are read, after the trial.
"""

import math
from array import array
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bench.delivery.device import Device, Mark
from bench.delivery.pool import BATCHES_IN_FLIGHT
from bench.delivery.tensors import as_numpy, parts_of
from bench.delivery.transfer import Times
from bench.metrics.record import Sampled

COLUMNS = ("ends", "fetch", "transfer", "densify", "step")
# NumPy asks for huge pages at this size. With small ones, page faults would triple the cost of the loop.
_CHUNK = 2**22
_ROWS_PER_BATCH = 64
_STRETCHES, _LEAST_STRETCH_VALUES = 8, 4096

type _Row = tuple[int, NDArray[np.integer], NDArray[Any]]  # Its position in the batch, its columns and its values.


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


class Numbers:
    """Integers in large chunks, so that appending never moves those that are already there."""

    def __init__(self) -> None:
        self.length = 0
        self._full: list[NDArray[np.int64]] = []
        self._chunk = np.empty(0, np.int64)
        self._used = 0
        self._capacity = 0

    def append(self, numbers: Any) -> int:
        """Copy the numbers to the log, and return their count.

        They cannot just be kept: the loader may reuse its buffer, and a worker's tensor holds a file open.
        """
        if type(numbers) is not np.ndarray:
            numbers = as_numpy(numbers)
        count = len(numbers)
        start, stop = self._used, self._used + count
        if stop > self._capacity:
            self._full.append(self._chunk[:start])
            self._capacity = max(_CHUNK, count)
            self._chunk = np.empty(self._capacity, np.int64)
            start, stop = 0, count
        self._chunk[start:stop] = numbers
        self._used = stop
        self.length += count
        return count

    def latest(self, count: int) -> NDArray[np.int64]:
        """A copy of what the latest call of `append` was given."""
        return self._chunk[self._used - count : self._used].copy()

    def drain(self) -> NDArray[np.int64]:
        """All the numbers as one array. Each chunk is freed as it is copied, so the log cannot be used afterwards."""
        whole = np.empty(self.length, np.int64)
        stop = self.length
        self._full.append(self._chunk[: self._used])
        while self._full:
            chunk = self._full.pop()
            whole[stop - len(chunk) : stop] = chunk
            stop -= len(chunk)
        return whole


class _Taken(NamedTuple):
    """What was copied from one batch, the batch's row numbers, and its number of columns."""

    copy: "_Dense | _Sparse | _Whole"
    rows: NDArray[np.int64]
    width: int


class Sample:
    """Collects some rows from each batch that it is given, for one of a loader's arrays."""

    def __init__(self) -> None:
        self._taken: list[_Taken] = []

    def add(self, x: Tensor, rows: NDArray[np.int64]) -> int:
        """Copy rows from all over the batch, its first and last among them. Returns the host's bytes that they take."""
        copy: _Dense | _Sparse | _Whole
        if x.layout == torch.strided:
            copy = _Dense(x)
        elif x.layout == torch.sparse_csr:
            copy = _Sparse(x)
        else:
            copy = _Whole(x)
        self._taken.append(_Taken(copy, rows, width=x.shape[1:].numel()))
        return copy.nbytes if x.is_cpu else 0

    def read(self) -> Sampled:
        """Bring all that was copied to the host. This waits for the device."""
        numbers: list[int] = []
        where = [np.empty((2, 0), np.int64)]
        values = [np.empty(0, np.float32)]
        for taken in self._taken:
            for position, row_columns, row_values in taken.copy.rows():
                if position < len(taken.rows):  # The audit names a batch with too few row numbers by itself.
                    where.append(np.stack([np.full(len(row_columns), len(numbers)), row_columns]))
                    values.append(row_values.astype(np.float32))
                    numbers.append(taken.rows[position])
        widths = np.array([taken.width for taken in self._taken])
        return Sampled(np.array(numbers, np.int64), np.concatenate(where, axis=1), np.concatenate(values), widths)


class _Dense:
    """A copy of evenly spaced rows. Slices pick them, since a tensor of positions would have to cross the bus first."""

    def __init__(self, x: Tensor) -> None:
        last = x.shape[0] - 1
        step = max(1, math.ceil(last / (_ROWS_PER_BATCH - 1)))
        self._positions = [*range(0, last, step), last] if x.shape[0] else []
        self._copy = torch.cat([x[0:last:step], x[last:]])
        self.nbytes = self._copy.nbytes

    def rows(self) -> Iterator[_Row]:
        for position, item in zip(self._positions, self._copy.numpy(force=True), strict=True):
            columns = np.flatnonzero(item)
            yield position, columns, item.ravel()[columns]


class _Sparse:
    """A copy of evenly spaced stretches of a CSR batch's values. Its rows are those that lie wholly within one.

    Rows cannot be chosen beforehand: only the device knows where each starts, and asking would wait for it.
    """

    def __init__(self, x: Tensor) -> None:
        indices, values = x.col_indices(), x.values()
        values_per_row = len(values) / max(1, x.shape[0])
        self._length = max(_LEAST_STRETCH_VALUES, round(values_per_row * _ROWS_PER_BATCH / _STRETCHES))
        if self._length * _STRETCHES >= len(values):  # The batch is small, so one stretch takes all of it.
            self._length = len(values)
            self._starts = [0]
        else:
            self._starts = np.linspace(0, len(values) - self._length, _STRETCHES, dtype=int).tolist()
        self._indptr = x.crow_indices().clone()
        self._indices = torch.stack([indices[start : start + self._length] for start in self._starts])
        self._values = torch.stack([values[start : start + self._length] for start in self._starts])
        self.nbytes = self._indptr.nbytes + self._indices.nbytes + self._values.nbytes

    def rows(self) -> Iterator[_Row]:
        indptr, indices, values = (part.numpy(force=True) for part in (self._indptr, self._indices, self._values))
        for stretch, start in enumerate(self._starts):
            edges = indptr - start
            whole_rows = np.flatnonzero((edges[:-1] >= 0) & (edges[1:] <= self._length))
            count = min(len(whole_rows), _ROWS_PER_BATCH // len(self._starts))
            evenly_spaced = np.linspace(0, len(whole_rows) - 1, count, dtype=int)
            for position in whole_rows[evenly_spaced].tolist():
                span = slice(edges[position], edges[position + 1])
                yield position, indices[stretch, span], values[stretch, span]


class _Whole:
    """A copy of a whole batch, for COO and the other sparse layouts in which a row's values may lie anywhere."""

    def __init__(self, x: Tensor) -> None:
        self._copy = x.clone()
        self.nbytes = sum(part.nbytes for part in parts_of(self._copy))

    def rows(self) -> Iterator[_Row]:
        return _Dense(self._copy.to_dense()).rows()
