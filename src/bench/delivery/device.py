"""A device's clock. On the CPU, work is done when its call returns. On a GPU, a call only queues it."""

import time
from collections.abc import Callable
from typing import Any, TypeAlias

import torch

Mark: TypeAlias = Any  # A moment on a device: seconds on the CPU, and an event on a GPU.

_CALIBRATION_CYCLES, _CALIBRATION_ROUNDS = 10**8, 4
_BYTES, _ROUNDS = 2**28, 5


class Device:
    """The CPU, and the base class of `CudaDevice`.

    `mark()` gives the moment at which the work that this thread has asked for so far is done.
    """

    queues_work = False

    def __init__(self, torch_device: torch.device) -> None:
        self.torch_device = torch_device
        self.mark: Callable[[], Mark] = time.perf_counter

    def seconds_between(self, start: Mark, end: Mark) -> float:
        """The time from one mark to another. The device must have reached both."""
        seconds: float = end - start
        return seconds

    def wait_for(self, mark: Mark) -> None:
        """Sleep until the device has reached a mark."""

    def synchronize(self) -> None:
        """Wait for all work on the device."""

    def idle_step(self, seconds: float) -> Callable[[], None]:
        """A function that holds up the consumer for so long, and leaves the GIL and the CPUs to the loader."""
        return lambda: time.sleep(seconds)


class CudaDevice(Device):
    """A GPU. Its marks are events on the current stream."""

    queues_work = True

    def __init__(self, torch_device: torch.device) -> None:
        super().__init__(torch_device)
        self.mark = self._record_event

    def _record_event(self) -> Mark:
        # Without `blocking`, a wait for the event spins on a core that the loader's readers need.
        event: Any = torch.cuda.Event(enable_timing=True, blocking=True)  # type: ignore[no-untyped-call]
        event.record(torch.cuda.current_stream(self.torch_device))
        return event

    def seconds_between(self, start: Mark, end: Mark) -> float:
        return float(start.elapsed_time(end)) / 1000

    def wait_for(self, mark: Mark) -> None:
        mark.synchronize()

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.torch_device)

    def idle_step(self, seconds: float) -> Callable[[], None]:
        """A function that queues a kernel which spins for so long on the consumer's stream, and waits for no other."""
        spin: Any = torch.cuda._sleep  # Private, but torch has nothing else that only takes time. It counts cycles.
        for _ in range(_CALIBRATION_ROUNDS):  # The last round counts: an idle GPU first has to raise its clock rate.
            start = self.mark()
            spin(_CALIBRATION_CYCLES)
            end = self.mark()
        self.wait_for(end)
        cycles = round(_CALIBRATION_CYCLES * seconds / self.seconds_between(start, end))
        return lambda: spin(cycles)


def device_named(name: str | torch.device) -> Device:
    """The `Device` for a name such as "cpu" or "cuda:1". A bare "cuda" means the current GPU."""
    device = torch.device(name)
    # Spell it as tensors do, so that the two compare equal: a GPU always with its number, and the CPU never.
    if device.type == "cuda":
        index = torch.cuda.current_device() if device.index is None else device.index
        return CudaDevice(torch.device("cuda", index))
    return Device(torch.device("cpu") if device.type == "cpu" else device)


def time_copies(device_name: str) -> float:
    """The bus's speed in bytes a second: the best of a few large copies from pinned memory to the GPU."""
    device = device_named(device_name)
    torch.cuda.set_device(device.torch_device)  # Or pinning would start a context on GPU 0.
    source = torch.empty(_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True).fill_(1)
    target = source.to(device.torch_device)
    seconds = []
    for _ in range(_ROUNDS):
        start = device.mark()
        target.copy_(source, non_blocking=True)
        end = device.mark()
        device.wait_for(end)
        seconds.append(device.seconds_between(start, end))
    return _BYTES / min(seconds)
