"""The training step that follows each batch, and the model's limit, which is that step's rate alone."""

import time
import zlib
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import cycle

import torch
from torch import Tensor

from bench.cells.batch import Batch
from bench.cells.errors import InputError
from bench.contracts import Step
from bench.delivery.device import Device, Mark
from bench.delivery.pool import BATCHES_IN_FLIGHT
from bench.delivery.tensors import Csr, as_csr, as_tensor, parts_of
from bench.delivery.transfer import Delivered
from bench.system.user_code import UserCall, UserCodeFailed

_LEAST_STEPS = 3


def make_step(model: UserCall | None, step_ms: float, n_genes: int, n_classes: int, device: Device) -> Step | None:
    """A step that trains `model` on a batch and then idles for `step_ms`, or None if neither is asked for."""
    if not model and not step_ms:
        return None
    train = _training_step(model, n_genes, n_classes, device) if model else None
    idle = device.idle_step(step_ms / 1000) if step_ms else None

    def step(batch: Batch) -> None:
        if train:
            train(batch)
        if idle:
            idle()

    return step


def _training_step(model: UserCall, n_genes: int, n_classes: int, device: Device) -> Step:
    users_step = model.call(n_genes=n_genes, n_classes=n_classes, device=device.torch_device)
    if not callable(users_step):
        raise InputError(f"{model.name} returned {type(users_step).__name__}. It should return a function step(batch).")

    def train(batch: Batch) -> None:
        if batch.labels is not None:
            batch.labels = batch.labels.long()  # Libraries keep codes as narrow as they can.
        try:
            users_step(batch)
        except Exception as error:
            raise UserCodeFailed.of(f"The step from {model.name}", error) from error

    return train


def resident_copy(batch: Delivered, n_rows: int) -> Batch:
    """The batch's first rows, in memory of their own, since the loader may use its buffers again."""
    whole = Batch(batch.x, batch.rows[:n_rows], batch.labels, batch.extras)
    return _mapped(whole, lambda tensor: _first_rows(tensor, n_rows))


def measure_limit(
    step: Step, batches: Sequence[Batch], device: Device, seconds: float, on_step: Callable[[], None]
) -> float:
    """Take steps on these batches in turn for about `seconds`, and return the samples a second."""
    # Its step is also the warm-up, in which a model may compile itself anew for a size that it has not seen.
    writes_in_place = _writes_in_place(step, batches[0])
    queued: deque[tuple[Mark, Mark]] = deque()

    def seconds_of_oldest() -> float:
        began, ended = queued.popleft()
        device.wait_for(ended)
        return device.seconds_between(began, ended)

    n_rows, spent = 0, 0.0
    deadline = time.perf_counter() + seconds
    for n_steps, batch in enumerate(cycle(batches), 1):
        given = _mapped(batch, Tensor.clone if writes_in_place else lambda tensor: tensor)
        began = device.mark()
        step(given)
        queued.append((began, device.mark()))
        n_rows += batch.x.shape[0]
        on_step()
        if len(queued) > BATCHES_IN_FLIGHT:  # Otherwise the host would queue minutes of work before the deadline.
            spent += seconds_of_oldest()
        if n_steps >= _LEAST_STEPS and time.perf_counter() >= deadline:
            break
    while queued:
        spent += seconds_of_oldest()
    return float(n_rows / spent)


def _mapped(batch: Batch, change: Callable[[Tensor], Tensor]) -> Batch:
    """A new batch, so that a step may also assign to its fields."""
    return replace(
        batch,
        x=change(batch.x),
        labels=None if batch.labels is None else change(batch.labels),
        extras={name: change(tensor) for name, tensor in (batch.extras or {}).items()},
    )


def _writes_in_place(step: Step, batch: Batch) -> bool:
    """Take a step on a copy. One that changes its batch, as with `x.log1p_()`, needs a new copy each time."""
    copy = _mapped(batch, Tensor.clone)
    before = _checksums(copy)
    step(_mapped(copy, lambda tensor: tensor))
    return _checksums(copy) != before


def _checksums(batch: Batch) -> list[int]:
    tensors = [tensor for tensor in (batch.x, batch.labels, *(batch.extras or {}).values()) if tensor is not None]
    return [zlib.crc32(part.numpy(force=True).ravel().data) for tensor in tensors for part in parts_of(tensor)]


def _first_rows(tensor: Tensor, n_rows: int) -> Tensor:
    if not tensor.ndim or tensor.shape[0] <= n_rows:
        return tensor.clone()
    if tensor.layout == torch.strided:
        return tensor[:n_rows].clone()
    if tensor.layout != torch.sparse_csr:
        return tensor.to_sparse().narrow_copy(0, 0, n_rows)
    indptr, indices, values, shape = as_csr(tensor)
    n_values = int(indptr.numpy(force=True)[n_rows])
    parts = indptr[: n_rows + 1].clone(), indices[:n_values].clone(), values[:n_values].clone()
    return as_tensor(Csr(*parts, (n_rows, *shape[1:])))
