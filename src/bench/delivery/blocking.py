"""The plain way to the device, as in `x.to(device)`: the consumer fetches each batch and waits for its copy."""

import time
from collections import deque
from collections.abc import Generator, Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from bench.contracts import Batch
from bench.delivery.buffers import BATCHES_IN_FLIGHT
from bench.delivery.device import Device, Mark
from bench.delivery.finish import Finish
from bench.delivery.tensors import Array, as_array, as_tensor, parts_of, with_parts

# Seconds in the loader, and in filling a pinned buffer. Then the marks at which the copy began and ended, and those
# at which widening and densifying began and ended. It is a plain tuple because the timed loop makes one for each batch.
type Times = tuple[float, float, Mark, Mark, Mark, Mark]


@dataclass(slots=True)
class Delivered:
    """A batch as the model gets it: work that is queued on the current stream from now on may use its tensors."""

    x: Tensor
    labels: Tensor | None
    extras: dict[str, Tensor]
    rows: Any  # This and the next are as the loader gave them.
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
        All that has been copied to the device.
    """

    def __init__(self, device: Device, finish: Finish, *, with_labels: bool) -> None:
        self.device, self.finish, self._with_labels = device, finish, with_labels
        self.look_ahead, self.is_ahead = True, False
        self.passed_through, self.copied_bytes = False, 0
        # For each of the latest batches, when it will be finished, and the host memory that its copy reads until then.
        self._in_flight: deque[tuple[Mark, list[Tensor]]] = deque()

    def deliver(self, batches: Iterable[Batch]) -> Generator[Delivered]:
        clock, mark, finish, queues_work = (
            time.perf_counter,
            self.device.mark,
            self.finish.apply,
            self.device.queues_work,
        )
        asked = clock()
        for batch in batches:
            began = fetched = clock()
            if queues_work:
                self._keep_up()
                began = mark()
            labels = as_tensor(self._copy(batch.labels)) if self._with_labels and batch.labels is not None else None
            arrays = {name: self._copy(array) for name, array in batch.extras.items()} if batch.extras else {}
            given = as_array(batch.x)
            self.passed_through = self._is_there(given)
            array = given if self.passed_through else self._copy(given)
            copied = mark()
            x = finish(array)
            extras = {name: finish(array) for name, array in arrays.items()} if arrays else {}
            finished = mark()
            if queues_work:
                self._in_flight.append((finished, []))
            times = fetched - asked, 0.0, began, copied, copied, finished
            yield Delivered(x, labels, extras, batch.rows, batch.labels, times)
            asked = clock()

    def _copy(self, x: Any) -> Array:
        array = as_array(x)
        if self._is_there(array):
            return array
        parts = parts_of(array)
        self.copied_bytes += sum(part.nbytes for part in parts)
        return with_parts(array, (part.to(self.device.torch_device) for part in parts))

    def _is_there(self, array: Array) -> bool:
        return (array if isinstance(array, Tensor) else array.values).device == self.device.torch_device

    def _keep_up(self) -> None:
        """Keep batches from piling up on a GPU that is slower than its loader, and let go of memory that was copied."""
        if len(self._in_flight) >= BATCHES_IN_FLIGHT:
            finished, _ = self._in_flight[0]
            finished.synchronize()
            self._in_flight.popleft()
