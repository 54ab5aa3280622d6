"""The plain way to the device, as in `x.to(device)`: the consumer fetches each batch and waits for its copy."""

import time
from collections import deque
from collections.abc import Generator, Iterable
from dataclasses import dataclass
from typing import Any, TypeAlias

from torch import Tensor

from bench.cells.batch import Batch
from bench.delivery.device import Device, Mark
from bench.delivery.finish import Finish
from bench.delivery.pool import BATCHES_IN_FLIGHT
from bench.delivery.tensors import Array, as_array, as_tensor, parts_of, with_parts

# (fetch_seconds, pin_seconds, copy_began, copy_ended, finish_began, finish_ended). The first two are the time in the
# loader and in filling a pinned buffer. The others are marks on the device, where finishing is widening and densifying.
# It is a plain tuple because the timed loop makes one for each batch.
Times: TypeAlias = tuple[float, float, Mark, Mark, Mark, Mark]


@dataclass(slots=True)
class Delivered:
    """A batch as the model gets it. Work that is queued on the current stream from now on may use its tensors.

    `x`, `labels` and `extras` are on the device. `rows` and `given_labels` are as the loader gave them.
    """

    x: Tensor
    labels: Tensor | None
    extras: dict[str, Tensor]
    rows: Any
    given_labels: Any
    times: Times


class Delivery:
    """Brings one loader's batches to a device. Sparse and narrow values cross as they are, and are widened there.

    Attributes
    ----------
    look_ahead
        Whether the next batch may be fetched before the consumer asks for it. Only `OverlappedDelivery` does so.
    is_ahead
        Whether such a fetch has begun.
    passed_through
        Whether the loader had put the latest batch on the device itself.
    copied_bytes
        The bytes that have been copied to the device so far.
    """

    def __init__(self, device: Device, finish: Finish, *, with_labels: bool) -> None:
        self.device = device
        self.finish = finish
        self._with_labels = with_labels
        self.look_ahead = True
        self.is_ahead = False
        self.passed_through = False
        self.copied_bytes = 0
        # For each of the latest batches, when it will be finished, and the host memory that its copy reads until then.
        self._in_flight: deque[tuple[Mark, list[Tensor]]] = deque()

    def deliver(self, batches: Iterable[Batch]) -> Generator[Delivered]:
        """Yield each batch on the device, with the times of its way there."""
        # Looked up once, since the loop below is timed.
        clock = time.perf_counter
        mark = self.device.mark
        finish, finish_extra = self.finish.apply, self.finish.apply_to_extra
        queues_work = self.device.queues_work

        asked = clock()
        for batch in batches:
            copy_began = fetched = clock()
            if queues_work:
                self._wait_for_oldest()
                copy_began = mark()
            labels = None
            if self._with_labels and batch.labels is not None:
                labels = as_tensor(self._copy(batch.labels))
            copied_extras = {name: self._copy(array) for name, array in batch.extras.items()} if batch.extras else {}
            given = as_array(batch.x)
            self.passed_through = self._is_on_device(given)
            copied_x = given if self.passed_through else self._copy(given)
            copy_ended = mark()
            x = finish(copied_x)
            extras = {name: finish_extra(name, array) for name, array in copied_extras.items()} if copied_extras else {}
            finish_ended = mark()
            if queues_work:
                self._in_flight.append((finish_ended, []))
            # Nothing is pinned, and finishing begins where the copy ends.
            times = (fetched - asked, 0.0, copy_began, copy_ended, copy_ended, finish_ended)
            yield Delivered(x, labels, extras, batch.rows, batch.labels, times)
            asked = clock()

    def _copy(self, x: Any) -> Array:
        """The array on the device, after a blocking copy if it was not there."""
        array = as_array(x)
        if self._is_on_device(array):
            return array
        parts = parts_of(array)
        self.copied_bytes += sum(part.nbytes for part in parts)
        return with_parts(array, (part.to(self.device.torch_device) for part in parts))

    def _is_on_device(self, array: Array) -> bool:
        tensor = array if isinstance(array, Tensor) else array.values
        return tensor.device == self.device.torch_device

    def _wait_for_oldest(self) -> None:
        """If enough batches are in flight, wait until the oldest is finished, and let go of its host memory.

        This keeps batches from piling up on a GPU that is slower than its loader.
        """
        if len(self._in_flight) >= BATCHES_IN_FLIGHT:
            finish_ended, _ = self._in_flight[0]
            self.device.wait_for(finish_ended)
            self._in_flight.popleft()
