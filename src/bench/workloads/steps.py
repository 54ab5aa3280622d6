"""What stands in for training after each batch."""

import time
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from bench.contracts import Stored
from bench.measure.device import Device

type Step = Callable[[torch.Tensor, Any], None]

_HIDDEN = 128


def make_step(model: str | None, step_ms: float, stored: Stored, device: Device) -> Step | None:
    if not model and not step_ms:
        return None
    train = _mlp(stored, device) if model else None

    def step(x: torch.Tensor, labels: Any) -> None:
        if train:
            train(x, labels)
        if step_ms:
            # Like a step that ends in `loss.item()`: it needs its batch, and then waits without the GIL.
            device.synchronize()
            time.sleep(step_ms / 1000)

    return step


def _mlp(stored: Stored, device: Device) -> Step:
    """A forward pass, a backward pass and an update of a classifier with one hidden layer."""
    classes = max(2, len(stored.categories))
    model = nn.Sequential(nn.Linear(stored.shape[1], _HIDDEN), nn.ReLU(), nn.Linear(_HIDDEN, classes))
    optimizer = torch.optim.Adam(model.to(device.torch_device).parameters())

    def train(x: torch.Tensor, labels: Any) -> None:
        if labels is None:
            targets = torch.zeros(x.shape[0], dtype=torch.int64, device=device.torch_device)
        else:
            targets = device.transfer(labels).long()
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x.to_dense().flatten(1)), targets, ignore_index=-1).backward()  # type: ignore[no-untyped-call]
        optimizer.step()

    return train
