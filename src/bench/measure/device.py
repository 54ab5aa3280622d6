"""The finish line: a float32 tensor on the device, in the layout that was asked for. Imports only torch and NumPy."""

import time
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bench.tensors import as_tensor, csr

_BATCHES_IN_FLIGHT = 2


class Device:
    """The CPU, where work is done when its call returns."""

    def __init__(self, name: str, output: str, pin_memory: bool = False) -> None:
        self.torch_device, self.output, self.pin_memory = torch.device(name), output, pin_memory

    def transfer(self, x: Any) -> Tensor:
        """To the device as it is, so that sparse and narrow values cross the bus sparse and narrow."""
        tensor = as_tensor(x)
        if tensor.device == self.torch_device:
            return tensor
        if tensor.layout == torch.sparse_csr:
            parts = (tensor.crow_indices(), tensor.col_indices(), tensor.values())
            indptr, indices, values = map(self._copy, parts)
            return csr(indptr, indices, values, tensor.shape)
        return self._copy(tensor)

    def arrange(self, tensor: Tensor) -> Tensor:
        if tensor.dtype != torch.float32 and self.output != "asis":
            tensor = tensor.to(torch.float32)
        if self.output == "dense" and tensor.layout != torch.strided:
            return tensor.to_dense()
        if self.output == "sparse" and tensor.layout != torch.sparse_csr:
            return tensor.to_sparse_csr() if tensor.ndim == 2 else tensor.to_sparse()
        return tensor

    def _copy(self, tensor: Tensor) -> Tensor:
        if self.pin_memory and tensor.is_cpu and tensor.layout == torch.strided:
            # torch keeps pinned memory from reuse until the copy out of it has finished.
            return tensor.pin_memory().to(self.torch_device, non_blocking=True)
        return tensor.to(self.torch_device)

    def mark(self) -> Any:
        """The moment at which the work asked for so far is done."""
        return time.perf_counter()

    def seconds_between(self, starts: Sequence[Any], ends: Sequence[Any]) -> NDArray[np.float64]:
        return np.array(np.subtract(ends, starts), np.float64)

    def keep_up(self, mark: Any) -> None:
        """Stop the host from running more than a few batches ahead of the device."""

    def synchronize(self) -> None:
        """Wait for all work on the device."""


class CudaDevice(Device):
    """A GPU, where calls only queue work, so that its time must be read from events."""

    def __init__(self, name: str, output: str, pin_memory: bool) -> None:
        super().__init__(name, output, pin_memory)
        self._in_flight: deque[Any] = deque()
        torch.cuda.set_device(self.torch_device)
        torch.zeros(1, device=self.torch_device)  # Creates the context, which takes seconds.
        self.synchronize()

    def mark(self) -> Any:
        event = torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
        event.record()
        return event

    def seconds_between(self, starts: Sequence[Any], ends: Sequence[Any]) -> NDArray[np.float64]:
        return np.array([start.elapsed_time(end) / 1000 for start, end in zip(starts, ends, strict=True)])

    def keep_up(self, mark: Any) -> None:
        self._in_flight.append(mark)
        if len(self._in_flight) > _BATCHES_IN_FLIGHT:
            self._in_flight.popleft().synchronize()

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.torch_device)


def open_device(name: str, output: str, pin_memory: bool) -> Device:
    return Device(name, output) if name == "cpu" else CudaDevice(name, output, pin_memory)
