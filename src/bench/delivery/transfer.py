"""The two ways to a device.

`Delivery` is the plain one, as in `x.to(device)`: the consumer fetches each batch and waits for its copy.
`OverlappedDelivery` is the fast way to a GPU: while the consumer uses one batch, a thread fetches the next and starts
its copy.

thread         fetch 2, pin 2          fetch 3, pin 3
side stream                  copy 2                  copy 3
consumer       finish 1, step 1        finish 2, step 2
"""

import time
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bench.cells.batch import Batch
from bench.delivery.device import Device, Mark
from bench.delivery.finish import Finish
from bench.delivery.pool import BATCHES_IN_FLIGHT, Pool, aligned, is_collecting
from bench.delivery.tensors import Array, as_array, as_numpy, as_tensor, parts_of, with_parts

# (fetch_seconds, pin_seconds, copy_began, copy_ended, finish_began, finish_ended). The first two are the time in the
# loader and in filling a pinned buffer. The others are marks on the device, where finishing is widening and densifying.
# It is a plain tuple because the timed loop makes one for each batch.
Times: TypeAlias = tuple[float, float, Mark, Mark, Mark, Mark]
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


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


@dataclass(slots=True)
class _Sent:
    """A batch whose copy from the tensors `on_host` to those `on_device` has been queued on the side stream."""

    x: Array
    labels: Array | None
    extras: dict[str, Array]
    rows: Any
    given_labels: Any
    on_host: list[Tensor]
    on_device: list[Tensor]
    uses_loaders_memory: bool  # Whether the loader had put any of the arrays on the device itself.
    fetch_seconds: float
    pin_seconds: float
    copy_began: Mark
    copy_ended: Mark


class OverlappedDelivery(Delivery):
    """Copies each batch from pinned memory on a side stream, one batch ahead of the consumer.

    What a loader has pinned itself is copied from where it lies, and held until the copy is done.
    """

    def __init__(self, device: Device, finish: Finish, *, with_labels: bool, fresh_batches: bool) -> None:
        super().__init__(device, finish, with_labels=with_labels)
        self._fresh_batches = fresh_batches
        self._side: Any = torch.cuda.Stream(device.torch_device)  # type: ignore[no-untyped-call]
        self._pool = Pool(pinned_for=str(device.torch_device))

    def deliver(self, batches: Iterable[Batch]) -> Generator[Delivered]:
        """Yield each batch on the device. Closing the generator waits until its thread has left the loader's code."""
        iterator = iter(batches)
        # Each thread has a current GPU of its own. A new one starts on GPU 0, which the loader's code would then use.
        thread = ThreadPoolExecutor(
            max_workers=1,
            thread_name_prefix="delivery",
            initializer=torch.cuda.set_device,
            initargs=(self.device.torch_device,),
        )
        try:
            sent = self._send(iterator)  # There is nothing to overlap yet, so a loader starts its workers from here.
            while sent:
                self._wait_for_oldest()
                # A loader may write its next batch over its own memory on the device, once this one's work is queued.
                self.is_ahead = self.look_ahead and (self._fresh_batches or not sent.uses_loaders_memory)
                following = thread.submit(self._send, iterator) if self.is_ahead else None
                yield self._hand_over(sent)
                sent = following.result() if following else self._send(iterator)
        finally:
            self.is_ahead = False
            if not is_collecting():
                thread.shutdown()
            self._side.synchronize()  # The loader and its pinned memory may be gone after this.

    def _send(self, batches: Iterator[Batch]) -> _Sent | None:
        """Fetch the next batch, pin it and queue its copy. Returns None at the end of the epoch."""
        asked = time.perf_counter()
        if (batch := next(batches, None)) is None:
            return None
        fetched = time.perf_counter()
        given = as_array(batch.x)
        given_labels = as_array(batch.labels) if self._with_labels and batch.labels is not None else None
        given_extras = {name: as_array(array) for name, array in (batch.extras or {}).items()}
        arrays = [given, *given_extras.values()]
        if given_labels is not None:
            arrays.append(given_labels)
        to_copy = [array for array in arrays if not self._is_on_device(array)]

        # Asking whether memory is pinned, and leaving a stream, would each open a context on the current GPU.
        with torch.cuda.device(self.device.torch_device):
            on_host = self._pinned([part for array in to_copy for part in parts_of(array)])
            pinned = time.perf_counter()
            with torch.cuda.stream(self._side):
                copy_began = self.device.mark()
                on_device = [part.to(self.device.torch_device, non_blocking=True) for part in on_host]
                copy_ended = self.device.mark()
        self.passed_through = self._is_on_device(given)
        self.copied_bytes += sum(part.nbytes for part in on_host)

        parts = iter(on_device)
        moved = [array if self._is_on_device(array) else with_parts(array, parts) for array in arrays]
        labels = None if given_labels is None else moved.pop()
        return _Sent(
            x=moved[0],
            labels=labels,
            extras=dict(zip(given_extras, moved[1:], strict=True)),
            # Copies, since the loader may fill the same arrays for its next batch before the consumer reads these.
            rows=as_numpy(batch.rows).copy(),
            given_labels=None if batch.labels is None else as_numpy(batch.labels).copy(),
            on_host=on_host,
            on_device=on_device,
            uses_loaders_memory=len(to_copy) < len(arrays),
            fetch_seconds=fetched - asked,
            pin_seconds=pinned - fetched,
            copy_began=copy_began,
            copy_ended=copy_ended,
        )

    def _pinned(self, parts: list[Tensor]) -> list[Tensor]:
        """Each part as it is if the GPU can read it by itself, and otherwise its copy in a buffer of the pool."""
        to_pin = [index for index, part in enumerate(parts) if not (part.is_contiguous() and part.is_pinned())]
        if n_bytes := sum(aligned(parts[index].nbytes) for index in to_pin):
            buffer = torch.from_numpy(self._pool.take(n_bytes))
            start = 0
            for index in to_pin:
                part = parts[index]
                parts[index] = buffer[start : start + part.nbytes].view(part.dtype).view(part.shape)
                # torch's copy would take its whole team of threads from the loader. Its own pinning thread uses one.
                np.copyto(_bits(parts[index]), _bits(part))
                start += aligned(part.nbytes)
        return parts

    def _hand_over(self, sent: _Sent) -> Delivered:
        """Make the consumer's stream wait for the batch's copy, and queue its widening and densifying there."""
        stream = torch.cuda.current_stream(self.device.torch_device)
        stream.wait_event(sent.copy_ended)
        for part in sent.on_device:
            part.record_stream(stream)  # Or the side stream could reuse its memory while this one still reads it.
        finish_began = self.device.mark()
        x = self.finish.apply(sent.x)
        extras = {name: self.finish.apply_to_extra(name, array) for name, array in sent.extras.items()}
        finish_ended = self.device.mark()
        self._in_flight.append((finish_ended, sent.on_host))
        labels = None if sent.labels is None else as_tensor(sent.labels)
        times = (sent.fetch_seconds, sent.pin_seconds, sent.copy_began, sent.copy_ended, finish_began, finish_ended)
        return Delivered(x, labels, extras, sent.rows, sent.given_labels, times)


def _bits(tensor: Tensor) -> NDArray[Any]:
    """A view for NumPy, which lacks some of torch's dtypes."""
    return tensor.detach().view(_INTEGERS.get(tensor.element_size(), tensor.dtype)).numpy()
