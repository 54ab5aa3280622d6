"""From filled host memory to float32 tensors on the device."""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from bench.contracts import Batch
from bench.tensors import csr

_COPIES_IN_FLIGHT = 2


class Staged(NamedTuple):
    """A batch on the host. `arrays` has `values`, with `indices` and `indptr` if it is sparse, and any `labels`."""

    rows: NDArray[np.int64]
    arrays: dict[str, NDArray[Any]]


class Transfer:
    """To a device that needs no streams: the CPU, where batches are views of the buffer."""

    pinned = False
    widens = False  # Whether values stay as narrow as they are stored until they are on the device.

    def __init__(self, device: torch.device, n_vars: int, dense: bool) -> None:
        self._device, self._n_vars, self._dense = device, n_vars, dense

    def deliver(self, batches: Iterable[Staged]) -> Iterator[Batch]:
        for rows, arrays in batches:
            yield self._finish(rows, {name: torch.from_numpy(own).to(self._device) for name, own in arrays.items()})

    def _finish(self, rows: NDArray[np.int64], tensors: dict[str, torch.Tensor]) -> Batch:
        values, shape = tensors["values"].to(torch.float32), (len(rows), self._n_vars)
        if "indptr" not in tensors:
            return Batch(values.view(shape), rows, tensors.get("labels"))
        x = csr(tensors["indptr"], tensors["indices"], values, shape)
        return Batch(x.to_dense() if self._dense else x, rows, tensors.get("labels"))


class CudaTransfer(Transfer):
    """Copies each batch on a stream of its own, while the one before it is being used."""

    pinned = widens = True

    def deliver(self, batches: Iterable[Staged]) -> Iterator[Batch]:
        side: Any = torch.cuda.Stream(self._device)  # type: ignore[no-untyped-call]
        copying: deque[tuple[Any, Staged]] = deque()  # Holding a batch keeps its buffer from being used again.
        previous = None
        try:
            for staged in batches:
                with torch.cuda.stream(side):
                    tensors = {
                        name: torch.from_numpy(own).pin_memory().to(self._device, non_blocking=True)
                        for name, own in staged.arrays.items()
                    }
                copying.append((side.record_event(), staged))
                current = staged.rows, tensors, copying[-1][0]
                while copying and (len(copying) > _COPIES_IN_FLIGHT or copying[0][0].query()):
                    copying[0][0].synchronize()
                    copying.popleft()
                if previous:
                    yield self._hand_over(*previous)
                previous = current
            if previous:
                yield self._hand_over(*previous)
        finally:
            side.synchronize()

    def _hand_over(self, rows: NDArray[np.int64], tensors: dict[str, torch.Tensor], copied: Any) -> Batch:
        stream = torch.cuda.current_stream(self._device)
        stream.wait_event(copied)
        for tensor in tensors.values():
            tensor.record_stream(stream)  # Or the side stream could reuse its memory while this one still reads it.
        return self._finish(rows, tensors)
