"""What stands in for training after each batch."""

from collections.abc import Callable

import torch
from torch import nn

from bench.delivery.device import Device

type Step = Callable[[torch.Tensor, torch.Tensor | None], None]  # Given a batch and its labels, on the device.

_HIDDEN_UNITS = 128


def make_step(model: str | None, step_ms: float, n_vars: int, n_classes: int, device: Device) -> Step | None:
    """A step that trains `model` on a batch and then idles for `step_ms`, or None if neither is asked for."""
    if not model and not step_ms:
        return None
    train = _mlp(n_vars, n_classes, device) if model else None
    idle = device.idle_step(step_ms / 1000) if step_ms else None

    def step(x: torch.Tensor, labels: torch.Tensor | None) -> None:
        if train:
            train(x, labels)
        if idle:
            idle()

    return step


def _mlp(n_vars: int, n_classes: int, device: Device) -> Step:
    """A forward pass, a backward pass and an update of a classifier with one hidden layer."""
    classes = max(2, n_classes)
    model = nn.Sequential(nn.Linear(n_vars, _HIDDEN_UNITS), nn.ReLU(), nn.Linear(_HIDDEN_UNITS, classes))
    optimizer = torch.optim.Adam(model.to(device.torch_device).parameters())

    def train(x: torch.Tensor, labels: torch.Tensor | None) -> None:
        if labels is None:
            targets = torch.zeros(x.shape[0], dtype=torch.int64, device=device.torch_device)
        else:
            targets = labels.long()
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x.to_dense().flatten(1)), targets, ignore_index=-1)
        loss.backward()  # type: ignore[no-untyped-call]
        optimizer.step()

    return train
